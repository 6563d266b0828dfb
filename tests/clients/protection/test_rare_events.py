"""With a rare outcome, the totals under the default policy tell no site's count and no patient."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

from clients.protocol.cells import Counts
from fedgen_flwr import InputError
from tests.support import HOSPITALS, models, run
from tests.wards import DEFAULT, SITES, totals_heard

pytestmark = pytest.mark.slow

SIZES = (137, 263, 611)
NAMED = {"classes": "no vs yes"}


def with_events(events, seed=0):
    rng = np.random.default_rng(seed)
    ill = [rng.permutation(n) < own for n, own in zip(SIZES, events, strict=True)]
    table = pd.DataFrame({"site": np.repeat(SITES, SIZES), "age": rng.normal(60, 10, sum(SIZES))})
    table["smokes"] = rng.integers(2, size=len(table))
    return table.assign(ill=np.where(np.concatenate(ill), "yes", "no"))


def totals_of_rounds(sites):
    return [pair for pair in totals_heard(sites.heard) if pair[0].round]


def cells_heard(sites):
    """Return the total of each step of the cell rule, for the first run."""
    firsts = (total[0] for _, total in totals_heard(sites.heard))
    cells = [own["empirical/cell counts"] for own in firsts if "empirical/cell counts" in own]
    return {step: sums for own in cells for step, sums in own.items() if "weight" not in step}


def test_the_first_sums_of_effects_do_not_follow_from_the_sites_counts_alone(sites):
    """If they did, the server could try all counts until the total fits."""
    table, found = with_events((1, 3, 14)), []
    other_ages = table.assign(age=np.random.default_rng(1).permutation(table["age"]))
    for own in (table, other_ages):
        sites.hold(own).study(model="effects", **NAMED)
        sent = totals_of_rounds(sites)[0][1][0]["sent"]
        found.append({name: sums for name, sums in sent.items() if (sums % 1).any()})
    for name in found[0].keys() - {"scatters"}:  # which has one digit, and no outcome in it
        is_used = found[0][name] != 0
        assert not np.isclose(found[0][name], found[1][name], rtol=1e-5, atol=0)[is_used].any()


def test_effects_do_not_tell_which_site_has_no_event(sites):
    table = with_events((6, 0, 14))
    results = sites.hold(table).study(model="effects", **NAMED)
    cells = cells_heard(sites)
    sent = totals_of_rounds(sites)[0][1][0]["sent"]
    heard = np.concatenate([*map(np.ravel, (cells["counts"], *sent.values()))])
    assert not np.isin(heard.round(), [SIZES[1], SIZES[0] + SIZES[2]]).any()
    plain = run(dataset=table, **HOSPITALS, model="effects", **NAMED)
    pd.testing.assert_frame_equal(results.coefficients(), plain.coefficients(), rtol=1e-6)


def test_nor_does_the_difference_of_two_rounds_hessians(sites):
    sites.hold(with_events((6, 0, 14)), DEFAULT).study(model="effects", **NAMED)
    first, second = (own[0]["sent"]["hessian"] for _, own in totals_of_rounds(sites)[:2])
    deviation = totals_of_rounds(sites)[0][0].runs[0].task.scaling.deviation[1]
    damped_rows = (second - first)[1, 1] / 0.15 * deviation**2 / 0.25  # half of all smoke
    assert damped_rows == pytest.approx(sum(SIZES), rel=0.03)


def test_a_risk_difference_within_sites_needs_consent_and_all_sites_say_the_same_of_it(sites):
    table = with_events((6, 0, 14))
    table["ill"] = table["ill"].eq("yes").astype(int)
    with pytest.raises(InputError, match=r"odds ratios.*revealing-models"):
        sites.hold(table, DEFAULT).study(model="effects", classes="none")
    assert len({sites.log(site)[-1]["refused"] for site in SITES}) == 1
    remarks = [reply.notes[1:] for _, reply in sites.heard.pairs() if hasattr(reply, "rows_read")]
    assert len(set(remarks)) == 1
    assert sites.hold(table).study(model="effects", classes="none").status == "finished"


@pytest.mark.parametrize("categorical", ["", "smokes"])
def test_the_odds_ratio_of_a_single_yes_or_no_needs_consent(sites, categorical):
    sites.hold(with_events((6, 3, 14)), DEFAULT)
    keys = NAMED | {"model": "effects", "categorical_columns": categorical}
    with pytest.raises(InputError, match=r"Adjust for a column of numbers.*revealing-models"):
        sites.study(**keys, drop_columns="age")
    assert totals_of_rounds(sites) == []


@pytest.mark.parametrize(
    "keys", [{"solver": "sgd", "R": 2}, {"class_weight": "balanced"}, {"epochs": 2}], ids=str
)
def test_sums_that_the_cell_rule_cannot_guard_need_consent(sites, keys):
    with pytest.raises(InputError, match="revealing-models = true"):
        sites.hold(with_events((6, 3, 14)), DEFAULT).study(model="logistic", **NAMED | keys)
    assert totals_of_rounds(sites) == []


def marking_north(kind):
    """Return a table with a further column, of which some input is about north alone."""
    table, rng = with_events((9, 20, 40)), np.random.default_rng(1)
    is_north, number = table["site"] == "north", rng.normal(size=len(table))
    wards = rng.choice(["a", "b", "c"], len(table), p=[0.5, 0.3, 0.2])
    columns = {
        "never recorded there": np.where(is_north, np.nan, number),
        "hardly recorded there": np.where(
            is_north ^ (rng.random(len(table)) < 0.04), np.nan, number
        ),
        "recorded only there": np.where(is_north, number, np.nan),
        "a category of all its rows": np.where(is_north, "own", wards),
        "a category of some": np.where(is_north & (number > 0), "own", wards),
        "another unit there": (1.7 + number / 10) * np.where(is_north, 100, 1),
        "a smaller unit there": (80 + 20 * number) / np.where(is_north, 18, 1),
        "higher there": 50 + 10 * number + 15 * is_north,
        "gaps in a category only there": np.where(is_north & (number > 0), None, wards),
        "gaps in a number only there": np.where(is_north & (wards == "a"), np.nan, number),
        "gaps everywhere": np.where(wards == "a", np.nan, number),
        "a number for each site": table["site"].map({"north": 900, "south": 250, "west": 250}),
    }
    return table.assign(extra=columns[kind])


@pytest.mark.parametrize(
    ("kind", "left_out"),
    [
        ("never recorded there", ["extra is missing"]),
        ("hardly recorded there", ["extra is missing"]),
        ("recorded only there", ["extra", "extra is missing"]),
        ("a category of all its rows", ["extra = c", "extra = own"]),
        ("a category of some", ["extra = c", "extra = own"]),
        ("gaps in a category only there", ["extra = c", "extra is missing"]),
        ("gaps in a number only there", ["extra is missing"]),
        ("gaps everywhere", []),
        ("another unit there", ["extra"]),
        ("a smaller unit there", ["extra"]),
        ("higher there", []),
        ("a number for each site", ["extra"]),
    ],
)
def test_an_input_that_singles_out_a_site_is_left_out(sites, kind, left_out):
    table, keys = marking_north(kind), NAMED | {"model": "logistic", "held_out": 0}
    results = sites.hold(table, DEFAULT).study(**keys)
    card = results.model().card
    assert [card.schema.input_names[at] for at in card.task.left_out] == left_out
    said = " ".join(results.summary["warnings"])
    assert ("single site" in said) == bool(left_out)
    assert ", ".join(left_out) in said
    simulated = run(dataset=table, **HOSPITALS, **keys, secure_sums=True, min_count=5)
    assert simulated.model().card.task.left_out == card.task.left_out


def test_the_warning_says_if_trials_leave_out_different_inputs():
    table = with_events((9, 20, 40))
    table["implant"] = (table.index % 160 == 0).astype(int)  # 7 patients, of whom 5 must train
    table["pump"] = (table.index % 340 == 1).astype(int)
    keys = HOSPITALS | NAMED | {"model": "logistic", "secure_sums": True, "min_count": 5}
    for trials, where in ((1, "left out, because"), (8, "left out, each in some or all of the 8")):
        assert where in " ".join(run(dataset=table, **keys, trials=trials).summary["warnings"])


def test_sites_that_show_their_own_sums_keep_such_an_input(sites):
    sites.hold(marking_north("a category of all its rows"), {"secure_sums": []})
    assert sites.study(model="logistic", **NAMED).model().card.task.left_out == ()


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize(("gaps", "decimals"), [(1, 0), (SIZES[0], 0), (SIZES[0], 1)])
def test_the_last_digits_of_a_total_do_not_tell_of_the_rows_with_a_gap(
    sites, gaps, decimals, is_declared
):
    """A gap that is filled with 60.37 leaves .37 in a sum of whole numbers, for each event."""
    table = with_events((3, 6, 14)).round({"age": decimals})
    table.loc[table.index[:gaps], ["age", "ill"]] = np.nan, None
    table["ill"] = table["ill"].fillna(pd.Series(np.where(table.index < 3, "yes", "no")))
    keys = NAMED | {"model": "logistic", "held_out": 0}
    if is_declared:
        keys["dictionary"] = sites.folder / "columns.toml"
        keys["dictionary"].write_text(
            '[age]\nusual = [40, 85]\n[smokes]\nusual = [0, 1]\n[ill]\ncategories = ["no", "yes"]'
        )
    sites.hold(table, DEFAULT).study(**keys)
    request, (total,) = totals_of_rounds(sites)[0]
    of_events = 2 * total["sent"]["squares"][-1] / 4 - total["sent"]["gradient"]
    ages = of_events[0] * request.runs[0].task.scaling.deviation[0]
    assert ages == pytest.approx(round(ages, decimals), abs=1e-4)


def sharing_one_patient():
    """Return a table in which 41 patients have an implant, 31 a pump, and just one has both."""
    table = with_events((9, 20, 40)).round({"age": 0})
    both = table.index == 500
    return table.assign(
        implant=((table.index % 25 == 24) | both).astype(int),
        pump=((table.index % 25 == 3) & (table.index % 100 > 3) | both).astype(int),
    )


def test_no_total_is_the_curvature_of_the_one_patient_whom_two_cells_share(sites):
    """Newton's Hessians have it, and it can be solved for that patient's row."""
    table, found = sharing_one_patient(), {}
    for min_count in (1, 5):
        sites.hold(table, {"min_count": min_count}).study(model="logistic", held_out=0, **NAMED)
        request, (total,) = totals_of_rounds(sites)[3]
        scaling, weights = request.runs[0].task.scaling, request.models[0].astype(float)
        raw = table.loc[500, ["age", "implant", "pump", "smokes"]].to_numpy(float)
        p = special.expit((raw - scaling.mean) / scaling.deviation @ weights[:-1] + weights[-1])
        unscale = np.diag([*scaling.deviation, 1])
        unscale[:-1, -1] = scaling.mean
        matrices = [own for own in total["sent"].values() if np.shape(own) == unscale.shape]
        found[min_count] = [(unscale @ own @ unscale.T)[1, 2] / (p * (1 - p)) for own in matrices]
    assert found == {1: [pytest.approx(1, rel=1e-4)], 5: []}


def test_a_site_refuses_to_send_a_hessian_and_a_smaller_r_is_raised(sites):
    table, keys = sharing_one_patient(), NAMED | {"model": "logistic", "R": 10}
    newton = sites.hold(table, {"min_count": 1}).study(**keys)
    asked = totals_of_rounds(sites)[0][0]
    sites.hold(table, DEFAULT)
    with pytest.raises(InputError, match="breaks the cell rule"):
        sites.ask_north(asked)
    guarded = sites.study(**keys)
    assert guarded.runs["R"].tolist() == [50]
    np.testing.assert_allclose(models(guarded), models(newton), atol=1e-6)
    last_models = {request.models.tobytes() for request, _ in totals_of_rounds(sites)[25:]}
    assert len(last_models) == 1


def test_effects_refuse_an_input_that_varies_at_one_site_and_absorb_one_that_varies_at_none(sites):
    with pytest.raises(InputError, match=r"within one site only, .*: extra = own\."):
        sites.hold(marking_north("a category of some"), DEFAULT).study(model="effects", **NAMED)
    assert list(cells_heard(sites)) == ["spread"]
    with pytest.raises(InputError, match=r"own sum: extra\. Have all sites use the same unit"):
        sites.hold(marking_north("another unit there"), DEFAULT).study(model="effects", **NAMED)
    sites.hold(marking_north("a number for each site"), DEFAULT)
    effects = sites.study(model="effects", **NAMED).coefficients().set_index("input")
    assert effects["coefficient"].isna().to_dict() == {"age": False, "smokes": False, "extra": True}


def test_the_cells_do_not_tell_the_count_of_a_site_where_most_are_ill(sites):
    sites.hold(with_events((130, 3, 14))).study(model="logistic", held_out=0, **NAMED)
    counts = Counts(*cells_heard(sites)["counts"])
    assert counts.non_zero[-1] == 130 + 3 + 14
    assert counts.unusual[-1] > sum(SIZES)


@pytest.mark.parametrize(("events", "is_sent"), [((1, 3, 8), False), ((20, 30, 60), True)])
def test_the_scores_of_a_few_held_out_events_are_not_summed(sites, events, is_sent):
    results = sites.hold(with_events(events)).study(model="logistic", **NAMED)
    rounds = [
        request.round
        for request, (sums,) in totals_of_rounds(sites)
        if "scores" in sums.get("population/brier", {})
        or "events" in sums.get("population/observed_over_expected", {})
    ]
    assert rounds == ([51] if is_sent else [])  # several rounds' sums would tell the inputs
    assert ("population_brier" in results.runs) == is_sent
    losses = [s.get("population/further losses", {}) for _, (s,) in totals_of_rounds(sites)]
    assert sum("loss" in own for own in losses) == is_sent
    assert any("Brier" in text for text in results.summary["warnings"]) != is_sent
    assert results.runs["population_risk"].notna().all()


def test_no_total_of_margins_weighs_the_sites_differently(sites):
    sites.hold(with_events((5, 2, 1))).study(features=0, R=4, **NAMED)
    margins = totals_of_rounds(sites)[-1][1][0]["empirical/margin tails"]["tails"]
    assert margins[0].any()
    assert not margins[1:].any()


def test_a_site_does_not_remark_that_its_one_event_has_the_highest_value(sites):
    table = with_events((1, 3, 14))
    table.loc[table["ill"].eq("yes").idxmax(), "age"] = 105
    sites.hold(table).study(model="logistic", **NAMED)
    assert b"gives the label away" not in sites.heard.bytes


def test_the_table_of_sites_has_no_share_of_a_site_of_three():
    table = with_events((6, 30, 14)).drop(index=range(3, SIZES[0]))
    described = run(dataset=table, **HOSPITALS, model="logistic", held_out=0).sites
    assert described.query("client == 'north' and kind != 'count'")["value"].isna().all()
