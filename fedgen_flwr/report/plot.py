"""One panel of any figures and bounds, on axes that are the user's to restyle."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes

from clients.protocol.errors import InputError, listing
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.report.blocks import key_cell
from fedgen_flwr.report.drawing import COLOURS, add_legend, draw_lines, lines_along, scale_x
from fedgen_flwr.report.finding import main_key
from fedgen_flwr.report.picture import PANEL_SIZE, STYLE
from fedgen_flwr.report.selection import Quantity, swept_key


def plot(
    sweep: Sweep,
    shown: Sequence[Quantity],
    x: str | None,
    by: Sequence[str] | None,
    labels: Mapping[Any, str],
    axes: Axes | None,
) -> Axes:
    """Draw the runs of a sweep. `Results.plot` describes the arguments."""
    if not (x := x or main_key(sweep)):
        raise InputError("No key is swept. Sweep one, or draw the learning curve with x='round'.")
    x = x if x == "round" else swept_key(sweep, x)
    others = [key for key in sweep.keys if key != x]
    if by is not None and (loose := set(others) - {swept_key(sweep, key) for key in by}):
        raise InputError(
            f"The study also sweeps {listing(sorted(loose))}, and a mean over settings would "
            f"mean nothing. Add it to by, or fix it, as in {min(loose)}=VALUE."
        )
    if len({one.is_rate for one in shown}) > 1:
        raise InputError("Only some of these figures are percentages. Draw them on separate axes.")
    groups = list(sweep.split(others) if x == "round" else sweep.holding_all_but(x))
    if len(groups) > len(COLOURS):
        raise InputError(
            f"That would be {len(groups)} lines, and a panel has {len(COLOURS)} colours. Fix a "
            f"key, as in {others[0]}=VALUE."
        )
    lines = [
        line._replace(
            name=", ".join(_named(key, value, labels) for key, value in setting.items()),
            x=[labels.get(value, value) if isinstance(value, str) else value for value in line.x],
        )
        for line, (setting, _) in zip(lines_along(groups, x), groups, strict=True)
    ]
    with matplotlib.rc_context({} if axes else STYLE):
        if axes is None:
            from matplotlib import pyplot  # it chooses a backend, which a report does without

            axes = pyplot.figure(figsize=PANEL_SIZE, layout="constrained").add_subplot()
        draw_lines(axes, lines, *shown)
        scale_x(axes, x, lines)
        axes.set_xlabel(labels.get(x, axes.get_xlabel()))
        add_legend(axes, axes)
    return axes


def _named(key: str, value: Any, labels: Mapping[Any, str]) -> str:
    """Name a line by the user's label, by a value that is a word, or by its key and its number."""
    if value in labels:
        return labels[value]
    if isinstance(value, str) and not value[:1].isdigit():
        return value
    return f"{labels[key]} = {key_cell(value)}" if key in labels else label({key: value})
