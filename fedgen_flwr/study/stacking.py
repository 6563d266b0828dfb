"""Grouping a study's runs into stacks that fit in memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from clients.protocol.algorithm import Algorithm
from clients.protocol.messages import CACHE_SHARE
from clients.protocol.plugins import overrides
from clients.protocol.specs import SHARED_GRAM_ROWS
from fedgen_flwr.study.planner import Entry

_BYTES_PER_PARAMETER = 64
"""A run's model is at once in the state, in a message and on a node, and in float64 in a reply."""
_BYTES_PER_STATE_VALUE = 48
"""A client's state, in float64, is on the server, and twice in each of a request and a reply."""


def cut_into_stacks(entries: Sequence[Entry], *, simulated: bool) -> Iterator[list[Entry]]:
    """Group runs that can ride together, within the budget. Repeats and pairs stay together."""
    kinds: dict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        training, algorithm = entry.plan.run.training, entry.conditions.algorithm
        each_model = algorithm.needs_models and entry.plan.algorithm == entry.setting.algorithm
        # A simulation keeps runs with different features apart, so that its cache holds.
        features = (training.gamma, training.seed) if simulated else ()
        layout = tuple(vars(entry.conditions.model.layout).values())
        kinds[layout, entry.plan.order, each_model, features].append(entry)
    cuts = len({entry.plan.R for entry in entries})
    for alike in kinds.values():
        budget = alike[0].setting.config.memory * 1e9 * (1 - CACHE_SHARE)
        stack: list[Entry] = []
        used = 0
        for _, group in groupby(alike, lambda e: (id(e.setting), e.plan.run.trial, e.extra)):
            repeats = list(group)
            size = len(repeats) * run_bytes(repeats[0], cuts)
            if stack and used + size > budget:
                yield stack
                stack, used = [], 0
            stack += repeats
            used += size
        yield stack


def run_bytes(entry: Entry, cuts: int = 1) -> int:
    """Estimate a run's memory, where `cuts` values of R share each client's Gram matrix."""
    plan, info, algorithm = entry.plan, entry.conditions.model, entry.conditions.algorithm
    size, per_client = info.layout.size, 600
    if algorithm.needs_models:
        per_client += 20 * size
    if info.wants_gram and plan.rows[0] <= SHARED_GRAM_ROWS:
        per_client += 4 * plan.rows[0] ** 2 // cuts
    if plan.run.algorithm and algorithm.trains and overrides(algorithm, Algorithm, "finish"):
        per_client += _BYTES_PER_STATE_VALUE * size  # taking a state to be as large as a model
    per_run = (_BYTES_PER_PARAMETER + 4 * len(plan.run.wanted.models)) * size
    if not algorithm.trains:  # it sends sums, which are taken to be a square matrix
        per_run *= size
    return per_run + per_client * (len(plan.clients) + len(plan.unseen))
