"""With a rare outcome, the totals under the default policy tell no site's count and no patient."""

import numpy as np
import pandas as pd
import pytest

from clients.protocol.cells import Counts
from clients.protocol.messages import CountCells, RoundRequest
from clients.protocol.specs import RowSet
from tests.support import HOSPITALS, run
from tests.wards import SITES, totals_heard

SIZES = (137, 263, 611)
NAMED = {"classes": "no vs yes"}


def with_events(events, seed=0):
    rng = np.random.default_rng(seed)
    ill = [rng.permutation(n) < own for n, own in zip(SIZES, events, strict=True)]
    table = pd.DataFrame({"site": np.repeat(SITES, SIZES), "age": rng.normal(60, 10, sum(SIZES))})
    table["smokes"] = rng.integers(2, size=len(table))
    return table.assign(ill=np.where(np.concatenate(ill), "yes", "no"))


def totals_of(sites, kind):
    return [pair for pair in totals_heard(sites.heard) if isinstance(pair[0], kind)]


def test_the_first_sums_of_effects_do_not_follow_from_the_sites_counts_alone(sites):
    """If they did, the server could try all counts until the total fits."""
    table, found = with_events((1, 3, 14)), []
    other_ages = table.assign(age=np.random.default_rng(1).permutation(table["age"]))
    for own in (table, other_ages):
        sites.hold(own).study(model="effects", **NAMED)
        sent = totals_of(sites, RoundRequest)[0][1][0]["sent"]
        found.append({name: sums for name, sums in sent.items() if (sums % 1).any()})
    for name in found[0].keys() - {"scatters"}:  # which has one digit, and no outcome in it
        is_used = found[0][name] != 0
        assert not np.isclose(found[0][name], found[1][name], rtol=1e-5, atol=0)[is_used].any()


def test_effects_do_not_tell_which_site_has_no_event(sites):
    table = with_events((6, 0, 14))
    results = sites.hold(table).study(model="effects", **NAMED)
    ((_, cells),) = totals_of(sites, CountCells)
    sent = totals_of(sites, RoundRequest)[0][1][0]["sent"]
    heard = np.concatenate([*map(np.ravel, (cells["counts"], *sent.values()))])
    assert not np.isin(heard.round(), [SIZES[1], SIZES[0] + SIZES[2]]).any()
    plain = run(dataset=table, **HOSPITALS, model="effects", **NAMED)
    pd.testing.assert_frame_equal(results.coefficients(), plain.coefficients(), rtol=1e-6)


def test_the_cells_do_not_tell_the_count_of_a_site_where_most_are_ill(sites):
    sites.hold(with_events((130, 3, 14))).study(model="logistic", held_out=0, **NAMED)
    counts = Counts(*totals_of(sites, CountCells)[0][1]["counts"][0])
    assert counts.non_zero[-1] == 130 + 3 + 14
    assert counts.unusual[-1] > sum(SIZES)


@pytest.mark.parametrize(("events", "is_sent"), [((1, 3, 8), False), ((20, 30, 60), True)])
def test_the_scores_of_a_few_held_out_events_are_not_summed(sites, events, is_sent):
    results = sites.hold(with_events(events)).study(model="logistic", **NAMED)
    rounds = [
        request.round
        for request, (sums,) in totals_of(sites, RoundRequest)
        for rows, totals in sums["totals"].items()
        if rows == RowSet.HELD_OUT and {"brier", "observed_over_expected"} & totals.metrics.keys()
    ]
    assert rounds == ([11] if is_sent else [])  # several rounds' sums would tell the inputs
    assert ("population_brier" in results.runs) == is_sent
    losses = [s["losses"].get(RowSet.HELD_OUT, {}) for _, (s,) in totals_of(sites, RoundRequest)]
    assert sum("loss" in own for own in losses) == is_sent
    assert any("Brier" in text for text in results.summary["warnings"]) != is_sent
    assert results.runs["population_risk"].notna().all()


def test_no_total_of_margins_weighs_the_sites_differently(sites):
    sites.hold(with_events((5, 2, 1))).study(features=0, R=4, **NAMED)
    margins = totals_of(sites, RoundRequest)[-1][1][0]["evidence"]["margins"]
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
