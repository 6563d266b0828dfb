"""From settings to the runs of all trials."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count

import numpy as np

from clients.learners.registry import takes_task
from clients.protocol.algorithm import Algorithm
from clients.protocol.arrays import Array
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import NAMED_DATASETS, Schema, split_names
from clients.protocol.errors import InputError, listing
from clients.protocol.messages import CACHE_SHARE, Describe, Inspect, ModelInfo, Setup
from clients.protocol.metric import statistic_of
from clients.protocol.plugins import OBJECT, overrides
from clients.protocol.run import Measurement, Noise, Partition, RowSet, Run, dealt_names, is_split
from fedgen_flwr.analysis.breakdowns import MOST_LISTED_CLIENTS
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.holdout import require_later_shards
from fedgen_flwr.certificates.judging import with_evidence
from fedgen_flwr.config import held_out
from fedgen_flwr.config.catalogue import plugin
from fedgen_flwr.config.evaluation import evaluated_rounds, trained_rows
from fedgen_flwr.config.implied import implied_keys
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.membership import Members, Membership, split_members
from fedgen_flwr.config.named_metrics import named_metrics, require_probabilities, try_out
from fedgen_flwr.config.resolve import resolve
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.config.specs import data_spec
from fedgen_flwr.config.sweeps import Keys, refuse_if_large
from fedgen_flwr.statistics import measuring, without_model
from fedgen_flwr.statistics.class_sizes import ClassSizes
from fedgen_flwr.study import baselines, parties, privacy, resuming, tuning
from fedgen_flwr.study.first_model import FirstModel
from fedgen_flwr.study.fitted_task import Tasks
from fedgen_flwr.study.measurements import leaving_out, measurements_of
from fedgen_flwr.study.small_cells import without_small_cells
from strategies.delivery import ask_before_training
from strategies.federation import Federation
from strategies.schedule import Plan
from strategies.turnout import with_fault

MOST_ASSIGNMENTS = 20_000_000
MOST_ROUNDS_HELD = 500_000_000
MOST_MODEL_BYTES = 20e9
_PICTURED_CLIENTS = 100
_TIMED_ROWS = 200_000


class Planner:
    """Plans a study, asking the nodes what it must. A run's plan depends on no other trial.

    Args:
        earlier: The keys that the study had before each time that it was extended.
        timed: Whether to time every model, and not only networks that will take long.
        study: The name under which sites log it.
    """

    def __init__(
        self,
        keys: Keys,
        federation: Federation,
        earlier: Sequence[Keys] = (),
        *,
        timed: bool = False,
        study: str = "",
    ) -> None:
        self.tuned, self._federation = tuning.tuned_keys(keys), federation
        self.first_model = first = FirstModel(keys.first)
        found = federation.discover(self._describing(keys, study))
        is_private = any(config.is_private for config in keys.settings())
        self.implied = implied_keys(keys.first, found, is_private=is_private)
        if self.implied.keys:
            keys, *earlier = (stage.updated(self.implied.keys) for stage in (keys, *earlier))
            found = federation.discover(self._describing(keys, study))
        configs = keys.settings()
        self.keys, self.config, data = keys, configs[0], data_spec(configs)
        self.data = replace(found, schema=first.in_its_terms(found.schema, data))
        self.fingerprints = found.fingerprints | first.fingerprints()
        self.metrics = named_metrics(configs, self.data.schema)
        self.setup = Setup(
            data,
            self.data.schema,
            tuple(self.data.fingerprints.values()),
            first.known_rows,
            int(self.config.memory * 1e9 * CACHE_SHARE),
            study=study,
            rows_per_group=self.data.rows_per_group,
        )
        self.class_counts = cache(self._count_rows)
        settings_of = partial(
            resolve,
            data=self.data,
            count_rows=self.class_counts,
            has_frozen_layers=first.has_frozen_layers,
        )
        self.settings = settings_of(keys)
        self.setup = replace(self.setup, mask_keys=parties.mask_keys(self.settings, self.data))
        self.membership = Membership(configs, self.data)
        self._met = first.clients_met(self.setup, self.data.clients)
        self.tasks = Tasks(federation, self.setup, first.card, configs)
        self._refuse_many_runs()
        self.settings, order = resuming.in_stages([*map(settings_of, earlier), self.settings])
        self.settings = self._inspected(timed=timed)
        self.entries = list(self._entries(order))
        privacy.require_budgets(self.entries, self.data)
        if self.tuned:
            self.entries = list(tuning.as_candidates(self.entries, self.tuned))
        size = sum(4 * entry.setting.model.layout.size for entry in self.entries)
        if size > MOST_MODEL_BYTES:
            raise InputError(
                f"This study's final models would take {size / 1e9:.0f} GB, and the limit is "
                f"{MOST_MODEL_BYTES / 1e9:.0f} GB. Lower trials, or sweep fewer values."
            )

    def _describing(self, keys: Keys, study: str) -> Describe:
        configs = keys.settings()
        models = tuple(dict.fromkeys(config.model for config in configs))
        is_masked = keys.first.secure_sums is True
        spec, sites = data_spec(configs), split_names(keys.first.sites)
        epsilon = max((c.epsilon for c in configs if c.is_private), default=0.0)
        metrics = named_metrics(configs, Schema((), ()))  # those that the user has named
        is_a_module = any(model.startswith(OBJECT) and not takes_task(model) for model in models)
        has_weights = self.first_model.is_plain or is_a_module
        return Describe(spec, models, has_weights, is_masked, study, sites, epsilon, metrics)

    def _refuse_many_runs(self) -> None:
        copies = self.config.trials * self.config.repeats
        refuse_if_large(len(self.settings), len(self.settings) * copies)
        rounds = copies * sum(_rounds_held(setting.config) for setting in self.settings)
        if rounds > MOST_ROUNDS_HELD:
            raise InputError(
                f"This study has {rounds:,} rounds over all its runs, counted for each client "
                f"that per-round draws, and the limit is {MOST_ROUNDS_HELD:,}. Lower R or trials."
            )
        clients = copies * sum(setting.config.K for setting in self.settings)
        if clients > MOST_ASSIGNMENTS:
            raise InputError(
                f"This study has {clients:,} clients over all its runs, and the limit is "
                f"{MOST_ASSIGNMENTS:,}. Lower trials or K, or sweep fewer values."
            )

    def _count_rows(self, deal: Partition, trials: int) -> Array:
        """Count the rows that a partition gives each client, [trials, clients, classes]."""
        sizes = measuring(ClassSizes, by_client=(RowSet.ALL,), model="none")
        names = dealt_names(deal.K)
        if is_split(deal.partition):
            names += dealt_names(deal.unseen, unseen=True)
        members = [(without_model(deal, trial), dict.fromkeys(names, 0)) for trial in range(trials)]
        found = ask_before_training(self._federation, self.setup, sizes, members)
        return np.array([own["people"] for own in found])

    def _run(self, setting: Setting, trial: int) -> tuple[Run, Members]:
        """Draw a trial's clients, and return the run as a node sees it."""
        config = setting.config
        if config.is_split:
            sizes = self.class_counts(setting.deal, config.trials)[trial].sum(axis=1)
            members = split_members(config, sizes)
        else:
            members = self.membership.members(config, setting.left_out, trial, self._met)
        if config.is_split or config.n_is_a_budget:
            self.membership.check_rows(config, members, all_rows=setting.all_rows)
        if config.has_named_clients and (met := sorted(self._met.intersection(members.unseen))):
            raise InputError(
                f"init={config.init!r} was trained on rows of {listing(met, 4)}, so they cannot be "
                "unseen. Lower unseen, or name clients that it never met with unseen-clients."
            )
        task = self.tasks.of(config, members.clients if config.has_named_clients else ())
        # Every client's share of the test split is alike, so there the drawn ones speak for all.
        is_sampled = config.schedule == "epochs" and (config.per_round > 0 or setting.selects)
        may_go_undrawn = (is_sampled or config.has_fault) and config.population != "test"
        run = Run(
            task,
            setting.training,
            setting.deal,
            trial,
            rounds=config.total_rounds,
            by_size=config.weights == "size",
            counts_undrawn=may_go_undrawn,
            is_masked=config.secure_sums,
            noise=Noise(config.row_clip, 1.0) if config.is_private else None,  # `_plan` sizes it
        )
        if config.held_out == "checkpoint":
            run = replace(run, checkpoint=held_out.checkpoint_round(config.R, members.rows))
        return run, members

    def _inspected(self, *, timed: bool) -> list[Setting]:
        """Return the settings with what a node says of each one's model."""
        runs, members = zip(*(self._run(setting, 0) for setting in self.settings), strict=True)
        slow_rows = self.config.trials * sum(
            trained_rows(setting.config, drawn.rows)
            for setting, drawn in zip(self.settings, members, strict=True)
            if not setting.config.family.is_light
        )
        self.measures = try_out(self.metrics, self.data.schema, runs[0].task)
        runs = tuple(replace(run, measurements=self.metrics) for run in runs)
        is_timed = timed or slow_rows > _TIMED_ROWS
        request = Inspect(self.setup, runs, "speed" if is_timed else "facts", self.config.trials)
        infos: Sequence[ModelInfo] = self._federation.ask(request)
        require_probabilities(self.config, self.metrics, infos)
        settings = []
        rivals = Counter(tuning.untuned(setting, self.tuned) for setting in self.settings)
        for setting, info in zip(self.settings, infos, strict=True):
            if info.family_title not in ("", setting.config.family.title):
                raise InputError(
                    f"The nodes' model is {info.family_title}, and the server does not know its "
                    "family. Name it with model=module:factory, and install it on the server too."
                )
            self.first_model.require_fit(self.setup, setting.training, info)
            setting.algorithm.stays(info.layout)  # which refuses a model that lacks such layers
            history = self.first_model.history(self.setup, info)
            candidates = rivals[tuning.untuned(setting, self.tuned)]
            settings.append(replace(setting, model=info, history=history, candidates=candidates))
        return settings

    def _plan(self, setting: Setting, trial: int) -> Plan:
        algorithm = setting.algorithm
        config, (run, members) = setting.config, self._run(setting, trial)
        if overrides(algorithm, Algorithm, "prepare", "finish", "stays") or not algorithm.trains:
            run = replace(run, algorithm=setting.plugin, sends_model=algorithm.sends_model)
        if config.personalise:
            run = replace(run, personaliser=plugin(config, "personalise", config.personalise))
        elif overrides(algorithm, Algorithm, "personalise", "stays"):
            run = replace(run, personaliser=setting.plugin)
        scored = evaluated_rounds(
            config, members, self.data, trial, in_sweep=len(self.settings) > 1
        )
        plan = Plan(
            run=run,
            algorithm=setting.plugin,
            clients=members.clients,
            rows=members.rows,
            R=config.R,
            order="in turn" if algorithm.in_turn else "side by side",
            all_rows=setting.all_rows,
            balanced=config.schedule != "epochs",
            unseen=members.unseen,
            per_round=config.per_round,
            evaluate_at=frozenset(round_ for round_ in scored if round_ < run.last_scored),
        )
        if config.has_fault:
            plan = with_fault(plan, plugin(config, "fault", config.fault), config.faulty_count)
        return plan.with_run(noise=privacy.noise_for(config, plan)) if config.is_private else plan

    def _plans(self, order: Sequence[tuple[int, int]]) -> list[Plan]:
        """Plan the runs of these trials and settings, under the cell rule."""
        plans = [self._plan(self.settings[index], trial) for trial, index in order]
        if self.setup.mask_keys:
            parties.require_one_federation(plans)
        ruled = [at for at, (_, index) in enumerate(order) if self.settings[index].has_cell_rule]
        if ruled:
            found = without_small_cells([plans[at] for at in ruled], self.setup, self._federation)
            for at, plan in zip(ruled, found, strict=True):
                plans[at] = plan
        return plans

    def _entries(self, order: Sequence[tuple[int, int]]) -> Iterator[Entry]:
        """Plan and number the runs of these trials and settings."""
        numbers, extra_numbers = count(), count(-1, -1)
        simulated = self.data.simulated
        lists_clients = len(self.data.clients) <= MOST_LISTED_CLIENTS
        for_any_model = [one for one in self.metrics if not statistic_of(one).needs_probabilities]

        def measured(
            plan: Plan, setting: Setting, metrics: Sequence[Measurement], *further: Measurement
        ) -> Plan:
            found = measurements_of(plan, setting, metrics, lists_clients=lists_clients)
            return plan.with_run(measurements=found + further)

        for (_, index), plan in zip(order, self._plans(order), strict=True):
            setting = self.settings[index]
            metrics = self.metrics if setting.model.gives_log_odds else for_any_model
            own = measured(plan, setting, metrics, *leaving_out(plan, setting, self.data))
            own = with_evidence(setting, own)
            if plan.run.checkpoint:
                require_later_shards(plan, setting)
                own = replace(own, kept_rounds=(plan.run.checkpoint,))
            for repeat in range(self.config.repeats):
                yield Entry(next(numbers), setting, own.with_run(repeat=repeat))
            for kind, other in baselines.beside(plan, setting.config, simulated=simulated):
                number = next(extra_numbers)
                if other:
                    yield Entry(number, setting, measured(other, setting, ()), kind)

    def in_sweep_order(self) -> list[Entry]:
        """Return the runs in the order that they would have, had the study never been extended."""
        index = {id(setting): at for at, setting in enumerate(self.settings)}
        return sorted(self.entries, key=lambda e: (e.plan.run.trial, index[id(e.setting)]))

    def first_clients_classes(self) -> list[list[int]]:
        """Count each class in the first run's clients, if a partition made them differ."""
        deal = self.settings[0].deal
        if deal.partition in ("iid", "natural") or not self.data.schema.classes:
            return []
        trials = self.config.trials if is_split(deal.partition) else 1  # as `_run` has asked
        counts = self.class_counts(deal, trials)[0, :_PICTURED_CLIENTS]
        if self.setup.data.dataset not in NAMED_DATASETS:
            counts = counts // FEWEST_PEOPLE * FEWEST_PEOPLE
        return list(counts.tolist())

    def first_models(self, entries: Sequence[Entry]) -> Array:
        """Return [runs, parameters]. Only a learner can make a random start, so a node is asked."""
        models = np.zeros((len(entries), entries[0].setting.model.layout.size), np.float32)
        drawn = {}
        for at, entry in enumerate(entries):
            run = entry.plan.run
            if run.training.draws_start:
                drawn[at] = run
            elif self.first_model.tensors:
                models[at] = self.first_model.parameters(entry.setting.model)
        if drawn:
            request = Inspect(self.setup, tuple(drawn.values()), "first models")
            models[list(drawn)] = self._federation.ask(request)
        return models


def _rounds_held(config: Config) -> int:
    """Count what a run's schedule keeps in memory: each round, or each client's part in it."""
    return config.R * max(config.passes, config.per_round)
