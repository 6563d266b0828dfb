"""What a node holds: its data, dealt and encoded on demand, and its learners."""

import threading
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np

from clients.data import dealing
from clients.data.dataset import Dataset
from clients.data.dealing import Dealt
from clients.data.encoded import Encoded, encoded
from clients.data.pool import Pool
from clients.data.recent import Recent
from clients.data.synthetic import deal_regression
from clients.learners.base import Learner
from clients.learners.registry import Factory, encoder_of, make_learner
from clients.protocol.messages import Setup
from clients.protocol.terms import Array, Deal, Run, Scaling


@dataclass(frozen=True)
class Site:
    """What a node's owner has decided, and the server cannot change. No name: a simulation."""

    name: str = ""
    nodes: int = 0
    unseen: bool = False
    min_rows: int = 0
    learner: Factory | None = None


class Host:
    """One node's view of a study. All that it keeps serves speed alone."""

    def __init__(self, site: Site, dataset: Dataset | None, setup: Setup) -> None:
        """`dataset` is None for the synthetic regression, whose rows are drawn when dealt."""
        self.site, self.setup = site, setup
        self.pool = Pool(dataset, setup.data.classes, partial=bool(site.name)) if dataset else None
        self.rows = self.pool.rows(setup.schema) if self.pool else None
        self.known = self._known_rows()
        self._dealt = Recent[Dealt](self._deal_bytes)
        self._twin = lru_cache(maxsize=1)(dealing.noisy_twin)
        self._twin_lock = threading.Lock()

    def learner(self, run: Run) -> Learner:
        """Return a run's learner."""
        return make_learner(run.task, run.training, self.site.learner)

    def dealt(self, run: Run) -> Dealt:
        """Return a run's rows and hands."""
        units = run.task.scaling if run.deal.noisy_clients else None
        key = (run.deal, run.trial, units)
        return self._dealt.get(key, lambda: self._deal(*key), self.setup.cache_bytes // 8)

    def _deal_bytes(self, dealt: Dealt) -> int:
        return 24 * dealt.rows.usable + (0 if self.pool else dealt.rows.x.nbytes)

    def encoded(self, run: Run) -> Encoded:
        """Return a run's rows as its learner wants them."""
        encoder = encoder_of(self.learner(run), run.task)
        return encoded(self.dealt(run).rows, encoder, self.setup.cache_bytes)

    def _deal(self, deal: Deal, trial: int, noise_units: Scaling | None) -> Dealt:
        if self.pool is None or self.rows is None:
            return deal_regression(deal, trial)
        rows, hands = self.rows, dealing.deal_hands(self.pool, deal, trial, self.known)
        if deal.population == "test":
            hands = dealing.with_test_rows(hands, self.pool, deal, trial)
        if noise_units:
            hands = dealing.with_noise(hands, len(rows.y), deal, trial)
            with self._twin_lock:
                rows = self._twin(rows, noise_units, deal.seed, deal.input_noise)
        return Dealt(rows, cache(hands))

    def _known_rows(self) -> Array | None:
        """Mark the rows that the first model was trained on, by dealing them again."""
        known = None
        for record in self.setup.known:
            if self.pool is None or self.pool.dataset.fingerprint not in record.fingerprints:
                continue
            pool = Pool(self.pool.dataset, record.classes, partial=True)
            # Dealt as if for the test split, which asks for no held-out rows.
            deal = replace(record.deal, population="test")
            hands = dealing.deal_hands(pool, deal, record.trial, known)
            known = np.zeros(len(pool.y), bool) if known is None else known.copy()
            for name, n in zip(record.clients, record.rows, strict=True):
                if deal.partition != "natural" or name in pool.clients:
                    known[hands(name, n).train] = True
        return known
