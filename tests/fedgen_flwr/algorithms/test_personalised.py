"""Personalised and compressed methods, against plain PyTorch versions of their papers."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from clients.learners.encoders import Standardise
from clients.learners.registry import make_learner
from experiments.benchmarks.tables import trials_of
from fedgen_flwr import Algorithm, InputError, Update
from tests.fedgen_flwr.study.test_resume import interrupt_after
from tests.support import HOSPITALS, models, patients, run

LR, ROUNDS, STEPS = 0.3, 3, 2
KEYS = HOSPITALS | {"model": f"{__name__}:network", "schedule": "epochs", "R": ROUNDS, "n": 60}
KEYS |= {"epochs": STEPS, "batch_size": 60, "lr": LR, "nodes": 1, "metrics": ""}
METHODS = {
    "fedper": {"strategy": "fedper"},
    "fedbn": {"strategy": "fedbn"},
    "ditto": {"strategy": "ditto", "pull": 0.5},
    "moon": {"strategy": "examples.moon:Moon", "local": "examples.moon:Contrast"},
    "top-k": {"strategy": "examples.top_k:TopK", "share": 0.2},
}


def network(task):
    layers = nn.Linear(task.inputs, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 1)
    return nn.Sequential(*layers, nn.ConstantPad1d((1, 0), 0))  # two outputs would tie in top-k


def study(**keys):
    return run(dataset=patients(), **KEYS | keys)


def descend(module, x, y, further):
    optimizer = torch.optim.SGD(module.train().parameters(), LR)
    for _ in range(STEPS):
        optimizer.zero_grad()
        outputs = module[3:](hidden := module[:3](x))
        (functional.cross_entropy(outputs, y) + further(hidden)).backward()
        optimizer.step()


def flat(module):
    return nn.utils.parameters_to_vector(module.parameters())


def contrast(hidden, x, *others):
    alike = [functional.cosine_similarity(hidden, copy.deepcopy(o)[:3](x).detach()) for o in others]
    near, far = (torch.exp(one / 0.5) for one in alike)
    return -torch.log(near / (near + far)).mean()


def plain(method, server, clients):
    """Return the global model, and each client's own."""
    kept = {"fedper": "3.", "fedbn": "1."}.get(method, "none")
    own, rest = [copy.deepcopy(server) for _ in clients], [0.0] * len(clients)
    for _ in range(ROUNDS):
        shared, sent = {k: v for k, v in server.state_dict().items() if k[:2] != kept}, []
        for at, (x, y) in enumerate(clients):
            (local := copy.deepcopy(own[at])).load_state_dict(shared, strict=False)
            if method == "moon":
                descend(local, x, y, lambda z, x=x, at=at: contrast(z, x, server, own[at]))
            else:
                descend(local, x, y, lambda _: 0)
            if method == "top-k":
                update = (flat(local) - flat(server)).detach() + rest[at]
                large = update * (
                    update.abs() >= update.abs().topk(round(0.2 * len(update)))[0][-1]
                )
                rest[at] = update - large
                nn.utils.vector_to_parameters(flat(server).detach() + large, local.parameters())
            sent.append(copy.deepcopy(local.state_dict()))
            if method == "ditto":
                w = flat(server).detach()
                descend(
                    own[at], x, y, lambda _, v=own[at], w=w: 0.25 * (flat(v) - w).square().sum()
                )
            else:
                own[at] = local
        shared = {name: sum(state[name] for state in sent) / len(sent) for name in shared}
        server.load_state_dict(shared, strict=False)
    for module in own if method != "ditto" else ():
        module.load_state_dict(shared, strict=False)
    return server, own


