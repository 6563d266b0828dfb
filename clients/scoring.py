"""A node's side of an evaluation: score each run's model on its sets of rows, and sum."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from clients import evidence, hooks, small_counts
from clients.data.split.pool import Rows
from clients.jobs import job_on
from clients.learners.base import NORMALISED_MARGIN
from clients.metric_sums import RunMetrics
from clients.protocol.algorithm import Algorithm
from clients.protocol.arrays import Array, Arrays, group_means
from clients.protocol.errors import warning
from clients.protocol.messages import Assignments, RoundReply, RoundRequest
from clients.protocol.plugins import build
from clients.protocol.run import BY_CLIENT, RowSet, Run
from clients.protocol.scores import ClientScores, ScoresBySet, Totals, TotalsBySet
from clients.sample import Scored
from clients.workspace import Workspace

_MOST_SCORES = 1 << 22
_OUTPUTS = "outputs"
_STATE_IS_LOST = (
    "what `personalise` writes to job.state is not kept, since results would then depend on how "
    "often a run is scored. Return it from `finish`, as Update(state=...)."
)
_SMALL_CLASS = (
    "a class has too few people among the scored rows of all sites together. The loss "
    "and metrics such as the Brier score add up scores, which would give theirs away, so they "
    "are missing. A larger held-out can bring them back."
)
_WITH_METRICS = (*BY_CLIENT, RowSet.VALIDATION)
_PersonalRisks = dict[RowSet, list[tuple[Array, Array | None]]]


@dataclass(frozen=True)
class _RunRows:
    """A run's rows. `index` has one set after another, and in each one client after another."""

    number: int
    clients: list[dict[RowSet, Array]]
    index: Array


def score(workspace: Workspace, request: RoundRequest, reply: RoundReply) -> None:
    """Add to the reply the scores of the runs marked `scored`."""
    for together in _batches(workspace, request):
        for rows, losses in _losses(workspace, request, together):
            _score_run(workspace, request, reply, rows, losses)


def _score_run(
    workspace: Workspace, request: RoundRequest, reply: RoundReply, rows: _RunRows, losses: Arrays
) -> None:
    run, own = request.runs[rows.number], request.assignments.of_run(rows.number)
    given, totals = request.assignments.take(own), reply.totals[rows.number]
    margins = losses.pop(NORMALISED_MARGIN, None)
    if run.tolerance:
        losses["beyond_tolerance"] = losses["risk"] > run.tolerance**2
    sets = dict(_by_set(run, given, rows, workspace.dealt(run).rows, losses))
    metrics = RunMetrics(workspace, request, rows.number) if request.setup.metrics else None
    sets = _without_small_counts(workspace, request, reply, run, sets)
    if metrics and metrics.keeps_scores_back:
        # With the histogram of all scores, the log loss would give the sum of the events' scores.
        sets = {name: replace(s, losses={"risk": s.losses["risk"]}) for name, s in sets.items()}

    scores = {}
    for name, scored in sets.items():
        if name in BY_CLIENT:
            has_counts = run.task.classes == 2 and not scored.has_small_cell
            positives = scored.labels == 1 if has_counts else None
            scores[name] = ClientScores.of(scored.sizes, scored.losses, positives, scored.groups)
        else:
            totals[name] = Totals(moments=_moments(run, scored))
    held = sets[RowSet.HELD_OUT]
    if held.groups is not None or not run.task.classes:  # or else the risk tells its own variance
        # In the label's deviations, so that secure sums can hold the squares.
        unit = 1 if run.task.classes else run.task.label_scaling.deviation[0] ** 2
        scaled = replace(held, losses={"risk": held.losses["risk"] / unit})
        totals[RowSet.HELD_OUT] = Totals(moments=_moments(run, scaled))
    if metrics and metrics.metrics:
        for name in (name for name in sets if name in _WITH_METRICS):
            metrics.add(sets[name], totals, scores.get(name))
        if metrics.has_small_class:
            reply.notes += (warning(_SMALL_CLASS),)
    if run.personaliser:
        _add_personal(run, _personal_risks(workspace, request, reply, rows), sets, scores, totals)
    for name, found in scores.items():
        reply.scores_of(name, len(request.assignments.run)).put(own, found)

    reply.evidence[rows.number].update(_evidence(workspace, request, rows, sets, margins))


