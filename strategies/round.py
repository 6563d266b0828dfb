"""The server's side of a round, from top to bottom.

`ShardStrategy.configure_train` calls `make_request`. `Delivery` exchanges and audits the messages,
and joins the replies. `ShardStrategy.aggregate_train` then calls `settle`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from flwr.app import Message

from clients.protocol.algorithm import BYTES_PER_VALUE, Round, bytes_of
from clients.protocol.arrays import Array, Arrays, add_to
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.fixed_point import ROUND_WORDS
from clients.protocol.messages import SILENT, Assignments, RoundReply, RoundRequest
from clients.protocol.metric import Metric, reads_scores
from clients.protocol.plugins import build
from clients.protocol.scores import bin_targets, has_small_class
from strategies.audit import checked_update
from strategies.delivery import Delivery
from strategies.federation import Federation
from strategies.schedule import Plan
from strategies.stack import DivergedError, RunProgress, Stack

_OF_THE_UPDATES = ("noise", "divergences", SILENT)

Exchange: TypeAlias = Callable[[Sequence[Message]], list[Message]]
Figures: TypeAlias = dict[str, float]
Measure: TypeAlias = Callable[[Plan, RunProgress, int], Figures]
"""Turns a run's latest scores into the figures of a round, or raises `DivergedError`."""


def make_request(stack: Stack, round_: int, models: Array) -> RoundRequest:
    """Pick each run's clients and shards, and say what is sent with `models` [runs, parameters].

    The same request asks for the risks of these models, which the round before produced.
    """
    runs, assignments = stack.progress.runs, stack.assignments(round_)
    scored = stack.scored(round_ - 1)
    received = [
        algorithm.broadcast(run.server_state) if not run.is_stopped else {}
        for algorithm, run in zip(stack.algorithms, runs, strict=True)
    ]
    return RoundRequest(
        setup=stack.setup,
        round=round_,
        runs=tuple(plan.run for plan in stack.plans),
        models=models,
        names=stack.names,
        assignments=assignments,
        scored=scored,
        received=tuple(received),
        states=_client_states(stack, assignments, scored),
        order=stack.plans[0].order,
        each_model=stack.algorithms[0].needs_models,
        bin_targets=tuple(run.bin_targets for run in runs) if stack.setup.mask_keys else (),
        has_small_class=tuple(run.has_small_class for run in runs if stack.setup.mask_keys),
    )


def settle(
    stack: Stack, request: RoundRequest, reply: RoundReply, measure: Measure
) -> list[Figures]:
    """Record the round before's figures, and return them. Move each run to its next model."""
    given, figures = request.assignments, []
    trains = given.trains
    for number, run in enumerate(stack.progress.runs):
        own = given.of_run(number)
        trained = own.start + np.flatnonzero(trains[own])
        try:
            if "overflowed" in reply.values and reply.values["overflowed"][own].any():
                raise DivergedError(
                    f"a client's sums are not finite, or too large for secure sums, in round "
                    f"{request.round}"
                )
            if request.scored[number]:
                figures.append(_record_scores(stack, number, request, reply, measure))
            if len(trained) and not run.failure:
                run.local_steps += int(reply.values["steps"][own.start])
                _keep_states(stack, number, trained, request, reply)
                _count_traffic(stack, number, trained, request, reply)
                _update_model(stack, number, trained, request, reply)
        except DivergedError as error:
            run.failure = str(error)
    return figures


def _client_states(stack: Stack, assignments: Assignments, scored: Array) -> tuple[Arrays, ...]:
    """Return the state to send along with each assignment. Nodes keep none themselves."""
    runs = stack.progress.runs
    if not any(run.client_states for run in runs):
        return ()
    personalised = scored & [plan.run.personaliser is not None for plan in stack.plans]
    needed = assignments.trains | personalised[assignments.run]
    return tuple(
        runs[number].client_states.get(stack.names[client], {}) if is_needed else {}
        for number, client, is_needed in zip(
            assignments.run, assignments.client, needed, strict=True
        )
    )


