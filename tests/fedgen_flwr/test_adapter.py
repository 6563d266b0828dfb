"""Flower's strategies as algorithms."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, MetricRecord
from flwr.server import strategy as older
from flwr.serverapp import strategy as flower
from scipy import stats

import fedgen_flwr
from fedgen_flwr import Algorithm, InputError
from tests.fedgen_flwr.study.test_resume import interrupt_after
from tests.support import HOSPITALS, models, patients, run

TINY = {"K": 7, "n": 20, "R": 4, "features": 0, "fault": "opposite", "faulty": 0.3}
MODULE = "flwr.serverapp.strategy"


class Krum(Algorithm):
    needs_models = True

    def update(self, state, round):
        distances = ((round.models[:, None] - round.models) ** 2).sum(axis=2)
        scores = np.sort(distances)[:, 1 : 7 - 2 - 1].sum(axis=1)
        return round.models[np.argsort(scores)[:3]].mean(axis=0), state


class Trimmed(Algorithm):
    needs_models = True

    def update(self, state, round):
        return stats.trim_mean(round.models, 0.3), state


@pytest.mark.parametrize(
    ("ours", "name", "keys"),
    [
        ("median", "FedMedian", {}),
        ("fedavgm", "FedAvgM", {"server_momentum": 0.5}),
        (Trimmed, "FedTrimmedAvg", {"beta": 0.3}),
        (Krum, "MultiKrum", {"num_malicious_nodes": 2, "num_nodes_to_select": 3}),
    ],
)
def test_flowers_strategy_equals_a_plain_one_in_every_trial(ours, name, keys):
    found = models(run(**TINY, **keys, strategy=[ours, f"{MODULE}:{name}"], trials=2))
    np.testing.assert_allclose(found[::2], found[1::2], atol=1e-6)


def test_clients_have_their_weights_and_a_network_its_names():
    class Watching(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            arrays, _ = super().aggregate_train(server_round, replies)
            assert all(name.endswith(("weight", "bias")) for name in arrays)
            return arrays, MetricRecord({"tensors": len(arrays)})

    keys = HOSPITALS | {"dataset": patients((200, 90, 60)), "model": "mlp", "hidden": "4", "R": 2}
    results = run(**keys, epochs=1, baselines=False, strategy=["fedavg", Watching()])
    np.testing.assert_allclose(*models(results), atol=1e-6)
    assert results.runs["strategy_tensors"][1] == 4


def test_a_strategy_with_a_state_and_noise_resumes_to_the_same_model(monkeypatch):
    noisy = flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAdam(), 0.1, 1.0, 7)
    keys = TINY | {"strategy": ["fedavg", noisy], "fault": "none", "faulty": 0.2, "nodes": 1}
    whole = run(**keys)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 6)
        with pytest.raises(KeyboardInterrupt):
            run(**keys)
    np.testing.assert_array_equal(models(fedgen_flwr.resume(progress=False)), models(whole))
    assert set(whole.certificates.query("run == 1")["name"]) == {"holdout"}
    assert noisy.strategy.current_arrays is None


def test_a_strategy_that_never_aggregates_is_not_ranked():
    results = run(**TINY, strategy=["fedavg", flower.Bulyan(num_malicious_nodes=2)])
    assert list(results.runs["status"]) == ["finished", "diverged"]
    assert "skipped every round" in results.headline()["cautions"][0]


class WithSettings(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        return super().configure_train(server_round, arrays, ConfigRecord({"lr": 1}), grid)


class ReadingSettings(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] *= 0.5


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (f"{MODULE}:FedProx", "FedProx needs its own ClientApp"),
        (f"{MODULE}:QFedAvg", "QFedAvg needs its own ClientApp"),
        (f"{MODULE}:FedXgbBagging", "Use model=trees"),
        (
            flower.DifferentialPrivacyServerSideFixedClipping(
                flower.FedProx(proximal_mu=1), 1, 1, 7
            ),
            "FedProx needs its own ClientApp",
        ),
        (flower.FedAvg(fraction_train=0.5), "set the key per-round"),
        (flower.FedAvg(min_available_nodes=8), "would wait for ever"),
        (WithSettings, "as it sends lr"),
        (ReadingSettings, "empty config"),
        (older.FedAvg(), "older API"),
        (older.Krum, "older API"),
    ],
)
def test_a_strategy_that_would_not_do_what_it_does_under_flower_is_refused(strategy, message):
    with pytest.raises(InputError, match=message):
        run(**TINY, strategy=strategy)
