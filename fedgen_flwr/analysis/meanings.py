"""What each column of figures means. It follows from the measures that a study has recorded."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from clients.protocol.run import REPORTED
from clients.protocol.statistic import Limits

FIGURES = (
    "empirical_risk", "population_risk", "generalization_error", "unseen_risk", "participation_gap",
    "sound_risk", "sound_participation_gap", "worst_tenth_risk", "excess_risk", "semi_excess_risk",
)  # fmt: skip


CONTRASTS = ("personalisation_gain", "membership")
"""Further figures that belong to no single set of rows."""

PERCENTILES = (5, 25, 50, 75, 95)
GAPS = {
    "generalization_error": ("population_risk", "empirical_risk"),
    "margin_generalization_error": ("population_risk", "empirical_margin_loss"),
    "participation_gap": ("unseen_risk", "population_risk"),
    "sound_participation_gap": ("unseen_risk", "sound_risk"),
    "personalisation_gain": ("population_risk", "population_personal_risk"),
}
"""Each gap is the first figure less the second, and the first one's rows limit its precision."""
TO_NEW_CLIENTS = ("participation_gap", "sound_participation_gap")
BUILT_IN_LOSSES = ("loss", "margin_loss")
UNLIMITED = (-math.inf, math.inf)
_RISKS = ("risk", "personal_risk")
_SHARES = ("beyond_tolerance", "sensitivity_at_threshold", "specificity_at_threshold")
_OTHER_RISKS = (
    "excess_risk", "semi_excess_risk", "guess_risk", "new_client_guess_risk",
    "alone_risk", "pooled_risk", "reweighted_risk", "validation_risk", "next_risk", "latest_risk",
)  # fmt: skip
WORST_TENTH, SOUND = SOME_CLIENTS = "worst_tenth", "sound"
"""The held-out rows of the clients with the highest risks, and of those without a fault."""


class Meaning(NamedTuple):
    """A column of figures.

    Attributes:
        measure: What is measured, such as 'risk' or 'auc'; '' for a gap or a percentile.
        rows: The `RowSet` that it is measured on, or one of `SOME_CLIENTS`; or else ''.
        limits: The lowest and the highest value that it can have.
        in_units_of_risk: Whether it is a risk, or a difference of two.
        is_share: Whether it is a share of rows, provided that its limits are 0 and 1.
    """

    measure: str = ""
    rows: str = ""
    limits: Limits = UNLIMITED
    in_units_of_risk: bool = False
    is_share: bool = False


def meanings_of(recorded: Mapping[str, Limits], risk: Limits = UNLIMITED) -> dict[str, Meaning]:
    """Return the columns' meanings by name, given the limits of the recorded measures and the risk.

    A measure's bare name is its column for held-out rows in clients.csv.
    """
    shares = dict.fromkeys(_SHARES, (0.0, 1.0))
    measures = dict.fromkeys(BUILT_IN_LOSSES, UNLIMITED) | dict.fromkeys(_RISKS, risk)
    found = {name: Meaning("", "", risk, in_units_of_risk=True) for name in _OTHER_RISKS}
    for measure, limits in {**measures, **recorded, **shares}.items():
        is_share = measure in (*_RISKS, *_SHARES, "sensitivity", "specificity")
        found[measure] = Meaning(measure, "", limits, measure in _RISKS, is_share)
        for rows in (*REPORTED, *SOME_CLIENTS):
            found[f"{rows}_{measure}"] = found[measure]._replace(rows=rows)
    found["global_risk"] = found["population_risk"]
    for gap, (first, _) in GAPS.items():
        found[gap] = Meaning("", found[first].rows, (risk[0] - risk[1], risk[1] - risk[0]), True)
    spreads = ("weighted", "unweighted", *(f"p{level:02d}" for level in PERCENTILES))
    for name in (*GAPS, *(f"{rows}_risk" for rows in REPORTED)):
        spread = found[name]._replace(measure="", is_share=False)
        found |= {f"{name}_{kind}": spread for kind in spreads}
    return found


USUAL = meanings_of({})
"""The columns that any study may have."""