def _record_scores(
    stack: Stack, number: int, request: RoundRequest, reply: RoundReply, measure: Measure
) -> Figures:
    plan, run, round_ = stack.plans[number], stack.progress.runs[number], request.round - 1
    own = request.assignments.of_run(number)
    run.scores = {rows: scores.take(own) for rows, scores in reply.scores.items()}
    run.totals = reply.totals[number]
    run.evidence |= {k: v for k, v in reply.evidence[number].items() if k not in _OF_THE_UPDATES}
    run.lost = tuple(name for name in stack.progress.dropped if name in plan.clients + plan.unseen)
    figures = {"round": round_, **measure(plan, run, round_), "bytes_sent": run.bytes_sent}
    run.history += (figures,)
    return figures


def _keep_states(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: RoundReply
) -> None:
    """Keep the next state of the assignments that trained."""
    run = stack.progress.runs[number]
    if reply.states or run.client_states:
        for at in clients:
            name = stack.names[request.assignments.client[at]]
            run.client_states[name] = reply.states[at] if reply.states else {}
    run.sends_more |= bool(reply.sent[number]) or any(run.client_states.values())


def _count_traffic(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: RoundReply
) -> None:
    """Count what real clients would get and send. They would keep their state themselves."""
    algorithm, received, sent = (
        stack.algorithms[number],
        request.received[number],
        reply.sent[number],
    )
    layout, has_hooks = stack.layout, stack.plans[number].run.algorithm is not None
    model = layout.size - layout.frozen - (int(algorithm.stays(layout).sum()) if has_hooks else 0)
    down, up = BYTES_PER_VALUE * model + bytes_of(received), BYTES_PER_VALUE * model
    further = sum(map(np.size, sent.values()))
    if stack.setup.mask_keys:
        up = 8 * ROUND_WORDS * (further + model * algorithm.trains)
    elif has_hooks:
        up = reply.values["bytes"][clients].mean()
    stack.progress.runs[number].bytes_sent += round(len(clients) * (down + up))


def _update_model(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: RoundReply
) -> None:
    """Let a run's algorithm take its step. `clients` are the assignments that trained."""
    plan, run, layout = stack.plans[number], stack.progress.runs[number], stack.layout
    if (diverged := reply.values["diverged"][clients]).any():
        name = stack.names[request.assignments.client[clients[diverged.argmax()]]]
        raise DivergedError(f"the model of client {name} is not finite in round {request.round}")

    assert reply.models is not None
    weights = request.assignments.weight[clients]
    total = weights.sum()
    model = reply.models[number] / total  # the whole flat model, buffers included
    senders = clients
    if silent := float(reply.evidence[number].get(SILENT, 0)):
        run.sends_more = True
        if silent < total:
            # The sum has the global model in their place. In turn, only intercepts are a mean.
            part = layout.part("intercept") if request.order == "in turn" else layout.trained
            model[part] += silent / (total - silent) * (model[part] - request.models[number, part])
            senders = clients[~reply.values[SILENT][clients]] if request.each_model else clients
    each = reply.values["model"][senders, layout.trained] if request.each_model else None
    shares = request.assignments.weight[senders]
    round_ = Round(
        number=request.round,
        model=request.models[number, layout.trained].astype(np.float64),
        mean=model[layout.trained].copy(),
        weights=shares / shares.sum(),
        models=None if each is None else each.astype(np.float64),
        buffers=model[layout.part("buffers")],
        means={name: sent / total for name, sent in reply.sent[number].items()},
        share=float(total / plan.weights.sum()),
        layout=layout,
        rows=int(request.assignments.rows[clients].sum()),
        task=plan.run.task,
    )
    if plan.run.wanted.divergences:
        kl, log_ratio = reply.evidence[number]["divergences"]
        add_to(run.evidence, {"kl": kl, "log_ratio": log_ratio})
    if plan.run.wanted.noise:
        ratio = _log_ratio_of_the_mean(plan, round_, reply.evidence[number]["noise"] / total)
        add_to(run.evidence, {"mean_log_ratio": ratio})

    updated = stack.algorithms[number].update(run.server_state, round_)
    model[layout.trained], run.server_state = checked_update(updated, round_, plan.algorithm)
    _record_model(stack, number, request.round, model)


