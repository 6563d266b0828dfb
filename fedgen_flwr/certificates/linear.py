"""The PAC-Bayes certificate of a two-class linear model. docs/derivations.md has the proof."""

import math
from dataclasses import replace

import numpy as np
from scipy import special

from clients.protocol.arrays import Array
from clients.protocol.run import RowSet
from clients.protocol.statistic import totals_of
from fedgen_flwr.bounds.risk import FEWEST_SAMPLES, invert_kl
from fedgen_flwr.certificates.base import TOO_FEW_ROWS, Certificate, Granted, Verdicts, Withheld
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.certificates.evidence import Evidence, effective_samples
from fedgen_flwr.config.setting import Setting
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.margin_tails import CUTS, SCALES, SHIFTS, MarginTails
from strategies.schedule import Plan

_MARGINS = measuring(MarginTails, RowSet.TRAINED, last_only=True)
PRIOR_SCALES = np.array([2 ** (half / 2) for half in range(4, 14)])


class LinearPacBayes(Certificate):
    """Bounds from the training rows' margins alone, for the model and for a noisy copy of it."""

    uses_training_rows = True

    def applies(self, setting: Setting, plan: Plan) -> bool:
        return setting.model.scores_margins and super().applies(setting, plan)

    def with_needs(self, setting: Setting, plan: Plan) -> Plan:
        early = {int(cut * plan.R) for cut in CUTS} - {0}
        priors = () if _against_learned_priors(setting, plan) else tuple(sorted(early))
        run = replace(plan.run, measurements=(*plan.run.measurements, _MARGINS))
        return replace(plan, run=run, kept_rounds=priors)

    def judge(self, run: Entry) -> Verdicts:
        total = totals_of(_MARGINS, run.progress.sums).get(RowSet.TRAINED)
        if not total or np.isnan(total.sums["tails"]).any():
            yield Withheld(
                "pac-bayes-linear", "a site without masks has too few errors to send margins"
            )
            return
        samples, complexity = _grids(run)
        if samples[0] < FEWEST_SAMPLES:
            yield Withheld("pac-bayes-linear", TOO_FEW_ROWS)
            return
        # The noisy copy's empirical risks and rough bounds to choose by, [cuts, scales, shifts].
        empirical = total.sums["tails"] / run.weights(RowSet.TRAINED).sum()
        budget = (complexity - math.log(run.config.delta)) / samples[:, None]
        bounds = invert_kl(empirical, budget[..., None], halvings=14)
        risk = run.about(RowSet.TRAINED)
        for name, divisors, about in (
            ("pac-bayes-linear", special.ndtr(SHIFTS), risk),
            ("pac-bayes-linear-randomised", np.ones(1), replace(risk, quantity="noisy")),
        ):
            choices = bounds[..., : len(divisors)] / divisors
            cut, scale, shift = map(int, np.unravel_index(choices.argmin(), choices.shape))
            terms = samples[cut], complexity[cut, scale], divisors[shift], SCALES[scale]
            yield Granted(name, Evidence("kl", empirical[cut, scale, shift], *terms), about)
        if run.plan.R > 1 and (reason := _against_learned_priors(run.setting, run.plan)):
            yield Withheld("pac-bayes-linear's learned prior", reason)


def _against_learned_priors(setting: Setting, plan: Plan) -> str:
    """Return why no early round's model can serve as a prior, or ''."""
    if setting.history.same_data or setting.history.unknown:
        return "the first model may have been fitted on the later shards"
    if plan.run.is_masked:
        return "under secure sums, a total over the later shards would tell each site's errors"
    if plan.sampled:
        return "not every client trains in every round"
    return "later rounds train on the early rounds' rows again" if plan.reuses_rows else ""


def _grids(run: Entry) -> tuple[Array, Array]:
    """Return N [cuts], and the complexity: all of the numerator but delta [cuts, scales]."""
    plan, rows, priors = run.plan, run.sizes(RowSet.TRAINED), run.plan.kept_rounds
    samples = np.ones(len(CUTS))
    complexity = np.full((len(CUTS), len(SCALES)), np.inf)
    # The zero prior and each round that gives priors share delta equally.
    choices = len(SHIFTS) * (1 + len(priors))
    for index, cut in enumerate(CUTS):
        early = int(cut * plan.R)
        if index and early not in priors:
            continue
        count = effective_samples(rows - rows * early // plan.R, run.weights(RowSet.TRAINED))
        if count < FEWEST_SAMPLES:
            continue
        kl = SCALES**2 / 2
        if index:
            cos = _cosine(run.model, run.progress.kept_models[str(early)])
            scales = SCALES[:, None]
            distances = (scales**2 + PRIOR_SCALES**2) / 2 - cos * (scales * PRIOR_SCALES)
            kl = distances.min(axis=1) + math.log(len(PRIOR_SCALES))
        samples[index], complexity[index] = count, kl + math.log(2 * choices * math.sqrt(count))
    return samples, complexity


def _cosine(left: Array, right: Array) -> float:
    left, right = left.astype(np.float64), right.astype(np.float64)
    lengths = math.sqrt((left @ left) * (right @ right))
    return float(left @ right) / lengths if lengths else -1.0
