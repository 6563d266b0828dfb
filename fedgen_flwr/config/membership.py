"""Who takes part in a run and with how many rows, and whether the data allow it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from clients.data.split.synthetic import HELD_OUT_ROWS
from clients.protocol.arrays import Array
from clients.protocol.data import SYNTHETIC, split_names
from clients.protocol.errors import InputError, Note, listing, suggest
from clients.protocol.run import dealt_names, unseen_rows
from clients.protocol.seeds import Purpose, stream
from fedgen_flwr.config.held_out import training_rows
from fedgen_flwr.config.keys import USUAL_HELD_OUT, Config
from strategies.data_summary import DataSummary
from strategies.delivery import MOST_CLIENTS

_MORE_ROUNDS = ", and set passes for more rounds on the same rows. Or set schedule=epochs."

_MOST_CLIENTS = 1_000_000
_USUAL_K, _USUAL_N = 10, 100
_FEWEST_ROWS_EACH = {"dirichlet-split": 35, "classes": 10, "unequal": 10}
"""What `K=auto` leaves a client on average, so that a split can give each one its ten rows."""


class Members(NamedTuple):
    """A run's clients and their n, and its unseen clients; each sorted by name."""

    clients: tuple[str, ...]
    rows: tuple[int, ...]
    unseen: tuple[str, ...]


