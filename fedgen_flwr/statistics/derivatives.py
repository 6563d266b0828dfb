"""The gradient and the Hessian of a fitted regression, from which each site leaves itself out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from clients.data.cell_rule import cell_sizes, count_cells, secret_generator
from clients.learners.affine import design_matrix
from clients.learners.base import are_true, with_first_class
from clients.learners.encoders import Standardise
from clients.protocol.arrays import Array, Arrays, add_to
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.codec import digest_of
from clients.protocol.statistic import Host, Reveals, Sample, Statistic
from fedgen_flwr.algorithms.newton import hessian_of, places_of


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
        shares = np.full(len(x), self.weight / self.units_trained)
        if not task.classes:
            gradient = (x @ coefficients[0] - labels) * shares @ x
            return {"gradient": gradient, "hessian": x.T * shares @ x, "curvature": shares.sum()}

        if task.class_weights:
            shares *= np.array(task.class_weights)[labels]
        p = special.softmax(outputs_of(x, coefficients), axis=1)[:, -len(coefficients) :]
        is_weight = np.arange(x.shape[1]) < task.inputs
        decay = self.weight * host.run.training.weight_decay * np.tile(is_weight, len(coefficients))
        gradient = ((p - are_true(labels, len(coefficients))).T * shares @ x).ravel()
        if host.min_count > 1:
            # Two cells can share one patient, whose p (1 - p) would be their entry of the Hessian.
            setting = np.frombuffer(digest_of(host.run.training, host.run.rounds), np.uint8)
            shares *= secret_generator(np.append(x, setting)).uniform(0.5, 1.5, len(x))
        return {
            "gradient": gradient + decay * coefficients.ravel(),
            "hessian": hessian_of(x, p, shares) + np.diag(decay),
            "curvature": shares @ (p * (1 - p)).sum(axis=1),
        }


def sites_in(rows: Sample) -> Iterator[tuple[int, SiteRows]]:
    """Yield each client that trains, with its place among a sample of `RowSet.DEALT`."""
    clients = rows.host.clients
    for at, own in enumerate(rows.clients()):
        if len(own.labels):
            units = int(clients.rows[at])
            count = units if own.groups is None else own.groups[:units].sum()
            yield at, SiteRows(own, own.take(slice(count)), float(clients.weight[at]), units)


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
