"""Which certificates a finished run has earned, and why it has not earned the others."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedgen_flwr import bounds
from fedgen_flwr.bounds.risk import FEWEST_SAMPLES
from fedgen_flwr.study.evidence import Evidence, effective_samples, values
from fedgen_flwr.study.linear_certificate import linear_evidence
from fedgen_flwr.study.planner import Entry, Planner
from strategies.metrics import client_means
from strategies.stack import Stack

QUANTILE = 0.9
_NEW_CLIENT = "new-client-mean, new-client-quantile"
_FEW_ROWS = f"it needs at least {FEWEST_SAMPLES} training rows"


@dataclass(frozen=True)
class Certificate:
    """A bound that holds with probability 1 - delta, unless it holds only `in_expectation`."""

    name: str
    evidence: Evidence
    certifies: str
    in_expectation: bool = False


@dataclass(frozen=True)
class Withheld:
    """A bound whose condition fails."""

    name: str
    reason: str


def certify(
    entries: Sequence[Entry], stack: Stack, planner: Planner
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the stack's certificates, and those withheld; both have a column `run`."""
    runs, delta = stack.state.runs, entries[0].setting.config.delta
    numbers = [
        at
        for at, entry in enumerate(entries)
        if entry.setting.config.certificates and not entry.baseline and not runs[at].failure
    ]
    probed = [at for at in numbers if runs[at].margins is not None and not runs[at].lost]
    found = linear_evidence(
        [stack.plans[at] for at in probed],
        [runs[at] for at in probed],
        stack.state.models[probed],
        delta,
    )
    linear = dict(zip(probed, found, strict=True))
    granted, withheld = [], []
    for at in numbers:
        for item in _Judge(entries[at], stack, at, planner).all(linear.get(at)):
            row = {"run": entries[at].number, "name": item.name}
            if isinstance(item, Withheld):
                withheld.append(row | {"reason": item.reason})
                continue
            confidence = np.nan if item.in_expectation else 1 - delta
            granted.append(
                row | {"confidence": confidence, "certifies": item.certifies} | vars(item.evidence)
            )
    table = pd.DataFrame(granted)
    if granted:
        table.insert(2, "value", values(table, delta))
        guessing = 1 - 1 / len(stack.setup.schema.classes)
        table.insert(5, "vacuous", table["value"] >= guessing)
    return table, pd.DataFrame(withheld)


