"""The covariance of an exact fit's coefficients. docs/results-reference.md has the forms."""

import numpy as np

from clients.protocol.specs import Array, Arrays, Schema
from fedgen_flwr.config.resolve import Setting
from fedgen_flwr.model.coefficients import contrast_matrix
from fedgen_flwr.results.cards import ModelCard, StandardErrors
from strategies.schedule import Plan

_MOST_INPUTS = 500
_FLAT = 1e-10
"""A direction with this share of the largest curvature is one that the rows do not determine."""


def has_intervals(setting: Setting, plan: Plan, schema: Schema) -> bool:
    """Whether a run is an exact fit of a table, with one coefficient for each input."""
    is_exact = setting.config.family.has_coefficients and setting.config.solver == "exact"
    is_small = bool(schema.columns) and plan.run.task.inputs <= _MOST_INPUTS
    return is_exact and is_small and len(schema.classes) <= 2 and not plan.run.checkpoint


def standard_errors(card: ModelCard, plan: Plan, evidence: Arrays) -> StandardErrors | None:
    """Return those of the rows of `coefficients`, if the run has collected their sums."""
    if "curvature counts" not in evidence:
        return None
    curvatures, directions = np.linalg.eigh(evidence["curvature"])
    is_bent = curvatures > _FLAT * curvatures.max()
    inverse = directions[:, is_bent] / curvatures[is_bent] @ directions[:, is_bent].T
    (rows, squares), groups = evidence["curvature counts"], sum(plan.rows)
    degrees, row_weights = round(rows) - int(is_bent.sum()), plan.weights / plan.rows
    if degrees < 1 or groups < 2:
        return None

    sandwich: Array = inverse @ evidence["curvature of scores"] @ inverse
    if card.data.group_column:
        kind, covariance = "cluster", sandwich * groups / (groups - 1) * (rows - 1) / degrees
    elif np.ptp(row_weights) or card.task.class_weights:
        kind, covariance = "sandwich", sandwich
    elif card.task.classes:
        kind, covariance = "plain", inverse * row_weights[0]
    else:
        kind, covariance = "plain", inverse * squares / degrees

    contrasts = contrast_matrix(card)
    errors = np.sqrt(np.maximum(np.einsum("ij,jk,ik->i", contrasts, covariance, contrasts), 0))
    lengths = np.linalg.norm(contrasts, axis=1)
    is_open = np.linalg.norm(contrasts @ directions[:, ~is_bent], axis=1) > 1e-4 * lengths
    # JSON has no NaN, so 0 stands for none.
    errors = np.where(is_open | ~np.isfinite(errors), 0, errors)
    has_t = kind == "plain" and not card.task.classes
    return StandardErrors(kind, tuple(errors.tolist()), degrees * has_t)
