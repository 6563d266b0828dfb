"""The metrics' sums over a run's clients, and each client's own figures."""

from dataclasses import dataclass

import numpy as np

from clients.protocol.messages import RoundReply, RoundRequest, add_to
from clients.protocol.metric import Metric
from clients.protocol.specs import Array, Arrays, read_only

_JACKKNIFE_GROUPS = 10


@dataclass(frozen=True)
class Outputs:
    """A run's outputs and labels: each client's training rows, and then each one's other rows."""

    number: int
    sizes: Array
    outputs: Array
    labels: Array


def add_metrics(
    metrics: dict[str, Metric],
    request: RoundRequest,
    reply: RoundReply,
    scored: Outputs,
    other_rows: str = "population",
) -> None:
    """Weigh each client's sums as its rows weigh in the risk; 'GROUP/weight' is the total."""
    run, given = request.runs[scored.number], request.assignments
    first, totals = given.of_run(scored.number).start, reply.sums[scored.number]
    is_last = other_rows == "population" and request.round > run.last_scored
    edges = np.cumsum(scored.sizes.ravel())[:-1]
    pieces = (np.split(read_only(rows), edges) for rows in (scored.outputs, scored.labels))
    for piece, (outputs, labels) in enumerate(zip(*pieces, strict=True)):
        is_held, client = divmod(piece, scored.sizes.shape[1])
        at = first + client
        if given.rows[at] == 0:
            group, weight = "unseen", len(labels) if run.by_size else 1
        else:
            group, weight = other_rows if is_held else "empirical", given.weight[at]
        if not len(labels) or not (group == "unseen" or given.seen[at] or run.counts_undrawn):
            continue
        add_to(totals, {f"{group}/weight": np.ones(())}, weight)
        for name, metric in metrics.items():
            means = _means(metric, outputs, labels)
            add_to(totals, {f"{group}/{name}/{key}": v for key, v in means.items()}, weight)
            if is_last and run.metrics == "by client":
                own = {
                    "figure": metric.figure(means),
                    "curve": metric.curve(means) if is_held else None,
                }
                if group == "unseen":
                    own["error"] = _standard_error(metric, outputs, labels)
                for kind, value in own.items():
                    if value is not None:
                        key = f"{'held' if is_held else 'train'}/{kind}/{name}"
                        reply.slot(key, (len(given.run), *np.shape(value)), np.nan)[at] = value


def _means(metric: Metric, outputs: Array, labels: Array) -> Arrays:
    return {key: np.asarray(v) / len(labels) for key, v in metric.sums(outputs, labels).items()}


def _standard_error(metric: Metric, outputs: Array, labels: Array) -> float:
    """Return the jackknife's. An unseen client has the same rows in all trials, which hides it."""
    if (count := min(_JACKKNIFE_GROUPS, len(labels))) < 2:
        return np.nan
    group = np.arange(len(labels)) % count
    figures = [
        metric.figure(_means(metric, outputs[group != out], labels[group != out]))
        for out in range(count)
    ]
    return float(np.std(figures) * np.sqrt(count - 1))
