"""What a site does with a statistic's sums. That follows from its declared trait alone."""

import numpy as np

from clients.protection import small_counts
from clients.protection.policy import UNLESS_REVEALING, Policy
from clients.protocol.arrays import Arrays
from clients.protocol.cells import FEWEST_PEOPLE, is_small
from clients.protocol.errors import InputError
from clients.protocol.metric import statistic_of
from clients.protocol.run import Run
from clients.protocol.statistic import LARGE_CLASSES, Reveals, Sample

READ_INPUTS = (Reveals.COLUMNS, Reveals.INPUTS, Reveals.ROWS)
ONLY_MASKED = Reveals.INPUTS
"""Under a policy, such sums leave a site only under secure sums."""
SMALL_CLASS = (
    "a class has too few people among the scored rows of all sites together. The loss "
    "and metrics such as the Brier score add up scores, which would give theirs away, so they "
    "are missing. A larger held-out can bring them back."
)
_OF_THE_LOSS = (Reveals.ERRORS, Reveals.LOSSES)


def check_trait(name: str, reveals: Reveals, policy: Policy, *, is_masked: bool) -> None:
    """Refuse a statistic that the policy of a site that trains does not allow."""
    if policy.has_budget and reveals in READ_INPUTS:
        raise InputError(
            f"The statistic {name} sums the inputs without noise, and this site has a privacy "
            "budget. Leave it out of metrics."
        )
    if reveals == ONLY_MASKED and not is_masked:
        raise InputError(
            f"Under a policy, sums of the inputs ({name}) need secure sums. Set secure-sums=true."
        )
    if reveals == Reveals.ROWS and not policy.revealing_models:
        raise InputError(
            f"The sums for {name} could give single patients away. Leave it out. {UNLESS_REVEALING}"
        )


def sums_scores(run: Run) -> bool:
    """Whether one of a run's statistics is made of the model's outputs."""
    traits = {statistic_of(one).reveals for one in run.measurements}
    return bool(traits & {Reveals.SCORES, Reveals.HISTOGRAM})


def may_leave_masked(reveals: Reveals, rows: Sample) -> bool:
    """Whether a party to secure sums adds these sums. All parties decide alike.

    Several rounds' sums of scores would tell the inputs, and so would one over a small class.
    Beside a histogram of the scores, the cross-entropy would give the sum of the events' scores.
    """
    if reveals == Reveals.SCORES or (reveals == Reveals.LOSSES and sums_scores(rows.host.run)):
        return rows.host.is_final and rows.name in rows.host.given.get(LARGE_CLASSES, {})
    return rows.host.is_final or reveals not in (Reveals.HISTOGRAM, Reveals.INPUTS)


def may_leave_alone(reveals: Reveals, rows: Sample, least: int) -> bool:
    """Whether a site without masks sends these sums of its own rows."""
    if reveals in (*_OF_THE_LOSS, Reveals.COLUMNS, Reveals.ROWS):
        return True
    if reveals == Reveals.HITS:
        return not small_counts.has_few_hits_or_misses(rows, least)
    is_due = rows.host.is_final or reveals != Reveals.HISTOGRAM
    return is_due and not small_counts.has_small_class(rows, least)


def blank_small_clients(reveals: Reveals, rows: Sample, figures: Arrays) -> None:
    """Blank what a named client's few events would show, since its figures reach a file."""
    is_named = rows.host.run.deal.partition == "natural"
    if is_named and rows.losses and len(rows.schema.classes) == 2 and reveals not in _OF_THE_LOSS:
        positives = rows.client_means(rows.labels) * rows.sizes
        by_class = np.array([positives, rows.sizes - positives]).round(6)
        for values in figures.values():
            values[is_small(by_class, FEWEST_PEOPLE).any(axis=0)] = np.nan
