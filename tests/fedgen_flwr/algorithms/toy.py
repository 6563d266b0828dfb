"""Three examples and every fault, written plainly, on a logistic regression with whole batches.

They share only their random numbers with FedGen.
"""

import numpy as np
from scipy import special

from clients.protocol.seeds import Purpose, stream
from tests import reference
from tests.fedgen_flwr.algorithms.test_methods import dealt

K, ROUNDS, PER_ROUND, EPOCHS, LR, CLASSES = 6, 5, 3, 4, 0.1, 3
KEYS = {
    "model": "logistic", "classes": "0,1,2", "K": K, "n": 20, "partition": "dirichlet",
    "schedule": "epochs", "R": ROUNDS, "per_round": PER_ROUND, "epochs": EPOCHS, "batch_size": 20,
    "lr": LR, "weight_decay": 0, "anneal": 1, "evaluate_every": 0,
}  # fmt: skip
FAULTS = ["none", "dropout", "slow", "flip-labels", "opposite"]
EVERY_FAULT = {"fault": FAULTS, "faulty": 0.5, "absence": 0.6, "pace": 0.5, "boost": 2}


class Toy:
    def __init__(self, results, fault):
        card, learner, x, y, rows_of = dealt(results)
        rows = [rows_of(name, 20).train for name in card.trained_on[0].clients]
        self.rows = [(x[own].reshape(20, -1), y[own]) for own in rows]
        self.first = learner.initial(stream(0, Purpose.START)).astype(float)
        self.faults = dict.fromkeys(stream(0, Purpose.FAULTY).permutation(K)[:3], fault)

    def present(self, clients, round_):
        away = stream(0, Purpose.ABSENCE, round=round_).random(K) < 0.6
        return sorted(c for c in clients if not (away[c] and self.faults.get(c) == "dropout"))

    def _labelled(self, client):
        x, y = self.rows[client]
        return x, CLASSES - 1 - y if self.faults.get(client) == "flip-labels" else y

    def loss(self, client, model):
        x, y = self._labelled(client)
        scores = x @ model[:-CLASSES].reshape(CLASSES, -1).T + model[-CLASSES:]
        return -special.log_softmax(scores, axis=1)[range(len(y)), y].mean()

    def train(self, client, start):
        model, fault = start, self.faults.get(client)
        for _ in range(EPOCHS // 2 if fault == "slow" else EPOCHS):
            model = model - LR * reference.softmax_gradient(model, *self._labelled(client), CLASSES)
        return start - 2 * (model - start) if fault == "opposite" else model

    def drawn(self):
        """Yield each round's clients that are drawn at random and present."""
        rng = stream(0, Purpose.SCHEDULE)
        for round_ in range(1, ROUNDS + 1):
            if clients := self.present(np.argsort(rng.random(K))[:PER_ROUND], round_):
                yield clients


def fedavg(toy):
    model = toy.first
    for clients in toy.drawn():
        model = np.mean([toy.train(client, model) for client in clients], axis=0)
    return model


def power_of_choice(toy):
    model, last_loss = toy.first, dict.fromkeys(range(K), np.inf)
    for round_ in range(1, ROUNDS + 1):
        polled = stream(0, Purpose.SELECTION, round=round_).choice(K, 6, False, np.ones(K) / K)
        worst = sorted(polled, key=lambda client: -last_loss[client])[:PER_ROUND]
        if clients := toy.present(worst, round_):
            last_loss |= {client: toy.loss(client, model) for client in clients}
            model = np.mean([toy.train(client, model) for client in clients], axis=0)
    return model


def ifca(toy):
    models = list(np.random.default_rng(0).normal(toy.first, 0.01, (2, len(toy.first))))
    for clients in toy.drawn():
        trained = [[], []]
        for client in clients:
            best = int(toy.loss(client, models[1]) < toy.loss(client, models[0]))
            trained[best].append(toy.train(client, models[best]))
        models = [
            np.mean(own, axis=0) if own else old for own, old in zip(trained, models, strict=True)
        ]
    return models[len(trained[1]) > len(trained[0])]


def fedbuff(toy):
    model, now, working = toy.first, 0.0, {}
    for round_ in range(1, ROUNDS + 1):
        idle = [client for client in range(K) if client not in working]
        rng = stream(0, Purpose.SELECTION, round=round_)
        clients = toy.present(rng.choice(idle, PER_ROUND - len(working), replace=False), round_)
        if not clients:
            continue
        durations = np.abs(stream(0, Purpose.SERVER, round=round_).normal(size=len(clients)))
        for client, duration in zip(clients, durations, strict=True):
            working[client] = now + duration, round_, toy.train(client, model) - model
        arrivals = [working.pop(c) for c in sorted(working, key=lambda c: working[c][0])[:2]]
        steps = [step / np.sqrt(1 + round_ - began) for _, began, step in arrivals]
        model, now = model + np.mean(steps, axis=0), arrivals[-1][0]
    return model


PLAIN = {
    "fedavg": fedavg,
    "examples.power_of_choice:PowerOfChoice": power_of_choice,
    "examples.ifca:IFCA": ifca,
    "examples.fedbuff:FedBuff": fedbuff,
}
STUDY = KEYS | EVERY_FAULT | {"strategy": list(PLAIN)}


def assert_all_equal_their_plain_versions(results):
    assert len(results.runs) == len(PLAIN) * len(FAULTS)
    seen = set()
    for row in results.runs.itertuples():
        expected = PLAIN[row.strategy](Toy(results, row.fault))
        found = results.model(row.run).parameters
        np.testing.assert_allclose(
            found, expected, atol=2e-5, err_msg=f"{row.strategy} {row.fault}"
        )
        seen.add(expected.round(3).tobytes())
    assert len(seen) == len(results.runs)  # so each method and each fault has made a difference