def _without_small_counts(
    workspace: Workspace,
    request: RoundRequest,
    reply: RoundReply,
    run: Run,
    sets: dict[RowSet, Scored],
) -> dict[RowSet, Scored]:
    """Return the sets as a site without masks may sum them, and remark on any change."""
    if not (least := workspace.least_alone(request.masking)):
        return sets
    sets, is_changed = small_counts.protected(sets, run.task.classes, least)
    if is_changed and request.round > run.last_scored:
        reply.notes += (small_counts.remark(workspace.site.name, least),)
    return sets


def _add_personal(
    run: Run,
    personal: _PersonalRisks,
    sets: dict[RowSet, Scored],
    scores: ScoresBySet,
    totals: TotalsBySet,
) -> None:
    for name in BY_CLIENT:
        means = [group_means(*own).mean() if len(own[0]) else np.nan for own in personal[name]]
        scores[name].losses["personal_risk"] = np.array(means) * scores[name].rows
    if validation := sets.get(RowSet.VALIDATION):
        risks = np.concatenate([risks for risks, _ in personal[validation.name]])
        totals[validation.name].moments = _moments(run, replace(validation, losses={"risk": risks}))


def _evidence(
    workspace: Workspace,
    request: RoundRequest,
    rows: _RunRows,
    sets: dict[RowSet, Scored],
    margins: Array | None,
) -> Arrays:
    """Return the sums that a run needs beside its scores."""
    run = request.runs[rows.number]
    given = request.assignments.take(request.assignments.of_run(rows.number))
    trained, held = (sets[name] for name in BY_CLIENT)
    sums: Arrays = {}
    guessed = trained if run.deal.trains_on_slice else held
    sums["labels"] = evidence.label_sums(run, given, guessed)
    if given.is_unseen.any() and run.task.classes:
        sums["unseen labels"] = evidence.unseen_labels(run, given, held)
    if run.deal.population == "test" and run.task.classes:
        by_class = [evidence.errors_by_class(run, given, own) for own in (trained, held)]
        sums["errors by class"] = np.array(by_class)
    sums |= evidence.optima(workspace, request, rows.number, given)
    if margins is not None and run.wanted.margins and request.round > run.rounds:
        sums["margins"] = evidence.margin_sums(run.wanted.margins, given, trained.sizes, margins)
        if request.masking:  # the later cuts weigh each site's rows differently
            sums["margins"][1:] = 0
        if trained.has_small_cell:  # the margins' signs are the errors
            sums["margins"] *= np.nan
    return sums


