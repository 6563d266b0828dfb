"""The server's side of a round: pick clients, broadcast, exchange, audit, update, record.

`ShardStrategy` calls these steps in this order. `Delivery` does the exchange and the audit between
them, and hands back one reply for the whole stack.
"""

import numpy as np

from clients.protocol.algorithm import Round
from clients.protocol.messages import RoundReply, RoundRequest
from clients.protocol.specs import Array
from strategies import records
from strategies.audit import checked_update
from strategies.stack import DivergedError, Stack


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
        states=records.client_states(stack, assignments, scored),
        order=stack.plans[0].order,
        each_model=stack.algorithms[0].needs_models,
    )


def update_models(stack: Stack, request: RoundRequest, reply: RoundReply) -> None:
    """Move every run that trained to its next model."""
    for number, run in enumerate(stack.progress.runs):
        own = request.assignments.of_run(number)
        trained = own.start + np.flatnonzero(request.assignments.shard[own] >= 0)
        if len(trained) and not run.failure:
            records.record_clients(stack, number, trained, request, reply)
            try:
                _update_model(stack, number, trained, request, reply)
            except DivergedError as error:
                run.failure = f"{error} in round {request.round}"


def _update_model(
    stack: Stack, number: int, clients: Array, request: RoundRequest, reply: RoundReply
) -> None:
    """Let a run's algorithm take its step. `clients` are the assignments that trained."""
    plan, run, layout = stack.plans[number], stack.progress.runs[number], stack.layout
    if (diverged := reply.values["diverged"][clients]).any():
        name = stack.names[request.assignments.client[clients[diverged.argmax()]]]
        raise DivergedError(f"the model of client {name} is not finite")

    assert reply.models is not None
    weights = request.assignments.weight[clients]
    total = weights.sum()
    model = reply.models[number] / total  # the whole flat model, buffers included
    each = reply.values["model"][clients, layout.trained] if request.each_model else None
    round_ = Round(
        number=request.round,
        model=request.models[number, layout.trained].astype(np.float64),
        mean=model[layout.trained].copy(),
        weights=weights / total,
        models=None if each is None else each.astype(np.float64),
        buffers=model[layout.part("buffers")],
        means={name: sent / total for name, sent in reply.sent[number].items()},
        share=float(total / plan.weights.sum()),
        layout=layout,
    )
    records.record_noise(stack, number, clients, round_, reply)

    updated = stack.algorithms[number].update(run.server_state, round_)
    model[layout.trained], run.server_state = checked_update(updated, round_, plan.algorithm)
    records.record_model(stack, number, request.round, model)