class _Judge:
    """Goes through one run's certificates."""

    def __init__(self, entry: Entry, stack: Stack, at: int, planner: Planner) -> None:
        self.unknown_history = planner.has_unknown_history(entry)
        self.candidates = planner.first_card.picked_from if planner.first_card else 1
        self.stack, self.at, self.plan, self.config = stack, at, entry.plan, entry.setting.config
        self.run = stack.state.runs[at]
        self.K, self.floor = len(self.plan.clients), entry.setting.floor
        self.figures = self.run.history[-1]
        self.on_training_rows = "population risk"
        if self.config.population == "test":
            self.on_training_rows = (
                "risk on new rows like the training split's, not the test split's"
            )

    def all(self, linear: tuple[Evidence, Evidence] | None) -> Iterator[Certificate | Withheld]:
        setup = self.stack.setup
        if not setup.schema.classes:
            yield Withheld("all", "the squared error is unbounded")
        elif self.run.lost:
            yield Withheld(
                "all",
                "clients were dropped, so the risks cover another federation than was asked for",
            )
        elif self.unknown_history or not self.candidates:
            reason = (
                "the first model was fitted on other data, which may share rows with these. If it "
                "never saw these rows, say so with independent-init=true"
            )
            if not self.unknown_history:
                reason = (
                    "the first model may have been chosen by these held-out rows, and its file "
                    "does not say among how many. Give init the results folder that made it"
                )
            elif setup.known and setup.schema.columns:  # and its scaling came with it
                yield Withheld("all", reason)
                return
            yield from self._linear(linear)
            yield from self._noisy()
            yield Withheld("holdout" + f", {_NEW_CLIENT}" * bool(self.plan.unseen), reason)
        else:
            yield from self._linear(linear)
            yield from self._noisy()
            yield self._holdout()
            yield from self._new_clients()

    def _holdout(self) -> Certificate:
        rows, weights = self.run.client_sums["held/rows"][: self.K], self.plan.weights
        risk, samples = self.figures["population_risk"], effective_samples(rows, weights)
        alike = samples == rows.sum() and self.config.delta <= 0.25
        what = (
            "risk on the test split's distribution"
            if self.config.population == "test"
            else "population risk"
        )
        # The first model was picked on these same rows, so the bound must hold for each candidate.
        evidence = Evidence("binomial" if alike else "kl", risk, samples, math.log(self.candidates))
        return Certificate("holdout", evidence, what)

    def _linear(
        self, evidence: tuple[Evidence, Evidence] | None
    ) -> Iterator[Certificate | Withheld]:
        if not self.plan.probed:
            return
        if evidence is None:
            yield Withheld("pac-bayes-linear", _FEW_ROWS)
            return
        yield Certificate("pac-bayes-linear", evidence[0], self.on_training_rows)
        what = f"the randomised classifier's {self.on_training_rows}"
        yield Certificate("pac-bayes-linear-randomised", evidence[1], what)
        if self.plan.R > 1 and not self.plan.keep_at:
            reason = "later rounds train on the early rounds' rows again"
            if self.config.init not in ("zeros", "sphere"):
                reason = "the first model may have been fitted on the later shards"
            elif self.plan.sampled:
                reason = "not every client trains in every round"
            yield Withheld("pac-bayes-linear's learned prior", reason)

    def _noisy(self) -> Iterator[Certificate | Withheld]:
        plan, run, config = self.plan, self.run, self.config
        if not config.update_noise:
            return
        family = "pac-bayes-trajectory, pac-bayes-rounds, rate-distortion"
        if self.stack.layout.buffers:
            yield Withheld(
                family, "normalisation statistics are fitted on the same rows, without noise"
            )
            return
        setup = self.stack.setup
        same_data = any(set(known.fingerprints) & set(setup.fingerprints) for known in setup.known)
        if same_data or self.unknown_history:
            yield Withheld(family, "the first model may have been fitted on the same rows")
            return
        empirical = self.figures["empirical_risk"]
        samples = effective_samples(run.client_sums["train/rows"][: self.K], plan.weights)
        if samples < FEWEST_SAMPLES:
            yield Withheld("pac-bayes-trajectory", _FEW_ROWS)
        else:
            # The tighter form, on the mean update, needs a server that sees only the mean.
            ratio = run.mean_log_ratio if plan.mode == "sum" else run.log_ratio
            evidence = Evidence("kl", empirical, samples, ratio + math.log(2 * math.sqrt(samples)))
            yield Certificate("pac-bayes-trajectory", evidence, self.on_training_rows)

        if reason := self._outside_the_paper():
            yield Withheld("pac-bayes-rounds, rate-distortion", reason)
            return
        n, pairs = plan.rows[0], self.K * plan.R
        complexity = run.log_ratio / pairs + math.log(2 * n / plan.R) / 2
        evidence = Evidence("root", empirical, 2 * n / plan.R - 1, complexity)
        yield Certificate("pac-bayes-rounds", evidence, self.on_training_rows)
        if not config.clip:
            yield Withheld("rate-distortion", "it needs clip, to bound the size of an update")
            return
        rate = bounds.gaussian_rate(
            config.clip**2, self.stack.layout.trained.stop, config.update_noise
        )
        gap = bounds.rate_distortion(pairs * rate.value, n, self.K).value
        what = "generalization error in expectation over data and training, not in this run"
        if config.population == "test":
            what += "; on new rows like the training split's, not the test split's"
        yield Certificate("rate-distortion", Evidence("fixed", gap), what, in_expectation=True)
        if config.repeats > 1 and plan.run.repeat == 0:
            yield self._monte_carlo()

    def _outside_the_paper(self) -> str:
        plan = self.plan
        if plan.passes > 1 or plan.run.training.steps:
            return "rounds reuse rows, and the theorems need disjoint shards"
        if plan.sampled:
            return "the theorems need every client in every round"
        if len(set(plan.rows)) > 1 or plan.rows[0] % plan.R:
            return "the theorems need clients of one size, which R divides"
        if plan.rule.strategy not in ("fedavg", "median"):
            return "the theorems need clients that train side by side, and a server without memory"
        return ""

    def _monte_carlo(self) -> Certificate | Withheld:
        """Theorem 3.1(i), with half of delta for it and a quarter for each of two estimates."""
        config, plan, name = self.config, self.plan, "pac-bayes-rounds-mean"
        repeats = self.stack.state.runs[self.at : self.at + config.repeats]
        if any(run.failure for run in repeats):
            return Withheld(name, "some repeats diverged")
        slack = math.log(4 / config.delta) / len(repeats)
        largest = bounds.gaussian_kl(config.clip, config.update_noise).value
        share = min(1, float(np.mean([run.kl for run in repeats])) / (self.K * plan.R) / largest)
        kl = largest * bounds.kl_inverse(share, slack).value
        empirical = float(np.mean([run.history[-1]["empirical_risk"] for run in repeats]))
        gap = bounds.pac_bayes_rounds(kl, plan.rows[0], plan.R, config.delta / 2).value
        value = bounds.kl_inverse(min(empirical, 1), slack).value + gap
        return Certificate(
            name,
            Evidence("fixed", value),
            f"{self.on_training_rows}, averaged over the update noise",
        )

    def _new_clients(self) -> Iterator[Certificate | Withheld]:
        count, delta = len(self.plan.unseen), self.config.delta
        if not count:
            return
        if self.config.unseen in (0, "each"):
            yield Withheld(_NEW_CLIENT, "the unseen clients were named, not drawn at random")
            return
        risks = np.sort(client_means(self.run.client_sums, "held", "risk")[self.K :])
        among = f", among clients with over {self.floor} rows" if self.floor else ""
        what = f"a new client's expected risk{among}"
        yield Certificate(
            "new-client-mean", Evidence("kl", risks.mean(), count, math.log(self.candidates)), what
        )
        rank = bounds.quantile_rank(count, QUANTILE, delta / self.candidates)
        if rank.value > count:
            needed = rank.terms["clients needed"]
            yield Withheld(
                "new-client-quantile",
                f"it needs {needed:.0f} unseen clients, and there are {count}",
            )
        else:
            what = f"the risk that {QUANTILE:.0%} of new clients measure on their own rows{among}"
            yield Certificate(
                "new-client-quantile", Evidence("fixed", risks[int(rank.value) - 1]), what
            )
