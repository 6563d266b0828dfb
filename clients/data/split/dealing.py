"""Which rows each client gets in a trial. Every process rebuilds the same deal from the seed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from clients.data.dataset import Dataset
from clients.data.split.partitioners import split_rows
from clients.data.split.pool import Pool, Rows
from clients.protocol.arrays import Array
from clients.protocol.data import Scaling
from clients.protocol.errors import InputError
from clients.protocol.run import Partition, TrainedRows, dealt_names, unseen_rows
from clients.protocol.seeds import Purpose, stream


class ClientRows(NamedTuple):
    """A client's training rows, in the order of its shards, and the rows that it keeps aside."""

    train: Array
    held: Array
    validation: Array = np.zeros(0, np.int64)


RowsOf = Callable[[str, int], ClientRows]
"""Takes a client's name and its n, which is 0 for an unseen client."""


@dataclass(frozen=True)
class Dealt:
    """One trial's rows and whose they are.

    Attributes:
        optima: Each client's best model, if known.
        share: The part of all clients whose rows these are.
    """

    rows: Rows
    rows_of: RowsOf
    optima: dict[str, Array] = field(default_factory=dict)
    share: float = 1.0


_FIRST_TRIALS_DRAWS = 20
_MOST_DRAWS = 5000


class _OutOfRowsError(InputError):
    """One draw of Dirichlet clients wants more rows of a class than there are."""


