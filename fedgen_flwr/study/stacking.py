"""Grouping a study's runs into stacks that fit in memory, and what they will take."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from clients.protocol.algorithm import Algorithm
from clients.protocol.messages import CACHE_SHARE
from clients.protocol.model import SHARED_GRAM_ROWS
from clients.protocol.plugins import overrides
from fedgen_flwr.certificates.entry import Entry, grouped

_SECONDS_PER_CLIENT = 1.5e-4
"""About what a job or a client's evaluation costs beside its arithmetic."""
_BYTES_PER_PARAMETER = 64
"""A run's model is at once in the state, in a message and on a node, and in float64 in a reply."""
_BYTES_PER_CLIENT = 600
"""A client's assignment, receipt and figures, in the same places."""
_BYTES_PER_RETURNED_PARAMETER = 20
"""A client's own model is in float32 on a node and in a reply, and in float64 in the algorithm."""
_HISTOGRAM_BYTES = 1_000_000
"""What the default metrics of a two-class table take in the same places."""
_BYTES_PER_STORED_STATE_VALUE = 24
"""A client's state, in float64, is on the server, and twice in a checkpoint being written."""
_BYTES_PER_SENT_STATE_VALUE = 24
"""The state of a client that trains is also in a request and a reply."""


def cut_into_stacks(entries: Sequence[Entry], *, simulated: bool) -> Iterator[list[Entry]]:
    """Group runs that can be trained together, within the budget."""
    # A simulation keeps runs with different features apart, so that its cache holds.
    kinds = grouped(entries, lambda entry: entry.kind(by_features=simulated))
    cuts = len({entry.plan.R for entry in entries})
    for alike in (part for kind in kinds for part in _by_scaling(kind, simulated)):
        budget = alike[0].config.memory * 1e9 * (1 - CACHE_SHARE)
        stack: list[Entry] = []
        used = 0
        for together in inseparable(alike):
            size = sum(run_bytes(entry, cuts) for entry in together)
            if stack and used + size > budget:
                yield stack
                stack, used = [], 0
            stack += together
            used += size
        yield stack


def _by_scaling(entries: list[Entry], simulated: bool) -> list[list[Entry]]:
    """Keep runs with different scalings apart, if a node could not cache the features of all.

    Each choice of training clients, as under `unseen=each`, has its own scaling. In one stack,
    their features would be computed anew in every round.
    """
    by_task = grouped(entries, lambda entry: entry.plan.run.task)
    room, each = _cache_bytes(entries[0]), entries[0].setting.model.feature_bytes
    # Candidates that are compared must stay in one stack, even if they differ in class-weight.
    splits_candidates = any(
        len({e.plan.run.task for e in runs}) > 1 for runs in inseparable(entries)
    )
    if simulated and each <= room < each * len(by_task) and not splits_candidates:
        return by_task
    return [entries]


def _cache_bytes(entry: Entry) -> float:
    return entry.config.memory * 1e9 * CACHE_SHARE


def expected_seconds(entries: Sequence[Entry]) -> float:
    """Estimate one node's time to encode, train and score, for the runs whose model was timed."""
    seconds, encodings = 0.0, {}
    for entry in entries:
        plan, info = entry.plan, entry.setting.model
        if not info.speed:
            continue
        share = len(plan.clients) / entry.config.K
        scorings = share * (len(plan.evaluate_at) + 1)
        seconds += entry.trained_rows / info.speed.rows_per_second
        seconds += scorings * info.speed.scoring
        if not info.wants_gram:  # with Gram matrices, jobs stay packed and cost next to nothing
            drawn = plan.per_round or len(plan.clients)
            jobs = plan.run.rounds * drawn
            seconds += _SECONDS_PER_CLIENT * (jobs + scorings * len(plan.clients))
        if info.feature_bytes > _cache_bytes(entry):  # they are computed whenever they are used
            passes = plan.run.rounds if plan.all_rows else entry.config.passes
            seconds += (scorings + share * passes) * info.speed.encoding
        else:
            encodings[plan.run.task, entry.kind(by_features=True)] = info.speed.encoding
    return seconds + sum(encodings.values())


def inseparable(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """Group the runs that must share a stack: a run's repeats, a pair, or compared candidates."""
    for _, group in groupby(entries, _what_binds):
        yield list(group)


def _what_binds(entry: Entry) -> object:
    return entry.compared_with or (id(entry.setting), entry.plan.run.trial, entry.extra)


def run_bytes(entry: Entry, cuts: int = 1) -> int:
    """Estimate a run's memory, where `cuts` values of R share each client's Gram matrix."""
    plan, info, algorithm = entry.plan, entry.setting.model, entry.setting.algorithm
    size, per_client = info.layout.size, _BYTES_PER_CLIENT
    share = (plan.per_round or len(plan.clients)) / len(plan.clients)
    if algorithm.needs_models:
        per_client += int(share * _BYTES_PER_RETURNED_PARAMETER * size)
    if info.wants_gram and plan.rows[0] <= SHARED_GRAM_ROWS:
        per_client += 4 * plan.rows[0] ** 2 // cuts
    if algorithm.trains and overrides(algorithm, Algorithm, "finish", "stays"):
        # A state is taken to be as large as a model.
        per_value = _BYTES_PER_STORED_STATE_VALUE + share * _BYTES_PER_SENT_STATE_VALUE
        per_client += int(per_value * size)
    per_run = (_BYTES_PER_PARAMETER + 4 * len(plan.kept_rounds)) * size
    if not algorithm.trains:
        per_run += _BYTES_PER_PARAMETER * info.sums_size
    has_metrics = any(one.statistic.key == "metrics" for one in plan.run.measurements)
    classes = plan.run.task.classes
    if has_metrics and classes and entry.config.has_own_data:
        per_run += _HISTOGRAM_BYTES * max(1, classes // 8)
    return per_run + per_client * (len(plan.clients) + len(plan.unseen))
