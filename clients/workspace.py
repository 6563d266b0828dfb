"""What a node holds: its data, dealt and encoded on demand, and its learners."""

import threading
from dataclasses import dataclass, replace
from functools import cache, lru_cache

from clients.data.dataset import Dataset
from clients.data.encoded import Encoded, encoded
from clients.data.recent import Recent
from clients.data.split import dealing
from clients.data.split.dealing import ClientRows, Dealt
from clients.data.split.pool import Pool
from clients.data.split.shards import seen_positions, shard_positions
from clients.data.split.synthetic import deal_regression
from clients.learners.base import Learner
from clients.learners.registry import Factory, encoder_of, make_learner
from clients.protocol.errors import InputError
from clients.protocol.messages import RoundRequest, Setup
from clients.protocol.specs import Deal, Run, Scaling


@dataclass(frozen=True)
class Site:
    """What a node's owner has decided, and the server cannot change. No name: a simulation."""

    name: str = ""
    nodes: int = 0
    unseen: bool = False
    min_rows: int = 0
    learner: Factory | None = None

    def check_shard(self, rows: int) -> None:
        """Refuse to compute on so few rows that the result would give them away."""
        if rows < self.min_rows:
            raise InputError(
                f"A shard of {rows} rows is below this site's min-rows={self.min_rows}. "
                "Lower R, or raise n."
            )


class Workspace:
    """One node's view of a study. All that it keeps serves speed alone."""

    def __init__(self, site: Site, dataset: Dataset | None, setup: Setup) -> None:
        """`dataset` is None for the synthetic regression, whose rows are drawn when dealt."""
        self.site, self.setup = site, setup
        self.pool = Pool(dataset, setup.data.classes, partial=bool(site.name)) if dataset else None
        self.rows = self.pool.rows(setup.schema) if self.pool else None
        self.known = dealing.known_rows(dataset, setup.known) if dataset else None
        self._dealt = Recent[Dealt](self._deal_bytes)
        self._noisy_copies = lru_cache(maxsize=1)(dealing.with_noisy_copies)
        self._noisy_lock = threading.Lock()

    def learner(self, run: Run) -> Learner:
        """Return a run's learner."""
        return make_learner(run.task, run.training, self.site.learner)

    def kind_of(self, run: Run) -> object:
        """Return what runs have in common if one learner can take them together."""
        training = run.training
        if self.learner(run).joins_runs:
            training = replace(training, lr=0.0, lr_decay=1.0, proximal=0.0)
        return run.task, training, self.dealt(run).rows.key

    def dealt(self, run: Run) -> Dealt:
        """Return a run's rows, and which are whose."""
        units = run.task.scaling if run.deal.noisy_clients else None
        key = (run.deal, run.trial, units)
        return self._dealt.get(key, lambda: self._deal(*key), self.setup.cache_bytes // 8)

    def rows_so_far(self, request: RoundRequest, number: int) -> list[ClientRows]:
        """Return for each client of a run the rows that it has trained on, and those held out."""
        run, given = (
            request.runs[number],
            request.assignments.take(request.assignments.of_run(number)),
        )
        rows_of, found = self.dealt(run).rows_of, []
        columns = (given.client, given.rows, given.seen, given.shards)
        for client, rows, seen, shards in zip(*(c.tolist() for c in columns), strict=True):
            train, held = rows_of(name := request.names[client], rows)
            trained = train[seen_positions(run, name, rows, seen, shards)]
            later = train[len(trained) :]
            found.append(ClientRows(trained, later if run.checkpoint and rows else held))
        return found

    def next_and_latest(self, request: RoundRequest, number: int) -> list[ClientRows]:
        """Return each client's shard of this round and its held-out rows, if it trains now."""
        given = request.assignments.take(request.assignments.of_run(number))
        rows_of, found = self.dealt(request.runs[number]).rows_of, []
        columns = (given.client, given.rows, given.shard, given.shards)
        for client, rows, shard, shards in zip(*(c.tolist() for c in columns), strict=True):
            train, held = rows_of(request.names[client], rows)
            if shard < 0:
                found.append(ClientRows(train[:0], held[:0]))
            else:
                found.append(ClientRows(train[shard_positions(rows, shard, shards)], held))
        return found

    def validation_rows(self, request: RoundRequest, number: int) -> list[ClientRows]:
        """Return each client's validation rows, as if they were held out."""
        validation_of, given = self.dealt(request.runs[number]).validation_of, request.assignments
        assert validation_of
        own = given.of_run(number)
        pairs = zip(given.client[own].tolist(), given.rows[own].tolist(), strict=True)
        found = (validation_of(request.names[client], rows) for client, rows in pairs)
        return [ClientRows(rows.train[:0], rows.held) for rows in found]

    def _deal_bytes(self, dealt: Dealt) -> int:
        return 24 * dealt.rows.usable + (0 if self.pool else dealt.rows.x.nbytes)

    def encoded(self, run: Run) -> Encoded:
        """Return a run's rows as its learner wants them."""
        encoder = encoder_of(self.learner(run), run.task)
        return encoded(self.dealt(run).rows, encoder, self.setup.cache_bytes)

    def _deal(self, deal: Deal, trial: int, noise_units: Scaling | None) -> Dealt:
        if self.pool is None or self.rows is None:
            dealt = deal_regression(deal, trial)
            reported, validation_of = dealing.halves(dealt.rows_of)
            if deal.validation and deal.holds_out:
                return replace(dealt, rows_of=reported, validation_of=validation_of)
            return replace(dealt, validation_of=dealt.rows_of)
        # Validation rows come from the training split, even where the test split is reported.
        own = replace(deal, population="held-out") if deal.validation else deal
        rows, deal_to = self.rows, dealing.deal_rows(self.pool, own, trial, self.known)
        validation_of = deal_to
        if deal.population == "test":
            deal_to = dealing.with_test_rows(deal_to, self.pool, deal, trial)
        elif deal.validation and deal.holds_out:
            deal_to, validation_of = dealing.halves(deal_to)
        if noise_units:
            deal_to, validation_of = (
                dealing.with_noise(one, len(rows.y), deal, trial)
                for one in (deal_to, validation_of)
            )
            with self._noisy_lock:
                rows = self._noisy_copies(rows, noise_units, deal.seed, deal.input_noise)
        return Dealt(
            rows, cache(deal_to), validation_of=cache(validation_of) if deal.validation else None
        )
