"""A site's privacy budget, across studies."""

from dataclasses import replace

import numpy as np
import pytest

from clients.protection.records import Records
from clients.protocol.accounting import mu_for
from fedgen_flwr import InputError
from fedgen_flwr.study import privacy
from tests.support import DECLARED, patients

BUDGET = {"epsilon": 2, "secure_sums": []}
KEYS = DECLARED | {"model": "logistic", "epsilon": 1, "epochs": 3, "R": 4, "passes": 2}
ONE = mu_for(1, 1e-5) ** 2


def spent(sites):
    return Records(sites.folder / "north").spent()


def test_rounds_on_disjoint_shards_are_free_and_studies_add_up(sites):
    sites.hold(patients(), BUDGET).study(**KEYS)
    assert spent(sites) == pytest.approx(ONE)
    sites.hold(patients(), BUDGET).study(**KEYS, trials=2)  # new nodes, as after a restart
    assert spent(sites) == pytest.approx(3 * ONE)
    with pytest.raises(InputError, match=r"epsilon=1 at site north.* room for one study of 0\.68"):
        sites.study(**KEYS)
    assert spent(sites) == pytest.approx(3 * ONE)
    sites.study(**KEYS | {"epsilon": 0.68})


def test_a_whole_budget_can_go_into_one_study_under_secure_sums(sites):
    results = sites.hold(patients(), {"epsilon": 2}).study(model="logistic", epsilon=2, **DECLARED)
    assert results.model().card.privacy.epsilon == 2


def test_the_site_itself_stops_a_careless_server(sites, monkeypatch):
    monkeypatch.setattr(privacy, "require_budgets", lambda *_: None)
    with pytest.raises(InputError, match="budget of epsilon=2 does not cover this round"):
        sites.hold(patients(), BUDGET).study(**KEYS, trials=4)
    assert spent(sites) <= mu_for(2, 1e-5) ** 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"epsilon": "inf"}, "only private training"),
        ({"epsilon": "1,inf"}, "only private training"),
        ({"group_column": "age"}, "budget is for single rows"),
    ],
)
def test_training_that_the_budget_cannot_count_is_refused(sites, keys, message):
    with pytest.raises(InputError, match=f"Site north: .*{message}"):
        sites.hold(patients(), BUDGET).study(**KEYS | keys)
    assert spent(sites) == 0


def test_a_repeated_request_is_free_and_a_changed_one_gets_new_noise_and_pays(sites):
    sites.hold(patients(), BUDGET).study(**KEYS | {"R": 1, "passes": 1})
    request, reply = next(
        (request, reply)
        for request, reply in sites.heard.pairs()
        if hasattr(request, "names") and request.names[request.assignments.client[0]] == "north"
    )
    model = reply.sums[0]["model"]["sum"]
    assert (sites.ask_north(request).sums[0]["model"]["sum"] == model).all()
    assert spent(sites) == pytest.approx(ONE)
    nudged = sites.ask_north(replace(request, models=request.models + np.float32(1e-9)))
    assert np.abs(nudged.sums[0]["model"]["sum"] - model).min() > 1e-4
    assert spent(sites) == pytest.approx(2 * ONE)
    with pytest.raises(InputError, match="cannot be made private"):
        sites.ask_north(replace(request, order="as one"))
