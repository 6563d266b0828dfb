"""Claims in words: the sentence that a user can quote, and what each other bound is about."""

import math

from fedgen_flwr.analysis.claims import Claim, Scope
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.new_client import QUANTILE

_WEIGHTINGS = {
    "": "",
    "equal": ", when every client counts the same whatever its size",
    "size": ", when each client counts by its number of training {rows}",
}
_ASSUMPTIONS = {
    "": "",
    "new rows": ", if those rows played no part in its training, which FedGen cannot check",
    "random nodes": ", if these nodes are a random sample of such clients",
    "random new clients": (
        ", if these clients are a random sample and none took part in its training"
    ),
}
_UNLIKE_THE_TEST_SPLIT = "on new rows like the training split's, not the test split's"


def guarantee(claim: Claim) -> str:
    """Word a leading claim so that it is true as quoted."""
    about, scope = claim.about, claim.scope
    model = "a client's own model" if scope.personal else "this model"
    errs = f"is off by more than {about.tolerance:g}" if about.tolerance else "errs"
    text = (
        f"With {100 * claim.confidence:.12g}% confidence, {model} {errs} on at most "
        f"{_percent(claim.value)} of {_rows(about, scope)}{_conditions(about)}."
    )
    where = "on held-out rows"
    if about.quantity == "mean":
        where = "at the clients that never trained, each counting the same"
    text += f" Its own measured share is {claim.measured:.1%}, {where}."
    if claim.value >= claim.guess_risk:
        return (
            f"{text} The bound is no better than always guessing the commonest class, which errs "
            f"on {claim.guess_risk:.1%} there."
        )
    return f"{text} Any model meets that bound." if claim.value >= 1 else text


def _percent(share: float) -> str:
    """Write an upper bound as a percentage, rounded up."""
    decimals = 1 if share >= 0.01 else 2
    return f"{math.ceil(100 * share * 10**decimals - 1e-9) / 10**decimals:.{decimals}f}%"


def _rows(about: About, scope: Scope) -> str:
    one, many = ("group", "groups") if about.group_column else ("", "rows")
    rows = f"distinct {many}" if about.distinct else many
    whose, alike = ("the rows of ", f", when every {one} counts the same") if one else ("", "")
    if about.quantity == "mean":
        return f"{whose}a new client's {rows}, on average{alike}"
    if about.rows == "test split":
        return f"new {rows} like the test split's"
    clients = "these clients" if scope.trained == scope.clients else f"all {scope.clients} clients"
    if not scope.covers_all:
        clients = f"the clients that were drawn ({scope.trained} of {scope.clients})"
    weighting = _WEIGHTINGS[scope.weighting].format(rows=many)
    if one and weighting:
        alike = f", and within a client every {one} counts the same"
    return f"{whose}new {rows} from {clients}{weighting}{alike}"


def _conditions(about: About) -> str:
    clauses = (
        (about.class_mix, f", at the mix of classes of each client's {about.class_mix} rows"),
        (about.larger_than, f", among clients with over {about.larger_than:.0f} rows"),
        (about.quantity == "noisy", ", if noise is added to the weights for each prediction"),
        (about.quantity == "over noise", ", averaged over the update noise"),
        (about.assumes, _ASSUMPTIONS[about.assumes]),
        (about.proviso, f" ({about.proviso})"),
        (
            about.groups_may_overlap,
            ", if no group is at two clients",
        ),
    )
    return "".join(clause for applies, clause in clauses if applies)


def what_it_bounds(about: About) -> str:
    """Return the column `certifies` of certificates.csv."""
    risk = f"share of errors above {about.tolerance:g}" if about.tolerance else "risk"
    what = {
        "own": f"population {risk}",
        "test split": f"{risk} on the test split's distribution",
        "training split": f"{risk} {_UNLIKE_THE_TEST_SPLIT}",
    }[about.rows]
    if about.quantity == "mean":
        what = f"a new client's expected {risk}"
    elif about.quantity == "quantile":
        what = f"the {risk} that {QUANTILE:.0%} of new clients measure on their own rows"
    elif about.quantity == "expected gap":
        what = "generalization error in expectation over data and training, not in this run"
        what += "" if about.rows == "own" else f"; {_UNLIKE_THE_TEST_SPLIT}"
    if about.group_column:
        what += ", as a mean over groups"
    if about.distinct:
        what = f"on distinct rows: {what}"
    if about.drawn_only:
        what = f"for the clients that were drawn: {what}"
    return what + _conditions(about)


def on_clients(scope: Scope) -> list[str]:
    """Say what a reader would not expect of the clients in the risks."""
    found = []
    if scope.weighting == "equal":
        found.append("Every client counts the same in these figures, whatever its size.")
    if undrawn := scope.clients - scope.trained:
        fate = "They are in no figure."
        if scope.covers_all:
            fate = "They count in the error on new data, and so in the generalization error."
        found.append(
            f"In the saved model's run, {undrawn} of the {scope.clients} clients were never drawn. "
            f"{fate}"
        )
    return found


def on_rows(scope: Scope) -> list[str]:
    """Say what the risks are about where the rows are not independent."""
    if name := scope.repeats.identifier:
        return [
            f"Several rows share each value of {name!r}, so the error for a new {name!r} may be "
            "far higher."
        ]
    if scope.group_column:
        return [
            f"A group is all rows with one {scope.group_column!r}. New data are the rows of new "
            "groups, and one with many rows counts no more."
        ]
    if scope.distinct:
        return ["Copies of a row count once in these figures."]
    return ["Copies of a row count separately in these figures."] if scope.repeats.copies else []
