"""Each site leaves itself out of a fitted regression, and scores that model on its own rows.

With the total gradient g and Hessian H, and the site's own gₖ and Hₖ, the fit without site k is
β - (H - Hₖ)⁻¹ (g - gₖ): exactly for a linear regression, and to one Newton step for a logistic one.
So there is no second total, whose difference from the first would be the site's own sums.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from clients.data.cell_rule import secret_generator
from clients.protocol.arrays import Array, Arrays, group_means
from clients.protocol.cells import FEWEST_PEOPLE, Counts, inputs_to_leave_out, is_small
from clients.protocol.data import Schema
from clients.protocol.metric import Metric, figures_of
from clients.protocol.run import Measurement, RowSet, Run
from clients.protocol.standard_errors import LARGE_ERROR, error_of_a_mean, error_of_a_share
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals
from fedgen_flwr.metrics.auc import AUC
from fedgen_flwr.metrics.calibration_slope import CalibrationSlope
from fedgen_flwr.metrics.observed_over_expected import ObservedOverExpected
from fedgen_flwr.statistics import measuring
from fedgen_flwr.statistics.derivatives import (
    Derivatives,
    SiteRows,
    design,
    matrix_of,
    outputs_of,
    sites_in,
)

FEWEST_SITES = 4
METRICS: dict[str, Metric] = {
    "auc": AUC(),
    "calibration_slope": CalibrationSlope(),
    "observed_over_expected": ObservedOverExpected(),
}
MEASURES = ("risk", *METRICS)
LONGEST_STEP = 0.5
"""One step is trusted if it moves the other sites' log odds by this at most, as a root mean square.

