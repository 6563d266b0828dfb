"""The papers' claims, each as a measured effect with an interval and a verdict."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from fedgen_flwr import Results, bounds
from fedgen_flwr.analysis.intervals import Estimate, estimate
from fedgen_flwr.analysis.rates import fit
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.report.figures import AUTHORS_Q

Load: TypeAlias = Callable[[str], Results]
HOLDS, FAILS, UNDECIDED = "holds", "does not hold", "undecided"
NEGLIGIBLE = 0.005
"""For the networks, an effect that cannot be told from 0 and is within this of it is no effect."""


@dataclass(frozen=True)
class Claim:
    """A claim, what was measured to check it, and how that came out."""

    text: str
    effect: str
    verdict: str
    trials_needed: float = math.nan


def directed(text: str, effect: Estimate, sign: int, negligible: float = 0.0) -> Claim:
    """Judge a claim that an effect has this sign. One that is `negligible` at most has neither."""
    absent = -negligible <= effect.low and effect.high <= negligible
    verdict = HOLDS if effect.sign == sign else FAILS if effect.sign or absent else UNDECIDED
    room = max(abs(effect.mean), negligible - abs(effect.mean))
    return Claim(text, str(effect), verdict, _trials_for(effect, room))


def _trials_for(effect: Estimate, room: float) -> float:
    """Return the trials at which the interval would reach only `room` from today's mean."""
    return effect.trials * ((effect.high - effect.mean) / room) ** 2 if room else math.inf


def near(text: str, effect: Estimate, target: float, allowance: float) -> Claim:
    """Judge a claim that an effect is within `allowance` of `target`."""
    low, high = target - allowance, target + allowance
    inside, outside = (
        low <= effect.low and effect.high <= high,
        effect.high < low or effect.low > high,
    )
    verdict = HOLDS if inside else FAILS if outside else UNDECIDED
    room = abs(abs(effect.mean - target) - allowance)
    return Claim(text, str(effect), verdict, _trials_for(effect, room))


def at(sweep: Sweep, key: str, value: object) -> Sweep:
    """Select the runs with one value of a key."""
    return replace(sweep, runs=sweep.runs[sweep.runs[key] == value])


def change(sweep: Sweep, key: str, figure: str, start: object = None) -> Estimate:
    """Return the paired change up to a key's largest value, averaged over the other keys."""
    values = sweep.runs[key]
    return at(sweep, key, values.max()).minus(at(sweep, key, start or values.min()), figure)


def _rate(text: str, results: Results, sign: int, **changed: int) -> Claim:
    """Compare Theorem 4.1's rate at two settings. It is a formula, so there is no interval."""
    start = {"n": 100, "K": 10, "R": 1 if "R" in changed else 15}
    measured = results.contraction.groupby(["n", "K", "R"])["q_mean"].mean()
    ends = [(p["n"], p["K"], p["R"]) for p in (start, start | changed)]
    ratios = []
    for fixed in (AUTHORS_Q, None):
        before, after = (bounds.svm_rate(*end, fixed or measured[end]).value for end in ends)
        ratios.append(after / before)
    effect = f"× {ratios[0]:.2f} at q = {AUTHORS_Q}; × {ratios[1]:.2f} at the measured q"
    return Claim(text, effect, HOLDS if all((ratio - 1) * sign > 0 for ratio in ratios) else FAILS)


