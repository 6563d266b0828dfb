"""The built-in methods against plain versions from their papers, and their table."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LogisticRegression

from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.learners.hinge import shuffled_epochs
from clients.learners.registry import encoder_of, make_learner
from clients.protocol.plugins import build
from clients.protocol.run import Plugin, Run
from clients.protocol.seeds import Purpose, batch_seed, stream
from fedgen_flwr import Algorithm, InputError, Job, Round, Shard
from fedgen_flwr.algorithms.bfgs import BFGS
from fedgen_flwr.config.catalogue import reference as built_in
from strategies.schedule import Plan
from tests import plugins, reference
from tests.support import HOSPITALS, command, models, patients, run

METHODS = ["fedprox", "scaffold", "fednova", "fedsam", "fedyogi"]
LR = 0.05


@pytest.mark.parametrize("name", METHODS)
def test_its_hooks_equal_the_paper_in_double_precision(name):
    rng, weights = np.random.default_rng(0), {"a": 1.0, "b": 2.0, "c": 5.0}
    targets, steps = {c: rng.normal(size=3) for c in weights}, {"a": 2, "b": 7, "c": 4}
    rounds = [{c: range(steps[c]) for c in pair} for pair in ("ab", "bc", "ca", "ab", "c")]

    def gradient(y, client, _):
        return (y - targets[client]) * [1, 2, 3]

    def train(job, client):
        """What a job's fields ask of a learner."""
        y = job.model
        for _ in range(job.step_count):
            g = gradient(y, client, 0)
            g = gradient(y + job.sharpness * g / np.linalg.norm(g), client, 0)
            offset = 0 if job.gradient_offset is None else job.gradient_offset
            y = y - job.lr * (g + offset + job.proximal * (y - job.model))
        return y

    algorithm = build(Plugin("strategy", built_in("strategy", name)), Algorithm)
    model, states = np.ones(3), {}
    state = algorithm.init(model)
    for number, clients in enumerate(rounds, 1):
        updates = []
        for client in clients:
            job = Job(model.copy(), None, 0, 0, lr=LR, step_count=steps[client], start=model)
            job.received, job.state = algorithm.broadcast(state), states.get(client, {})
            algorithm.prepare(job)
            updates.append(algorithm.finish(job, train(job, client)))
            states[client] = updates[-1].state
        own = np.array([weights[client] for client in clients])
        p = own / own.sum()
        means = {key: p @ [u.send[key] for u in updates] for key in updates[0].send}
        mean = model + p @ [update.scale * (update.model - model) for update in updates]
        round_ = Round(number, model, mean, p, None, None, means, own.sum() / 8)
        model, state = algorithm.update(state, round_)
    expected = getattr(reference, name)(np.ones(3), rounds, gradient, weights, LR)
    np.testing.assert_allclose(model, expected, atol=1e-12)
    assert (
        np.abs(expected - reference.fedprox(np.ones(3), rounds, gradient, weights, LR, 0)).max()
        > 1e-4
    )


def dealt(results):
    """Return the first run's card, its learner, all rows as the learner sees them, and whose."""
    card = results.model().card
    pool = Pool(sources.load(card.data), card.data.classes)
    learner, table = make_learner(card.task, card.training), pool.rows(card.schema)
    x = encoder_of(learner, card.task)(table.x).astype(float)
    return card, learner, x, table.y, deal_rows(pool, card.trained_on[0].deal, 0)


def softmax(model, x, y, task):
    return reference.softmax_gradient(model, x, y, task.classes)


