"""Errors in words: a rate as a percentage, with no more digits than its interval supports."""

import math
from dataclasses import dataclass

from fedgen_flwr.analysis.intervals import Estimate, number
from fedgen_flwr.analysis.meanings import USUAL
from fedgen_flwr.analysis.statistics import Labels, label
from fedgen_flwr.report.console import words

ERROR_RATE = "error rate"
_NAMES = {
    "empirical_risk": "{} on training rows",
    "population_risk": "{} on new rows",
    "generalization_error": "gap between the two",
    "unseen_risk": "{} at new clients",
    "participation_gap": "gap to new clients",
    "sound_risk": "{} of the sound clients",
    "sound_participation_gap": "their gap to new clients",
    "worst_tenth_risk": "{} of the worst tenth",
    "guess_risk": "{} of a constant guess",
    "global_risk": "{} of the global model",
    "alone_risk": "{} if each is alone",
    "pooled_risk": "{} if pooled",
    "personal_risk": "{} of the clients' own models",
    "population_personal_risk": "{} of the clients' own models",
    "risk": "{}",
    "population_auc": "AUC",
    "auc": "AUC",
}


@dataclass(frozen=True)
class Amounts:
    """How a study's risks are written.

    `kind` is `StoredStudy.risk_kind`, and `unit` is what a risk counts: 'rows' or 'groups'.
    """

    kind: str
    unit: str = "rows"

    @property
    def noun(self) -> str:
        """What a sentence calls the risk."""
        return "error" if self.kind == ERROR_RATE else self.kind

    @property
    def least_change(self) -> float:
        """A difference up to this would be written as 0."""
        return 5e-6 if self.is_rate() else 1e-12

    def is_rate(self, figure: str = "risk") -> bool:
        """Whether a column of the tables is written as a percentage."""
        return self.kind == ERROR_RATE and figure in USUAL and USUAL[figure].in_units_of_risk

    def name(self, figure: str) -> str:
        """Return a column's heading."""
        return _NAMES.get(figure, words(figure)).replace("{}", self.noun)

    def plain(self, value: float, reach: float = math.nan, sign: str = "%") -> str:
        """Write one value, as precisely as an interval of this `reach` allows."""
        if not self.is_rate() or math.isnan(value):
            return number(value, reach if reach > 0 else None)
        # Without an interval a value has two digits. With one, its reach has one or two.
        size = 100 * reach / 2.5 if reach > 0 else 100 * abs(value) / 10
        decimals = min(max(-math.floor(math.log10(size)), 0), 3) if size > 1e-9 else 0
        return f"{round(100 * value, decimals) + 0.0:.{decimals}f}{sign}"

    def mean(self, found: Estimate, sign: str = "%") -> str:
        """Write an estimate without its interval."""
        return self.plain(found.mean, found.reach, sign)

    def interval(self, found: Estimate, sign: str = "%") -> str:
        """Write what follows a mean, as in ' (95% interval: 19% to 25%)'; '' if there is none."""
        low, high = (self.plain(end, found.reach, sign) for end in (found.low, found.high))
        return "" if math.isnan(found.high) else f" (95% interval: {low} to {high})"

    def level(self, found: Estimate) -> str:
        """Write a mean with its interval."""
        return self.mean(found) + self.interval(found)

    def change(self, found: Estimate) -> str:
        """Write a difference, as in '1.2 points (95% interval: 0.4 to 2.0)'."""
        return self.mean(found, " points") + self.interval(found, "")

    def cell(self, found: Estimate, figure: str) -> str:
        """Write a figure for a table."""
        if not self.is_rate(figure):
            return str(found)
        # With at least one decimal, the cells of a column differ where their figures do.
        reach = min(found.reach, 0.02) if found.reach > 0 else 0.02
        mean, low, high = (self.plain(end, reach) for end in found.figures)
        if math.isnan(found.high):
            return mean
        if found.is_symmetric:
            return f"{mean} ± {self.plain(found.reach, reach, '')}"
        return f"{mean} ({low} to {high})"


def at(labels: Labels) -> str:
    """Write a setting for the end of a phrase, as in ' at R=5'; '' if nothing was swept."""
    return f" at {label(labels)}" if labels else ""