def svm_claims(load: Load, form: str) -> Iterator[Claim]:
    """Figures 2 and 4 to 8 of SCZW24; `form` is '' for the text's and '-relay' for the code's."""
    by_K, by_n, noisy, q = (load(f"sczw24-fig{name}{form}") for name in ("2", "4-5", "6-7", "8"))
    gaps = {"generalization_error": "generalization error"}
    if not form:
        gaps["margin_generalization_error"] = "gap to the margin loss"
    for figure, name in gaps.items():
        yield directed(
            f"Fig. 2: the {name} rises with R (1 → 15)", change(by_K.sweep, "R", figure), 1
        )
    later = {f: change(by_K.sweep, "R", f, start=5) for f in ("empirical_risk", "population_risk")}
    yield directed(
        "Fig. 2: the empirical risk still falls from R = 5 to 15", later["empirical_risk"], -1
    )
    yield near(
        "Fig. 2: the population risk hardly does (within 0.005)", later["population_risk"], 0, 0.005
    )
    yield _rate("Fig. 2: the rate rises with R (1 → 15)", by_K, 1, R=15)
    yield _rate("Fig. 2: the rate falls with K (10 → 50)", by_K, -1, K=50)
    for figure, name in gaps.items():
        yield directed(
            f"Fig. 4: the {name} rises with R (1 → 15)", change(by_n.sweep, "R", figure), 1
        )
        yield directed(
            f"Fig. 4: the {name} falls with n (100 → 500)", change(by_n.sweep, "n", figure), -1
        )
    yield _rate("Fig. 4: the rate falls with n (100 → 500)", by_n, -1, n=500)
    yield directed(
        "Fig. 6: the generalization error rises with R (1 → 15)",
        change(noisy.sweep, "R", "generalization_error"),
        1,
    )
    yield directed(
        "Fig. 7: noisy clients raise the empirical risk",
        noisy.sweep.minus(by_K.sweep, "empirical_risk"),
        1,
    )
    yield directed(
        "Fig. 6: noisy clients lower the generalization error",
        noisy.sweep.minus(by_K.sweep, "generalization_error"),
        -1,
    )
    shortfall = estimate(q.contraction.groupby("trial")["q_mean"].mean().to_numpy() - 1)
    yield directed("Fig. 8: q is below 1 (the effect is mean q − 1)", shortfall, -1)


def rounds_claims(load: Load) -> Iterator[Claim]:
    """The setting in which real averaging shows the effect."""
    sweep = load("rounds-effect").sweep
    yield directed(
        "The generalization error rises with R (1 → 100)",
        change(sweep, "R", "generalization_error"),
        1,
    )
    yield directed("The empirical risk falls with R", change(sweep, "R", "empirical_risk"), -1)
    yield directed("The population risk falls with R", change(sweep, "R", "population_risk"), -1)


def cifar_claims(load: Load) -> Iterator[Claim]:
    """Figure 3 of SCZW24, with a small network."""
    sweep = load("sczw24-fig3-mlp").sweep
    yield directed(
        "The generalization error rises with R (1 → 64)",
        change(sweep, "R", "generalization_error"),
        1,
        NEGLIGIBLE,
    )
    first, middle, last = (at(sweep, "R", value) for value in (1, 8, 64))
    yield directed(
        "The population risk has a minimum: R = 8 beats R = 1",
        middle.minus(first, "population_risk"),
        -1,
        NEGLIGIBLE,
    )
    yield directed(
        "The population risk has a minimum: R = 8 beats R = 64",
        middle.minus(last, "population_risk"),
        -1,
        NEGLIGIBLE,
    )


def writers_claims(load: Load) -> Iterator[Claim]:
    """Figures 2 and 3 of HLL23, on MNIST's writers."""
    for number, key, span in ((2, "K", "5 → 40"), (3, "n", "20 → 80")):
        sweep = replace(load(f"hll23-fig{number}-mlp").sweep, corrected=False)
        for figure in ("population_risk", "unseen_risk"):
            yield directed(
                f"Fig. {number}: the {figure.replace('_', ' ')} falls with {key} ({span})",
                change(sweep, key, figure),
                -1,
                NEGLIGIBLE,
            )
        gap = change(sweep, key, "participation_gap")
        if key == "K":
            yield directed("Fig. 2: the unseen risk falls faster", gap, -1, NEGLIGIBLE)
        else:
            yield near("Fig. 3: both fall alike (within 0.02)", gap, 0, 0.02)


def _slope(text: str, sweep: Sweep, key: str, figure: str, predicted: float) -> Claim:
    law = fit(sweep, key, figure)
    assert law
    return near(f"{text} (slope {predicted:g} ± 0.15)", law.slope, predicted, 0.15)


def regression_claims(load: Load) -> Iterator[Claim]:
    """Figure 4 of HLL23, and its rates under heavy tails."""
    by_K, by_n = load("hll23-fig4-clients").sweep, load("hll23-fig4-rows").sweep
    yield _slope("The excess risk falls with K", by_K, "K", "excess_risk", -1)
    large = replace(by_n, runs=by_n.runs[by_n.runs["n"] >= 80])
    yield _slope("The excess risk levels off in n, from 80 on", large, "n", "excess_risk", 0)
    yield _slope("The semi-excess risk falls with n", by_n, "n", "semi_excess_risk", -1)
    for labels, runs in load("hll23-heavy-tails").sweep.split(["tail"]):
        yield _slope(
            f"So it does under strong {labels['tail']} noise", runs, "n", "semi_excess_risk", -1
        )
