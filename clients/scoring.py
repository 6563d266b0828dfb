"""A node's side of an evaluation: score rows, and let only sums leave."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from clients import evidence, hooks
from clients.data.split.dealing import ClientRows
from clients.jobs import job_on
from clients.learners.base import NORMALISED_MARGIN
from clients.measuring import Outputs, add_metrics
from clients.protocol.algorithm import Algorithm
from clients.protocol.messages import RoundReply, RoundRequest
from clients.protocol.metric import Metric
from clients.protocol.plugins import build
from clients.protocol.specs import Array, Arrays
from clients.workspace import Workspace

_MOST_SCORES = 1 << 22
_OUTPUTS = "outputs"


@dataclass(frozen=True)
class _ScoredRun:
    """The rows that a run is scored on.

    `index` has each client's training rows and then each one's held-out rows, end to end, and
    `sizes` [2, clients] says how many.
    """

    number: int
    clients: list[ClientRows]
    index: Array
    sizes: Array


def score(workspace: Workspace, request: RoundRequest, reply: RoundReply) -> None:
    """Add to the reply the losses of the runs marked `scored`, summed over each client's rows."""
    _add_side_risks(workspace, request, reply)
    for together in _batches(workspace, request, request.scored, workspace.rows_so_far):
        for scored, losses in _losses(workspace, request, together):
            run, sums = request.runs[scored.number], reply.sums[scored.number]
            given = request.assignments.take(request.assignments.of_run(scored.number))
            labels = workspace.dealt(run).rows.y[scored.index]
            _measure(workspace, request, reply, scored, losses, "population")
            margins = losses.pop(NORMALISED_MARGIN, None)
            if run.task.classes == 2:
                losses["count/positives"] = labels == 1
                losses["count/missed"] = (labels == 1) * losses["risk"]
            if run.tolerance:
                losses["beyond_tolerance"] = losses["risk"] > run.tolerance**2
            _add_losses(request, reply, scored, losses)

            sums["labels"] = evidence.label_sums(run, given, scored.sizes, labels)
            sums |= evidence.optima(workspace, request, scored.number, given)
            if margins is not None and run.wanted.margins and request.round > run.rounds:
                sums["margins"] = evidence.margin_sums(
                    run.wanted.margins, given, scored.sizes[0], margins
                )
            if run.personaliser:
                algorithm = build(run.personaliser, Algorithm)
                _add_personal_risks(workspace, request, reply, scored, algorithm)


def _add_side_risks(workspace: Workspace, request: RoundRequest, reply: RoundReply) -> None:
    """Add the sums for the risks that no client reports by itself: for `tune`, and for drift."""
    tuned = request.scored & [run.deal.validation for run in request.runs]
    in_time = request.scored & [run.looks_ahead for run in request.runs]
    for due, rows_of, names in (
        (tuned, workspace.validation_rows, ("", "validation")),
        (in_time, workspace.next_and_latest, ("next", "latest")),
    ):
        for together in _batches(workspace, request, due, rows_of):
            for scored, losses in _losses(workspace, request, together):
                weights = request.assignments.weight[request.assignments.of_run(scored.number)]
                if "validation" in names:
                    _measure(workspace, request, reply, scored, losses, "validation")
                    losses["risk"] = _class_weights(workspace, request, scored) * losses["risk"]
                parts = np.split(losses["risk"], [scored.sizes[0].sum()])
                for name, sizes, risks in zip(names, scored.sizes, parts, strict=True):
                    if name:
                        reply.sums[scored.number][name] = evidence.moments(weights, sizes, risks)


def _class_weights(workspace: Workspace, request: RoundRequest, scored: _ScoredRun) -> Array:
    """Return each row's weight, so that `tune` picks by the loss that the training lowers."""
    run = request.runs[scored.number]
    if not run.task.class_weights:
        return np.ones(len(scored.index))
    weights: Array = np.array(run.task.class_weights)[workspace.dealt(run).rows.y[scored.index]]
    return weights


def _measure(
    workspace: Workspace,
    request: RoundRequest,
    reply: RoundReply,
    scored: _ScoredRun,
    losses: Arrays,
    other_rows: str,
) -> None:
    """Take the outputs out of `losses`, and add the metrics that this run's model can give."""
    run, outputs = request.runs[scored.number], losses.pop(_OUTPUTS, None)
    if outputs is None or run.metrics == "none":
        return
    metrics = {name: build(plugin, Metric) for name, plugin in request.setup.metrics}
    if not workspace.learner(run).gives_log_odds:
        metrics = {name: m for name, m in metrics.items() if not m.needs_probabilities}
    labels = workspace.dealt(run).rows.y[scored.index]
    rows = Outputs(scored.number, scored.sizes, outputs, labels)
    add_metrics(metrics, request, reply, rows, other_rows)


