"""Who trains on what, and when."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.messages import NO_SHARD, Order
from clients.protocol.run import Plugin, Run
from clients.protocol.seeds import Purpose, stream


@dataclass(frozen=True)
class Plan:
    """One run, as the server sees it.

    Attributes:
        clients: Those that train, sorted by name; `rows` has the n of each.
        R: The rounds of one pass over the shards.
        order: See `Algorithm`.
        all_rows: Whether a client trains on all its rows in each round, and not on a shard.
        unseen: The clients that only evaluate.
        per_round: How many train in a round; 0 for all.
        balanced: Whether a round takes those that have trained least, or draws from all alike.
        evaluate_at: The rounds, beside the last, whose model is scored.
        kept_rounds: The rounds after which the server keeps the model; 0 is the first model.
    """

    run: Run
    algorithm: Plugin
    clients: tuple[str, ...]
    rows: tuple[int, ...]
    R: int
    order: Order = "side by side"
    all_rows: bool = False
    unseen: tuple[str, ...] = ()
    per_round: int = 0
    evaluate_at: frozenset[int] = frozenset()
    kept_rounds: tuple[int, ...] = ()
    balanced: bool = True

    def with_run(self, **changes: Any) -> "Plan":
        """Return this plan with some fields of its run changed."""
        return replace(self, run=replace(self.run, **changes))

    @property
    def sampled(self) -> bool:
        """Whether some clients sit out of each round."""
        return 0 < self.per_round < len(self.clients)

    @property
    def reuses_rows(self) -> bool:
        """Whether some row is trained on in more than one round."""
        return self.run.rounds > self.R or self.all_rows or bool(self.run.training.steps)

    @cached_property
    def weights(self) -> Array:
        """Each client's weight, not normalised."""
        return np.array(self.rows, float) if self.run.by_size else np.ones(len(self.rows))

    @cached_property
    def total_weight(self) -> float:
        """The sum of all clients' weights."""
        return float(self.weights.sum())

    @cached_property
    def _draws(self) -> tuple[Array, Array, Array]:
        """Return who trains in each round of a pass, and how often each has before, [R, per_round].

        The third array has how often each client trains in the whole pass, [clients].
        """
        rng = stream(self.run.deal.seed, Purpose.SCHEDULE, self.run.trial)
        drawn, before = np.zeros((2, self.R, self.per_round), np.int32)
        visits = np.zeros(len(self.clients), np.int32)
        for round_ in range(self.R):
            priority = rng.random(len(visits))
            if self.balanced:
                priority += visits
            drawn[round_] = chosen = _lowest(priority, self.per_round)
            before[round_] = visits[chosen]
            visits[chosen] += 1
        return drawn, before, visits

    @property
    def visits(self) -> Array:
        """How often each client trains in a pass. Unless they are `balanced`, some may never."""
        return self._draws[2] if self.sampled else np.full(len(self.clients), self.R)

    def drawn_in(self, round_: int) -> Array:
        """Return the clients that train in a round of a `sampled` run, in their order."""
        return self._draws[0][(round_ - 1) % self.R]

    def shards_in(
        self, round_: int, *, only_drawn: bool = False
    ) -> tuple[Array | int, Array | int, Array | int]:
        """Return the clients' `shards`, `shard` and `seen` (see `Assignments`) in a round.

        With `only_drawn`, they are those of the clients of `drawn_in`.
        """
        at, done = (round_ - 1) % self.R, min(round_ - 1, self.R)
        shards: Array | int = self.R
        shard: Array | int = at
        seen: Array | int = done
        if self.sampled:
            drawn, before, visits = self._draws
            if only_drawn:
                shards, shard = visits[drawn[at]], before[at]
                seen = shard if done < self.R else shards
            else:
                shards, seen = visits, np.bincount(drawn[:done].ravel(), minlength=len(visits))
                shard = np.full(len(visits), NO_SHARD)
                shard[drawn[at]] = before[at]
        if self.all_rows:
            shards, shard, seen = 1, np.minimum(shard, 0), np.minimum(seen, 1)
        return shards, shard if round_ <= self.run.rounds else NO_SHARD, seen


def _lowest(values: Array, count: int) -> Array:
    """Return the positions of the `count` lowest values, in their order."""
    return np.sort(np.argpartition(values, count - 1)[:count])
