"""The server's side of a round, from top to bottom.

`ShardStrategy.configure_train` calls `make_request`. `Delivery` exchanges and audits the messages,
and joins the replies. `ShardStrategy.aggregate_train` then calls `settle`.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Protocol, TypeAlias

import numpy as np

from clients.protocol.algorithm import BYTES_PER_VALUE, Round, bytes_of
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import InputError
from clients.protocol.fixed_point import ROUND_WORDS
from clients.protocol.messages import (
    JOB,
    MODEL,
    NO_SHARD,
    ROWS,
    SENT,
    Assignments,
    Reply,
    RoundRequest,
    Sums,
)
from clients.protocol.run import Measurement
from clients.protocol.seeds import Purpose, stream
from clients.protocol.statistic import Figures
from strategies.audit import checked_update
from strategies.delivery import Delivery, Exchange, overflowed
from strategies.federation import Federation
from strategies.progress import RunProgress
from strategies.schedule import Plan
from strategies.stack import DivergedError, Stack

Ask: TypeAlias = Callable[[Mapping[int, tuple[Measurement, ...]]], dict[int, Sums]]
"""Has measurements made at once, for runs by their place in the stack, and returns their sums."""


class Observer(Protocol):
    """What makes sense of the sums that the round only carries."""

    def before_round(self, stack: Stack, ask: Ask) -> None:
        """Ask for whatever must be known before the runs that are due are scored."""

    def on_scores(self, plan: Plan, run: RunProgress, round_: int) -> Figures:
        """Turn a run's latest sums into the figures of a round, or raise `DivergedError`."""

    def on_update(self, plan: Plan, run: RunProgress, round_: Round, sums: Sums) -> None:
        """Take note of what a round's training has brought."""


def make_request(stack: Stack, round_: int, models: Array) -> RoundRequest:
    """Pick each run's clients and shards, and say what is sent with `models` [runs, parameters].

    The same request asks for the measurements of these models, which the round before produced.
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
        given=tuple(run.given if is_due else {} for run, is_due in zip(runs, scored, strict=True)),
    )


def settle(stack: Stack, request: RoundRequest, reply: Reply, observer: Observer) -> list[Figures]:
    """Record the round before's figures, and return them. Move each run to its next model."""
    given, figures = request.assignments, []
    trains = given.trains
    for number, run in enumerate(stack.progress.runs):
        plan, own = stack.plans[number], given.of_run(number)
        trained = own.start + np.flatnonzero(trains[own])
        try:
            if overflowed(reply, own):
                raise DivergedError(
                    f"a client's sums are not finite, or too large for secure sums, in round "
                    f"{request.round}"
                )
            if request.scored[number]:
                figures.append(_record_scores(stack, number, request, reply, observer))
            run.recorded = {}
            if run.visits is not None and not run.is_stopped:
                run.visits[stack.places(number, given.client[trained])] += 1
                if request.round == plan.run.rounds and not run.visits.any():
                    raise DivergedError("no client took part in any round")
            if len(trained) and not run.failure:
                if stack.names[given.client[trained[0]]] == plan.clients[0]:
                    run.local_steps += int(reply.by_client[JOB]["steps"][trained[0]])
                _keep_states(stack, number, trained, request, reply)
                round_, model = _gather(stack, number, trained, request, reply)
                _count_traffic(stack, number, trained, round_, request, reply)
                observer.on_update(plan, run, round_, reply.sums[number])
                _update_model(stack, number, round_, model)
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
    stack: Stack, number: int, request: RoundRequest, reply: Reply, observer: Observer
) -> Figures:
    plan, run, round_ = stack.plans[number], stack.progress.runs[number], request.round - 1
    own = request.assignments.of_run(number)
    measured = {one.key(rows) for one in plan.run.measurements for rows in one.sets}
    run.sums = {key: sums for key, sums in reply.sums[number].items() if key in measured}
    if plan.run.is_final(request.round):
        kept = (key for key in reply.by_client if key in measured or key == ROWS)
        run.by_client = {key: reply.of_clients(key, own) for key in kept}
    run.lost = tuple(name for name in stack.progress.dropped if name in plan.clients + plan.unseen)
    figures = {
        "round": round_,
        **observer.on_scores(plan, run, round_),
        "bytes_sent": run.bytes_sent,
        **run.recorded,
    }
    run.history += (figures,)
    return figures


def _keep_states(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: Reply
) -> None:
    """Keep the next state of the assignments that trained."""
    run = stack.progress.runs[number]
    if reply.states or run.client_states:
        for at in clients:
            name = stack.names[request.assignments.client[at]]
            run.client_states[name] = reply.states[at] if reply.states else {}
    run.sends_more |= bool(reply.sums[number].get(SENT)) or any(run.client_states.values())


