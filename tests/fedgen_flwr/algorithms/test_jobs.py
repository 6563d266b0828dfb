"""What a hook sets on a job takes effect or is refused, and a silent client is in no mean."""

from dataclasses import replace

import numpy as np
import pytest

from fedgen_flwr import Algorithm, InputError, Shard, Update
from fedgen_flwr.algorithms.median import Median
from tests.support import HOSPITALS, models, patients, run

LINEAR = {"model": "logistic", "K": 4, "n": 40, "R": 1, "epochs": 3, "batch_size": 40}
CHANGES = {}


class HalfSilent(Algorithm):
    """Clients 0 and 2 move every parameter by 1 and by 3. The others send no model."""

    def finish(self, job, trained):
        number = int(job.client[-1])
        return Update(None if number % 2 else job.start + 1 + number)


class HalfSilentMedian(HalfSilent, Median):
    pass


class AllSilent(Algorithm):
    def finish(self, job, trained):
        return Update(None)


class SilentLast(Algorithm):
    in_turn = True

    def finish(self, job, trained):
        return Update(None if job.client.endswith("3") else trained)


@pytest.mark.parametrize(
    ("strategy", "keys", "step"),
    [
        (HalfSilent, {}, 2),
        (HalfSilent, {"secure_sums": True}, 2),
        (HalfSilentMedian, {}, 2),
        (AllSilent, {"update_noise": 0.1}, 0),
    ],
)
def test_a_client_that_sends_no_model_is_not_in_the_mean(strategy, keys, step):
    found = models(run(**LINEAR, strategy=strategy, init="zeros", **keys))
    np.testing.assert_allclose(found, step, atol=1e-6)


def test_in_turn_a_silent_client_passes_on_what_it_got():
    silent = models(run(**LINEAR, strategy=SilentLast))
    np.testing.assert_allclose(
        silent, models(run(**LINEAR | {"K": 3}, strategy="relay")), atol=1e-6
    )


class Setting(Algorithm):
    def prepare(self, job):
        for name, value in CHANGES.items():
            setattr(job, name, value(job) if callable(value) else value)


@pytest.fixture
def changes():
    yield CHANGES
    CHANGES.clear()


@pytest.mark.parametrize("model", ["svm", "logistic", "mlp"])
@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.usefixtures("smooth_networks")
def test_step_count_is_the_number_of_steps(model, steps, changes):
    changes["step_count"] = steps
    keys = LINEAR | {"model": model, "nodes": 1}
    results, plain = run(**keys, strategy=Setting), run(**keys | {"epochs": steps})
    np.testing.assert_allclose(models(results), models(plain), atol=1e-5)
    assert results.runs["local_steps"][0] == steps


def test_local_steps_follow_a_jobs_own_batches_and_rows(changes):
    keys = LINEAR | {"batch_size": 10, "R": 2, "strategy": Setting}
    changes["steps"] = [np.arange(3)] * 7
    assert run(**keys).runs["local_steps"][0] == 2 * 7
    changes.clear()
    changes["shard"] = lambda job: Shard(job.shard.x[:10], job.shard.y[:10])
    assert run(**keys).runs["local_steps"][0] == 2 * 3


class TrainsAgain(Algorithm):
    def finish(self, job, trained):
        return Update(job.train(replace(job, step_count=2)))


def test_further_jobs_follow_their_changes_and_are_counted():
    results = run(**LINEAR, strategy=TrainsAgain)
    np.testing.assert_allclose(models(results), models(run(**LINEAR | {"epochs": 2})), atol=1e-5)
    assert results.runs["local_steps"][0] == 3 + 2


def test_local_steps_count_the_rows_of_groups():
    table = patients().assign(patient_id=lambda rows: rows.index // 4)
    results = run(dataset=table, **HOSPITALS, features=0, R=1, epochs=1, baselines=False)
    assert results.runs["local_steps"][0] == 4 * results.clients["train_rows"][0]


@pytest.mark.parametrize(
    ("name", "value"),
    [("momentum", 0.9), ("class_weights", (1, 2)), ("round", 7), ("step_count", 0)],
)
def test_a_change_that_would_have_no_effect_is_refused(name, value, changes):
    changes[name] = value
    with pytest.raises(InputError, match=f"job.{name}"):
        run(**LINEAR, strategy=Setting)


class Misspelt(Algorithm):
    def aggregate(self, state, round):
        return round.model, state


class WithHelper(Misspelt):
    def update(self, state, round):
        return self.aggregate(state, round)


@pytest.mark.parametrize("key", ["strategy", "personalise"])
def test_an_algorithm_whose_methods_are_never_called_is_refused(key):
    with pytest.raises(InputError, match=r"aggregate.*finish, init, personalise, prepare, select"):
        run(**LINEAR, **{key: Misspelt})
    assert not models(run(**LINEAR, strategy=WithHelper, init="zeros")).any()


class NearMiss(WithHelper):
    def personalize(self, job, train):
        return train(job)


def test_a_hook_misspelt_beside_a_real_one_is_refused():
    with pytest.raises(InputError, match=r"personalize.*Did you mean 'personalise'"):
        run(**LINEAR, strategy=NearMiss)
