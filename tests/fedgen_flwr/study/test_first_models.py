"""Runs that start from a model which has a past."""

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats

from fedgen_flwr import InputError
from tests import plugins
from tests.support import HOSPITALS, models, patients, run, small

KEYS = {"classes": "1,6", "K": 2, "n": 16, "R": 1, "unseen": 2, "update_noise": 0.01}


def trained(task):
    """Stands for a module that loads its weights from a file."""
    with torch.random.fork_rng():
        torch.manual_seed(7)
        return plugins.smooth_perceptron(task)


def with_a_new_head(task):
    module = trained(task)
    module[1].requires_grad_(False)
    module[3].reset_parameters()
    return module


def with_noise(task):
    module = trained(task)
    for parameter in module.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    return module


@pytest.mark.parametrize("model", [trained, with_a_new_head, with_noise])
@pytest.mark.slow
def test_a_pretrained_module_is_certified_only_on_the_users_word(model):
    results = run(model=model, **KEYS)
    assert results.certificates.empty
    assert results.withheld["reason"].str.contains("independent-init=true").any()
    assert "weights from outside this study" in results.headline()["warnings"][0]
    assert run(model=model, init=results.path, **KEYS).certificates.empty
    stated = run(model=model, **KEYS, independent_init=True)
    assert {"holdout", "new-client-mean"} <= set(stated.certificates["name"])


@pytest.mark.parametrize("model", ["cnn", "resnet20", plugins.perceptron])
def test_a_seeded_start_is_not_taken_for_a_pretrained_one(model):
    assert "holdout" in set(run(model=model, **KEYS).certificates["name"])


@pytest.mark.parametrize("suffix", ["pt", "safetensors"])
def test_plain_weights_are_a_pretrained_first_model(tmp_path, suffix):
    expected = run(model=trained, **KEYS)
    state = trained(expected.model().card.task).state_dict()
    save = torch.save if suffix == "pt" else safetensors.torch.save_file
    save(state, path := tmp_path / f"weights.{suffix}")
    results = run(model=plugins.smooth_perceptron, init=path, **KEYS)
    np.testing.assert_array_equal(models(results), models(expected))
    assert results.certificates.empty
    with pytest.raises(InputError, match="Save the state_dict of this very module"):
        run(model=plugins.perceptron, init=path, **KEYS)


def test_a_pickled_module_is_not_run(tmp_path):
    torch.save(torch.nn.Linear(2, 2), path := tmp_path / "module.pt")
    with pytest.raises(InputError, match="runs no pickled code"):
        run(model=plugins.perceptron, init=path, **KEYS)


def test_frozen_layers_are_not_traffic():
    results = run(model=with_a_new_head, **KEYS)
    assert results.runs["bytes_sent"][0] == 2 * 2 * (8 * 2 + 2) * 4


def test_a_first_model_that_was_picked_pays_for_each_choice_along_the_chain():
    first = small(lr=[0.1, 0.2, 0.3], trials=2)
    second = small(init=first.path, epochs=[1, 2])
    for start, candidates in ((small(trials=3), 1), (first, 6), (second, 12)):
        results = small(init=start.path / "model.safetensors")
        rows = results.runs["held_out_rows"][0]
        errors = round(results.runs["population_risk"][0] * rows)
        assert results.certificates.set_index("name")["value"]["holdout"] == pytest.approx(
            stats.beta.ppf(1 - 0.05 / candidates, errors + 1, rows - errors)
        )


def test_no_trial_draws_a_client_as_unseen_that_the_first_model_met():
    table = patients((900,)).assign(site=np.arange(900) % 9)
    keys = {"dataset": table, **HOSPITALS, "K": 4, "R": 2, "features": 0, "baselines": False}
    first = run(**keys)
    clients = run(**keys, init=first.path, unseen=2, trials=10).clients
    assert not set(clients.query("role == 'unseen'")["client"]) & set(first.clients["client"])