def network(model, x, y, task):
    module = plugins.smooth_perceptron(task).double()
    torch.nn.utils.vector_to_parameters(torch.tensor(model), module.parameters())
    x = np.nan_to_num((x - np.array(task.scaling.mean)) / task.scaling.deviation)
    torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y)).backward()
    return torch.cat([parameter.grad.ravel() for parameter in module.parameters()]).numpy()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(
    ("gradient", "keys"),
    [
        (softmax, {"model": "logistic", "anneal": 1}),
        (softmax, {"model": "logistic", "anneal": 1, "label_column": "pain"}),
        (network, {"model": plugins.smooth_perceptron}),
    ],
    ids=["two classes", "three classes", "a network"],
)
@pytest.mark.slow
def test_a_whole_run_of_epochs_equals_the_paper(name, gradient, keys):
    keys = HOSPITALS | keys | {"schedule": "epochs", "R": 5, "per_round": 2, "weights": "size"}
    keys |= {"epochs": 2, "batch_size": 8, "lr": LR, "weight_decay": 0, "baselines": False}
    results = run(dataset=patients((160, 90, 40)), strategy=name, **keys)
    card, learner, x, y, rows_of = dealt(results)
    who, spec = card.trained_on[0], Run(card.task, card.training, card.trained_on[0].deal, rounds=5)
    plan = Plan(spec, None, who.clients, who.rows, 5, all_rows=True, per_round=2, balanced=False)

    def batches(client, n, round_):
        rows, seed = rows_of(client, n).train, batch_seed(spec, client, round_)
        if gradient is softmax:
            order, stops = shuffled_epochs(seed, n, 2, 8)
            return np.split(rows[order], stops[:-1])
        return [rows[batch] for batch in Job(None, Shard(rows, rows), seed, n).batches(2, 8)]

    rounds = []
    for round_ in range(1, 6):
        drawn = zip(who.clients, who.rows, plan.shards_in(round_)[1], strict=True)
        rounds.append({client: batches(client, n, round_) for client, n, at in drawn if at >= 0})
    expected = getattr(reference, name)(
        learner.initial(stream(0, Purpose.START)),
        rounds,
        lambda model, _, rows: gradient(model, x[rows], y[rows], card.task),
        dict(zip(who.clients, who.rows, strict=True)),
        LR,
    )
    np.testing.assert_allclose(models(results)[0], expected, atol=2e-5)
    assert gradient is softmax or results.summary["trainer"] == "fused"


def test_the_step_size_decays_from_round_to_round():
    keys = {"model": "logistic", "K": 1, "n": 30, "batch_size": 30, "weight_decay": 0, "lr": LR}
    results = run(schedule="epochs", R=4, lr_decay=0.5, **keys)
    card, learner, x, y, rows_of = dealt(results)
    rows, model = rows_of(card.trained_on[0].clients[0], 30).train, np.zeros(learner.layout.size)
    for round_ in range(4):
        model = model - LR * 0.5**round_ * softmax(
            model, x[rows].reshape(30, -1), y[rows], card.task
        )
    np.testing.assert_allclose(models(results)[0], model, atol=1e-6)


@pytest.mark.parametrize("min_count", [0, 2])
@pytest.mark.parametrize("label", ["ill", "pain"])
def test_exact_logistic_regression_is_scikit_learns_pooled_fit(label, min_count):
    keys = {"client_column": "site", "label_column": label, "weight_decay": 0.01}
    results = run(dataset=patients((160, 90, 40)), model="logistic", min_count=min_count, **keys)
    card, learner, x, y, rows_of = dealt(results)
    who = card.trained_on[0]
    rows = np.concatenate(
        [rows_of(*pair).train for pair in zip(who.clients, who.rows, strict=True)]
    )
    weights = np.full(len(rows), 1 / len(rows))
    fit = LogisticRegression(C=100, tol=1e-12, solver="newton-cg").fit(x[rows], y[rows], weights)
    scores = learner.predict(models(results), x.astype(np.float32))[0]
    np.testing.assert_allclose(models(results)[0][: fit.coef_.size], fit.coef_.ravel(), atol=1e-5)
    np.testing.assert_allclose(torch.tensor(scores).softmax(1), fit.predict_proba(x), atol=1e-5)


def test_the_cell_rule_raises_r_and_a_fit_that_has_not_settled_says_so(monkeypatch, caplog):
    keys = {"dataset": patients(), **HOSPITALS, "model": "logistic", "min_count": 2, "R": 3}
    run(**keys)
    assert "still moving" not in caplog.text
    with pytest.raises(InputError, match="exact solver sets R to 50"):
        run(**keys | {"R": [1, 5]})
    monkeypatch.setattr(BFGS, "fewest_rounds", 1)
    run(**keys)
    assert "still moving" in caplog.text


