"""Scoring rows: with many runs' global models at once, or with each client's own model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from clients import hooks
from clients.measuring.host import RunAtNode, Samples
from clients.protocol.algorithm import Algorithm
from clients.protocol.arrays import Array
from clients.protocol.errors import warning
from clients.protocol.messages import Reply, RoundRequest
from clients.protocol.plugins import build
from clients.protocol.run import Measurement, RowSet
from clients.protocol.statistic import Statistic
from clients.workspace import Workspace

_Batch: TypeAlias = list[tuple[RunAtNode, Samples]]
_MOST_SCORES = 1 << 22
_STATE_IS_LOST = (
    "what `personalise` writes to job.state is not kept, since results would then depend on how "
    "often a run is scored. Return it from `finish`, as Update(state=...)."
)


def with_global_scores(
    workspace: Workspace, request: RoundRequest, statistic: Callable[[Measurement], Statistic]
) -> Iterator[tuple[RunAtNode, Samples]]:
    """Yield each run that is to be measured, with the sets that its global model is scored on.

    The sets are emptied when the next run is asked for.
    """
    alike: dict[object, list[int]] = defaultdict(list)
    for number in np.flatnonzero(request.scored).tolist():
        run = request.runs[number]
        if any(one.model == "global" for one in run.measurements):
            alike[workspace.kind_of(run)].append(number)
        else:
            yield RunAtNode(workspace, request, number), {}
    for numbers in alike.values():
        for batch in _batches(workspace, request, numbers):
            due = {one for host, _ in batch for one in host.due}
            needs_outputs = any(statistic(one).needs_outputs for one in due)
            yield from _scored(batch, needs_outputs=needs_outputs)


def _batches(workspace: Workspace, request: RoundRequest, numbers: list[int]) -> Iterator[_Batch]:
    """Group the runs that are cheaper to score together, on the union of their rows."""
    run = request.runs[numbers[0]]
    learner, table_rows = workspace.learner(run), workspace.dealt(run).rows.usable
    most = max(1, _MOST_SCORES // table_rows) if learner.scores_stacks else 1
    for first in range(0, len(numbers), most):
        hosts = (RunAtNode(workspace, request, number) for number in numbers[first : first + most])
        batch = [(host, host.samples_for("global")) for host in hosts]
        cost_apart = (learner.fetch_cost + 1) * sum(map(len, _positions(batch)))
        if (learner.fetch_cost + len(batch)) * table_rows < cost_apart:
            yield batch
        else:
            yield from ([one] for one in batch)


def _positions(batch: _Batch) -> list[Array]:
    return [rows.values["index"] for _, samples in batch for rows in samples.values()]


def _scored(batch: _Batch, *, needs_outputs: bool) -> Iterator[tuple[RunAtNode, Samples]]:
    """Yield each run, once its samples have its model's losses, and the outputs if needed."""
    host = batch[0][0]
    learner, inputs = host.learner, host.workspace.encoded(host.run)
    is_needed = np.zeros(len(host.table.y), bool)
    for positions in _positions(batch):
        is_needed[positions] = True
    union, places = np.flatnonzero(is_needed), np.cumsum(is_needed) - 1
    inputs.prepare(union)
    models = host.request.models[[own.number for own, _ in batch]]
    blocks: dict[str, list[Array]] = defaultdict(list)
    for first in range(0, len(union), inputs.block_rows):
        block = union[first : first + inputs.block_rows]
        table, index = inputs.locate(block)
        losses = learner.score_in_place(models, table, index, host.table.y[block])
        for name in losses:
            blocks[name].append(losses[name])
        if needs_outputs:
            blocks["outputs"].append(learner.predict(models, table.take(index, axis=0)))
    scores = {name: np.concatenate(parts, axis=1) for name, parts in blocks.items()}
    for at, (host, samples) in enumerate(batch):
        for rows in samples.values():
            own = places[rows.values["index"]]
            for name, values in scores.items():
                rows.losses[name] = values[at].take(own, axis=0)
            if needs_outputs:
                rows.values["outputs"] = rows.losses.pop("outputs")
        yield host, samples
        samples.clear()  # or the whole batch's scores would be held twice


def personal_samples(host: RunAtNode, reply: Reply) -> Samples:
    """Return the sets with the risk of each client's own model.

    An unseen client makes its model on half of its rows, and is scored on the other half.
    """
    dealt = {name: host.rows(name) for name in host.sets_for("personal")}
    if not dealt:
        return {}
    learner, inputs = host.learner, host.workspace.encoded(host.run)
    risks = {name: [np.zeros(0)] for name in dealt}
    for at, tuned_on in enumerate(host.rows(RowSet.TRAINED)):
        if host.clients.is_unseen[at]:
            dealt[RowSet.UNSEEN][at], tuned_on = np.array_split(dealt[RowSet.UNSEEN][at], 2)
            host.workspace.site.check_scored(len(tuned_on))
        model = _personal_model(host, at, tuned_on, reply)
        for name, by_client in dealt.items():
            if len(rows := host.table.members(by_client[at])):
                scores = learner.score(model[None], inputs.take(rows), host.table.y[rows])
                risks[name].append(scores["risk"][0])
    return {
        name: replace(host.sample(name, dealt[name]), losses={"risk": np.concatenate(own)})
        for name, own in risks.items()
    }


def _personal_model(host: RunAtNode, client: int, rows: Array, reply: Reply) -> Array:
    """Return a client's own model, or the global one if it has no rows or makes none."""
    run, model = host.run, None
    assert run.personaliser
    if len(rows):
        job = host.job(client, rows)
        job.round -= 1  # the request scores the round before
        job.lr, state = run.lr(job.round), dict(job.state)
        algorithm = build(run.personaliser, Algorithm)
        model = hooks.personal_model(algorithm, host.learner, run.training, job)
        if any(state.get(name) is not value for name, value in job.state.items()):
            reply.notes += (warning(_STATE_IS_LOST),)
    return host.model if model is None else model
