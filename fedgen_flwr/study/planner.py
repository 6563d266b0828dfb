"""From settings to the runs of all trials, and from runs to stacks that fit in memory."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import numpy as np

from clients.protocol.errors import InputError, listing
from clients.protocol.messages import (
    CACHE_SHARE,
    ColumnSums,
    Initialise,
    Inspect,
    Mode,
    ModelInfo,
    Setup,
    SumColumns,
)
from clients.protocol.terms import (
    NAMED_DATASETS,
    SHARED_GRAM_ROWS,
    Array,
    Deal,
    Layout,
    Run,
    Scaling,
    Task,
    Training,
)
from fedgen_flwr.config.keys import LATEST_RULES, Config
from fedgen_flwr.config.sweeps import Keys, refuse_if_large
from fedgen_flwr.results.models import SavedModel
from fedgen_flwr.study import linear_certificate
from fedgen_flwr.study.defaults import is_linear
from fedgen_flwr.study.first_model import PlainWeights, open_first_model
from fedgen_flwr.study.membership import Members, Membership
from fedgen_flwr.study.settings import Setting, data_spec, pick, resolve
from strategies.aggregators import LEAST_SQUARES, Rule
from strategies.census import fit_scaling
from strategies.federation import Federation
from strategies.schedule import Plan
from strategies.stack import Stack

MOST_SEATS = 20_000_000
MOST_MODEL_BYTES = 20e9
_BYTES_PER_PARAMETER = 64
"""A run's model is at once in the state, in a message and on a node, and in float64 in a reply."""
_TRACED_TRIALS = 3
_MOST_TRACED_ROUNDS = 50
_MANY_FEATURES = 300_000_000
_TIMED_ROWS = 200_000
_CONTRACTION_TRIALS = 10
CONTRACTION = "contraction"


@dataclass(frozen=True)
class Entry:
    """A run's place in its study. Baselines have negative numbers, and name their kind."""

    number: int
    setting: Setting
    plan: Plan
    baseline: str = ""