def test_fine_tuning_helps_clients_that_differ_also_unseen_ones():
    keys = {"model": "logistic", "partition": "classes", "schedule": "epochs", "R": 2, "unseen": 3}
    row = run(personalise="finetune", **keys).runs.iloc[0]
    assert row["population_personal_risk"] < row["population_risk"] / 2
    assert row["unseen_personal_risk"] < row["unseen_risk"] / 2


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    keys = {"model": "logistic", "partition": "dirichlet-split", "K": 12, "schedule": "epochs"}
    keys |= {"R": 12, "per_round": 4, "trials": 4, "output_dir": tmp_path_factory.mktemp("methods")}
    return run(strategy="fedavg,fedprox,fedyogi", mu=[0.01, 0.1], **keys)


def test_the_differences_between_methods_are_corrected_for_their_number(compared):
    table, runs = compared.methods(), compared.runs
    assert sorted(table["strategy"]) == ["fedavg", "fedprox", "fedprox", "fedyogi"]
    yogi, plain = (
        runs[runs["strategy"] == name]["population_risk"] for name in ("fedyogi", "fedavg")
    )
    interval = stats.ttest_rel(yogi, plain).confidence_interval(1 - 0.05 / (3 * 2))
    row = table[table["strategy"] == "fedyogi"].iloc[0]
    ends = [row[f"population_risk_difference_{end}"] for end in ("low", "high")]
    assert ends == pytest.approx(interval)


def test_the_rounds_to_a_target_are_the_median_of_the_first_that_reach_it(compared):
    table = compared.rounds_to(0.2).set_index("strategy")
    curves = compared.rounds[compared.rounds["strategy"] == "fedavg"].groupby("run")
    firsts = [min(c["round"][c["population_risk"] <= 0.2], default=np.inf) for _, c in curves]
    assert table["rounds"]["fedavg"] == np.median(firsts) < 12
    assert (compared.rounds_to(0)["rounds"] == np.inf).all()


def test_the_worst_tenth_is_the_mean_of_the_two_worst_of_twelve(compared):
    clients = compared.clients.query("run == 0 and train_rows > 0")
    assert len(clients) > 10
    assert compared.runs["worst_tenth_risk"][0] == pytest.approx(clients["risk"].nlargest(2).mean())


@pytest.mark.slow
def test_the_report_has_the_table_and_the_figures_for_a_paper(compared):
    assert command("report", compared.path, "--target", 0.2).code == 0
    assert list(pd.read_csv(compared.path / "methods.csv")["target"]) == [0.2] * 4
    latex = (compared.path / "methods.tex").read_text()
    assert latex.isascii()
    assert latex.count(" \\\\\n") == 5
    assert {"methods.pdf", "classes.pdf"} <= {p.name for p in (compared.path / "figures").iterdir()}


def test_the_screen_has_the_true_number_of_rounds():
    assert "in 20 rounds" in command("run", "R=4", "passes=5", "features=0", "report=false").out


def test_a_sweep_of_algorithms_ends_with_their_ranking_and_not_with_a_model():
    shown = command("run", "strategy=fedavg,fedprox", "features=0", "report=false").out
    assert "Of 2 methods" in shown
    assert [text for text in ("saved model", "Next:", "Errors") if text in shown] == []
    assert "saved model" in command("show").out


def test_the_global_model_has_one_interval_and_an_easy_problem_does_not_set_the_target():
    keys = {"model": "logistic", "solver": "sgd", "label_column": "ill", "K": 3, "R": 3}
    keys |= {"strategy": ["fedavg", "finetune"], "lr": [1e-6, 0.3], "trials": 3}
    table = run(dataset=patients().drop(columns="site"), **keys).methods()

    plain, personal = (table[table["strategy"] == name] for name in keys["strategy"])
    for end in ("", "_low", "_high"):
        assert list(personal[f"global_risk{end}"]) == list(plain[f"population_risk{end}"])
    assert table["target"].iloc[0] >= table.groupby("lr")["population_risk"].min().max()
