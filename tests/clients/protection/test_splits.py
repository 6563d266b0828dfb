"""By default a study has one split of a site's rows, since two can differ by one patient."""

from dataclasses import replace

import pytest

from fedgen_flwr import InputError
from tests.support import patients

pytestmark = pytest.mark.slow

ONE_SPLIT = {"several_splits": False}
UNMASKED = {"secure_sums": []}
REFUSED = "Site north: .*several-splits = true"


def rounds_heard(sites):
    return [request for request, _ in sites.heard.pairs() if getattr(request, "round", 0)]


@pytest.mark.parametrize("solver", [pytest.param("exact", marks=pytest.mark.slow), "sgd"])
@pytest.mark.parametrize(
    "keys", [{"trials": 2}, {"seed": "0,1"}, {"n": "60,61"}, {"held_out": "0.2,0.21"}], ids=str
)
def test_a_second_split_is_refused_before_anything_is_summed_over_it(sites, keys, solver):
    keys = keys | {"model": "logistic", "solver": solver, "R": 2, "baselines": False}
    with pytest.raises(InputError, match=REFUSED):
        sites.hold(patients(), ONE_SPLIT | UNMASKED).study(**keys)
    measured = [asked.runs for asked, _ in sites.heard.pairs() if hasattr(asked, "round")]
    assert not any(run.training.model for runs in measured for run in runs)
    assert rounds_heard(sites) == []
    assert len(sites.hold(patients(), UNMASKED).study(**keys).runs) == 2


@pytest.mark.parametrize(
    "keys",
    [
        {"weight_decay": "0.01,0.1"},
        {"weight_decay": "0.01,0.1", "tune": "weight-decay", "held_out": 0.4},
        {"solver": "sgd", "R": "2,3"},
        {"solver": "sgd", "R": 2, "repeats": 2},
    ],
    ids=str,
)
def test_settings_that_share_a_split_are_allowed(sites, keys):
    assert sites.hold(patients(), ONE_SPLIT).study(model="logistic", **keys).status == "finished"


@pytest.mark.parametrize("keys", [{"baselines": True}, {"unseen": "each"}], ids=str)
def test_so_are_baselines_and_each_site_left_out_in_turn(sites, keys):
    sites.hold(patients(), ONE_SPLIT | UNMASKED).study(model="logistic", **keys)
    assert len(rounds_heard(sites)[0].runs) > 1


def test_a_study_gets_no_second_split_later(sites):
    results = sites.hold(patients(), ONE_SPLIT).study(model="logistic")
    asked = rounds_heard(sites)[0]
    with pytest.raises(InputError, match=REFUSED):
        sites.study(model="logistic", resume=str(results.path), trials=2)
    with pytest.raises(InputError, match="several-splits = true"):
        sites.ask_north(replace(asked, runs=(replace(asked.runs[0], trial=1),)))