docs/new-sites.md has how far off it is on either side."""
_RIDGE = 1e-10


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

    def given(self, needed: Arrays, schema: Schema) -> Arrays:
        """Return what the sites may know. Each can subtract its own sums, so the cell rule must
        hold without any one site: it does where `Derivatives` has counted twice `least` people.
        """
        given = {name: needed[name] for name in ("gradient", "hessian", "curvature", "sites")}
        if needed["sites"] < FEWEST_SITES:  # the total of the figures would be about too few
            return {"sites": needed["sites"]}
        if "cells" not in needed:
            return given
        counts = Counts(*needed["cells"])
        # A site may fill several cells of one column, so these counts cannot be added.
        apart = counts._replace(first_non_zero=np.zeros_like(counts.known))
        held = np.array(inputs_to_leave_out(apart, schema, 2 * self.least), int)
        outputs = len(schema.classes) if len(schema.classes) > 2 else 1
        is_free = np.tile(~np.isin(range(len(given["gradient"]) // outputs), held), outputs)
        return given | {
            "gradient": given["gradient"] * is_free,
            "hessian": given["hessian"] * np.outer(is_free, is_free),
            "is_free": is_free,
            "is_scarce": is_small(needed["cells"], 2 * self.least),
        }

    def by_client(self, rows: Sample) -> Arrays:
        columns: Arrays = {}
        for at, site in sites_in(rows):
            for name, value in self._figures(site).items():
                empty = np.full(len(rows.sizes), np.nan)
                columns.setdefault(f"left_out_{name}", empty)[at] = value
        return columns

    def add_up(self, rows: Sample) -> Arrays:
        has_classes, powers, too_far = bool(rows.schema.classes), np.zeros((len(MEASURES), 3)), 0
        for _, site in sites_in(rows):
            figures = self._figures(site)
            too_far += figures.get("step", 0) > LONGEST_STEP
            values = _blurred(figures, site.rows) if rows.host.is_masked else figures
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

    def _figures(self, site: SiteRows) -> Figures:
        """Return the figures of the model without a site, and the length of the 'step' to it."""
        rows, given = site.rows, site.rows.host.given.get("left out", {})
        if "hessian" not in given:
            return {}
        if (inputs := self._as_others_have_it(site, given)) is None:
            return {"step": np.inf}
        coefficients, step = _without(site, given)
        x, units = design(inputs, rows.host), float(rows.sizes[0])
        if not rows.schema.classes:
            squares = group_means((x @ coefficients[0] - rows.labels) ** 2, rows.groups)
            risk = float(squares.mean())
            error = error_of_a_mean(float(squares.var()), units, LARGE_ERROR * risk)
            return {"risk": risk, "risk_se": error}
        outputs = outputs_of(x, coefficients)
        risk = float(rows.weighted_sum(outputs.argmax(axis=1) != rows.labels))
        if rows.host.is_masked and not site.has_each_class:  # its errors may be its few events
            risk = min(max(risk, max(self.least, FEWEST_PEOPLE) / units), 1)
        figures = {"risk": risk, "risk_se": error_of_a_share(risk, units), "step": step}
        if len(rows.schema.classes) == 2 and site.has_each_class:
            figures |= figures_of(METRICS, replace(rows, values=rows.values | {"outputs": outputs}))
        return figures

    def _as_others_have_it(self, site: SiteRows, given: Arrays) -> Array | None:
        """Return a site's inputs, where those that hardly vary elsewhere have their value there.

        The cell rule would leave such an input out of a model of the other sites. None means that
        the site cannot know that value.
        """
        inputs = np.array(site.rows.inputs)
        if "is_scarce" not in given:
            return inputs
        is_own = given["is_scarce"] & (site.cell_counts() >= self.least)
        only_here = Counts(*is_own[:, : inputs.shape[1]])
        is_one_elsewhere = only_here.unusual & ~only_here.non_zero & ~only_here.known
        is_one_elsewhere[list(site.rows.host.run.task.left_out)] = False
        if not np.isin(np.nan_to_num(inputs[:, is_one_elsewhere]), (0, 1)).all():
            return None
        inputs[:, only_here.non_zero] *= 0  # a gap stays one
        inputs[:, is_one_elsewhere] = inputs[:, is_one_elsewhere] * 0 + 1
        schema = site.rows.schema
        for column, start in zip(schema.columns, schema.starts, strict=True):
            if only_here.known[start]:
                inputs[:, start : start + column.value_width] = np.nan
                inputs[:, start + column.value_width : start + column.width] = 1
        return inputs


def _blurred(figures: Figures, rows: Sample) -> Figures:
    """Move each figure by a secret amount of up to half its standard error.

    With few events, the totals of exact figures fit only one count for each site. So do those of
    figures that are rounded finely enough to be of use.
    """
    shifts = secret_generator(rows.inputs).uniform(-0.5, 0.5, len(MEASURES))
    return {
        name: figures[name] + shift * figures[f"{name}_se"]
        for name, shift in zip(MEASURES, shifts, strict=True)
        if name in figures
    }


def _without(site: SiteRows, given: Arrays) -> tuple[Array, float]:
    """Return the coefficients without a site, and how far they move the others' outputs."""
    host, own = site.rows.host, site.derivatives()
    coefficients = matrix_of(host)
    free = np.flatnonzero(given.get("is_free", np.ones(coefficients.size)))
    gradient = (given["gradient"] - own["gradient"])[free]
    hessian = (given["hessian"] - own["hessian"])[np.ix_(free, free)]
    curvature = float(given["curvature"] - own["curvature"])
    # A weight that only this site determines goes to 0, as in the fit of least norm. So does the
    # sum of several classes' intercepts, which no row determines.
    is_shrunk = (free % coefficients.shape[1] < host.run.task.inputs) | (len(coefficients) > 1)
    ridge = _RIDGE * curvature * is_shrunk
    start = coefficients.ravel()[free]
    step = np.linalg.solve(hessian + np.diag(ridge), gradient + ridge * start)
    np.put(coefficients, free, start - step)
    return coefficients, float(np.sqrt(abs(step @ hessian @ step) / curvature))