class Planner:
    """Plans a study, asking the nodes what it must. A run's plan depends on no other trial."""

    def __init__(self, keys: Keys, federation: Federation) -> None:
        self.first_model = open_first_model(keys.first)
        self.first_card = (
            self.first_model.card if isinstance(self.first_model, SavedModel) else None
        )
        if keys.first.rules == "auto":  # a saved model's parameters mean what its own rules say
            rules = self.first_card.data.rules if self.first_card else LATEST_RULES
            keys = keys.updated({"rules": rules})
        self.config = config = keys.first
        data = data_spec(keys.settings())
        self._federation, self.census = federation, federation.discover(data)
        self.setup = Setup(
            data,
            self.census.schema,
            tuple(self.census.fingerprints.values()),
            self.first_card.trained_on if self.first_card else (),
            int(config.memory * 1e9 * CACHE_SHARE),
        )
        self.settings = resolve(keys, data, self.census)
        self.membership = Membership(keys.settings(), self.census)
        self._refuse_if_large()
        self._met = self._clients_met()
        self._column_sums: dict[str, Array] = {}
        self._scaling = cache(self._fit_scaling)
        self._task = cache(Task)
        self._values_of_R = len(keys.given.get("R", (0,))) if not config.shard_size else 1
        templates = [_template(setting.config) for setting in self.settings]
        self.entries = [e for trial in range(config.trials) for e in self._trial(trial, templates)]
        self.infos = self._inspect()

    def _refuse_if_large(self) -> None:
        copies = self.config.trials * self.config.repeats
        refuse_if_large(len(self.settings), len(self.settings) * copies)
        seats = copies * sum(int(setting.config.K) for setting in self.settings)
        if seats > MOST_SEATS:
            raise InputError(
                f"This study has {seats:,} clients over all its runs, and the limit is "
                f"{MOST_SEATS:,}. Lower trials or K, or sweep fewer values."
            )

    def _fit_scaling(self, clients: tuple[str, ...]) -> tuple[Scaling, Scaling]:
        """Scale by the reserved slices of those that train (all rows', if none are named)."""
        if self.first_card:
            return self.first_card.task.scaling, self.first_card.task.label_scaling
        if fixed := self.census.descriptions[0].scaling:
            return fixed, Scaling()
        if not self._column_sums:
            replies: list[ColumnSums] = self._federation.ask(SumColumns(self.setup), everyone=True)
            for reply in replies:
                self._column_sums |= dict(zip(reply.clients, reply.sums, strict=True))
        sums = [self._column_sums[name] for name in clients or sorted(self._column_sums)]
        return fit_scaling(np.array(sums), self.census.schema, self.setup.data.rules)

    def _trial(
        self, trial: int, templates: list[tuple[Training, Deal, Rule, Mode]]
    ) -> Iterator[Entry]:
        repeats, schema = self.config.repeats, self.census.schema
        baselines: list[tuple[Setting, str, Plan | None]] = []
        for index, (setting, (training, deal, rule, mode)) in enumerate(
            zip(self.settings, templates, strict=True)
        ):
            config = setting.config
            members = self.membership.members(config, setting.left_out, trial, self._met)
            if deal.partition == "natural":
                self._refuse_known(members.unseen)
            scaling = self._scaling(members.clients if deal.partition == "natural" else ())
            task = self._task(schema.shape or (config.dimension,), len(schema.classes), *scaling)
            plan = Plan(
                Run(task, training, deal, trial, rounds=config.R * config.passes),
                members.clients,
                members.rows,
                config.R,
                mode,
                rule,
                members.unseen,
                config.passes,
                config.per_round,
                by_size=config.weights == "size",
                evaluate_at=self._evaluated_rounds(config, members, trial),
                calibrate=config.normalisation == "estimate" and not is_linear(config),
            )
            if config.baselines:
                baselines += [(setting, *pair) for pair in self._baselines(plan)]
            if config.contraction:
                baselines += [(setting, CONTRACTION, twin) for twin in _twins(plan)]
            if config.certificates and config.model == "svm" and task.classes == 2:
                keep_at = () if self.first_model else linear_certificate.prior_rounds(plan)
                plan = replace(plan, probed=True, keep_at=keep_at)
            for repeat in range(repeats):
                number = (trial * len(self.settings) + index) * repeats + repeat
                own = replace(plan, run=replace(plan.run, repeat=repeat)) if repeat else plan
                yield Entry(number, setting, own)
        for index, (setting, kind, other) in enumerate(baselines):
            if other and (kind != CONTRACTION or trial < _CONTRACTION_TRIALS):
                yield Entry(-1 - trial * len(baselines) - index, setting, other, kind)

    def _clients_met(self) -> frozenset[str]:
        """Return the named clients that helped to train the first model."""
        met: set[str] = set()
        for known in self.setup.known:
            dealt = known.deal.partition != "natural"
            same_data = known.fingerprints == self.setup.fingerprints
            met |= set(self.census.clients if dealt and same_data else known.clients)
        return frozenset(met)

    def _refuse_known(self, unseen: tuple[str, ...]) -> None:
        """A client that helped to train the first model is not unseen, even on its other rows."""
        if seen := sorted(self._met.intersection(unseen)):
            raise InputError(
                f"init={self.config.init!r} was trained on rows of {listing(seen, 4)}, so they "
                "cannot be unseen. Lower unseen, or name clients that it never met with "
                "unseen-clients."
            )

    def is_pretrained(self, entry: Entry) -> bool:
        """Whether a run starts from weights whose training FedGen has no record of."""
        if self.first_card:
            return self.first_card.pretrained
        return bool(self.first_model) or self.infos[entry.plan.run.training].pretrained

    def has_unknown_history(self, entry: Entry) -> bool:
        """Whether a run's first model may have seen its rows, for all that FedGen was told."""
        here = set(self.setup.fingerprints)
        other_data = any(not set(known.fingerprints) <= here for known in self.setup.known)
        return (other_data or self.is_pretrained(entry)) and not self.config.independent_init

    def _baselines(self, plan: Plan) -> Iterator[tuple[str, Plan | None]]:
        """The same local training by each client alone, and by one client with all the rows.

        None holds the place of one with too few rows for R shards, so that no number shifts.
        """
        rule = plan.rule if plan.rule.strategy == LEAST_SQUARES else Rule()
        training = replace(plan.run.training, update_noise=0.0, clip=0.0)
        plain = replace(
            plan,
            run=replace(plan.run, training=training),
            mode="sum",
            rule=rule,
            unseen=(),
            per_round=0,
            evaluate_at=frozenset(),
        )
        possible = training.steps or min(plan.rows) >= plan.R
        for name, rows in zip(plan.clients, plan.rows, strict=True):
            yield "alone", (replace(plain, clients=(name,), rows=(rows,)) if possible else None)
        if self.census.simulated and not training.steps:
            yield "pooled", (replace(plain, mode="pooled") if possible else None)

    def _evaluated_rounds(self, config: Config, members: Members, trial: int) -> frozenset[int]:
        rounds = config.R * config.passes
        if config.evaluate_every != "auto":
            return frozenset(range(0, rounds, config.evaluate_every or rounds)[1:])
        if not is_linear(config):
            # Scoring a row costs about a third of training on it; see the key's documentation.
            scored = sum(members.rows) + self._held_out_rows(config, members)
            count = 3 * trained_rows(config, members.rows) // (4 * scored)
        elif trial >= _TRACED_TRIALS or self._is_large(config):
            count = 1
        else:
            count = rounds if len(self.settings) == 1 else _MOST_TRACED_ROUNDS
        count = min(max(count, 1), rounds)
        return frozenset(rounds * point // count for point in range(1, count))

    def _is_large(self, config: Config) -> bool:
        """Whether the features outgrow the default memory, so that each evaluation is slow."""
        own = config.dataset not in NAMED_DATASETS and config.rules != 1
        return own and config.model == "svm" and self.census.rows * config.features > _MANY_FEATURES

    def _held_out_rows(self, config: Config, members: Members) -> int:
        census = self.census
        if config.population == "test":
            return census.descriptions[0].test_rows
        total = census.rows
        if config.partition == "natural":
            total = sum(census.clients[name].rows for name in members.clients + members.unseen)
        return max(total - sum(members.rows), 0)

    def _inspect(self) -> dict[Training, ModelInfo]:
        runs = {(e.plan.run.training, e.plan.run.deal): e.plan.run for e in reversed(self.entries)}
        timed = sum(
            trained_rows(e.setting.config, e.plan.rows)
            for e in self.entries
            if not is_linear(e.setting.config)
        )
        request = Inspect(self.setup, tuple(runs.values()), self.config.trials, timed > _TIMED_ROWS)
        replies = self._federation.ask(request)[0]
        infos = {training: info for (training, _), info in zip(runs, replies, strict=True)}
        size = sum(4 * infos[entry.plan.run.training].layout.size for entry in self.entries)
        if size > MOST_MODEL_BYTES:
            raise InputError(
                f"This study's final models would take {size / 1e9:.0f} GB, and the limit is "
                f"{MOST_MODEL_BYTES / 1e9:.0f} GB. Lower trials, or sweep fewer values."
            )
        for training, info in infos.items():
            if isinstance(self.first_model, PlainWeights):
                self.first_model.flat(info)
            elif self.first_model:
                self.first_model.require_fit(self.census.schema, training, info.layout)
        return infos

    def estimated_seconds(self, entries: Sequence[Entry]) -> float:
        """Return the time that one node would train for, or 0 if the model was not timed."""
        speeds = (self.infos[entry.plan.run.training].rows_per_second for entry in entries)
        rows = (trained_rows(entry.setting.config, entry.plan.rows) for entry in entries)
        return sum(count / speed for count, speed in zip(rows, speeds, strict=True) if speed)

    def layout(self, entry: Entry) -> Layout:
        """Return the layout of a run's model."""
        return self.infos[entry.plan.run.training].layout

    def cut(self, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
        """Group runs that can ride together, within the budget. Repeats and twins stay together."""
        kinds: dict[object, list[Entry]] = defaultdict(list)
        for entry in entries:
            run = entry.plan.run
            # A simulation keeps runs with different features apart, so that its cache holds.
            features = (run.training.gamma, run.training.seed) if self.census.simulated else ()
            kinds[self.layout(entry), entry.plan.mode, features].append(entry)
        budget = self.config.memory * 1e9 * (1 - CACHE_SHARE)
        for alike in kinds.values():
            stack: list[Entry] = []
            used = 0
            for _, group in groupby(alike, lambda e: (id(e.setting), e.plan.run.trial, e.baseline)):
                repeats = list(group)
                size = len(repeats) * self._bytes(repeats[0])
                if stack and used + size > budget:
                    yield stack
                    stack, used = [], 0
                stack += repeats
                used += size
            yield stack

    def _bytes(self, entry: Entry) -> int:
        plan, size = entry.plan, self.layout(entry).size
        per_seat = 600 + 20 * size * (plan.mode == "each")
        if plan.run.training.model == "svm" and plan.rows[0] <= SHARED_GRAM_ROWS:
            per_seat += 4 * plan.rows[0] ** 2 // self._values_of_R  # which share a Gram matrix
        return _BYTES_PER_PARAMETER * size + per_seat * (len(plan.clients) + len(plan.unseen))

    def stack(self, entries: Sequence[Entry]) -> Stack:
        """Return a stack of these runs, which has no state yet."""
        plans = [entry.plan for entry in entries]
        return Stack(self.setup, plans, self.layout(entries[0]), linear_certificate.PROBE)

    def first_models(self, stack: Stack) -> Array:
        """Return [runs, parameters]. Only a learner can make a random start, so a node is asked."""
        models = np.zeros((len(stack.plans), stack.layout.size), np.float32)
        if isinstance(self.first_model, PlainWeights):
            models[:] = [self.first_model.flat(self.infos[p.run.training]) for p in stack.plans]
        elif self.first_model:
            models[:] = self.first_model.parameters
        drawn = [
            at
            for at, plan in enumerate(stack.plans)
            if plan.run.training.init in ("auto", "sphere")
        ]
        if runs := tuple(stack.plans[at].run for at in drawn):
            models[drawn] = self._federation.ask(Initialise(self.setup, runs))[0]
        return models


def _twins(plan: Plan) -> Iterator[Plan]:
    """Two runs on the same batches from different random unit vectors."""
    training = replace(plan.run.training, init="sphere", update_noise=0.0)
    for repeat in (0, 1):
        run = replace(plan.run, training=training, repeat=repeat)
        yield replace(plan, run=run, twin=bool(repeat), unseen=(), evaluate_at=frozenset())


def trained_rows(config: Config, rows: Sequence[int]) -> int:
    """Return how many rows a run's clients step through in all."""
    if config.schedule == "steps":
        return config.steps * sum(min(int(config.batch_size), n) for n in rows)
    return sum(rows) * int(config.epochs) * config.passes


def _template(config: Config) -> tuple[Training, Deal, Rule, Mode]:
    """Return what all trials of a setting share."""
    exact = config.model == "linear" and config.solver == "exact"
    strategy = LEAST_SQUARES if exact else config.strategy
    rule = Rule(strategy, float(config.server_lr), config.server_momentum, config.server_epsilon)
    mode: Mode = "relay" if strategy == "relay" else "each" if rule.build().needs_models else "sum"
    training = pick(Training, config, steps=config.steps * (config.schedule == "steps"))
    return (
        training,
        pick(Deal, config, unseen=0 if config.unseen == "each" else config.unseen),
        rule,
        mode,
    )
