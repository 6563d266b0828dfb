import numpy as np
import pytest

from clients.protocol.plugins import build
from clients.protocol.run import Plugin
from fedgen_flwr import Algorithm, Round
from fedgen_flwr.algorithms.fedadam import FedAdam
from fedgen_flwr.algorithms.fedavgm import FedAvgM
from fedgen_flwr.config.catalogue import BUILT_IN, reference


def named(name):
    return build(Plugin("strategy", reference("strategy", name)), Algorithm)


def round_of(model, models, weights=None):
    models = np.array(models, float)
    weights = np.full(len(models), 1 / len(models)) if weights is None else np.array(weights)
    sent = {"steps": np.array(3.0), "c": np.zeros(len(model))}  # by fednova and scaffold
    return Round(1, np.array(model, float), weights @ models, weights, models, np.zeros(0), sent)


@pytest.mark.parametrize("name", [*BUILT_IN["strategy"], "tests.plugins:Halfway"])
class TestEveryAlgorithm:
    def test_it_stays_where_all_clients_stay(self, name):
        rule = named(name)
        model, _ = rule.update(rule.init(np.array([1.0, -2.0])), round_of([1, -2], [[1, -2]] * 3))
        assert model.tolist() == [1, -2]

    def test_it_moves_towards_clients_that_agree_and_keeps_all_in_its_state(self, name):
        rule, result = named(name), round_of([0, 0], [[1, -1], [2, -3], [1, -2]])
        state = rule.init(result.model)
        (first, after), (second, _) = rule.update(state, result), rule.update(state, result)
        assert np.sign(first).tolist() == [1, -1]
        np.testing.assert_array_equal(first, second)
        assert all(isinstance(value, np.ndarray) for value in after.values())


def test_fedadam_matches_two_steps_by_hand():
    rule = FedAdam(server_lr=0.1, server_momentum=0.9, server_epsilon=0.1)
    # Δ = 1: m = 0.1, v = 0.99 * 0.01 + 0.01 = 0.0199, step = 0.01 / (0.1410674 + 0.1).
    model, state = rule.update(rule.init(np.zeros(1)), round_of([0], [[0.5], [1.5]]))
    assert model[0] == pytest.approx(0.0414822, abs=1e-7)
    # Δ = -2: m = 0.09 - 0.2, v = 0.019701 + 0.04, step = -0.011 / (0.2443379 + 0.1).
    model, _ = rule.update(state, round_of(model, [model - 2]))
    assert model[0] == pytest.approx(0.0414822 - 0.0319454, abs=1e-7)


def test_fedavgm_accumulates_its_velocity():
    rule = FedAvgM(server_lr=0.5, server_momentum=0.5)
    model, state = rule.update(rule.init(np.zeros(1)), round_of([0], [[4]]))
    assert model == 2
    assert rule.update(state, round_of([2], [[4]]))[0] == 2 + 0.5 * (0.5 * 4 + 2)


def test_the_median_ignores_an_outlier():
    assert named("median").update({}, round_of([0, 0], [[1, 5], [2, 4], [900, -900]]))[
        0
    ].tolist() == [2, 4]
