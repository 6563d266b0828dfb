"""An input that follows from others for all but a few people is left out, and no other is."""

import numpy as np
import pandas as pd
import pytest

from clients.data.near_copies import residual_products, usual_span
from clients.protocol.data import Scaling
from clients.protocol.near_copies import near_copies_to_leave_out, residuals_of_suspects
from fedgen_flwr import InputError
from tests.support import HOSPITALS, run
from tests.wards import DEFAULT, SITES, totals_heard

COPIES = {
    "a copy": lambda x: x[:, 0],
    "the opposite, as 1 and 2": lambda x: 2 - x[:, 1],
    "any of three": lambda x: x[:, 2:5].sum(axis=1),
    "a total of numbers": lambda x: x[:, 5] + x[:, 6],
}


def with_a_copy(kind, differing, seed, rows=600):
    """Return inputs whose last follows from the others, but for so many rows."""
    rng = np.random.default_rng(seed)
    flags, one_of_four = rng.random((rows, 2)) < [0.4, 0.1], np.eye(4)[rng.integers(4, size=rows)]
    x = np.column_stack([flags, one_of_four[:, :3], rng.normal(60, 10, (rows, 2)).round(1)])
    copy = COPIES[kind](x).copy()
    copy[rng.choice(rows, differing, replace=False)] += 1
    return np.column_stack([x, copy])


def found_in(x, sites, people=None):
    """Return the inputs to leave out, and the total of the residuals' products."""
    scaling, x = Scaling(tuple(x.mean(axis=0)), tuple(x.std(axis=0))), x.astype(np.float32)
    parts = [
        (x[rows], None if people is None else people[rows], scaling)
        for rows in np.array_split(range(len(x)), sites)
    ]
    residuals = residuals_of_suspects(sum(usual_span(*part, 5) for part in parts), ())
    products = sum(residual_products(*part, residuals) for part in parts)
    return near_copies_to_leave_out(products, 5), products


@pytest.mark.parametrize("kind", COPIES)
@pytest.mark.parametrize("sites", [1, 4])
def test_a_copy_is_left_out_if_one_to_four_people_differ(kind, sites):
    for seed, differing in enumerate([0, 1, 2, 4, 5, 12, 40]):
        left_out, _ = found_in(with_a_copy(kind, differing, seed), sites)
        assert left_out == ([7] if 0 < differing < 5 else [])


def test_the_server_learns_only_how_many_differ():
    _, products = found_in(with_a_copy("a total of numbers", 1, seed=0), 4)
    assert products[products != 0].tolist() == [1]


@pytest.mark.parametrize("visits", [1, 3])
def test_the_span_of_a_small_site_shows_no_number(visits):
    """It is empty, or it has every number's whole axis."""
    rng, ranks = np.random.default_rng(0), set()
    for patients in range(10, 80):
        x = np.repeat(rng.normal(size=(patients, 10)), visits, axis=0)
        span = usual_span(x, np.arange(len(x)) // visits, Scaling(), 5)
        ranks.add(round(span.trace()))
    assert ranks == {0, 11}


def test_sites_at_which_every_row_stands_out_find_a_copy_of_categories_too():
    assert found_in(with_a_copy("any of three", 2, seed=0), 60)[0] == [7]
    assert found_in(with_a_copy("any of three", 12, seed=0), 60)[0] == []


@pytest.mark.parametrize(("differing", "left_out"), [(1, [7]), (5, [])])
def test_a_patient_with_many_visits_counts_once(differing, left_out):
    x = np.repeat(with_a_copy("a copy", differing, seed=0), 7, axis=0)
    assert found_in(x, 4, people=np.arange(len(x)) // 7)[0] == left_out


def ordered_together():
    """Return patients who lack both of two tests or neither, except for one."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(60, 10, (600, 3)).round(), columns=["age", "hdl", "ldl"])
    table.loc[table.index % 4 == 0, ["hdl", "ldl"]] = np.nan
    table.loc[[1, 3], "ldl"] = np.nan  # in case one of them is reserved for scaling
    return table.assign(site=np.repeat(SITES, 200), ill=rng.choice(["no", "yes"], 600))


@pytest.mark.parametrize("policy", [{}, {"secure_sums": []}], ids=["masked", "unmasked"])
def test_the_gaps_of_two_tests_that_are_ordered_together_give_no_row(sites, policy):
    keys = {"model": "linear", "label_column": "age", "held_out": 0}
    results = sites.hold(ordered_together(), DEFAULT | policy).study(**keys)
    simulated = run(dataset=ordered_together(), **HOSPITALS | keys, min_count=5)
    for card in (results.model().card, simulated.model().card):
        assert [card.schema.input_names[at] for at in card.task.left_out] == ["ldl is missing"]


def test_effects_refuse_a_near_copy_before_any_round(sites):
    table = ordered_together()
    table = table[["site", "ill", "age"]].join(table[["hdl", "ldl"]].isna().astype(int))
    with pytest.raises(InputError, match=r"follow from earlier columns .* away: ldl\."):
        sites.hold(table, DEFAULT).study(model="effects")
    asked = [request for request, _ in totals_heard(sites.heard)]
    assert "cell counts" in {one.name for r in asked for run in r.runs for one in run.measurements}
    assert {request.round for request in asked} == {0}