def _batches(workspace: Workspace, request: RoundRequest) -> Iterator[list[_RunRows]]:
    """Group the runs that are cheaper to score together, on the union of their rows."""
    groups: dict[object, list[int]] = defaultdict(list)
    for number in np.flatnonzero(request.scored).tolist():
        groups[workspace.kind_of(request.runs[number])].append(number)
    for numbers in groups.values():
        run = request.runs[numbers[0]]
        learner, table_rows = workspace.learner(run), workspace.dealt(run).rows.usable
        most = max(1, _MOST_SCORES // table_rows) if learner.scores_stacks else 1
        for first in range(0, len(numbers), most):
            batch = [_run_rows(workspace, request, n) for n in numbers[first : first + most]]
            if not (batch := [rows for rows in batch if len(rows.index)]):
                continue
            apart = (learner.fetch_cost + 1) * sum(len(rows.index) for rows in batch)
            together = (learner.fetch_cost + len(batch)) * table_rows
            yield from [batch] if together < apart else ([rows] for rows in batch)


def _run_rows(workspace: Workspace, request: RoundRequest, number: int) -> _RunRows:
    clients = workspace.row_sets(request, number)
    pieces = [sets[name] for name in request.runs[number].row_sets for sets in clients]
    table = workspace.dealt(request.runs[number]).rows
    return _RunRows(number, clients, table.members(np.concatenate(pieces)))


def _losses(
    workspace: Workspace, request: RoundRequest, batch: list[_RunRows]
) -> Iterator[tuple[_RunRows, Arrays]]:
    """Yield each run's losses by name, each [its rows]; and its outputs, if a metric needs them."""
    run = request.runs[batch[0].number]
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    labels = workspace.dealt(run).rows.y
    needed = np.zeros(len(labels), bool)
    for rows in batch:
        needed[rows.index] = True
    union, place = np.flatnonzero(needed), np.cumsum(needed) - 1
    inputs.prepare(union)
    models, blocks = request.models[[rows.number for rows in batch]], []
    for block in np.split(union, range(inputs.block_rows, len(union), inputs.block_rows)):
        table, places = inputs.locate(block)
        blocks.append(learner.score_in_place(models, table, places, labels[block]))
        if request.setup.metrics and any(request.runs[r.number].metrics != "none" for r in batch):
            blocks[-1][_OUTPUTS] = learner.predict(models, table.take(places, axis=0))
    losses = {name: np.concatenate([block[name] for block in blocks], axis=1) for name in blocks[0]}
    for model, rows in enumerate(batch):
        at = place[rows.index]
        yield rows, {name: loss[model].take(at, axis=0) for name, loss in losses.items()}


def _by_set(
    run: Run, given: Assignments, rows: _RunRows, table: Rows, losses: Arrays
) -> Iterator[tuple[RowSet, Scored]]:
    start, labels, groups = 0, table.y[rows.index], None
    for name in run.row_sets:
        sizes = np.array([len(sets[name]) for sets in rows.clients])
        if table.groups:
            groups = table.groups.sizes(np.concatenate([sets[name] for sets in rows.clients]))
        own = slice(start, start := start + (sizes if groups is None else groups).sum())
        part = {loss: values[own] for loss, values in losses.items()}
        weights = sizes * ~given.is_unseen if run.pools_rows else given.weight
        outputs = part.pop(_OUTPUTS, None)
        yield name, Scored(name, sizes, weights, labels[own], part, outputs, groups)


def _moments(run: Run, scored: Scored) -> Array:
    """Return `Totals.moments`. A row weighs its client's weight over that client's rows."""
    risks = scored.losses["risk"].astype(float)
    if run.task.class_weights and scored.name == RowSet.VALIDATION:
        risks *= np.array(run.task.class_weights)[scored.labels]  # as in the loss that is trained
    weights = np.repeat(scored.weights / np.maximum(scored.sizes, 1), scored.sizes)
    return np.array([weights, weights**2]) @ np.vander(
        group_means(risks, scored.groups), 3, increasing=True
    )


def _personal_risks(
    workspace: Workspace, request: RoundRequest, reply: RoundReply, rows: _RunRows
) -> _PersonalRisks:
    """Return the risks of each client's own model, by set and client, with its groups' sizes.

    An unseen client makes its model on half of its rows, and is scored on the others.
    """
    run, given = request.runs[rows.number], request.assignments
    assert run.personaliser
    algorithm, table = build(run.personaliser, Algorithm), workspace.dealt(run).rows
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    risks: _PersonalRisks = {name: [] for name in _WITH_METRICS if name in run.row_sets}
    for at, sets in enumerate(rows.clients, given.of_run(rows.number).start):
        tuned_on, model = sets[RowSet.TRAINED], None
        if given.is_unseen[at]:
            held, tuned_on = np.array_split(sets[RowSet.HELD_OUT], 2)
            workspace.site.check_scored(len(tuned_on))
            sets = sets | {RowSet.HELD_OUT: held}
        if len(tuned_on):
            job = job_on(workspace, request, at, tuned_on)
            job.round -= 1  # the request scores the round before
            job.lr, state = run.lr(job.round), dict(job.state)
            model = hooks.personal_model(algorithm, learner, run.training, job)
            if any(state.get(name) is not value for name, value in job.state.items()):
                reply.notes = (warning(_STATE_IS_LOST),)
        models = (request.models[rows.number] if model is None else model)[None]
        for name, found in risks.items():
            index = table.members(sets[name])
            score = learner.score(models, inputs.take(index), table.y[index]) if len(index) else {}
            sizes = table.groups.sizes(sets[name]) if table.groups and len(index) else None
            losses = score["risk"][0] if score else np.zeros(0)
            if least := workspace.least_alone(request.masking):
                losses = small_counts.raised(losses, sizes, least)
            found.append((losses, sizes))
    return risks
