"""What a node holds: its data, dealt and encoded on demand, and its learners."""

import threading
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache

from clients.data.caches import Cache
from clients.data.dataset import Dataset
from clients.data.encoded import Encoded, encoded
from clients.data.split import dealing
from clients.data.split.dealing import Dealt
from clients.data.split.pool import Pool
from clients.data.split.synthetic import deal_regression, table_bytes
from clients.learners.base import Learner
from clients.learners.encoders import Encoder
from clients.learners.registry import encoder_of, make_learner
from clients.protection.site import Site
from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec, Scaling
from clients.protocol.messages import Masking, Setup
from clients.protocol.run import Partition, Run


def pool_at(site: Site, dataset: Dataset, data: DataSpec) -> Pool:
    """Return the rows that a node can deal."""
    return Pool(
        dataset, data.classes, partial=bool(site.name), trains_on_slice=data.trains_on_slice
    )


class Workspace:
    """One node's view of a study. All that it keeps serves speed alone."""

    def __init__(self, site: Site, dataset: Dataset | None, setup: Setup) -> None:
        """`dataset` is None for the synthetic regression, whose rows are drawn when dealt."""
        self.site, self.setup = site, setup
        self.min_count = max(setup.data.min_count, site.policy.min_count if site.policy else 0)
        self.pool = pool_at(site, dataset, setup.data) if dataset else None
        self.rows = self.pool.rows(setup.schema) if self.pool else None
        self.known = dealing.known_rows(dataset, setup.known) if dataset else None
        self._dealt = Cache[Dealt](self._deal_bytes)
        self._noisy_copies = lru_cache(maxsize=1)(dealing.with_noisy_copies)
        self._noisy_lock = threading.Lock()
        self._only: frozenset[str] | None = None

    def hosting(self, runs: Iterable[Run], clients: Iterable[str]) -> "Workspace":
        """Return a view that draws only these clients' synthetic rows, if all would not fit."""
        if self.pool:
            return self
        deals = {(run.deal, run.trial) for run in runs}
        if sum(table_bytes(deal) for deal, _ in deals) <= self._room_for_deals:
            return self
        view = copy(self)
        view._only = frozenset(clients)
        # Such rows are seldom needed twice, so they are not to fill the caches.
        view.setup = replace(self.setup, cache_bytes=self.setup.cache_bytes // 4)
        return view

    @property
    def _room_for_deals(self) -> int:
        return self.setup.cache_bytes // (8 if self.pool else 2)

    def whose(self, rows: Array) -> Array | None:
        """Return the person of each of these rows, or None if every row is one."""
        people = self.pool.dataset.people if self.pool else None
        return None if people is None else people[rows % len(people)]  # noisy copies follow

    def least_alone(self, masking: Masking | None) -> int:
        """Return the `min-count` that a site must keep by itself, for want of masks; or 0."""
        is_alone = self.site.policy and not masking and self.min_count > 1
        return self.min_count if is_alone else 0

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
        room = self._room_for_deals
        return self._dealt.get((key, self._only), lambda: self._deal(*key), room)

    def _deal_bytes(self, dealt: Dealt) -> int:
        return 24 * dealt.rows.usable + (0 if self.pool else dealt.rows.x.nbytes)

    def encoder(self, run: Run) -> Encoder:
        """Return what turns raw rows into a run's inputs."""
        return encoder_of(self.learner(run), run.task)

    def encoded(self, run: Run) -> Encoded:
        """Return a run's rows as its learner wants them."""
        return encoded(self.dealt(run).rows, self.encoder(run), self.setup.cache_bytes)

    def _deal(self, deal: Partition, trial: int, noise_units: Scaling | None) -> Dealt:
        if self.pool is None or self.rows is None:
            dealt = deal_regression(deal, trial, self._only)
            return replace(dealt, rows_of=dealing.with_validation(dealt.rows_of, deal))
        rows, deal_to = self.rows, dealing.deal_rows(self.pool, deal, trial, self.known)
        if noise_units:
            deal_to = dealing.with_noise(deal_to, len(rows.y), deal, trial)
            with self._noisy_lock:
                rows = self._noisy_copies(rows, noise_units, deal.seed, deal.input_noise)
        return Dealt(rows, cache(deal_to))
