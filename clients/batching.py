"""Packing jobs into batches. It serves speed alone: no job's arithmetic depends on its batch."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from clients.data.encoded import Encoded
from clients.jobs import Visit, make_job, seed_of
from clients.learners.base import Batch
from clients.protocol.arrays import Array, read_only
from clients.protocol.job import Job, Shard
from clients.protocol.messages import RoundRequest
from clients.protocol.model import SHARED_GRAM_ROWS
from clients.workspace import Workspace


def alike_jobs(workspace: Workspace, request: RoundRequest) -> list[Array]:
    """Group the assignments that train now by their learner, algorithm, table and trial.

    Runs that differ only in K, in R or on the server meet in one group, and so share shards.
    """
    active = np.flatnonzero(request.assignments.trains)
    numbers, starts = np.unique(request.assignments.run[active], return_index=True)
    groups: dict[object, list[Array]] = defaultdict(list)
    for number, own in zip(numbers, np.split(active, starts[1:]), strict=False):
        run = request.runs[number]
        trial = None if workspace.learner(run).joins_runs else run.trial
        groups[workspace.kind_of(run), run.algorithm, trial, run.noise is None].append(own)
    return [np.concatenate(group) for group in groups.values()]


def pack(
    workspace: Workspace, request: RoundRequest, visits: list[Visit], starts: Array
) -> Iterator[tuple[list[Visit], Batch]]:
    """Yield batches that start from `starts` [runs, parameters], each with its visits."""
    run = request.runs[visits[0].run]
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    small = {id(visit.rows): visit.rows for visit in visits if _is_small(visit)}
    large = [visit.rows[visit.shard.positions] for visit in visits if not _is_small(visit)]
    inputs.prepare(np.concatenate([*small.values(), *large]))
    labels, rates = workspace.dealt(run).rows.y, np.zeros((len(request.runs), 2))
    for number in {visit.run for visit in visits}:
        rates[number] = request.runs[number].lr(request.round), request.runs[number].lr_ratio
    # Where a client's rows are cut in several ways, one Gram matrix of them all costs least.
    cuts = request.assignments.shards[[visit.assignment for visit in visits]]
    from_whole = bool(run.training.steps or np.ptp(cuts))

    for by_shard in _fill(visits, inputs.row_bytes, 8 * learner.layout.size, learner.batch_bytes):
        packed = [visit for sharing in by_shard for visit in sharing]
        firsts = [sharing[0] for sharing in by_shard]
        index = np.concatenate([visit.rows[visit.shard.positions] for visit in firsts])
        table, places = inputs.locate(index)
        has_grams = learner.wants_gram and _is_small(firsts[0]) and not run.noise

        def job(at: int, shard: Shard, packed: list[Visit] = packed) -> Job:
            return make_job(request, packed[at], shard, starts[packed[at].run], learner.layout)

        batch = Batch(
            models=read_only(starts),
            rates=rates,
            table=table,
            index=places,
            y=labels[index],
            edges=np.cumsum([0, *(len(visit.shard.positions) for visit in firsts)]),
            grams=[_gram(inputs, visit, from_whole) for visit in firsts] if has_grams else None,
            seeds=np.array([seed_of(request, visit) for visit in firsts]),
            pairs=np.array([(v.run, at) for at, sharing in enumerate(by_shard) for v in sharing]),
            make_job=job,
        )
        yield packed, batch


def _fill(
    visits: list[Visit], row_bytes: int, model_bytes: int, batch_bytes: int
) -> Iterator[list[list[Visit]]]:
    """Yield the visits of each batch, grouped by the shard that they share."""
    # Small and large clients take different loops, so they never share a batch.
    for _, same_size in groupby(visits, _is_small):
        by_shard: list[list[Visit]] = []
        size = 0
        for _, group in groupby(same_size, lambda v: (v.client, id(v.shard), v.rows.tobytes())):
            sharing = list(group)
            by_shard.append(sharing)
            size += len(sharing[0].shard.positions) * row_bytes + len(sharing) * model_bytes
            if size >= batch_bytes:
                yield by_shard
                by_shard, size = [], 0
        if by_shard:
            yield by_shard


def _is_small(visit: Visit) -> bool:
    return len(visit.rows) <= SHARED_GRAM_ROWS


def _gram(inputs: Encoded, visit: Visit, from_whole: bool) -> Array:
    if from_whole:
        return inputs.gram_block(visit.rows, visit.shard.positions)
    return inputs.gram(visit.rows[visit.shard.positions])
