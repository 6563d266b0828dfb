"""The algorithm of `model=effects`: Newton's method, with an intercept that stays at each site."""

from enum import IntEnum

import numpy as np
from scipy import special

from clients.learners.base import standardised
from clients.learners.effects import ROUNDS, fitted_rows, terms_of
from fedgen_flwr import Algorithm, Array, Arrays, InputError, Job, Round, Task, Update

_CAUTIOUS_STEPS = 14
"""How many of the first steps are damped."""
_FLAT = 1e-11
"""A direction with so little curvature, where each term alone has 1, is not determined."""
_FEWEST_ROWS_A_SITE, _FEWEST_GROUPS = 20, 10
_COUNTS = ("rows", "complete_rows", "fitted_rows", "fitted_groups", "clients", "gaps")


class Verdict(IntEnum):
    """Whether a term has an estimate, and if not, why."""

    ESTIMATED = 0
    CONSTANT = 1
    COLLINEAR = 2
    SEPARATES = 3
    ONE_GROUP = 4


class WithinSites(Algorithm):
    """A logistic or linear regression on the complete rows, with an intercept for each site.

    Given the slopes, a site solves for its own intercept. It then sends the gradient and the
    Hessian of its inputs about their weighted mean, which are those of the profile likelihood. So
    the fit and its covariance equal those with a dummy for each site. Clients that are no sites
    share one intercept, the model's last parameter.
    """

    trains = False
    all_rows = True
    stores = ("slopes", "standard_errors", "degrees", "verdicts", "deviations", *_COUNTS)

    def init(self, model: Array) -> Arrays:
        """Start away from 0, where a total would be a fraction that tells each site's events."""
        return {"all_slopes": model + 0.2 / np.sqrt(len(model))}

    def broadcast(self, state: Arrays) -> Arrays:
        """Send the slopes in double precision, which a year beside its square needs.

        For the last round there is also the `root` of the inverse Hessian.
        """
        return {name: state[name] for name in ("all_slopes", "root") if name in state}

    def finish(self, job: Job, trained: Array) -> Update:
        task, rows = job.task, len(job.shard.y)
        x, y = np.column_stack([job.shard.x, np.ones(rows)]), job.shard.y.astype(np.float64)
        is_complete = ~np.isnan(x).any(axis=1)
        groups = np.arange(rows)
        if job.groups is not None:
            groups = np.repeat(np.arange(len(job.groups)), job.groups)
        fitted = fitted_rows(x, y, task)
        # Under masks the rows of a site without events count too, or their number would name it.
        counted = is_complete if job.is_masked else fitted
        counts = _counts(x, groups, counted) if job.round == 1 else {}
        # So they do in the damping, which two rounds' Hessians would give away.
        used = is_complete if _damping(job) else fitted
        x, y, groups = x[used], y[used], groups[used]

        x, residuals, weights = _at_the_slopes(x, y, job)
        sums = {"gradient": residuals @ x, "hessian": x.T * weights @ x} | counts
        if job.groups is not None and "root" in job.received:
            sums |= _influences(x, residuals, weights, groups, job)
        elif not task.classes:
            sums["squares"] = residuals @ residuals
        if job.round == 1:
            sums["has_groups"] = np.array(job.groups is not None)
        return Update(trained, send={name: sum_ / job.client_rows for name, sum_ in sums.items()})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        totals = {name: mean * round.rows for name, mean in round.means.items()}
        root, is_open = _inverse_root(totals["hessian"])
        if round.number == 1:
            state = state | _first_look(totals, is_open, root.shape[1], round.task)
        # Where a term separates the classes, its variance grows by a factor in every round.
        variances = (root**2).sum(axis=1)
        is_moving = ~np.isclose(variances, state.get("variances", variances), rtol=0.01, atol=0)
        is_lone = totals.get("lone_shares", 0 * variances) > 1e-6 * variances
        later = np.select([is_open | is_moving, is_lone], [Verdict.SEPARATES, Verdict.ONE_GROUP])
        slopes = state["all_slopes"]
        if round.number > 1:  # the first Hessian is not damped, since it is there to be looked at
            slopes = slopes - root @ (totals["gradient"] @ root)
        errors, degrees = _standard_errors(variances, totals, state)
        if round.number + 1 >= ROUNDS:
            state = state | {"root": root}
        found = {
            "slopes": slopes,
            "standard_errors": errors,
            "verdicts": np.where(state["first_verdicts"], state["first_verdicts"], later),
            "deviations": state["deviations"],
        }
        # The term of a column's rare categories may be one person's, so nothing of it is stored.
        terms = terms_of(round.task.columns)
        is_hidden = [bool(term.column.categories and not term.category) for term in terms]
        shown = {name: np.where([*is_hidden, False], 0, own) for name, own in found.items()}
        state = state | {"all_slopes": slopes, "variances": variances, "degrees": np.array(degrees)}
        return shown["slopes"], state | shown


