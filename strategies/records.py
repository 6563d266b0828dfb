"""What the server writes down about a run in each round."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from clients.protocol.algorithm import Round
from clients.protocol.messages import Assignments, RoundReply, RoundRequest, add_to
from clients.protocol.specs import Array, Arrays
from strategies.schedule import Plan
from strategies.stack import DivergedError, RunProgress, Stack

BYTES_PER_VALUE = 4

Measure: TypeAlias = Callable[[Plan, RunProgress, int], dict[str, float]]
"""Turns a run's latest sums into the figures of a round, or raises `DivergedError`."""


def record_scores(
    stack: Stack, request: RoundRequest, reply: RoundReply, measure: Measure
) -> list[dict[str, float]]:
    """Add a row to the history of each run that was scored, and return those rows."""
    round_, rows = request.round - 1, []
    scores = {name: v for name, v in reply.values.items() if name.startswith(("train/", "held/"))}
    for number in np.flatnonzero(request.scored).tolist():
        plan, run = stack.plans[number], stack.progress.runs[number]
        own = request.assignments.of_run(number)
        run.client_sums = {name: values[own].copy() for name, values in scores.items()}
        run.evidence |= {name: v for name, v in reply.sums[number].items() if name != "noise"}
        run.lost = tuple(n for n in stack.progress.dropped if n in plan.clients + plan.unseen)
        try:
            rows.append(
                {"round": round_, **measure(plan, run, round_), "bytes_sent": run.bytes_sent}
            )
            run.history += (rows[-1],)
        except DivergedError as error:
            run.failure = str(error)
    return rows


def client_states(stack: Stack, assignments: Assignments, scored: Array) -> tuple[Arrays, ...]:
    """Return the state to send along with each assignment. Nodes keep none themselves."""
    runs = stack.progress.runs
    if not any(run.client_states for run in runs):
        return ()
    personalised = scored & [plan.run.personaliser is not None for plan in stack.plans]
    needed = (assignments.shard >= 0) | personalised[assignments.run]
    return tuple(
        runs[number].client_states.get(stack.names[client], {}) if is_needed else {}
        for number, client, is_needed in zip(
            assignments.run, assignments.client, needed, strict=True
        )
    )


def record_clients(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: RoundReply
) -> None:
    """Keep the next state of the clients that trained, and count their traffic.

    That is what real clients would get and send. They would keep their state themselves.
    """
    run, layout = stack.progress.runs[number], stack.layout
    for at in clients if reply.states or run.client_states else ():
        name = stack.names[request.assignments.client[at]]
        run.client_states[name] = reply.states[at] if reply.states else {}
    run.sends_more |= bool(reply.sent[number]) or any(run.client_states.values())

    model = layout.size - layout.frozen
    down = model + sum(map(np.size, request.received[number].values()))
    sent = sum(map(np.size, reply.sent[number].values()))
    up = sent + (model if stack.algorithms[number].trains else 0)
    if not stack.setup.data.edition.counts_traffic_each_way and not request.received[number]:
        down = up = layout.size + sent  # as stored studies counted it
    run.bytes_sent += len(clients) * (down + up) * BYTES_PER_VALUE


def record_noise(
    stack: Stack, number: int, clients: Array, round_: Round, reply: RoundReply
) -> None:
    """Add up how far the noisy updates are from pure noise: each one, and their mean."""
    run, evidence = stack.plans[number].run, stack.progress.runs[number].evidence
    if run.wanted.divergences:
        kl, log_ratio = reply.values["divergences"][clients].sum(axis=0)
        add_to(evidence, {"kl": kl, "log_ratio": log_ratio})
    if run.wanted.noise:
        moved = round_.mean - round_.model
        update = moved - reply.sums[number]["noise"] / (
            round_.share * stack.plans[number].weights.sum()
        )
        variance = run.training.update_noise**2 * (round_.weights @ round_.weights)
        add_to(evidence, {"mean_log_ratio": (2 * moved - update) @ update / (2 * variance)})


def record_model(stack: Stack, number: int, round_: int, model: Array) -> None:
    """Make `model` [parameters] a run's global model."""
    training, layout = stack.plans[number].run.training, stack.layout
    model[layout.part("counters")] = model[layout.part("counters")].round()
    if training.update_noise and training.radius:  # the clients' noise came after their projection
        for vector in model[layout.part("weights")].reshape(layout.vectors, -1):
            vector /= max(1, float(np.linalg.norm(vector)) / training.radius)
    if not np.abs(model).max() < np.finfo(np.float32).max:
        raise DivergedError("the server's model is not finite")
    stack.progress.models[number] = model
    stack.keep_model(number, round_)