def _batches(
    workspace: Workspace,
    request: RoundRequest,
    marked: Array,
    rows_of: Callable[[RoundRequest, int], list[ClientRows]],
) -> Iterator[list[_ScoredRun]]:
    """Group the marked runs that are cheaper to score together, on the union of their rows."""
    groups: dict[object, list[int]] = defaultdict(list)
    for number in np.flatnonzero(marked).tolist():
        groups[workspace.kind_of(request.runs[number])].append(number)
    for numbers in groups.values():
        run = request.runs[numbers[0]]
        learner, table_rows = workspace.learner(run), workspace.dealt(run).rows.usable
        most = max(1, _MOST_SCORES // table_rows) if learner.scores_stacks else 1
        for first in range(0, len(numbers), most):
            batch = [_scored_run(n, rows_of(request, n)) for n in numbers[first : first + most]]
            if not (batch := [scored for scored in batch if len(scored.index)]):
                continue
            apart = (learner.fetch_cost + 1) * sum(len(scored.index) for scored in batch)
            together = (learner.fetch_cost + len(batch)) * table_rows
            yield from [batch] if together < apart else ([scored] for scored in batch)


def _scored_run(number: int, clients: list[ClientRows]) -> _ScoredRun:
    pieces = [rows.train for rows in clients] + [rows.held for rows in clients]
    sizes = np.array([len(piece) for piece in pieces]).reshape(2, -1)
    return _ScoredRun(number, clients, np.concatenate(pieces), sizes)


def _losses(
    workspace: Workspace, request: RoundRequest, batch: list[_ScoredRun]
) -> Iterator[tuple[_ScoredRun, Arrays]]:
    """Yield each run's losses by name, each [its rows]; and its outputs, if a metric needs them."""
    run = request.runs[batch[0].number]
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    labels = workspace.dealt(run).rows.y
    needed = np.zeros(len(labels), bool)
    for scored in batch:
        needed[scored.index] = True
    union, place = np.flatnonzero(needed), np.cumsum(needed) - 1
    inputs.prepare(union)
    models, blocks = request.models[[scored.number for scored in batch]], []
    for block in np.split(union, range(inputs.block_rows, len(union), inputs.block_rows)):
        x = inputs.take(block)
        blocks.append(learner.score(models, x, labels[block]))
        if request.setup.metrics and any(request.runs[s.number].metrics != "none" for s in batch):
            blocks[-1][_OUTPUTS] = learner.predict(models, x)
    losses = {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
    for row, scored in enumerate(batch):
        at = place[scored.index]
        yield scored, {name: loss[row, at] for name, loss in losses.items()}


def _add_losses(
    request: RoundRequest, reply: RoundReply, scored: _ScoredRun, losses: Arrays
) -> None:
    """Sum each loss by client. Where a run's learner has no such loss, NaN stands in."""
    own, shape = request.assignments.of_run(scored.number), request.assignments.run.shape
    sizes = scored.sizes.ravel()
    starts = (np.cumsum(sizes) - sizes)[sizes > 0]
    for split, rows in zip(("train", "held"), scored.sizes, strict=True):
        reply.slot(f"{split}/count/rows", shape)[own] = rows
    for name, loss in losses.items():
        sums = np.zeros(len(sizes))
        sums[sizes > 0] = np.add.reduceat(loss, starts, dtype=np.float64)
        for split, half in zip(("train", "held"), sums.reshape(2, -1), strict=True):
            reply.slot(f"{split}/{name}", shape, np.nan)[own] = half


def _add_personal_risks(
    workspace: Workspace,
    request: RoundRequest,
    reply: RoundReply,
    scored: _ScoredRun,
    algorithm: Algorithm,
) -> None:
    """Score each client's own model, as the loss 'personal_risk'."""
    run, given = request.runs[scored.number], request.assignments
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    for at, rows in enumerate(scored.clients, given.of_run(scored.number).start):
        held, tuned_on = (rows.held, rows.train) if given.rows[at] else np.array_split(rows.held, 2)
        model = None
        if len(tuned_on):
            job = job_on(workspace, request, at, tuned_on)
            job.round -= 1  # the request scores the round before
            job.lr = run.lr(job.round)
            model = hooks.personal_model(algorithm, learner, job)
        models = (request.models[scored.number] if model is None else model)[None]
        for split, index, count in (
            ("train", rows.train, len(rows.train)),
            ("held", held, len(rows.held)),
        ):
            if count:
                labels = workspace.dealt(run).rows.y[index]
                risk = learner.score(models, inputs.take(index), labels)["risk"].mean()
                reply.slot(f"{split}/personal_risk", given.run.shape, np.nan)[at] = risk * count
