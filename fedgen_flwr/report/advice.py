"""Advice in words: how few rounds are enough, and whether more clients or more rows help."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from clients.protocol.errors import InputError
from fedgen_flwr.analysis.advice import FewestRounds, fewest_rounds, first_good_enough
from fedgen_flwr.analysis.intervals import estimate
from fedgen_flwr.analysis.rates import fit, splits_same_rows
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.console import words

_TRUSTED_TRIALS = 20
_OTHER_SIZE = {"K": "n", "n": "K"}
_VERDICTS = {
    -1: "More clients help more.",
    1: "More rows from each help more.",
    0: "These trials cannot tell whether more clients or more rows help more.",
}
_GAPS = ("excess_risk", "participation_gap", "generalization_error")
_RISKS = ("excess_risk", "unseen_risk", "population_risk")


@dataclass(frozen=True)
class Advice(FewestRounds):
    """The fewest rounds that are enough, with the `text` that says so."""

    text: str


def advise(results: StoredStudy, tolerance: float | None = None, *prices: float) -> list[Advice]:
    """Word the fewest rounds, and then the smallest ε. `fewest_rounds` has the arguments."""
    sweep = results.sweep
    advised = fewest_rounds(sweep, tolerance, *prices)
    if results.is_private and "epsilon" in sweep.keys:
        advised += first_good_enough(sweep, ["epsilon"], "epsilon", tolerance)
    return [Advice(**vars(found), text=_in_words(found, results)) for found in advised]


def _in_words(found: FewestRounds, results: StoredStudy) -> str:
    """Word what was found for one combination of the other swept keys."""
    say, choice = Amounts(results.risk_kind), label(found.choice)
    tolerance = f"{100 * found.tolerance:.3g} points" if say.is_rate() else f"{found.tolerance:.3g}"
    within = f"within {tolerance} of the lowest {say.noun}"
    if found.is_priced:
        within += " plus price"
    answer, question = "the fewest rounds that come", "how few rounds come"
    if "epsilon" in found.choice:
        answer, question = "the smallest that comes", "which epsilon comes"

    text = f"Use {choice}, {answer} {within} ({say.plain(found.population_risk)})."
    if found.choice.get("epsilon") == math.inf:
        text = f"No epsilon that was tried comes {within}. Try larger ones, or a wider tolerance."
        choice = "that none of those tried does"
    if not found.decided:
        trials = "1 trial" if found.trials == 1 else f"{found.trials} trials"
        text = f"{trials} cannot show {question} {within}. The means suggest {choice}."
    if "epsilon" not in found.choice and (saved := found.megabytes_saved) > 0:
        text += (
            f" It sends {found.megabytes:.3g} MB a run, and saves "
            f"{saved / (saved + found.megabytes):.0%} of the traffic of {label(found.most_rounds)}."
        )
    if not found.decided:
        text += " " + _remedy(found.trials, found.trials_needed, results.path)
    if found.unstable:
        text += f" {found.unstable} value(s) with diverged runs were not considered."
    return f"At {label(found.setting)}: {text}" if found.setting else text


def _remedy(trials: int, needed: int | None, folder: Path) -> str:
    resume = f"fedgen resume {shlex.quote(str(folder))} trials={needed or _TRUSTED_TRIALS}"
    if needed:
        return (
            f"If these means and spreads hold, about {needed} trials would decide it: `{resume}`."
        )
    if trials < _TRUSTED_TRIALS:
        return f"Add trials to learn how many are needed: `{resume}`."
    return (
        "More trials are unlikely to decide it. Allow a wider margin with `fedgen advise "
        "--tolerance`, or get more data."
    )


def advise_growth(sweep: Sweep, gap: float | None = None) -> list[str]:
    """Answer 'more clients, or more rows from each?' and 'how many clients for this gap?'."""
    if gap is not None and not (0 < gap < math.inf and "K" in sweep.keys):
        raise InputError(f"A gap of {gap} needs to be above 0, and a study that swept K.")
    if not (sizes := [key for key in _OTHER_SIZE if key in sweep.keys]):
        return []
    risk = next(figure for figure in _RISKS if figure in sweep.figures)
    answers = []
    for others, group in sweep.holding_all_but(*sizes):
        # Along each key with the other at its largest, since growth would start from there.
        edges = {key: _at_largest(group, _OTHER_SIZE[key]) for key in sizes}
        texts = [_compare(edges, risk)]
        if gap:
            texts.append(
                _clients_for(edges["K"], next(f for f in _GAPS if f in sweep.figures), gap)
            )
        answers += [f"At {label(others)}: {text}" if others else text for text in texts]
    return answers


def _at_largest(group: Sweep, key: str) -> Sweep:
    if key not in group.keys:
        return group
    by_size = group.by(key)
    return by_size[max(by_size)]


def _compare(edges: dict[str, Sweep], figure: str) -> str:
    name = words(figure)
    laws = {key: law for key, group in edges.items() if (law := fit(group, key, figure))}
    if not laws:
        return (
            f"No power law can be fitted to the {name}. That needs two sizes other than n=0 with "
            "a finished trial in common, and means above 0."
        )

    effects = []
    for key, law in laws.items():
        change, slope = f"doubling {key}", law.slope
        if splits_same_rows(edges[key], key):
            change = "splitting the same rows among twice the clients"
        ends = f" ({2**slope.low:.2f} to {2**slope.high:.2f})" if slope.trials > 1 else ""
        effects.append(f"{change} multiplies it by {2**slope.mean:.2f}{ends}")
    text = f"For the {name}, {' and '.join(effects)}; beyond the sizes tried this is extrapolated."
    if len(laws) < 2:
        return f"{text} Sweep K and two values of n above 0 to compare more clients with more rows."
    K, n = laws["K"], laws["n"]
    pulls = (K.influence["slope"] - n.influence["slope"]).to_numpy()
    sign = estimate(K.line[1] - n.line[1] + pulls, max(K.overlap, n.overlap)).sign
    return f"{_VERDICTS[sign]} {text}"


def _clients_for(group: Sweep, figure: str, gap: float) -> str:
    name = words(figure)
    if splits_same_rows(group, "K"):
        return "n falls as K grows in this study, so no K can be named for a gap. Set n."
    law = fit(group, "K", figure)
    if law is None or law.slope.sign != -1:
        return (
            f"The {name} is not shown to fall with K as a power law, so no K can be named for "
            f"{gap:g}."
        )
    size = law.log_size_for(gap)
    K, low, high = (
        math.ceil(math.exp(min(value, 40))) for value in (size.mean, size.low, size.high)
    )
    tried = f"K={law.sizes.min():.0f} to {law.sizes.max():.0f}"
    reach = "within" if law.sizes.min() <= K <= law.sizes.max() else "extrapolated from"
    return (
        f"About K={K:,} clients ({low:,} to {high:,}) bring the {name} to {gap:g}; {reach} the "
        f"{tried} tried."
    )
