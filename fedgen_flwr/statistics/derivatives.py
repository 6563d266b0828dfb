"""The gradient and the Hessian of a fitted regression, from which each site leaves itself out.

With the total gradient g and Hessian H, and the site's own gₖ and Hₖ, the fit without site k is
β - (H - Hₖ)⁻¹ (g - gₖ): exactly for a linear regression, and to one Newton step for a logistic one.
So there is no second total, whose difference from the first would be the site's own sums.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from clients.data.cell_rule import cell_sizes, count_cells, secret_generator
from clients.learners.affine import design_matrix
from clients.learners.base import are_true, with_first_class
from clients.learners.encoders import Standardise
from clients.protocol.arrays import Array, Arrays, add_to
from clients.protocol.cells import FEWEST_PEOPLE, Counts, inputs_to_leave_out, is_small
from clients.protocol.codec import digest_of
from clients.protocol.data import Schema
from clients.protocol.job import weights_of_rows
from clients.protocol.statistic import Host, Reveals, Sample, Statistic
from fedgen_flwr.algorithms.newton import hessian_of, places_of

FEWEST_SITES = 4
_RIDGE = 1e-10


@dataclass(frozen=True)
class SiteRows:
    """A site's dealt `rows`, those of them that `trained`, and its `weight` in the fit."""

    rows: Sample
    trained: Sample
    weight: float
    units_trained: int

    @property
    def has_each_class(self) -> bool:
        """False if the site has too few people of some class for a figure that goes by class."""
        rows, classes = self.rows, len(self.rows.schema.classes)
        if not classes or (classes > 2 and rows.host.min_count <= 1):  # it then has only an error
            return True
        people = cell_sizes(rows.labels, rows.people, np.arange(len(rows.labels)))
        return len(people) == classes and people.min() >= max(rows.host.min_count, FEWEST_PEOPLE)

    def cell_counts(self) -> Array:
        """Return the `cells.Counts` of the trained rows, in which the label has no say."""
        rows = self.trained
        counts = count_cells(rows.inputs, rows.labels, rows.people, rows.schema)
        counts[:, -(len(rows.schema.classes) or 1) :] = 0
        return counts

    def derivatives(self) -> Arrays:
        """Return this site's part of the objective's derivatives, with its share of the penalty.

        'curvature' is the Hessian's entry for an input that is 1 in every row.
        """
        host, labels = self.rows.host, self.trained.labels
        task, x, coefficients = host.run.task, design(self.trained.inputs, host), matrix_of(host)
        shares = weights_of_rows(labels, self.trained.groups, task.class_weights)
        shares *= self.weight / self.units_trained
        if not task.classes:
            gradient = (x @ coefficients[0] - labels) * shares @ x
            return {"gradient": gradient, "hessian": x.T * shares @ x, "curvature": shares.sum()}

        p = special.softmax(outputs_of(x, coefficients), axis=1)[:, -len(coefficients) :]
        is_weight = np.arange(x.shape[1]) < task.inputs
        decay = self.weight * host.run.training.weight_decay * np.tile(is_weight, len(coefficients))
        gradient = ((p - are_true(labels, len(coefficients))).T * shares @ x).ravel()
        if host.min_count > 1:
            # Two cells can share one patient, whose p (1 - p) would be their entry of the Hessian.
            # Each fit gets its own blur, which keys for a sweep's other models must not change.
            training = host.run.training
            fit = training.weight_decay, training.init, task.class_weights, host.run.rounds
            setting = np.frombuffer(digest_of(*fit), np.uint8)
            shares *= secret_generator(np.append(x, setting)).uniform(0.5, 1.5, len(x))
        return {
            "gradient": gradient + decay * coefficients.ravel(),
            "hessian": hessian_of(x, p, shares) + np.diag(decay),
            "curvature": shares @ (p * (1 - p)).sum(axis=1),
        }

    def model_without(self, given: Arrays) -> tuple[Array, float]:
        """Return the coefficients without this site, and how far they move the others' outputs."""
        host, own = self.rows.host, self.derivatives()
        coefficients = matrix_of(host)
        free = np.flatnonzero(given.get("is_free", np.ones(coefficients.size)))
        gradient = (given["gradient"] - own["gradient"])[free]
        hessian = (given["hessian"] - own["hessian"])[np.ix_(free, free)]
        curvature = float(given["curvature"] - own["curvature"])
        if not curvature > _RIDGE:  # the other sites' classes are separated
            return coefficients, np.inf
        # A weight that only this site determines goes to 0, as in the fit of least norm. So does
        # the sum of several classes' intercepts, which no row determines.
        is_shrunk = (free % coefficients.shape[1] < host.run.task.inputs) | (len(coefficients) > 1)
        ridge = _RIDGE * curvature * is_shrunk
        start = coefficients.ravel()[free]
        step = np.linalg.solve(hessian + np.diag(ridge), gradient + ridge * start)
        np.put(coefficients, free, start - step)
        return coefficients, float(np.sqrt(abs(step @ hessian @ step) / curvature))

    def inputs_as_elsewhere(self, given: Arrays) -> Array | None:
        """Return the rows' inputs, where those that hardly vary elsewhere have their value there.

        The cell rule would leave such an input out of a model of the other sites. None means that
        the site cannot know that value.
        """
        inputs, schema = np.array(self.rows.inputs), self.rows.schema
        if "is_scarce" not in given:
            return inputs
        is_own = given["is_scarce"] & (self.cell_counts() >= given["least"])
        is_own[:, list(self.rows.host.run.task.left_out)] = False
        only_here = Counts(*is_own)
        for column, start in zip(schema.columns, schema.starts, strict=True):
            for at in range(start, start + column.width):
                values, is_known = inputs[:, at], ~np.isnan(inputs[:, at])
                if only_here.known[at]:
                    values[:] = np.nan
                elif only_here.non_zero[at]:
                    values[is_known] = 0
                elif only_here.unusual[at] and np.isin(values[is_known], (0, 1)).all():
                    values[is_known] = 1
                elif only_here.unusual[at] and column.marks_gaps:  # the others seldom record it
                    values[:] = np.nan
                elif only_here.unusual[at]:
                    return None
        return inputs


