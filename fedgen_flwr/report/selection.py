"""The settings and the figures that a plot or a table is asked to show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pandas.api.types import is_scalar

from clients.protocol.errors import InputError, listing, suggest
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.meanings import GAPS
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import key_cell
from fedgen_flwr.report.finding import compared


class Quantity(NamedTuple):
    """A column of runs as it is shown.

    Attributes:
        is_rate: Whether it is written as a percentage.
        is_bound: Whether it holds certificates, whose mean has no interval.
        is_accuracy: Whether one minus the column is shown.
    """

    column: str
    heading: str
    is_rate: bool
    is_bound: bool = False
    is_accuracy: bool = False

    def of(self, runs: Sweep) -> Estimate:
        """Return the quantity's mean over these runs."""
        found = runs.estimate(self.column)
        if self.is_bound:
            found = replace(found, low=math.nan, high=math.nan)
        return (-found).moved_to(1 - found.mean) if self.is_accuracy else found


def quantity(figure: str, say: Amounts) -> Quantity:
    """Return a figure under the name that the papers give it."""
    heading = "generalization error" if figure == "generalization_error" else say.name(figure)
    return Quantity(figure, heading, say.is_rate(figure))


def select(
    results: StoredStudy,
    names: Sequence[str],
    labels: Mapping[Any, str],
    *,
    accuracy: bool = False,
    by_round: bool = False,
) -> tuple[Sweep, list[Quantity]]:
    """Return the runs with a column for each of these figures and bounds, and how each is shown."""
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"{names!r} names no figures. Give names such as 'population_risk'.")
    if not isinstance(labels, Mapping):
        raise InputError(f"labels={labels!r} is not allowed. Give a dict like {{'R': 'rounds'}}.")
    if not (sweep := results.learning_curves() if by_round else results.sweep):
        raise InputError("This study has no learning curve. Run it with evaluate-every=1.")
    sweep, say = compared(sweep), Amounts(results.risk_kind)
    if accuracy and not say.is_rate():
        raise InputError(f"This study measures the {say.noun}, which has no accuracy.")
    bounds = [] if by_round else list(dict.fromkeys(results.certificates.get("name", ())))
    figures = list(sweep.runs.select_dtypes("number"))
    shown, gap = [], ""
    for name in names:
        if name in bounds:
            sweep, one = _with_bound(sweep, results, name, gap)
        elif name in figures:
            one, gap = quantity(name, say), name if name in GAPS else ""
        else:
            raise InputError(
                f"This study has no figure or bound {name!r}.{suggest(name, figures + bounds)} "
                f"Its main figures are {listing(sweep.figures, 20)}, and its bounds "
                f"{listing(bounds, 20) or 'are none here'}."
            )
        if accuracy and one.is_rate and not gap and sweep.meaning(name).limits[0] != -1:
            heading = one.heading.replace("error", "accuracy").replace("bound", "lower bound")
            one = one._replace(heading=heading, is_accuracy=True)
        shown.append(one._replace(heading=labels.get(name, one.heading)))
    return sweep, shown


def _with_bound(sweep: Sweep, results: StoredStudy, name: str, gap: str) -> tuple[Sweep, Quantity]:
    """Add a bound's column. Beside a `gap`, a bound on a risk loses what the gap subtracts."""
    rows, runs = results.certificates.query("name == @name"), sweep.runs
    say, values = Amounts(results.risk_kind), runs["run"].map(rows.set_index("run")["value"])
    if "global_risk" in runs:  # a personalised method's figures are not of the certified model
        values = values.where(runs["global_risk"].isna())
    heading = f"{name} bound"
    if not say.is_rate():  # so the bound is about another loss than the figures
        heading += f" on the {rows['certifies'].iloc[0].removeprefix('population ')}"
    if gap and rows["confidence"].notna().all():  # or it is a bound on the gap already
        if not say.is_rate():
            raise InputError(
                f"The bound {name} is a share of rows, and {gap} is not. Draw them apart."
            )
        subtracted = GAPS[gap][1]
        values = values - runs[subtracted]
        is_of_the_gap = GAPS[gap][0] == "population_risk" and set(rows["certifies"]) == {
            "population risk"
        }
        heading += " on the gap" if is_of_the_gap else f" − {say.name(subtracted)}"
    with_column = replace(sweep, runs=runs.assign(**{name: values}))
    return with_column, Quantity(name, heading, is_rate=True, is_bound=True)


def swept_key(sweep: Sweep, name: str) -> str:
    """Return the column of a swept key, however the key is spelt."""
    if (key := name.replace("-", "_")) not in sweep.keys:
        raise InputError(f"{name} is not among the swept keys: {listing(sweep.keys) or 'none'}.")
    return key


def fixed_at(sweep: Sweep, values: Mapping[str, Any]) -> Sweep:
    """Return the runs that have these values of swept keys."""
    for name, value in values.items():
        key = swept_key(sweep, name)
        column = sweep.runs[key]
        choices = {key_cell(one): one for one in column.dropna()}
        is_known = is_scalar(value) and (column == value).any()
        if not (is_known or str(value) in choices):
            raise InputError(f"No setting has {name}={value!r}. Choose one of {listing(choices)}.")
        has_it = column == (value if is_known else choices[str(value)])
        runs = sweep.runs[has_it | column.isna()]  # other plug-ins lack a plug-in's key
        sweep = replace(sweep, runs=runs, keys=tuple(k for k in sweep.keys if k != key))
    return sweep