class Membership:
    """Counts and draws the clients. All settings of a study draw from the same ones.

    Attributes:
        is_own: Whether the data are the user's, and none of the named data sets.
        fixed_unseen: The named clients that never train, by a key or by their site's role.
    """

    def __init__(self, configs: Sequence[Config], data: DataSummary) -> None:
        self._data = data
        self.is_own = configs[0].has_own_data or not data.simulated
        self._synthetic = not self.is_own and configs[0].dataset == SYNTHETIC
        self._largest_K = max(map(_asked_K, configs))
        self._largest_n = max(self._asked_n(c) if c["n"] == "auto" else c.n for c in configs)
        if len({c.unseen == "each" for c in configs}) > 1:
            raise InputError("unseen='each' cannot be swept with other values. Give it alone.")
        named, asked = data.clients, split_names(configs[0].unseen_clients)
        for name in asked:
            if name not in named:
                raise InputError(
                    f"unseen-clients: there is no client {name!r}.{suggest(name, named)} "
                    f"The data name {listing(named) or 'no clients; set client-column'}."
                )
        self.fixed_unseen = tuple(n for n in named if n in asked or data.site_of[n].unseen)
        candidates = [name for name in named if name not in self.fixed_unseen]
        self._floor = max(self._largest_n, 1)
        self._eligible = [name for name in candidates if named[name].rows > self._floor]
        self._too_small = [name for name in candidates if named[name].rows <= self._floor]
        self._dealt: dict[object, Members] = {}

    def notes(self) -> list[Note]:
        """Say which named clients are too small to be drawn."""
        if not (small := self._too_small):
            return []
        size = "only one row" if self._floor == 1 else f"{self._floor} rows or fewer"
        share = f"{len(small)} of the {len(small) + len(self._eligible)} clients"
        return [Note(f"Left out for having {size}: {share} ({listing(small, 5)}).")]

    @property
    def fewest_rows(self) -> int:
        """How many rows the smallest named client that can train has."""
        return min(self._data.clients[name].rows for name in self._eligible)

    def floor(self, config: Config) -> int:
        """Return the size up to which named clients are left out, or 0 if none is."""
        return self._floor if config.has_named_clients and self._too_small else 0

    def _asked_n(self, config: Config) -> int:
        """Return what `n=auto` means where the data are large enough."""
        if config.shard_size:
            return config.R * config.shard_size
        return 0 if self.is_own or config.is_split else _USUAL_N

    def usual_n(self, config: Config) -> int:
        """Return what `n=auto` means."""
        n = self._asked_n(config)
        if config.shard_size or self._synthetic or config.partition not in ("iid", "dirichlet"):
            return n
        K = _asked_K(config)
        if config.partition == "dirichlet" and self._data.schema.classes:
            return self._dirichlet_n(config, K, n)
        each = self._rows_to_deal(config) // K
        set_aside = 0 if config.n_is_a_budget else config.other_uses
        return n if n <= each - set_aside else 0  # 0 is all but the held-out share

    def _dirichlet_n(self, config: Config, K: int, asked: int) -> int:
        """Return an n at which K clients' mixes seldom want more of a class than there is."""
        data = self._data
        classes = len(data.schema.classes)
        rarest = data.descriptions[0].rarest_class_rows * self._rows_to_deal(config) // data.rows
        # Of a class's share of all K clients' rows, whose mean is 1 / classes.
        deviation = math.sqrt((classes - 1) / classes**2 / (classes * config.alpha + 1) / K)
        demand = K * min(1 / classes + 3 * deviation, 1)
        most = max(1, int(0.7 * rarest / demand))  # the other rows are there to be held out
        return min(asked or most, most)

    def _rows_to_deal(self, config: Config) -> int:
        """Return how many rows are left once the unseen clients have theirs."""
        unseen = self._unseen(config)
        return self._data.rows - unseen * unseen_rows(self._data.rows, unseen)

    def usual_K(self, config: Config) -> int:
        """Return what `K=auto` means."""
        if config.holds_nothing_out and config.partition == "iid":
            return 1
        if config.has_named_clients:
            return self._available(config) if self.is_own else _USUAL_K
        if self._synthetic:
            return _USUAL_K
        each = _FEWEST_ROWS_EACH.get(config.partition, 5)
        if config.n:
            each = config.n + config.other_uses
        return min(max(self._rows_to_deal(config) // each, 1), _USUAL_K)

    def _unseen(self, config: Config) -> int:
        """Return how many clients are drawn to be unseen, where the key may give a share."""
        if not isinstance(share := config.unseen, float):
            return 0 if share == "each" else share
        if config.has_named_clients:
            return max(1, round(share * len(self._eligible)))
        # Of the largest K, so that a sweep shares its unseen clients.
        return max(1, round(share / (1 - share) * self._largest_K))

    def _available(self, config: Config) -> int:
        return len(self._eligible) - (1 if config.unseen == "each" else self._unseen(config))

    def counted(self, config: Config, *, takes_all: bool) -> dict[str, object]:
        """Return `unseen` and `n` as counts, or refuse them if the data have too few for that.

        A setting `takes_all` of the named clients unless it was given K.
        """
        K, n, unseen = config.K, config.n, self._unseen(config)
        if config.has_named_clients:
            self._require_named_clients(config, takes_all=takes_all and self.is_own)
        elif max(K, unseen) > _MOST_CLIENTS:
            raise InputError(
                f"K={K}, unseen={unseen}: the limit is {_MOST_CLIENTS:,} clients. Lower it."
            )
        elif not config.is_split:
            n = self._dealt_rows(config, unseen)
        return {"n": n, "unseen": "each" if config.unseen == "each" else unseen}

    def _require_named_clients(self, config: Config, *, takes_all: bool) -> None:
        available = len(self._eligible)
        if config.unseen and self.fixed_unseen:
            raise InputError(
                f"unseen={config.unseen}: {listing(self.fixed_unseen)} are unseen already. Use "
                "one way."
            )
        if takes_all and self._largest_n and self._too_small:
            name = self._too_small[0]
            rows = self._data.clients[name].rows
            raise InputError(
                f"Client {name!r} has {rows} rows: too few to train on {self._largest_n} and hold "
                f"some out. Lower n, or set K (at most {available}) to draw from the larger "
                "clients only."
            )
        if not 1 <= config.K <= self._available(config):
            raise InputError(
                f"K={max(config.K, 1)} and unseen={config.unseen} need more than the "
                f"{available} clients that have over {self._largest_n} rows. Lower K, unseen or n."
            )

    def _dealt_rows(self, config: Config, unseen: int) -> int:
        """Return each dealt client's n, if the data have that many rows."""
        K, n, rows = config.K, config.n, self._data.rows
        if self._synthetic:
            at_once = K + unseen
            if config.per_round and not config.baselines:  # the others are only scored, in turns
                at_once = min(at_once, MOST_CLIENTS + config.per_round)
            size = at_once * (n + HELD_OUT_ROWS) * config.dimension
            if not n or config.noisy_clients or size > 2e8:
                raise InputError(
                    f"dataset={SYNTHETIC} needs an n above 0, no noisy-clients, and at most 2e8 "
                    f"values in the rows of any {at_once:,} clients. "
                    "Change K, n or dimension, or set per-round."
                )
            return n
        if unseen and not unseen_rows(rows, unseen):
            raise InputError(f"unseen={unseen} is too many for {rows:,} rows. Lower it.")
        each = self._rows_to_deal(config) // K
        if config.n_is_a_budget:
            n, most = n or each, each
        else:
            n, most = training_rows([each], config)[0], each - config.other_uses
        if not 1 <= n <= most:
            units = "groups" if config.group_column else "rows"
            raise InputError(
                f"K={K} clients with n={max(n, 1)} training {units}, and {units} to hold out, need "
                f"more than the {rows:,} {units} that can be dealt. Lower K or n"
                + (f" (at this K, to {most} or less)." if most > 0 else ".")
            )
        return n

    def most_rounds(self, config: Config, split_sizes: Callable[[], Array]) -> int:
        """Return the largest R at which every client's shards are large enough.

        `split_sizes` gives [trials, clients]: the rows that a split gives each.
        """
        if config.has_named_clients:
            limits = [max(self._data.site_of[name].min_rows, 1) for name in self._eligible]
            pairs = zip(self._rows(config, self._eligible), limits, strict=True)
            shards = min(rows // least for rows, least in pairs)
        elif config.is_split:
            shards = min(min(split_members(config, sizes).rows) for sizes in split_sizes())
        else:
            shards = training_rows([0] * config.K, config)[0]
        return shards * config.K // (config.per_round or config.K)

    def check_shards(self, config: Config, *, all_rows: bool) -> None:
        """Refuse a schedule whose shards would be too small."""
        shards = _shards(config, all_rows=all_rows)
        if config.n_is_a_budget or (config.is_split and not config.n):
            return  # `check_rows` sees each trial's clients
        if config.has_named_clients:
            names = tuple(self._eligible)
            self.check_rows(
                config, Members(names, self._rows(config, names), ()), all_rows=all_rows
            )
        elif shards > config.n:
            raise InputError(
                f"R={config.R} needs {shards} shards, but a client has only n={config.n} rows. "
                f"Lower R or raise n{_MORE_ROUNDS}"
            )

    def check_rows(self, config: Config, members: Members, *, all_rows: bool) -> None:
        """Refuse clients whose training rows are too few for their shards."""
        shards, named = _shards(config, all_rows=all_rows), config.has_named_clients
        units = "groups" if config.group_column else "rows"
        for rows, name in sorted(zip(members.rows, members.clients, strict=True)):
            least = self._data.site_of[name].min_rows if named else 0
            if 0 < rows < least:
                raise InputError(
                    f"Client {name!r} would have {rows} training {units}, and its site needs "
                    f"min-rows={least}. Leave it more: a dictionary reserves none, and a lower "
                    "held-out or a higher n trains on more."
                )
            if rows // shards < max(least, 1):
                limit = f"its site's min-rows={least}" if least else "one row"
                raise InputError(
                    f"R={config.R} would cut the {rows} training {units} of client {name!r} into "
                    f"shards below {limit}. Lower R{_MORE_ROUNDS}"
                )
            if named and self._data.site_of[name].has_policy and config.other_uses:
                aside = (self._data.clients[name].rows - rows) // config.other_uses
                if aside < least:
                    raise InputError(
                        f"Client {name!r} would hold out {aside} rows, which is below its site's "
                        f"min-rows={least}. Raise held-out, or lower n."
                    )

    def _rows(self, config: Config, names: Sequence[str]) -> tuple[int, ...]:
        sizes = [self._data.clients[name].rows for name in names]
        rows = training_rows(sizes, config)
        if config.n or config.held_out != USUAL_HELD_OUT:
            return rows
        # By default a small site holds out as many rows as its policy needs for a score.
        limits = (self._data.site_of[name] for name in names)
        aside = (config.other_uses * site.min_rows if site.has_policy else 0 for site in limits)
        return tuple(
            max(min(n, size - a), 1) for n, size, a in zip(rows, sizes, aside, strict=True)
        )

    def left_out_in_turn(self, config: Config) -> Sequence[str]:
        """Return the clients that `unseen='each'` goes through, or one empty name."""
        return self._eligible if config.unseen == "each" else [""]

    def members(self, config: Config, left_out: str, trial: int, met: frozenset[str]) -> Members:
        """Draw a trial's clients. The unseen come first, and a larger K only adds clients.

        Those that the first model has `met` are drawn as unseen only if there are no others.
        """
        K, unseen = config.K, self._unseen(config)
        if not config.has_named_clients:
            if (key := (K, config.n, unseen, config.held_out)) not in self._dealt:
                rows = training_rows([0] * K, config)
                self._dealt[key] = Members(dealt_names(K), rows, dealt_names(unseen, unseen=True))
            return self._dealt[key]
        order = stream(config.seed, Purpose.CLIENTS, trial).permutation(len(self._eligible))
        drawn = [self._eligible[at] for at in order if self._eligible[at] != left_out]
        new = set(sorted(drawn, key=met.__contains__)[:unseen])
        clients = tuple(sorted([name for name in drawn if name not in new][:K]))
        aside = (left_out,) if left_out else self.fixed_unseen or tuple(sorted(new))
        return Members(clients, self._rows(config, clients), aside)


def split_members(config: Config, sizes: Array) -> Members:
    """Return the members of a trial in which a split gave its clients so many rows."""
    K, n = config.K, config.n
    rows = training_rows(sizes[:K].tolist(), config)
    needed = n if n and config.n_is_a_budget else max(n, 1) + config.other_uses
    if sizes.min() < 1 or sizes[:K].min() < needed:
        remedy = "Set n=0 to train on a share of each client's rows" if n else "Make fewer clients"
        raise InputError(
            f"partition={config.partition!r} gives one client only {sizes.min()} rows, too few to "
            f"train on and to hold out. {remedy}."
        )
    return Members(dealt_names(K), rows, dealt_names(len(sizes) - K, unseen=True))


def _asked_K(config: Config) -> int:
    return _USUAL_K if config["K"] == "auto" else config.K


def _shards(config: Config, *, all_rows: bool) -> int:
    """Return into how many shards a client's rows are cut at most."""
    if all_rows or config.schedule != "shards":  # the node checks the rows of `steps` as they come
        return 1
    return -(-config.per_round * config.R // config.K) if config.per_round else config.R
