"""What a user's algorithm, learner or metric gets from the core: keys, traits and hooks."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn import metrics

import fedgen_flwr
from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from examples.balanced import BalancedError
from examples.finetune import FineTune
from examples.own_app.own_app import Logistic
from examples.scaffold import Scaffold
from fedgen_flwr import Algorithm, InputError, Update
from fedgen_flwr.config.catalogue import BUILT_IN
from tests import plugins
from tests.support import HOSPITALS, ROOT, command, models, patients, run, small

NOISY = {"update_noise": 0.05, "clip": 1}
BINARY = {"classes": "1,6", "n": 20, "R": 2}


@dataclass
class Pull(Algorithm):
    strength: float = 0.1
    lr: float = 7.0

    def prepare(self, job):
        assert self.lr == 7  # the built-in key of that name does not fill it
        job.proximal = self.strength


@pytest.mark.slow
def test_an_own_key_sweeps_for_its_plugin_alone_and_is_paired_with_the_others():
    results = small(strategy=["fedavg", Pull], strength=[0, 1], R=[1, 3], trials=3, report=True)
    first = results.runs.query("trial == 0 and R == 3")
    assert first["strength"].fillna(-1).tolist() == [-1, 0, 1]
    plain, weak, strong = (results.model(number).parameters for number in first["run"])
    np.testing.assert_allclose(weak, plain, atol=1e-6)
    np.testing.assert_allclose(strong, models(small(proximal=1))[0], atol=1e-6)

    paired = results.differences("strategy", "population_risk").set_index(["R", "strength"])
    risks = (
        results.runs.fillna({"strength": -1}).groupby(["R", "strength"])["population_risk"].mean()
    )
    assert len(paired) == 4
    assert paired["mean"][3, 1] == pytest.approx(risks[3, 1] - risks[3, -1])
    assert len(results.differences("strength", "population_risk")) == 2
    assert len(results.means()) == 6
    assert len(results.advise()) == 3
    assert "strength" in (results.path / "runs.csv").read_text().partition("\n")[0]
    np.testing.assert_array_equal(models(run(results.path / "config.toml")), models(results))
    assert len(fedgen_flwr.resume(results, trials=4, progress=False).runs) == 24


def test_results_open_without_the_plugin_that_made_them(monkeypatch):
    small(strategy=Pull, strength=[0.5, 1])
    monkeypatch.delitem(globals(), "Pull")
    assert command("report").code == command("show").code == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": Pull, "strenght": 1}, "Did you mean 'strength'"),
        ({"strategy": Pull, "strength": "much"}, "strength='much' is not allowed. Give a number"),
        ({"strength": 1}, "There is no key 'strength'"),
        ({"strategy": Pull, "server_lr": 2}, "needs strategy=fedadam or fedavgm"),
        ({"model": Logistic, "momentum": 0.5}, "momentum=0.5 would have no effect"),
        ({"model": Logistic, "local": "nosuch:thing"}, "importing 'nosuch' failed"),
        ({"model": Logistic, "strategy": Scaffold}, "sets job.gradient_offset"),
        ({"model": Logistic, "strategy": Pull}, "sets job.proximal"),
        ({"metrics": "mae"}, "is for a regression"),
    ],
)
def test_what_nothing_in_force_honours_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**BINARY, **keys)


class Retrained(Logistic):
    def train(self, jobs):
        return super().train(jobs)


def test_a_subclass_that_overrides_a_hook_loses_its_traits_and_is_warned_of():
    results = run(**BINARY, model=Retrained, proximal=0.1, radius=1)
    (warning,) = results.summary["warnings"]
    assert "may be ignoring proximal, radius" in warning
    assert run(**BINARY, model=Retrained).summary["warnings"] == []


@dataclass
class Shifted(Logistic):
    task: fedgen_flwr.Task
    training: fedgen_flwr.Training
    shift: float = 0.0

    def __post_init__(self):
        self.layout = fedgen_flwr.Layout(self.task.inputs)

    def score(self, models, x, y):
        return super().score(models, x, y) | {"shifted": np.tile(y + self.shift, (len(models), 1))}


def test_a_learners_own_key_and_extra_loss_reach_the_means_and_the_report():
    results = run(**BINARY, model=["svm", Shifted], shift=[0, 10], features=0, trials=2)
    svm, low, high = results.means()["population_shifted"]
    assert np.isnan(svm)
    assert high - low == pytest.approx(10)
    for text in (results.report().read_text("utf-8"), command("show").out):
        assert re.search(rf"shifted\b.*{int(high)}\.\d", text)


class Copy(Algorithm):
    pass


class Undeclared(fedgen_flwr.Algorithm):
    def update(self, state, round):
        return round.mean, state


class Declared(Undeclared):
    memoryless = True


def test_certificates_follow_traits_and_not_names():
    expected = small(**NOISY).certificates
    for strategy in (Copy, Declared):
        found = small(strategy=strategy, **NOISY).certificates
        assert list(found["name"]) == list(expected["name"])
        np.testing.assert_allclose(found["value"], expected["value"], rtol=1e-12)
    assert (
        "does not declare `memoryless" in small(strategy=Undeclared, **NOISY).withheld["reason"][0]
    )
    bypassing = small(strategy=Scaffold, **NOISY)
    assert "pass by the noise" in bypassing.withheld["reason"][0]
    assert "pac-bayes-trajectory" not in set(bypassing.certificates["name"])


class Counting(Algorithm):
    """Puts the mean number of rows in a job, and of a client's visits, into the model."""

    trains, all_rows = False, True

    def finish(self, job, trained):
        visits = job.state.get("visits", 0) + 1
        sent = {"rows": len(job.shard.y), "visits": visits}
        return Update(trained, send=sent, state={"visits": visits})

    def update(self, state, round):
        return np.resize([round.means["rows"], round.means["visits"], round.share], 64), state


