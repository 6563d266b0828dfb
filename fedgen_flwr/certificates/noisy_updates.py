"""The bounds that rest on Gaussian noise on every update. docs/derivations.md has the formulas."""

import math
from dataclasses import replace

import numpy as np

from clients.protocol.algorithm import HOOKS, Round
from clients.protocol.arrays import Arrays
from clients.protocol.messages import NOISE, Sums
from clients.protocol.plugins import declared
from clients.protocol.run import RowSet
from fedgen_flwr import bounds
from fedgen_flwr.bounds.risk import FEWEST_SAMPLES
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.base import (
    TOO_FEW_ROWS,
    Certificate,
    Granted,
    Verdict,
    Verdicts,
    Withheld,
)
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import Evidence, effective_samples
from fedgen_flwr.config.setting import Setting
from strategies.schedule import Plan


class NoisyUpdates(Certificate):
    """PAC-Bayes on the whole trajectory, and Theorems 3.1 and 3.3 of the first paper."""

    uses_training_rows = True

    def observe(self, plan: Plan, round_: Round, sums: Sums) -> Arrays:
        """Return how far the noisy updates, and their mean, are from pure noise."""
        if not (noise := sums.get(NOISE)):
            return {}
        moved = round_.mean - round_.model
        update = moved - noise["sum"] / (round_.share * plan.weights.sum())
        variance = plan.run.training.update_noise**2 * (round_.weights @ round_.weights)
        of_the_mean = (2 * moved - update) @ update / (2 * variance)
        return {"kl": noise["kl"], "log_ratio": noise["log_ratio"], "of_the_mean": of_the_mean}

    def judge(self, run: Entry) -> Verdicts:
        if not run.config.update_noise:
            return
        reason = _obstacle(run.setting)
        if run.progress.sends_more:
            reason = "some clients send no model, or send or keep arrays that pass by the noise"
        if reason:
            yield Withheld("pac-bayes-trajectory, pac-bayes-rounds, rate-distortion", reason)
            return
        yield _trajectory(run)
        if reason := _outside_the_paper(run):
            yield Withheld("pac-bayes-rounds, rate-distortion", reason)
        else:
            yield from _theorems(run)


def _obstacle(setting: Setting) -> str:
    layout = setting.model.layout
    if setting.history.same_data or setting.history.unknown:
        return "the first model may have been fitted on the same rows"
    if layout.buffers > layout.frozen:
        return "normalisation statistics are fitted on the same rows, without noise"
    return ""


def _outside_the_paper(run: Entry) -> str:
    plan, algorithm = run.plan, run.setting.algorithm
    if plan.reuses_rows:
        return "rounds reuse rows, and the theorems need disjoint shards"
    if plan.sampled:
        return "the theorems need every client in every round"
    if len(set(plan.rows)) > 1 or plan.rows[0] % plan.R:
        return "the theorems need clients of one size, which R divides"
    if algorithm.in_turn:
        return "the theorems need clients that train side by side"
    if not declared(algorithm, "memoryless", HOOKS):
        return (
            "the theorems need a next model that follows from the round's local models alone, and "
            "the strategy does not declare `memoryless = True`"
        )
    return ""


def _trajectory(run: Entry) -> Verdict:
    samples = effective_samples(run.sizes(RowSet.TRAINED), run.weights(RowSet.TRAINED))
    if samples < FEWEST_SAMPLES:
        return Withheld("pac-bayes-trajectory", TOO_FEW_ROWS)
    # The tighter form, on the mean update, needs a server that sees only the mean.
    sees_more = run.setting.algorithm.needs_models or run.setting.algorithm.in_turn
    ratio = run.progress.tallies["log_ratio" if sees_more else "of_the_mean"]
    complexity = float(ratio) + math.log(2 * math.sqrt(samples))
    evidence = Evidence("kl", run.figures["empirical_risk"], samples, complexity)
    return Granted("pac-bayes-trajectory", evidence, run.about(RowSet.TRAINED))


def _theorems(run: Entry) -> Verdicts:
    config, n, K, R = run.config, run.plan.rows[0], len(run.plan.clients), run.plan.R
    complexity = float(run.progress.tallies["log_ratio"]) / (K * R) + math.log(2 * n / R) / 2
    empirical = run.figures["empirical_risk"]
    evidence = Evidence("root", empirical, 2 * n / R - 1, complexity)
    yield Granted("pac-bayes-rounds", evidence, run.about(RowSet.TRAINED))
    if not config.clip:
        yield Withheld("rate-distortion", "it needs clip, to bound the size of an update")
        return
    size = run.setting.model.layout.trained.stop
    rate = bounds.gaussian_rate(config.clip**2, size, config.update_noise).value
    about = About("expected gap", run.about(RowSet.TRAINED).rows)
    gap = bounds.rate_distortion(K * R * rate, n, K).value
    yield Granted("rate-distortion", Evidence("fixed", gap), about)
    if len(run.repeats) > 1:
        yield _mean_over_repeats(run)


def _mean_over_repeats(run: Entry) -> Verdict:
    """Theorem 3.1(i), with half of delta for it and a quarter for each of two estimates."""
    config, plan, name = run.config, run.plan, "pac-bayes-rounds-mean"
    if any(repeat.failure for repeat in run.repeats):
        return Withheld(name, "some repeats diverged")
    slack = math.log(4 / config.delta) / len(run.repeats)
    largest = bounds.gaussian_kl(config.clip, config.update_noise).value
    total = float(np.mean([repeat.tallies["kl"] for repeat in run.repeats]))
    share = min(1, total / (len(plan.clients) * plan.R) / largest)
    kl = largest * bounds.kl_inverse(share, slack).value
    empirical = float(np.mean([repeat.history[-1]["empirical_risk"] for repeat in run.repeats]))
    gap = bounds.pac_bayes_rounds(kl, plan.rows[0], plan.R, config.delta / 2).value
    value = bounds.kl_inverse(min(empirical, 1), slack).value + gap
    about = replace(run.about(RowSet.TRAINED), quantity="over noise")
    return Granted(name, Evidence("fixed", value), about)