def sites_in(rows: Sample) -> Iterator[tuple[int, SiteRows]]:
    """Yield each client that trains, with its place among a sample of `RowSet.DEALT`."""
    clients = rows.host.clients
    for at, own in enumerate(rows.clients()):
        if len(own.labels):
            units = int(clients.rows[at])
            groups = None if own.groups is None else own.groups[:units]
            trained = own.take(slice(units if groups is None else groups.sum()), groups)
            yield at, SiteRows(own, trained, float(clients.weight[at]), units)


def design(inputs: Array, host: Host) -> Array:
    """Return raw inputs as the exact solver sums them, [rows, inputs and the intercept]."""
    x = design_matrix(Standardise(host.run.task.scaling)(inputs), host.layout)
    x[:, list(host.run.task.left_out)] = 0
    return x


def matrix_of(host: Host) -> Array:
    """Return the model's coefficients, [outputs, inputs and the intercept]."""
    return host.model[places_of(host.layout, host.run.task)].astype(float)


def outputs_of(x: Array, coefficients: Array) -> Array:
    """Return a classifier's score for each class, [rows, classes]."""
    return with_first_class((x @ coefficients.T)[None])[0]


@dataclass(frozen=True)
class Derivatives(Statistic):
    """The total of `SiteRows.derivatives`, and how many 'sites' have enough of each class.

    Under the cell rule, 'cells' has the people in each cell, of whom a site counts up to `least`.
    """

    least: int = 0
    reveals = Reveals.INPUTS
    title = (
        "the last model's gradient and Hessian, each cell's people up to min-count, and whether "
        "each class has so many. The sites get the part of the total that is about enough people "
        "without any one site"
    )
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        sums: Arrays = {}
        for _, site in sites_in(rows):
            own = site.derivatives() | {"sites": np.array(float(site.has_each_class))}
            if self.least > 1:
                own["cells"] = np.minimum(site.cell_counts(), self.least)
            add_to(sums, own)
        return sums

    def given(self, total: Arrays, schema: Schema) -> Arrays:
        """Return what the sites may know of the total.

        Each can subtract its own sums, so the cell rule must hold without any one site. It does
        where twice `least` people were counted.
        """
        given = {name: total[name] for name in ("gradient", "hessian", "curvature", "sites")}
        if total["sites"] < FEWEST_SITES:  # the total of the figures would be about too few
            return {"sites": total["sites"]}
        if "cells" not in total:
            return given
        counts = Counts(*total["cells"])
        # A site may fill several cells of one column, so these counts cannot be added.
        apart = counts._replace(first_non_zero=np.zeros_like(counts.known))
        held = np.array(inputs_to_leave_out(apart, schema, 2 * self.least), int)
        outputs = len(schema.classes) if len(schema.classes) > 2 else 1
        is_free = np.tile(~np.isin(range(len(given["gradient"]) // outputs), held), outputs)
        return given | {
            "gradient": given["gradient"] * is_free,
            "hessian": given["hessian"] * np.outer(is_free, is_free),
            "least": np.array(self.least),
            "is_free": is_free,
            "is_scarce": is_small(total["cells"], 2 * self.least),
        }
