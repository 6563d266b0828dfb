"""Packing jobs into batches. It serves speed alone: no job's arithmetic depends on its batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from clients.jobs import make_job
from clients.learners.base import Batch, Learner
from clients.protocol.arrays import Array, read_only
from clients.protocol.job import Job, Shard
from clients.protocol.messages import RoundRequest
from clients.protocol.model import SHARED_GRAM_ROWS, Layout
from clients.visits import Client, Visits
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
    workspace: Workspace, request: RoundRequest, visits: Visits, starts: Array
) -> Iterator[tuple[Visits, Batch]]:
    """Yield batches that start from `starts` [runs, parameters], each with its visits."""
    run = request.runs[visits.run[0]]
    learner, inputs = workspace.learner(run), workspace.encoded(run)
    labels, rates = workspace.dealt(run).rows.y, np.zeros((len(request.runs), 2))
    for number in set(visits.run.tolist()):
        rates[number] = request.runs[number].lr(request.round), request.runs[number].lr_ratio
    # Where a client's rows are cut in several ways, one Gram matrix of them all costs least.
    from_whole = run.training.steps or np.ptp(request.assignments.shards[visits.assignment])
    for packed in _split(visits, inputs.row_bytes, learner):
        opens = _opens_a_shard(packed)
        firsts = packed.take(opens)
        pairs = list(zip(firsts.client.tolist(), firsts.cut.tolist(), strict=True))
        clients = {client: visits.clients[client] for client, _ in pairs}
        shards = [clients[client].rows[visits.cuts[cut].positions] for client, cut in pairs]
        index, grams = np.concatenate(shards), None
        if learner.wants_gram and _is_small(clients[pairs[0][0]]) and not run.noise:
            inputs.prepare(np.concatenate([client.rows for client in clients.values()]))
            if from_whole:
                whole = {at: inputs.gram(client.rows) for at, client in clients.items()}
                grams = [_block(whole[client], visits.cuts[cut].positions) for client, cut in pairs]
            else:
                grams = list(map(inputs.gram, shards))
        inputs.prepare(index)
        table, places = inputs.locate(index)
        seeds = {at: client.seed(request.round) for at, client in clients.items()}
        batch = Batch(
            models=read_only(starts),
            rates=rates,
            table=table,
            index=places,
            y=labels[index],
            edges=np.cumsum([0, *map(len, shards)]),
            grams=grams,
            seeds=np.array([seeds[client] for client, _ in pairs]),
            pairs=np.column_stack([packed.run, np.cumsum(opens) - 1]),
            make_jobs=partial(_jobs, request, packed, read_only(starts), learner.layout),
        )
        yield packed, batch


def _jobs(
    request: RoundRequest, visits: Visits, starts: Array, layout: Layout, shards: Iterable[Shard]
) -> Iterator[Job]:
    for visit, shard in zip(visits, shards, strict=True):
        yield make_job(request, visit, shard, starts[visit.run], layout)


def _is_small(client: Client) -> bool:
    return len(client.rows) <= SHARED_GRAM_ROWS


def _block(gram: Array, positions: Array) -> Array:
    """Return the part of a client's Gram matrix that belongs to some ascending positions."""
    first, last = positions.item(0), positions.item(-1)
    if last - first + 1 == len(positions):
        return gram[first : last + 1, first : last + 1]
    return gram[np.ix_(positions, positions)]


def _opens_a_shard(visits: Visits) -> Array:
    """Mark the jobs that do not share the shard of the job before."""
    opens = np.ones(len(visits), bool)
    opens[1:] = (visits.client[1:] != visits.client[:-1]) | (visits.cut[1:] != visits.cut[:-1])
    return opens


def _split(visits: Visits, row_bytes: int, learner: Learner) -> Iterator[Visits]:
    """Yield the visits of each batch. Jobs that share a shard stay together."""
    firsts = np.flatnonzero(_opens_a_shard(visits))
    rows = np.array([len(visits.cuts[cut].positions) for cut in visits.cut[firsts].tolist()])
    bytes_before = (np.cumsum(rows) - rows) * row_bytes + firsts * 8 * learner.layout.size
    part = bytes_before // learner.batch_bytes
    # Small and large clients take different loops, so they never share a batch.
    is_small = np.array([_is_small(visits.clients[at]) for at in visits.client[firsts].tolist()])
    is_new = (part[1:] != part[:-1]) | (is_small[1:] != is_small[:-1])
    for first, stop in pairwise([0, *firsts[1:][is_new], len(visits)]):
        yield visits.take(slice(first, stop))
