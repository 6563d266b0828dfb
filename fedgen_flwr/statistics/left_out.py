"""Each site leaves itself out of a fitted regression, and scores that model on its own rows."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from clients.data.cell_rule import secret_generator
from clients.protocol.arrays import Array, Arrays, group_means
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.metric import Metric, figures_of
from clients.protocol.run import Measurement, RowSet, Run
from clients.protocol.standard_errors import LARGE_ERROR, error_of_a_mean, error_of_a_share
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals
from fedgen_flwr.metrics.auc import AUC
from fedgen_flwr.metrics.calibration_slope import CalibrationSlope
from fedgen_flwr.metrics.observed_over_expected import ObservedOverExpected
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.derivatives import (
    FEWEST_SITES,
    Derivatives,
    SiteRows,
    design,
    outputs_of,
    sites_in,
)

METRICS: dict[str, Metric] = {
    "auc": AUC(),
    "calibration_slope": CalibrationSlope(),
    "observed_over_expected": ObservedOverExpected(),
}
MEASURES = ("risk", *METRICS)
LONGEST_STEP = 0.5
"""One step is trusted if it moves the other sites' log odds by this at most, as a root mean square.

docs/new-sites.md has how far off it is."""


@dataclass(frozen=True)
class Scale:
    """A scale without limits, on which sites are compared: 'logit', 'log' or 'plain'."""

    kind: str

    @classmethod
    def of(cls, measure: str, *, has_classes: bool) -> "Scale":
        """Return the scale of one of `MEASURES`."""
        if measure == "auc" or (measure == "risk" and has_classes):
            return cls("logit")
        return cls("plain" if measure == "calibration_slope" else "log")

    def onto(self, values: Array, units: Array) -> Array:
        """Put figures of so many rows on the scale. A share gets half a row more of either kind."""
        if self.kind == "logit":
            return np.asarray(special.logit((np.clip(values, 0, 1) * units + 0.5) / (units + 1)))
        return np.log(np.where(values > 0, values, np.nan)) if self.kind == "log" else values

    def back(self, values: Array) -> Array:
        """Return values on the scale as figures."""
        if self.kind == "logit":
            return np.asarray(special.expit(values))
        return np.exp(values) if self.kind == "log" else values


@dataclass(frozen=True)
class LeftOut(Statistic):
    """The sites' figures by client, and in total their count, sum and sum of squares on a `Scale`.

    A site with too few people of a class gives only its error. `least` is the study's `min-count`.
    """

    least: int = 0
    reveals = Reveals.INPUTS
    title = (
        "the error, AUC and calibration here of the model without this site, blurred, and whether "
        "one step was enough to find that model"
    )
    needs_outputs = False

    def needs(self) -> Measurement:
        return measuring(Derivatives, RowSet.DEALT, least=self.least)

    def by_client(self, rows: Sample) -> Arrays:
        columns: Arrays = {}
        for at, site in sites_in(rows):
            for name, value in _figures(site).items():
                empty = np.full(len(rows.sizes), np.nan)
                columns.setdefault(f"left_out_{name}", empty)[at] = value
        return columns

    def add_up(self, rows: Sample) -> Arrays:
        has_classes, powers, too_far = bool(rows.schema.classes), np.zeros((len(MEASURES), 3)), 0
        for _, site in sites_in(rows):
            figures = _figures(site)
            too_far += not figures.get("step", 0) <= LONGEST_STEP
            values = _blurred(figures, site) if rows.host.is_masked else figures
            for at, name in enumerate(MEASURES):
                scale = Scale.of(name, has_classes=has_classes)
                value = float(scale.onto(np.array(values.get(name, np.nan)), site.rows.sizes[0]))
                if np.isfinite(value):
                    powers[at] += 1, value, value**2
        return {"powers": powers, "too_far": np.array(too_far, float)}

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        sums = totals[RowSet.DEALT].sums
        found = {"left_out_too_far": float(sums["too_far"])}
        for name, (sites, total, squares) in zip(MEASURES, sums["powers"].tolist(), strict=True):
            if sites >= FEWEST_SITES:
                variance = max(squares - total**2 / sites, 0) / (sites - 1)
                parts = {"sites": sites, "mean": total / sites, "variance": variance}
                found |= {f"left_out_{name}_{part}": value for part, value in parts.items()}
        return found


def _figures(site: SiteRows) -> Figures:
    """Return the figures of the model without a site, and the length of the 'step' to it."""
    rows, given = site.rows, site.rows.host.given.get("left out", {})
    if "hessian" not in given:
        return {}
    if (inputs := site.inputs_as_elsewhere(given)) is None:
        return {"step": np.inf}
    coefficients, step = site.model_without(given)
    x, units = design(inputs, rows.host), float(rows.sizes[0])
    if not rows.schema.classes:
        squares = group_means((x @ coefficients[0] - rows.labels) ** 2, rows.groups)
        risk = float(squares.mean())
        error = error_of_a_mean(float(squares.var()), units, LARGE_ERROR * risk)
        return {"risk": risk, "risk_se": error}
    outputs = outputs_of(x, coefficients)
    risk = float(rows.weighted_sum(outputs.argmax(axis=1) != rows.labels))
    figures = {"risk": risk, "risk_se": error_of_a_share(risk, units), "step": step}
    if len(rows.schema.classes) == 2 and site.has_each_class:
        figures |= figures_of(METRICS, replace(rows, values=rows.values | {"outputs": outputs}))
    return figures


def _blurred(figures: Figures, site: SiteRows) -> Figures:
    """Move each figure by a secret amount of up to half its standard error.

    With few events, the totals of exact figures fit only one count for each site. So do those of
    figures that are rounded finely enough to be of use.
    """
    rows = site.rows
    if "risk" in figures and not site.has_each_class:  # its errors may be its few events
        units = float(rows.sizes[0])
        risk = min(max(figures["risk"], max(rows.host.min_count, FEWEST_PEOPLE) / units), 1)
        figures = {"risk": risk, "risk_se": error_of_a_share(risk, units)}
    shifts = secret_generator(rows.inputs).uniform(-0.5, 0.5, len(MEASURES))
    return {
        name: figures[name] + shift * figures[f"{name}_se"]
        for name, shift in zip(MEASURES, shifts, strict=True)
        if name in figures
    }