def _log_ratio_of_the_mean(plan: Plan, round_: Round, mean_noise: Array) -> Array:
    """Return how far the mean of the noisy updates is from pure noise."""
    moved = round_.mean - round_.model
    update = moved - mean_noise
    variance = plan.run.training.update_noise**2 * (round_.weights @ round_.weights)
    return (2 * moved - update) @ update / (2 * variance)


def _record_model(stack: Stack, number: int, round_: int, model: Array) -> None:
    training, layout = stack.plans[number].run.training, stack.layout
    model[layout.part("counters")] = model[layout.part("counters")].round()
    if training.update_noise and training.radius:  # the clients' noise came after their projection
        for vector in model[layout.part("weights")].reshape(layout.vectors, -1):
            vector /= max(1, float(np.linalg.norm(vector)) / training.radius)
    if not np.abs(model).max() < np.finfo(np.float32).max:
        raise DivergedError(f"the server's model is not finite in round {round_}")
    stack.progress.models[number] = model
    stack.keep_model(number, round_)


def _ask_before(
    stack: Stack, due: Array, federation: Federation, exchange: Exchange, *, buffers_only: bool
) -> tuple[Assignments, RoundReply]:
    """Ask about the models of the runs marked `due`, without any training."""
    request = make_request(stack, stack.progress.exchanges + 1, stack.progress.models)
    given = replace(request.assignments, shard=np.full_like(request.assignments.shard, -1))
    request = replace(request, assignments=given, scored=due, buffers_only=buffers_only)
    delivery = Delivery(stack, replace(request, states=()), federation)
    return given, delivery.collect(exchange(delivery.messages()), exchange)


def count_before_scoring(stack: Stack, federation: Federation, exchange: Exchange) -> None:
    """Before masked runs are scored for the last time: count their classes and scores, apart."""
    metrics = [build(plugin, Metric) for _, plugin in stack.setup.metrics]
    if not (stack.setup.mask_keys and any(map(reads_scores, metrics))):
        return
    done, runs = stack.progress.exchanges, stack.progress.runs
    is_last = [plan.run.last_scored == done for plan in stack.plans]
    is_uncounted = [run.has_small_class is None for run in runs]
    if (due := stack.scored(done) & is_last & is_uncounted).any():
        given, reply = _ask_before(stack, due, federation, exchange, buffers_only=False)
        least = max(federation.data_summary.min_count, FEWEST_PEOPLE)
        for number in np.flatnonzero(due).tolist():
            if not reply.values["overflowed"][given.of_run(number)].any():
                runs[number].bin_targets = bin_targets(reply.totals[number], least)
                runs[number].has_small_class = has_small_class(reply.totals[number], least)


def estimate_buffers(stack: Stack, federation: Federation, exchange: Exchange) -> None:
    """Before a round: have the clients estimate anew the buffers of runs that it will score."""
    done = stack.progress.exchanges
    if not (due := stack.scored(done) & [plan.estimates_buffers for plan in stack.plans]).any():
        return
    given, reply = _ask_before(stack, due, federation, exchange, buffers_only=True)
    assert reply.models is not None
    weights = np.bincount(given.run, given.weight * (given.seen > 0))
    buffers = stack.layout.part("buffers")
    stack.progress.models[due, buffers] = reply.models[due, buffers] / weights[due, None]
    for number in np.flatnonzero(due).tolist():
        stack.keep_model(number, done)
