"""Scoring rows: with many runs' global models at once, or with each client's own model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from clients import hooks
from clients.measuring.host import NO_ROWS, RunAtNode
from clients.protocol.algorithm import Algorithm
from clients.protocol.arrays import Array, Arrays
from clients.protocol.errors import warning
from clients.protocol.messages import Reply, RoundRequest
from clients.protocol.plugins import build
from clients.protocol.run import Measurement, RowSet
from clients.protocol.statistic import Sample, Statistic
from clients.workspace import Workspace

Samples: TypeAlias = dict[RowSet, Sample]

_MOST_SCORES = 1 << 22
_STATE_IS_LOST = (
    "what `personalise` writes to job.state is not kept, since results would then depend on how "
    "often a run is scored. Return it from `finish`, as Update(state=...)."
)


class _Scored:
    """The rows that a run's global model is scored on. `index` has one set after another."""

    def __init__(self, host: RunAtNode) -> None:
        self.host = host
        self.dealt = {name: host.rows(name) for name in host.sets_for("global")}
        self.pieces = [host.table.members(np.concatenate(own)) for own in self.dealt.values()]
        self.index = np.concatenate([NO_ROWS, *self.pieces])

    def samples(self, scores: Arrays, places: Array) -> Samples:
        """Return the sets, given the model's scores and each row's place among those."""
        found = {}
        for (name, dealt), rows in zip(self.dealt.items(), self.pieces, strict=True):
            own = places[rows]
            own_scores = {kind: values.take(own, axis=0) for kind, values in scores.items()}
            found[name] = self.host.sample(name, dealt, own_scores)
        return found


def with_global_scores(
    workspace: Workspace, request: RoundRequest, statistic: Callable[[Measurement], Statistic]
) -> Iterator[tuple[RunAtNode, Samples]]:
    """Yield each run that is to be measured, with the sets that its global model is scored on."""
    alike: dict[object, list[int]] = defaultdict(list)
    for number in np.flatnonzero(request.scored).tolist():
        run = request.runs[number]
        if any(one.model == "global" for one in run.measurements):
            alike[workspace.kind_of(run)].append(number)
        else:
            yield RunAtNode(workspace, request, number), {}
    for numbers in alike.values():
        for batch in _batches(workspace, request, numbers):
            needs_outputs = any(
                statistic(one).needs_outputs for run in batch for one in run.host.due
            )
            yield from _score_together(batch, needs_outputs=needs_outputs)


def _batches(
    workspace: Workspace, request: RoundRequest, numbers: list[int]
) -> Iterator[list[_Scored]]:
    """Group the runs that are cheaper to score together, on the union of their rows."""
    run = request.runs[numbers[0]]
    learner, table_rows = workspace.learner(run), workspace.dealt(run).rows.usable
    most = max(1, _MOST_SCORES // table_rows) if learner.scores_stacks else 1
    for first in range(0, len(numbers), most):
        batch = [_Scored(RunAtNode(workspace, request, n)) for n in numbers[first : first + most]]
        cost_apart = (learner.fetch_cost + 1) * sum(len(one.index) for one in batch)
        if (learner.fetch_cost + len(batch)) * table_rows < cost_apart:
            yield batch
        else:
            yield from ([one] for one in batch)


def _score_together(
    batch: list[_Scored], *, needs_outputs: bool
) -> Iterator[tuple[RunAtNode, Samples]]:
    host = batch[0].host
    learner, inputs = host.workspace.learner(host.run), host.workspace.encoded(host.run)
    is_needed = np.zeros(len(host.table.y), bool)
    for one in batch:
        is_needed[one.index] = True
    union, places = np.flatnonzero(is_needed), np.cumsum(is_needed) - 1
    inputs.prepare(union)

    models = host.request.models[[one.host.number for one in batch]]
    blocks: dict[str, list[Array]] = defaultdict(list)
    for first in range(0, len(union), inputs.block_rows):
        block = union[first : first + inputs.block_rows]
        table, index = inputs.locate(block)
        for name, losses in learner.score_in_place(
            models, table, index, host.table.y[block]
        ).items():
            blocks[name].append(losses)
        if needs_outputs:
            blocks["outputs"].append(learner.predict(models, table.take(index, axis=0)))
    scores = {name: np.concatenate(parts, axis=1) for name, parts in blocks.items()}
    for at, one in enumerate(batch):
        yield one.host, one.samples({name: own[at] for name, own in scores.items()}, places)


def personal_samples(host: RunAtNode, reply: Reply) -> Samples:
    """Return the sets with the risk of each client's own model.

    An unseen client makes its model on half of its rows, and is scored on the other half.
    """
    dealt = {name: host.rows(name) for name in host.sets_for("personal")}
    if not dealt:
        return {}
    learner, inputs = host.workspace.learner(host.run), host.workspace.encoded(host.run)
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
        name: host.sample(name, dealt[name], {"risk": np.concatenate(own)})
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
        algorithm, learner = build(run.personaliser, Algorithm), host.workspace.learner(run)
        model = hooks.personal_model(algorithm, learner, run.training, job)
        if any(state.get(name) is not value for name, value in job.state.items()):
            reply.notes += (warning(_STATE_IS_LOST),)
    return host.request.models[host.number] if model is None else model
