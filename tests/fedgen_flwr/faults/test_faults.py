"""Faulty clients. `algorithms/toy.py` compares each fault with a plain version."""

import numpy as np
import pytest

from fedgen_flwr import Algorithm, Fault, InputError, Update
from tests.support import HOSPITALS, models, on_grid, patients, run, site_grid

TINY = {"K": 5, "n": 24, "R": 4, "features": 0}
JOBS = []


class Watching(Algorithm):
    def finish(self, job, trained):
        JOBS.append(job)
        return Update(trained)


@pytest.mark.parametrize("keys", [{}, {"passes": 2}, {"per_round": 3}])
def test_after_a_dropout_no_row_is_skipped_and_only_trained_rows_count(keys):
    JOBS.clear()
    results = run(**TINY, **keys, strategy=Watching, fault="dropout", faulty=0.6, absence=0.6)
    assert results.clients["rounds_trained"].nunique() > 1
    for client in results.clients.itertuples():
        rows = [row.tobytes() for job in JOBS if job.client == client.client for row in job.shard.x]
        assert len(set(rows)) == client.train_rows == min(len(rows), 24)


@pytest.mark.parametrize("keys", [{"epochs": 1}, {"epochs": 8}, {"schedule": "steps", "steps": 32}])
def test_a_slow_client_takes_fewer_steps_and_still_reaches_every_row(keys):
    JOBS.clear()
    run(**TINY | {"n": 64}, **keys, batch_size=2, strategy=Watching, fault="slow", faulty=1)
    for job in JOBS:
        assert len(job.steps) == job.step_count == 2 * keys.get("epochs", 1)
        assert set(np.concatenate(job.steps)) == set(range(len(job.shard.y)))


def test_a_slow_clients_batches_grow_no_more_than_its_rows_need():
    JOBS.clear()
    run(
        **TINY, schedule="steps", steps=400, batch_size=2, strategy=Watching, fault="slow", faulty=1
    )
    assert {(job.step_count, max(map(len, job.steps))) for job in JOBS} == {(25, 2)}


def test_flipped_numbers_keep_their_mean():
    x = np.random.default_rng(0).normal(size=(400, 2, 1))
    keys = {"dataset": (x, 5 + x[:, 0, 0]), "model": "linear", "K": 2, "R": 2, "epochs": 30}
    risk = run(**keys, fault="flip-labels", faulty=1).runs["population_risk"][0]
    assert risk == pytest.approx(4, rel=0.35)


def test_where_all_are_sound_their_interval_is_the_populations():
    keys = HOSPITALS | {"dataset": patients().assign(day=range(420)), "time_column": "day"}
    means = run(**keys, features=0, R=2, fault="slow", faulty=0, trials=4).means().iloc[0]
    for end in ("", "_low", "_high"):
        assert means[f"sound_risk{end}"] == pytest.approx(means[f"population_risk{end}"])


def test_scored_rows_keep_their_true_labels():
    sound, flipped = run(**TINY, fault="flip-labels", faulty=[0, 1]).runs.to_dict("records")
    for figure in ("empirical_risk", "population_risk"):
        assert flipped[figure] == pytest.approx(1 - sound[figure])


def test_the_faulty_clients_are_nested_and_the_same_under_every_fault():
    clients = run(**TINY, fault="slow,opposite", faulty=[0.2, 0.6], trials=3).clients
    faulty = (
        clients.query("is_faulty == 1").groupby(["trial", "faulty", "fault"])["client"].agg(set)
    )
    for trial in range(3):
        assert (
            faulty[trial, 0.2, "slow"]
            == faulty[trial, 0.2, "opposite"]
            < faulty[trial, 0.6, "slow"]
        )
    assert list(faulty[0].map(len)) == [1, 1, 3, 3]
    assert len({frozenset(own) for own in faulty[:, 0.6, "slow"]}) > 1