def deal_rows(pool: Pool, deal: Partition, trial: int, known: Array | None = None) -> RowsOf:
    """Deal a pool. Rows marked in `known` [rows] may train again, but are never held out."""
    # Validation rows come from the training split, even where the test split is reported.
    own = replace(deal, population="held-out") if deal.validation else deal
    deal_to = with_validation(_deal_training_split(pool, own, trial, known), deal)
    if deal.population != "test":
        return deal_to
    test = stream(deal.seed, Purpose.TEST_DEAL, trial).permutation(pool.test)
    return lambda name, n: deal_to(name, n)._replace(held=_block(test, name, len(test) // deal.K))


def _deal_training_split(pool: Pool, deal: Partition, trial: int, known: Array | None) -> RowsOf:
    fresh = np.ones(len(pool.y), bool) if known is None else ~known
    dealer = {"iid": _iid, "dirichlet": _dirichlet}.get(deal.partition, _own_rows)
    deal_to = dealer(pool, deal, trial, fresh)

    def rows_of(name: str, n: int) -> ClientRows:
        train, held, _ = deal_to(name, n)
        if n and deal.in_time:  # a table's rows are sorted by time when it is read
            train, latest = np.split(np.sort(np.append(train, held)), [n])
            held = latest[fresh[latest]]
        if n:
            held = held[: deal.spare]
        needs_rows = deal.population != "test" and (deal.holds_out or deal.validation)
        if not len(held) and (needs_rows or not n):
            beside = "" if known is None else ", beside those that the first model trained on"
            raise InputError(
                f"Client {name} has no rows left to measure its risk on{beside}. Lower K, n or "
                "unseen, or set population=test."
            )
        return ClientRows(train, held)

    return rows_of


def known_rows(dataset: Dataset, records: Sequence[TrainedRows]) -> Array | None:
    """Mark the rows that a model was trained on, by dealing them again; None if it had others."""
    known = None
    for record in records:
        if dataset.fingerprint not in record.fingerprints:
            continue
        on_slice = record.deal.trains_on_slice
        pool = Pool(dataset, record.classes, partial=True, trains_on_slice=on_slice)
        # Dealt as if for the test split, which asks for no held-out rows.
        deal = replace(record.deal, population="test")
        deal_to = _deal_training_split(pool, deal, record.trial, known)
        if known is None:
            known = np.zeros(len(pool.y), bool)
        for name, n in zip(record.clients, record.rows, strict=True):
            if deal.partition != "natural" or name in pool.clients:
                known[deal_to(name, n).train] = True
        if dataset.groups:
            known = np.isin(dataset.groups.codes, dataset.groups.codes[known])
    return known


def _number(name: str) -> int:
    return int(name.rpartition("-")[2])


def _block(rows: Array, name: str, size: int) -> Array:
    """Return a numbered client's part of rows that are cut into blocks of one size."""
    return rows[_number(name) * size :][:size]


def _leaving_fresh_rows(order: Array, fresh: Array, trained: int, needed: int) -> Array:
    """Put the fresh rows last if, by this trial's luck, too few of them would be held out."""
    if fresh[order[trained:]].sum() >= needed:
        return order
    return order[np.argsort(fresh[order], kind="stable")]


def _iid(pool: Pool, deal: Partition, trial: int, fresh: Array) -> RowsOf:
    order = stream(deal.seed, Purpose.DEAL, trial).permutation(pool.train)
    size = unseen_rows(len(order), deal.unseen)
    aside = np.flatnonzero(fresh[order])[: size * deal.unseen]
    unseen, order = order[aside], np.delete(order, aside)
    order = _leaving_fresh_rows(order, fresh, deal.K * deal.n, deal.K)
    rest = order[deal.K * deal.n :]
    rest = rest[fresh[rest]]
    # Equal shares, so that all held-out rows weigh the same and the exact binomial bound holds.
    share = len(rest) // deal.K

    def rows_of(name: str, n: int) -> ClientRows:
        held = _block(rest, name, share) if n else _block(unseen, name, size)
        return ClientRows(_block(order, name, n), held)

    return rows_of


def _own_rows(pool: Pool, deal: Partition, trial: int, fresh: Array) -> RowsOf:
    """Cut in two the rows that the data, or a division of all rows, give to each client."""
    parts = {} if deal.partition == "natural" else split_rows(pool, deal, trial)

    def rows_of(name: str, n: int) -> ClientRows:
        if parts:
            order = parts[name]
        else:
            rng = stream(deal.seed, Purpose.DEAL, trial, client=name)
            order = rng.permutation(pool.clients[name])
        order = _leaving_fresh_rows(order, fresh, n, 1)
        return ClientRows(order[:n], order[n:][fresh[order[n:]]])

    return rows_of


def _dirichlet(pool: Pool, deal: Partition, trial: int, fresh: Array) -> RowsOf:
    """Draw clients until their rows can be dealt.

    The first trial alone decides whether a setting is possible. Once it has shown that some draws
    succeed, later trials draw for as long as it takes, so adding trials is never refused.
    """
    draws = _MOST_DRAWS if trial else _FIRST_TRIALS_DRAWS
    for attempt in range(draws - 1):
        with suppress(_OutOfRowsError):
            return _draw_dirichlet(pool, deal, trial, fresh, attempt)
    return _draw_dirichlet(pool, deal, trial, fresh, draws - 1)


def was_redrawn(pool: Pool, deal: Partition, trial: int, known: Array | None) -> bool:
    """Whether a Dirichlet trial's first draw of clients could not be dealt."""
    fresh = np.ones(len(pool.y), bool) if known is None else ~known
    with suppress(_OutOfRowsError):
        _draw_dirichlet(pool, deal, trial, fresh, 0)
        return False
    return True


def _draw_dirichlet(pool: Pool, deal: Partition, trial: int, fresh: Array, attempt: int) -> RowsOf:
    """Each client draws its own mix of classes, and then each of its rows from that mix."""
    order = stream(deal.seed, Purpose.DEAL, trial).permutation(pool.train)
    classes = len(pool.schema.classes)
    decks = [order[pool.y[order] == label] for label in range(classes)]
    unseen, clients = dealt_names(deal.unseen, unseen=True), dealt_names(deal.K)
    rngs = {
        name: stream(deal.seed, Purpose.DEAL, trial, client=name, round=attempt)
        for name in unseen + clients
    }
    mixes = {name: rng.dirichlet(np.full(classes, deal.alpha)) for name, rng in rngs.items()}

    def draw(name: str, count: int, *, only_fresh: bool) -> Array:
        labels = rngs[name].choice(classes, count, p=mixes[name])
        rows = np.empty(count, np.int64)
        for label, wanted in enumerate(np.bincount(labels, minlength=classes)):
            deck = decks[label]
            places = np.flatnonzero(fresh[deck]) if only_fresh else np.arange(len(deck))
            if wanted > len(places):
                raise _OutOfRowsError(
                    f"partition='dirichlet' runs out of class {pool.schema.classes[label]!r} with "
                    f"K={deal.K}, n={deal.n} and alpha={deal.alpha:g}. Lower K or n, raise "
                    "alpha, or set partition=dirichlet-split."
                )
            rows[labels == label] = deck[places[:wanted]]
            decks[label] = np.delete(deck, places[:wanted])
        return rows

    size = unseen_rows(len(order), deal.unseen)
    dealt = {name: ClientRows(order[:0], draw(name, size, only_fresh=True)) for name in unseen}
    train = {name: draw(name, deal.n, only_fresh=False) for name in clients}
    # As many held-out rows as the scarcest class safely allows. The count is fixed before their
    # labels are drawn, since stopping when a class runs out would bias them.
    left = np.array([fresh[deck].sum() for deck in decks])
    demand = sum(mixes[name] for name in clients)
    safe = np.maximum(left - 4 * np.sqrt(left), left / 8) / np.maximum(demand, 1e-9)
    held = 0 if deal.population == "test" else max(1, int(safe.min()))
    dealt |= {name: ClientRows(train[name], draw(name, held, only_fresh=True)) for name in clients}
    return lambda name, _: dealt[name]


def with_validation(deal_to: RowsOf, deal: Partition) -> RowsOf:
    """Let half of the rows that a client keeps aside validate; all, if other rows are reported."""

    def rows_of(name: str, n: int) -> ClientRows:
        train, aside, _ = deal_to(name, n)
        is_reported = deal.holds_out and deal.population != "test"
        cut = len(aside) // 2 if is_reported else len(aside)
        return ClientRows(train, aside[cut:], aside[:cut]) if n else ClientRows(train, aside)

    return rows_of if deal.validation else deal_to


def with_noisy_copies(rows: Rows, scaling: Scaling, seed: int, deviation: float) -> Rows:
    """Append a copy of every row with Gaussian noise, in units of the standardised inputs."""
    clean = np.asarray(rows.x)
    noise = stream(seed, Purpose.INPUT_NOISE).standard_normal(clean.shape, np.float32)
    noise *= deviation * np.array(scaling.deviation, np.float32)
    x = np.concatenate([clean, clean + noise])
    return Rows((rows.key, scaling, seed, deviation), x, np.tile(rows.y, 2), rows.groups)


def with_noise(deal_to: RowsOf, clean_rows: int, deal: Partition, trial: int) -> RowsOf:
    """Send the noisy clients to the noisy copies of their rows."""

    def is_noisy(name: str, n: int) -> bool:
        if n == 0 or deal.partition == "natural":  # drawn, so that such clients are independent
            rng = stream(deal.seed, Purpose.INPUT_NOISE, trial, client=name)
            return rng.random() < deal.noisy_clients
        k, share = _number(name), deal.noisy_clients + 1e-12
        return int((k + 1) * share) > int(k * share)

    def rows_of(name: str, n: int) -> ClientRows:
        offset = clean_rows * is_noisy(name, n)
        return ClientRows(*(rows + offset for rows in deal_to(name, n)))

    return rows_of