def _counts(x: Array, groups: Array, counted: Array) -> Arrays:
    """Return a client's counts, and each input's sum of squares about its mean."""
    gaps, own = np.isnan(x), x[counted]
    scatters = len(own) * own.var(axis=0) if len(own) else np.zeros(x.shape[1])
    fractions, powers = np.frexp(scatters)
    return {
        "rows": np.array(len(x)),
        "complete_rows": np.array(np.sum(~gaps.any(axis=1))),
        "fitted_rows": np.array(len(own)),
        "fitted_groups": np.array(len(set(groups[counted]))),
        "clients": np.array(len(own) > 0),
        "gaps": gaps.sum(axis=0),
        # To one digit, since the exact sum for an input of 0s and 1s would tell a site's count.
        "scatters": np.ldexp(fractions.round(1), powers),
    }


def _at_the_slopes(x: Array, y: Array, job: Job) -> tuple[Array, Array, Array]:
    """Return the inputs, centred if they are a site's, and each row's residual and curvature."""
    task, has_own_intercept = job.task, job.task.has_sites and len(y)
    if has_own_intercept:
        x = x - x[0]  # so that an input that is constant here becomes exactly 0
    outputs = x @ job.received["all_slopes"]
    if task.classes:
        if has_own_intercept:
            outputs += _intercept(outputs, y)
        residuals = np.where(y, -special.expit(-outputs), special.expit(outputs))
        weights = special.expit(outputs) * special.expit(-outputs) + 1e-300 + _damping(job)
    else:
        residuals, weights = outputs - standardised(y, task.label_scaling), np.ones(len(y))
        if has_own_intercept:
            residuals -= residuals.mean()
    if has_own_intercept:
        x = x - np.average(x, axis=0, weights=weights)
    return x, residuals, weights


def _damping(job: Job) -> float:
    """Return the curvature to add to each row, so that a rare input does not overshoot.

    It must not depend on the outcome, or two rounds' Hessians would differ by the events' own rows.
    """
    steps = job.round - 1
    return 0.25 * 0.6**steps if job.task.classes and 0 < steps <= _CAUTIOUS_STEPS else 0.0


def _intercept(outputs: Array, y: Array) -> float:
    """Return the log odds to add, so that as many events are expected as there are."""
    from scipy.optimize import brentq  # which is slow to import

    def surplus(intercept: float) -> float:
        log_odds = outputs + intercept
        return float(special.expit(log_odds[y == 0]).sum() - special.expit(-log_odds[y == 1]).sum())

    usual = float(special.logit(y.mean()))
    if np.isinf(usual):  # all rows have one class
        return usual
    return float(brentq(surplus, usual - outputs.max() - 1, usual - outputs.min() + 1, maxiter=500))


