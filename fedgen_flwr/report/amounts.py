"""Errors in words: a rate as a percentage, with no more digits than its interval supports."""

import math
from dataclasses import dataclass

from fedgen_flwr.analysis.intervals import Estimate, number
from fedgen_flwr.analysis.meanings import USUAL, Meaning

ERROR_RATE = "error rate"
_NAMES = {
    "empirical_risk": "{} on training rows",
    "population_risk": "{} on new rows",
    "generalization_error": "gap between the two",
    "unseen_risk": "{} at new clients",
    "participation_gap": "gap to new clients",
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
    """How a study's risks are written. `kind` is `StoredStudy.risk_kind`."""

    kind: str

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
        meaning = USUAL.get(figure.removesuffix("_difference"), Meaning())
        return self.kind == ERROR_RATE and meaning.in_units_of_risk

    def name(self, figure: str) -> str:
        """Return a column's heading."""
        return _NAMES.get(figure, figure.replace("_", " ")).replace("{}", self.noun)

    def plain(self, value: float, reach: float = math.nan) -> str:
        """Write one value, as precisely as an interval of this `reach` allows."""
        if not self.is_rate() or math.isnan(value):
            return number(value, reach if reach > 0 else None)
        return f"{_points(value, reach)}%"

    def level(self, found: Estimate) -> str:
        """Write a mean with its interval, as in '22% (95% interval: 19% to 25%)'."""
        mean, low, high = (self.plain(value, found.reach) for value in _parts(found))
        return mean if math.isnan(found.high) else f"{mean} (95% interval: {low} to {high})"

    def change(self, found: Estimate) -> str:
        """Write a difference, as in '1.2 points (95% interval: 0.4 to 2.0)'."""
        mean, low, high = (self.plain(v, found.reach).removesuffix("%") for v in _parts(found))
        if self.is_rate():
            mean += " points"
        return mean if math.isnan(found.high) else f"{mean} (95% interval: {low} to {high})"

    def cell(self, found: Estimate, figure: str = "risk") -> str:
        """Write a figure for a table."""
        if not self.is_rate(figure) or math.isnan(found.mean):
            return str(found)
        mean, low, high = (self.plain(value, found.reach) for value in _parts(found))
        if math.isnan(found.high):
            return mean
        reach = _points(found.reach, found.reach)
        return f"{mean} ± {reach}" if found.is_symmetric else f"{mean} ({low} to {high})"


def _parts(found: Estimate) -> tuple[float, float, float]:
    return found.mean, found.low, found.high


def _points(value: float, reach: float) -> str:
    """Without an interval a value has two digits. With one, its reach has one or two."""
    size = 100 * reach / 2.5 if reach > 0 else 100 * abs(value) / 10
    decimals = min(max(-math.floor(math.log10(size)), 0), 3) if size > 1e-9 else 0
    return f"{round(100 * value, decimals) + 0.0:.{decimals}f}"