def test_the_sound_clients_error_is_their_weighted_mean_and_baselines_have_no_fault():
    keys = HOSPITALS | {"dataset": patients((200, 120, 90, 80)), "features": 0, "unseen": 1}
    results, plain = run(**keys, fault="opposite", faulty=0.4, trials=2), run(**keys, trials=2)
    row = results.runs.iloc[0]
    sound = results.clients.query("run == 0 and role == 'participant' and is_faulty == 0")
    assert len(sound) == 2
    assert row["sound_risk"] == pytest.approx(
        np.average(sound["risk"], weights=sound["train_rows"])
    )
    assert row["sound_participation_gap"] == pytest.approx(row["unseen_risk"] - row["sound_risk"])
    means = results.means().iloc[0]
    assert means["sound_risk_low"] < means["sound_risk"] < means["sound_risk_high"]
    assert list(results.baselines["risk"]) == list(plain.baselines["risk"])


def test_the_saved_model_has_the_first_fault_and_only_held_out_certificates():
    results = run(**TINY, fault="opposite", faulty=[0.6, 0], boost=[3, 0.1], update_noise=0.01)
    assert results.runs["population_risk"].idxmin() != 0
    assert results.headline()["model"]["run"] == 0
    assert "all 5 clients, of which 3 misbehaved" in results.headline()["guarantee"][0]
    names = results.certificates.groupby("faulty")["name"].agg(set)
    assert names[0.6] == {"holdout"} < names[0]


def test_under_secure_sums_an_attack_gives_the_same_model():
    keys = TINY | {"fault": "opposite", "faulty": 0.4}
    np.testing.assert_allclose(
        models(run(**keys, secure_sums=True)), models(run(**keys)), atol=1e-6
    )


class Misspelt(Fault):
    def tampre(self, job, step):
        return -step


class Harmless(Fault):
    pass


class MisspeltTrait(Algorithm):
    need_sent = True


class Percent(Fault):
    def chance_of_absence(self, draw):
        return 80


class FirstTwo(Fault):
    def choose(self, draw):
        return [0, 1]

    def chance_of_absence(self, draw):
        return np.arange(len(draw.names)) == draw.number % 2


def test_a_fault_chooses_its_clients_and_when_each_is_absent():
    clients = run(**TINY | {"R": 3}, fault=FirstTwo, faulty=0.4).clients
    assert list(clients["rounds_trained"]) == [2, 1, 3, 3, 3]


def test_the_finding_names_the_method_that_suffers_most():
    results = run(
        **TINY, fault="opposite", boost=9, faulty=[0, 0.2], strategy="median,fedavg", trials=2
    )
    assert "changes most at strategy=fedavg" in results.headline()["finding"]


class Truncating(Fault):
    def tamper(self, job, step):
        return step[1:]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"faulty": 0.4}, "it needs a fault"),
        ({"fault": "slow", "absence": 0.1}, "needs fault=dropout"),
        ({"fault": "dropuot"}, "Did you mean 'dropout'"),
        ({"fault": "slow", "faulty": 0.1}, "less than one client"),
        ({"fault": "slow", "epsilon": 1}, "epsilon does not go with fault"),
        ({"fault": "dropout", "secure_sums": True}, "every site in every total"),
        ({"fault": "slow", "held_out": "checkpoint"}, "Set held-out=plan"),
        ({"fault": "opposite", "boost": [1, 2], "tune": "boost"}, "the mildest boost"),
        ({"fault": Misspelt}, "Did you mean 'tamper'"),
        ({"fault": Harmless}, "would do nothing"),
        ({"fault": Percent}, "a number from 0 to 1"),
        ({"fault": FirstTwo}, "returned 2 clients, and the key faulty means 1"),
        ({"strategy": MisspeltTrait}, "Did you mean 'needs_sent'"),
        ({"fault": Truncating}, "`tamper` returns has shape"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**TINY | keys)


def test_real_sites_are_given_no_fault(tmp_path):
    keys = {"sites": "north,south,west", "label-column": "ill", "fault": "slow", "faulty": 0.5}
    with pytest.raises(InputError, match="fault is for simulations"):
        on_grid(site_grid(patients(), tmp_path), **keys)
