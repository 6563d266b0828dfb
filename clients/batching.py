"""Packing jobs into batches. It serves speed alone: no job's arithmetic depends on its batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby

import numpy as np

from clients.jobs import Visit, make_job, seed_of
from clients.learners.base import Batch, Learner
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
        hooks = run.algorithm, run.fault, run.noise is None
        groups[workspace.kind_of(run), hooks, trial].append(own)
    return [np.concatenate(group) for group in groups.values()]


def pack(
    workspace: Workspace, request: RoundRequest, visits: list[Visit], starts: Array
) -> Iterator[tuple[list[Visit], Batch]]:
    """Yield batches that start from `starts` [runs, parameters], each with its visits."""
    run = request.runs[visits[0].run]
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    # A small client's rows are all encoded now, since its Gram matrix may need them all.
    needed = [visit.rows if _is_small(visit) else visit.shard_rows for visit in visits]
    inputs.prepare(np.concatenate(list({id(rows): rows for rows in needed}.values())))
    labels, rates = workspace.dealt(run).rows.y, np.zeros((len(request.runs), 2))
    for number in {visit.run for visit in visits}:
        rates[number] = request.runs[number].lr(request.round), request.runs[number].lr_ratio
    # Where a client's rows are cut in several ways, one Gram matrix of them all costs least.
    cuts = request.assignments.shards[[visit.assignment for visit in visits]]
    from_whole = run.training.steps or np.ptp(cuts)

    def gram(visit: Visit) -> Array:
        if from_whole:
            return inputs.gram_block(visit.rows, visit.shard.positions)
        return inputs.gram(visit.shard_rows)

    def job(packed: list[Visit], at: int, shard: Shard) -> Job:
        return make_job(request, packed[at], shard, starts[packed[at].run], learner.layout)

    # Small and large clients take different loops, so they never share a batch.
    for is_small, same_size in groupby(visits, _is_small):
        has_grams = learner.wants_gram and is_small and not run.noise
        for by_shard in _fill(same_size, inputs.row_bytes, learner):
            packed = [visit for sharing in by_shard for visit in sharing]
            firsts = [sharing[0] for sharing in by_shard]
            shards = [visit.shard_rows for visit in firsts]
            index = np.concatenate(shards)
            table, places = inputs.locate(index)
            batch = Batch(
                models=read_only(starts),
                rates=rates,
                table=table,
                index=places,
                y=labels[index],
                edges=np.cumsum([0, *map(len, shards)]),
                grams=list(map(gram, firsts)) if has_grams else None,
                seeds=np.array([seed_of(request, visit) for visit in firsts]),
                pairs=np.array([(v.run, at) for at, own in enumerate(by_shard) for v in own]),
                make_job=partial(job, packed),
            )
            yield packed, batch


def _is_small(visit: Visit) -> bool:
    return len(visit.rows) <= SHARED_GRAM_ROWS


def _fill(visits: Iterable[Visit], row_bytes: int, learner: Learner) -> Iterator[list[list[Visit]]]:
    """Yield the visits of each batch, grouped by the shard that they share."""
    by_shard: list[list[Visit]] = []
    size, model_bytes = 0, 8 * learner.layout.size
    for _, group in groupby(visits, lambda v: (v.client, id(v.shard), v.rows.tobytes())):
        sharing = list(group)
        by_shard.append(sharing)
        size += len(sharing[0].shard.positions) * row_bytes + len(sharing) * model_bytes
        if size >= learner.batch_bytes:
            yield by_shard
            by_shard, size = [], 0
    if by_shard:
        yield by_shard