def _count_traffic(
    stack: Stack, number: int, clients: Array, round_: Round, request: RoundRequest, reply: Reply
) -> None:
    """Count what real clients would get and send. They would keep their state themselves."""
    algorithm, received = stack.algorithms[number], request.received[number]
    run = stack.progress.runs[number]
    layout, has_hooks = stack.layout, stack.plans[number].run.algorithm is not None
    model = layout.size - layout.frozen - (int(algorithm.stays(layout).sum()) if has_hooks else 0)
    down, up = algorithm.bytes_down(run.server_state, round_), BYTES_PER_VALUE * model
    if down is None:
        down = BYTES_PER_VALUE * model + bytes_of(received)
    elif not (isinstance(down, Real) and 0 <= down < np.inf):
        raise InputError(f"The strategy's `bytes_down` returned {down!r}. Give a number of bytes.")
    further = sum(map(np.size, reply.sums[number].get(SENT, {}).values()))
    if stack.setup.mask_keys:
        up = 8 * ROUND_WORDS * (further + model * algorithm.trains)
    elif has_hooks:
        up = reply.by_client[JOB]["bytes"][clients].mean()
    run.bytes_sent += round(len(clients) * (down + up))


def _gather(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: Reply
) -> tuple[Round, Array]:
    """Return what the assignments `clients` have brought, and the mean of their whole models."""
    plan, run, layout = stack.plans[number], stack.progress.runs[number], stack.layout
    given, sums, jobs = request.assignments, reply.sums[number], reply.by_client[JOB]
    if (diverged := jobs["diverged"][clients]).any():
        name = stack.names[given.client[clients[diverged.argmax()]]]
        raise DivergedError(f"the model of client {name} is not finite in round {request.round}")

    weights = given.weight[clients]
    total = weights.sum()
    summed = sums.get(MODEL, {})
    if plan.run.sends_model:
        model = summed["sum"] / total  # the whole flat model, buffers included
    else:
        model = request.models[number].astype(np.float64)
    if request.order == "in turn":  # the last client's model, with the mean of the intercepts
        intercept = model[layout.part("intercept")]
        model = request.models[number].astype(np.float64) + summed.get("moved", 0)
        model[layout.part("intercept")] = intercept
    senders = clients
    if silent := float(summed.get("silent", 0)):
        run.sends_more = True
        if silent < total:
            # The sum has the global model in their place. In turn, only intercepts are a mean.
            part = layout.part("intercept") if request.order == "in turn" else layout.trained
            model[part] += silent / (total - silent) * (model[part] - request.models[number, part])
            senders = clients[~jobs["silent"][clients]] if request.each_model else clients
    each = None
    if request.each_model:
        each = np.array([reply.models[at][MODEL][layout.trained] for at in senders], np.float64)
    shares, sent = given.weight[senders], {}
    if stack.algorithms[number].needs_sent:
        places = stack.places(number, given.client[clients]).tolist()
        sent = dict(
            zip(places, (reply.sent[at] if reply.sent else {} for at in clients), strict=True)
        )
    server = (plan.run.training.seed, Purpose.SERVER, plan.run.trial, plan.run.repeat)
    round_ = Round(
        number=request.round,
        model=request.models[number, layout.trained].astype(np.float64),
        mean=model[layout.trained].copy(),
        weights=shares / shares.sum(),
        models=each,
        buffers=model[layout.part("buffers")],
        means={name: own / total for name, own in sums.get(SENT, {}).items()},
        share=float(total / plan.total_weight),
        layout=layout,
        rows=int(given.rows[clients].sum()),
        task=plan.run.task,
        rounds=plan.run.rounds,
        names=plan.clients,
        clients=stack.places(number, given.client[senders]),
        sent=sent,
        _new_rng=partial(stream, *server, round=request.round),
    )
    return round_, model


def _update_model(stack: Stack, number: int, round_: Round, model: Array) -> None:
    """Let a run's algorithm take its step, which replaces the trained part of the mean `model`."""
    plan, run, layout = stack.plans[number], stack.progress.runs[number], stack.layout
    updated = stack.algorithms[number].update(run.server_state, round_)
    model[layout.trained], run.server_state = checked_update(updated, round_, plan.algorithm)
    run.recorded, training = round_._recorded, plan.run.training
    model[layout.part("counters")] = model[layout.part("counters")].round()
    if training.update_noise and training.radius:  # the clients' noise came after their projection
        for vector in model[layout.part("weights")].reshape(layout.vectors, -1):
            vector /= max(1, float(np.linalg.norm(vector)) / training.radius)
    with np.errstate(over="ignore"):
        model = model.astype(np.float32)
    if not np.isfinite(model).all():
        raise DivergedError(f"the server's model is not finite in round {round_.number}")
    stack.progress.models[number] = model
    stack.keep_model(number, round_.number)


def ask_before_round(
    stack: Stack,
    federation: Federation,
    exchange: Exchange,
    wanted: Mapping[int, tuple[Measurement, ...]],
) -> dict[int, Sums]:
    """Implement `Ask`. Only the clients that train are asked, and none of them trains now."""
    if not wanted:
        return {}
    request = make_request(stack, stack.progress.exchanges + 1, stack.progress.models)
    clients = request.assignments
    runs = (replace(run, measurements=wanted.get(at, ())) for at, run in enumerate(request.runs))
    request = replace(
        request,
        runs=tuple(runs),
        assignments=replace(clients, shard=np.full_like(clients.shard, NO_SHARD)),
        scored=np.isin(range(len(request.runs)), list(wanted)),
        states=(),
    )
    delivery = Delivery(request, federation, skipped=stack.dropped(clients) | clients.is_unseen)
    reply = delivery.collect(exchange(delivery.messages()), exchange)
    return {at: reply.sums[at] for at in wanted if not overflowed(reply, clients.of_run(at))}