@pytest.mark.parametrize("method", METHODS)
def test_a_method_equals_its_plain_version(method):
    results = study(**METHODS[method])
    card, trial = results.card(0), next(trials_of(results))
    learner = make_learner(card.task, card.training)
    first = models(study(lr=1e-30, R=1, strategy="fedbn"))[0]  # which leaves the statistics too
    x, y = torch.tensor(Standardise(trial.scaling)(trial.x)), torch.tensor(trial.y)
    clients = [(x[client.train], y[client.train]) for client in trial.clients]
    server, own = plain(method, learner.module_of(first)[0].train(), clients)
    for name, found in card.layout.named(models(results)[0]).items():
        assert found == pytest.approx(server.state_dict()[name].numpy(), abs=2e-5), name
    if method in ("fedper", "fedbn", "ditto"):
        wrong = [
            m.eval()(x[c.held]).argmax(1) != y[c.held]
            for m, c in zip(own, trial.clients, strict=True)
        ]
        expected = np.mean([one.float().mean() for one in wrong])
        assert results.runs["population_personal_risk"][0] == pytest.approx(expected)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_resumes_to_the_same_figures(method, monkeypatch):
    whole = study(**METHODS[method], per_round=2)
    with monkeypatch.context() as patch:
        interrupt_after(patch, 2)
        with pytest.raises(KeyboardInterrupt):
            study(**METHODS[method], per_round=2, name="cut")
    resumed = run(resume="cut", nodes=1)
    assert resumed.rounds.equals(whole.rounds)
    assert (models(resumed) == models(whole)).all()


class Signs(Algorithm):
    def finish(self, job, trained):
        return Update(None, send={"signs": np.sign(trained - job.start).astype(np.int8)})

    def update(self, state, round):
        return round.model + 0.01 * round.means["signs"], state


def test_the_traffic_is_that_of_a_count_by_hand():
    trained, head = 6 * 5 + 2 * 5 + 5 + 1, 5 + 1  # the table has six inputs
    statistics = 4 * (2 * 5 + 1)
    whole = 4 * trained + statistics
    by_hand = {
        "fedavg": 2 * whole,
        "ditto": 2 * whole,
        "fedper": 2 * (whole - 4 * head),
        f"{__name__}:Signs": whole + trained + statistics,
        "examples.top_k:TopK": whole + 8 * 23,
    }
    results = study(strategy=list(by_hand), share=0.5)
    assert results.runs["bytes_sent"].tolist() == [3 * ROUNDS * one for one in by_hand.values()]


def test_a_personalised_method_is_ranked_and_tuned_by_its_clients_own_models():
    keys = {"model": "mlp", "hidden": "30", "partition": "classes", "K": 8, "unseen": 2, "R": 6}
    keys |= {"schedule": "epochs", "strategy": "fedavg,fedper", "trials": 2, "nodes": 1}
    results = run(**keys, lr=[1e-4, 0.1], tune="lr")
    table, own = results.methods().set_index("strategy"), results.runs.query("strategy == 'fedper'")
    assert table["population_risk"]["fedper"] == pytest.approx(
        own["population_personal_risk"].mean()
    )
    assert table["unseen_risk"]["fedper"] == pytest.approx(own["unseen_personal_risk"].mean())
    assert table["global_risk"]["fedper"] > 0.3 > table["population_risk"]["fedper"]
    assert table["population_risk_difference"]["fedper"] < 0
    assert own["validation_risk"].max() < 0.2
    assert "clients' own" in results.headline()["finding"]
    assert "has untrained" in study(strategy="fedper").headline()["warnings"][-1]


class Stuck(Algorithm):
    def update(self, state, round):
        return round.model, state


def test_a_method_that_failed_does_not_set_the_target():
    table = run(model="logistic", schedule="epochs", strategy=["fedavg", Stuck]).methods()
    assert table["target"][0] == table["population_risk"][0] < 0.2


@dataclass
class Forgetful(Algorithm):
    alpha: float = 1.0

    def personalise(self, job, train):
        job.state["mine"] = train(job)
        return job.state["mine"]


def test_what_would_be_dropped_silently_gets_a_warning():
    warnings = " ".join(run(model="logistic", R=1, strategy=Forgetful).summary["warnings"])
    assert "writes to job.state is not kept" in warnings
    assert "the field 'alpha' of" in warnings


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"strategy": "fedper"}, "needs a network that trains more"),
        ({"strategy": "fedbn", "model": "mlp"}, "with batch normalisation"),
        ({"strategy": "fedper", "model": "mlp", "secure_sums": True}, "secure sums give only"),
        ({"strategy": "ditto", "epsilon": 1}, "outside the noisy steps"),
    ],
)
def test_what_a_method_cannot_do_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**keys)