def test_an_algorithm_can_take_all_rows_in_every_round_without_training():
    results = run(strategy=Counting, features=0, K=4, n=5, R=12, per_round=2)
    assert models(results)[0, :3].tolist() == [5, 6, 0.5]
    assert results.runs[["train_rows", "bytes_sent"]].iloc[0].tolist() == [20, 24 * (64 + 2) * 4]


def test_clients_states_count_towards_the_memory():
    def stacks(strategy):
        results = small(strategy=strategy, K=20, R=1, trials=6, memory=0.006)
        return len(list(results.path.glob("parts/*.safetensors")))

    assert stacks("fedavg") == 1 < stacks(Scaffold)


def weighted_rows(results, group):
    """Return a group's rows of the table, and each row's weight in the risk."""
    card, parts = results.model().card, []
    rows_of = deal_rows(
        Pool(sources.load(card.data), card.data.classes), card.trained_on[0].deal, 0
    )
    for client in results.clients.itertuples():
        if (client.role == "unseen") == (group == "unseen"):
            parts.append(rows_of(client.client, client.train_rows)[group != "empirical"])
    return np.concatenate(parts), np.concatenate([np.full(len(p), 1 / len(p)) for p in parts])


@pytest.mark.parametrize("group", ["empirical", "population", "unseen"])
def test_metrics_equal_scikit_learns_with_the_weights_of_the_risk(group):
    table = patients((300, 80, 120, 60))
    keys = {"dataset": table, **HOSPITALS, "unseen": 2, "R": 2, "baselines": False}
    keys["weights"] = "uniform"
    results = run(**keys, metrics=["auc", BalancedError], features=0)
    index, weights = weighted_rows(results, group)
    rows, model, found = table.iloc[index], results.estimator(), results.means().iloc[0]
    auc = metrics.roc_auc_score(rows["ill"], model.decision_function(rows), sample_weight=weights)
    right = metrics.balanced_accuracy_score(rows["ill"], model.predict(rows), sample_weight=weights)
    assert found[f"{group}_auc"] == pytest.approx(auc, abs=0.002)
    assert found[f"{group}_balancederror"] == pytest.approx(1 - right)

    results = run(**keys | {"label_column": "age"}, model="linear", metrics="mae")
    errors = np.abs(results.estimator().predict(rows) - rows["age"])
    assert results.runs[f"{group}_mae"][0] == pytest.approx(np.average(errors, weights=weights))


def test_fine_tuning_helps_one_sided_clients_and_leaves_the_global_model_alone():
    keys = {"partition": "dirichlet", "alpha": 0.1, "classes": "all", "unseen": 2, "trials": 3}
    plain, tuned = small(**keys), small(**keys, strategy=FineTune)
    np.testing.assert_allclose(models(tuned), models(plain), atol=1e-6)
    assert tuned.runs["population_risk"].tolist() == pytest.approx(plain.runs["population_risk"])
    means = tuned.means().iloc[0]
    assert means["personalisation_gain"] > 0.05
    assert means["unseen_personal_risk"] < means["unseen_risk"] / 2


def test_no_row_that_a_client_fine_tunes_on_is_scored_as_new():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(4000, 200)), rng.integers(2, size=4000)  # labels it can only memorise
    row = run(
        dataset=data, strategy=FineTune, n=40, R=1, unseen=8, features=0, epochs=50
    ).runs.iloc[0]
    assert row["empirical_personal_risk"] < 0.02
    assert min(row["population_personal_risk"], row["unseen_personal_risk"]) > 0.42


def test_a_network_fine_tunes_too():
    results = run(**BINARY, model=plugins.perceptron, strategy=FineTune, tuning_rate=[0, 5])
    still, tuned = results.runs["personalisation_gain"]
    assert still == 0 < tuned


def test_the_core_names_no_built_in_algorithm_metric_or_certificate():
    names = [*BUILT_IN["strategy"], *BUILT_IN["metrics"], "least.squares", "holdout", "pac.bayes"]
    names.remove("relay")  # which is also the word for clients that train in turn
    for path in [*(ROOT / "strategies").glob("*.py"), ROOT / "clients/round.py"]:
        assert not re.findall(rf"\b({'|'.join(names)})\b", path.read_text("utf-8"), re.I), path