def _influences(x: Array, residuals: Array, weights: Array, groups: Array, job: Job) -> Arrays:
    """Sum the squares of how far each slope would move without each group, by one Newton step.

    That is the sandwich with the correction of Mancl and DeRouen, as in statsmodels' GEE. The plain
    one is too narrow for few or unequal groups. `lone_shares` is the part of a slope's variance
    that one group alone determines, and of which the other groups therefore tell nothing.
    """
    root = job.received["root"]
    whitened = x @ root
    if job.task.has_sites and len(x):  # the site's own intercept moves too
        whitened = np.column_stack([whitened, np.full(len(x), weights.sum() ** -0.5)])
    squares, lone_shares = np.zeros(len(root)), np.zeros(len(root))
    for rows in np.split(np.arange(len(x)), np.flatnonzero(np.diff(groups)) + 1):
        own = whitened[rows]
        leverages, directions = np.linalg.eigh(own.T * weights[rows] @ own)
        moves, is_lone = root @ directions[: root.shape[1]], leverages > 1 - 1e-6
        pulls = residuals[rows] @ own @ directions / np.where(is_lone, np.inf, 1 - leverages)
        squares += (moves @ pulls) ** 2
        lone_shares += (moves[:, is_lone] ** 2).sum(axis=1)
    return {"influences": squares, "lone_shares": lone_shares}


def _inverse_root(hessian: Array) -> tuple[Array, Array]:
    """Return L [terms, rank], where L Lᵀ is a generalised inverse, and the terms left open."""
    lengths = np.sqrt(np.where(np.diag(hessian) > 0, np.diag(hessian), 1))
    curvatures, directions = np.linalg.eigh(hessian / lengths / lengths[:, None])
    is_bent = curvatures > _FLAT
    is_open = np.linalg.norm(directions[:, ~is_bent], axis=1) > 1e-4
    return directions[:, is_bent] / lengths[:, None] / np.sqrt(curvatures[is_bent]), is_open


def _first_look(totals: Arrays, is_open: Array, rank: int, task: Task) -> Arrays:
    """Return what round 1 shows of the rows, or refuse too few of them."""
    found = {name: np.round(totals[name]) for name in _COUNTS}
    rows, groups = found["fitted_rows"], found["fitted_groups"]
    sites = found["clients"] if task.has_sites else 1
    parameters = rank + (sites if task.has_sites else 0)
    if rows <= parameters:
        raise InputError(
            f"model=effects has {rows:.0f} rows to fit, of {found['rows']:,.0f}, which is too few. "
            "It needs rows without a gap, at sites that have more than one outcome. Leave out the "
            "columns with most gaps with drop-columns."
        )
    if not totals["hessian"].any():
        raise InputError(
            "No input varies within a site that has more than one outcome, so model=effects can "
            "compare nothing. Check label-column and client-column."
        )
    if task.classes and rows < _FEWEST_ROWS_A_SITE * sites:
        raise InputError(
            f"The sites have {rows / sites:.1f} complete rows on average. With fewer than "
            f"{_FEWEST_ROWS_A_SITE}, odds ratios come out too far from 1. Join small sites into "
            "larger ones."
        )
    if totals["has_groups"] and groups < _FEWEST_GROUPS:
        raise InputError(
            f"The complete rows have only {groups:.0f} values of group-column, and intervals need "
            f"{_FEWEST_GROUPS}. If those are sites, name the column as client-column instead."
        )
    spreads = np.diag(totals["hessian"])
    verdicts = np.select([spreads == 0, is_open], [Verdict.CONSTANT, Verdict.COLLINEAR])
    return found | {
        "first_verdicts": verdicts,
        "deviations": np.sqrt(totals["scatters"] / rows),
        "spare_rows": rows - parameters,
    }


def _standard_errors(variances: Array, totals: Arrays, state: Arrays) -> tuple[Array, float]:
    """Return the slopes' standard errors, and the degrees of Student's t; 0 for the normal."""
    if "influences" in totals:
        return np.sqrt(totals["influences"]), float(state["fitted_groups"] - 1)
    if "squares" in totals:
        spare_rows = float(state["spare_rows"])
        return np.sqrt(variances * totals["squares"] / spare_rows), spare_rows
    return np.sqrt(variances), 0.0
