"""Networks through the Strategy."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.learners.neural import networks
from clients.protocol.data import DataSpec
from clients.protocol.model import Task, Training
from clients.protocol.run import Partition, Run, dealt_names
from clients.protocol.seeds import Purpose, step_batches, stream
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines import ray
from fedgen_flwr.study.notes import idle_gpu_warning
from tests import plugins
from tests.clients.learners.test_neural import flat
from tests.support import models, run

KEYS = {"classes": "1,6,7", "n": 20, "batch_size": 8, "device": "cpu"}
STEPS = {**KEYS, "schedule": "steps", "steps": 6}


def plain_client(name, K):
    """Train one client of the digits in plain PyTorch, from the study's first model."""
    digits = sources.load(DataSpec("digits"))
    pool = Pool(digits, "1,6,7")
    rows = deal_rows(pool, Partition(K=K, n=20), 0)(name, 20).train
    x, y = (
        (torch.tensor(digits.x[rows]).permute(0, 3, 1, 2) - 4.884) / 6.017,
        torch.tensor(pool.y[rows]),
    )
    torch.manual_seed(int(stream(0, Purpose.START).integers(1 << 62)))
    module = networks.resnet8(Task((8, 8, 1), 3))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.02)
    for batch in step_batches(
        Run(Task((1,), 3), Training(batch_size=8), Partition()), name, 20, 0, 6
    ):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x[batch]), y[batch]).backward()
        optimizer.step()
    return flat(module)


@pytest.mark.usefixtures("smooth_networks")
@pytest.mark.parametrize("K", [1, 2])
def test_one_client_equals_a_plain_loop_and_two_give_the_mean_with_buffers(K):
    results = run(model="resnet8", K=K, R=1, lr=0.02, weight_decay=0, **STEPS)
    expected = np.mean([plain_client(name, K) for name in dealt_names(K)], axis=0)
    np.testing.assert_allclose(models(results)[0], expected, atol=1e-5)
    assert results.runs["population_loss"][0] > 0


@pytest.mark.parametrize("model", ["resnet8", "cnn"])
def test_under_steps_one_client_gets_the_same_model_for_every_R(model):
    results = run(model=model, K=1, R=[1, 2, 4, 6], augment=True, trainer="plain", **STEPS)
    np.testing.assert_array_equal(*np.broadcast_arrays(models(results), models(results)[0]))
    assert set(results.runs["local_steps"]) == {6}


def test_estimating_normalisation_changes_the_buffers_alone():
    results = run(
        model="resnet8", K=2, R=2, normalisation=["average", "estimate"], evaluate_every=1, **KEYS
    )
    (averaged, estimated), layout = models(results), results.model().card.layout
    np.testing.assert_array_equal(averaged[layout.trained], estimated[layout.trained])
    assert not np.allclose(averaged[layout.part("buffers")], estimated[layout.part("buffers")])


def test_variances_stay_positive_under_fedadam():
    results = run(model="resnet8", K=2, R=4, strategy="fedadam", server_lr=2, lr=0.001, **KEYS)
    saved = results.model()
    variances = saved.parameters[saved.card.layout.part("buffers")][16:32]
    assert (variances > 0).all()


def test_the_users_module_and_local_rule_are_used():
    hooks = ["", "tests.plugins:adam", "tests.plugins:frozen"]
    results = run(model=plugins.perceptron, local=hooks, K=3, R=2, epochs=10, **KEYS)
    sgd, adam, frozen = results.runs["population_risk"]
    assert max(sgd, adam) < 0.1 < 0.3 < frozen
    digits = sources.load(DataSpec("digits"))
    chosen = np.isin(digits.y.codes, [1, 6, 7])
    assert results.estimator(1).score(digits.x[chosen, ..., 0], digits.y.codes[chosen]) > 0.9


def test_without_pytorch_and_ray_the_svm_runs_and_the_remedies_are_named():
    script = """
import sys
sys.modules.update(torch=None, ray=None)
import fedgen_flwr
print(fedgen_flwr.run(R=1, features=0, report=False).status)
for keys in ({"model": "resnet56"}, {"engine": "ray"}):
    try:
        fedgen_flwr.run(**keys)
    except fedgen_flwr.InputError as error:
        print(error)
"""
    status, no_torch, no_ray = subprocess.check_output(
        [sys.executable, "-c", script], text=True
    ).splitlines()
    assert status == "finished"
    assert "pip install '.[torch]'" in no_torch
    assert "pip install 'flwr[simulation]'" in no_ray


def test_a_gpu_gets_the_workers_that_fit_and_an_idle_one_is_warned_of(monkeypatch):
    listed = subprocess.CompletedProcess([], 0, "GPU 0: A (UUID: a)\nGPU 1: B (UUID: b)\n")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: listed)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ray, "cores", lambda: 8)
    network, svm = Keys.parse({"model": "cnn"}), Keys.parse({})
    assert ray.federation_config(network, None).endswith(
        "cpus=8 num-supernodes=2 client-resources-num-cpus=4 client-resources-num-gpus=1.000"
    )
    assert ray.federation_config(network, 6).endswith("num-gpus=1.000")
    monkeypatch.setattr(ray, "nodes_in_memory", lambda: 40)
    for fitting, nodes, wanted in [
        (3, None, (6, 1, 0.333)),
        (9, None, (8, 1, 0.249)),
        (3, 4, (4, 2, 0.499)),
        (3, 40, (40, 1, 0.333)),
    ]:
        monkeypatch.setattr(ray, "nodes_per_gpu", lambda _, fitting=fitting: fitting)
        resources = ray.federation_config(network, nodes).split()[-3:]
        assert tuple(float(word.partition("=")[2]) for word in resources) == wanted
    assert ray.federation_config(svm, None).endswith(
        "num-supernodes=8 client-resources-num-cpus=1 client-resources-num-gpus=0.000"
    )
    assert (
        "num-supernodes=2 client-resources-num-gpus=1"
        in idle_gpu_warning(network.settings())[0].text
    )
    assert idle_gpu_warning(svm.settings()) == []
