"""What the server and the sites learn when each site leaves itself out, under a policy."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import special

from tests.support import HOSPITALS, patients, run
from tests.wards import DEFAULT, FOUR, totals_heard

pytestmark = pytest.mark.slow

POLICY = DEFAULT | {"secure_sums": FOUR}
KEYS = {"sites": ",".join(FOUR), "model": "logistic", "held_out": 0}
SIZES = (190, 170, 140, 120)


def last_exchanges(sites):
    """Return the total of the derivatives, what the sites are then given, and their answer."""
    *_, (_, (first,)), (request, (last,)) = totals_heard(sites.heard)
    return first["dealt/derivatives"], request.given[0]["left out"], last["dealt/left out"]


def test_no_site_can_subtract_its_way_to_a_patient_elsewhere_nor_the_server_to_a_risk(sites):
    table = patients(SIZES).assign(implant=0, pump=0, stent=0)
    table.loc[:39, "implant"] = table.loc[200, "implant"] = 1  # at north, and one at south
    table.loc[1::9, "pump"] = table.loc[2::9, "stent"] = table.loc[199, "stent"] = 1
    results = sites.hold(table, POLICY).study(**KEYS)
    total, given, _ = last_exchanges(sites)
    card = results.card(0)
    implant, pump, stent = map(card.schema.input_names.index, ("implant", "pump", "stent"))
    assert total["hessian"][implant].any()
    assert not given["hessian"][implant].any()
    assert not given["gradient"][implant]
    assert given["hessian"][pump].any()

    unscale = np.diag([*card.task.scaling.deviation, 1])
    unscale[:-1, -1] = card.task.scaling.mean
    penalty = np.diag([1e-4 * len(table)] * card.task.inputs + [0])
    shared = (unscale @ (total["hessian"] - penalty) @ unscale.T)[pump, stent]
    p = results.estimator().predict_proba(table.loc[[199]])[0, 1]  # who alone has both
    assert 0.01 < abs(shared / (p * (1 - p)) - 1) < 0.5
    assert results.new_site()["low"].notna().all()


@pytest.mark.parametrize("usual", [0, 1])
def test_a_site_does_without_an_input_that_hardly_anyone_has_elsewhere(sites, usual):
    """With it, north's model would know what only north's own rows can teach."""
    table = patients(SIZES).assign(implant=0)
    table.loc[:59, "implant"], table.loc[:56, "ill"] = 1, "yes"
    table.loc[[200, 400], "implant"] = 1
    table["implant"] ^= usual
    sites.hold(table, POLICY).study(**KEYS)
    (own,) = (one for line in sites.log("north") for one in line.get("own", {}).values())
    others = table[table["site"] != "north"].drop(columns="implant")
    model = run(dataset=others, **HOSPITALS, model="logistic", held_out=0).estimator()
    north = table[table["site"] == "north"]
    ratio = (north["ill"] == "yes").sum() / model.predict_proba(north)[:, 1].sum()
    assert ratio > 1.2
    assert own["left_out_observed_over_expected"] == pytest.approx(ratio, abs=0.03)


def test_with_a_rare_outcome_the_totals_tell_no_sites_count_of_events(sites):
    """The model always says no, so the errors are the events, whose total the server knows."""
    table, events = patients(sizes := (400, 350, 300, 250)).assign(ill="no"), [14, 11, 5, 18]
    for first, count in zip(np.cumsum([0, *sizes]), events, strict=False):
        table.loc[first : first + count - 1, "ill"] = "yes"
    sites.hold(table, POLICY).study(**KEYS, weight_decay=1)
    count, *totals = last_exchanges(sites)[2]["powers"][0]
    each = np.array([own for own in product(range(5, 34), repeat=4) if sum(own) == sum(events)])
    y = special.logit((each + 0.5) / np.add(sizes, 1))
    distances = np.hypot(y.sum(axis=1) - totals[0], (y**2).sum(axis=1) - totals[1])
    as_likely = each[distances <= distances[(each == events).all(axis=1)]]
    assert count == 4
    assert all(len(set(own)) > 4 for own in as_likely.T)


def test_a_class_that_is_rare_without_one_site_keeps_the_derivatives_from_the_sites(sites):
    table = patients(SIZES)
    table.loc[[*range(12), 200], "ill"] = "rare"
    sites.hold(table, POLICY).study(**KEYS, classes="no,yes,rare")
    assert last_exchanges(sites)[1].keys() == {"sites"}


def test_with_three_sites_that_have_both_classes_no_figure_is_added_up(sites):
    table = patients(SIZES)
    table.loc[503:, "ill"] = "no"
    results = sites.hold(table, POLICY).study(**KEYS, classes="no vs yes")
    _, given, last = last_exchanges(sites)
    assert given.keys() == {"sites"}
    assert not last["powers"].any()
    assert results.new_site()["withheld"].tolist() == ["few sites"]


def test_sites_without_masks_are_not_asked(sites):
    results = sites.hold(patients(SIZES), {"secure_sums": []}).study(**KEYS)
    assert results.new_site()["withheld"].tolist() == ["not left out"]
    assert results.patients.empty


def test_a_site_that_only_evaluates_is_in_neither_the_range_nor_the_table(sites):
    table = patients(SIZES)
    table = pd.concat([table, patients((90,), seed=3).assign(site="zone")])
    keys = KEYS | {"sites": ",".join([*FOUR, "zone"]), "held_out": 0.2}
    results = sites.hold(table, POLICY, zone={"role": "unseen"}).study(**keys)
    assert results.new_site()["sites"].tolist() == [4] * 4
    assert results.patients["value"][0] == sum(SIZES)
