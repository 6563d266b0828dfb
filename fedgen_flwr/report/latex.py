"""A sweep as a booktabs table that fits one column of a paper."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.errors import InputError
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.analysis.methods import method_key
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.report.blocks import key_cell
from fedgen_flwr.report.console import printable
from fedgen_flwr.report.finding import main_key
from fedgen_flwr.report.selection import Quantity

USUAL_FIGURES = ("population_risk", "generalization_error")

_SPREADS = {
    "interval": "Each $\\pm$ or range is a 95\\% interval.",
    "deviation": "Each $\\pm$ is the standard deviation over trials.",
    None: "",
}
_HEADING_WIDTH = 14
_CHARACTERS_IN_A_COLUMN = 57
_ESCAPES = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"{{{sign}}}" for sign in "[*"},  # or the end of the line before would read it
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "–": "--", "−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "\n": " ",
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}  # fmt: skip
_ARE_BEST_WHEN_HIGH = ("auc", "average_precision", "r2")


def escaped(text: str) -> str:
    """Return LaTeX that prints this text. pandas's own escaping misses signs such as < and α."""
    return printable(text).translate(str.maketrans(_ESCAPES))


def latex_table(
    sweep: Sweep,
    shown: Sequence[Quantity],
    labels: Mapping[Any, str],
    spread: str | None,
    caption: str | None,
    *,
    differences: bool,
    problem_keys: Sequence[str],
    delta: float,
) -> str:
    """Return a row for each setting. `Results.latex` describes the arguments.

    Settings that differ in one of the `problem_keys` are not rivals for the bold type.
    """
    if spread not in _SPREADS:
        raise InputError(f"spread={spread!r} is not allowed. Give 'interval', 'deviation' or None.")
    common, contested = _groups_and_rivals(sweep, problem_keys)
    keys, have_a_best = [*common, *contested], not set(contested) <= set(problem_keys)
    rivals = [list(group.split(contested)) for _, group in sweep.split(common)]
    settings = [runs for group in rivals for _, runs in group]

    columns = []
    for name in keys:
        values = [runs.value_of(name) for runs in settings]
        cells = [escaped(labels.get(value, key_cell(value))) for value in values]
        columns.append((labels.get(name, name.replace("_", "-")), cells))
    for one in shown:
        unit = " (%)" if one.is_rate else ""
        cells = _cells([_with_spread(one, runs, spread) for runs in settings], one)
        winners = [_clearly_best([runs for _, runs in group], one) for group in rivals]
        is_bold = [have_a_best and any(runs is one for one in winners) for runs in settings]
        cells = [
            rf"{{\boldmath{c}}}" if bold else c for c, bold in zip(cells, is_bold, strict=True)
        ]
        columns.append((one.heading + unit, cells))
        if differences and one is shown[0]:
            columns.append(("difference", _cells(_differences(rivals, one), one)))

    frame = pd.DataFrame({at: cells for at, (_, cells) in enumerate(columns)})
    style = frame.style.hide().relabel_index([_stacked(name) for name, _ in columns], axis=1)
    alignment = "@{}" + "l" * len(keys) + "r" * (len(columns) - len(keys)) + "@{}"
    table = style.to_latex(hrules=True, column_format=alignment)
    if len(rivals) < len(settings):
        table = _with_rules(table, [len(group) for group in rivals])
    if caption is None:
        return table
    width = sum(max(map(_printed_length, [*_lines(name), *cells])) for name, cells in columns)
    width += 2 * len(columns)  # the space between them
    place = "table" if width <= _CHARACTERS_IN_A_COLUMN else "table*"
    title = escaped(caption) + ("." if caption[-1:].isalnum() else "")
    return (
        f"\\begin{{{place}}}[t]\n\\centering\\footnotesize\\setlength{{\\tabcolsep}}{{4pt}}\n"
        "\\setlength{\\belowcaptionskip}{6pt}\n"
        f"\\caption{{{title} {_legend(sweep, shown, spread, table, delta)}}}\n"
        f"{table}\\end{{{place}}}\n"
    )


def _with_rules(table: str, sizes: Sequence[int]) -> str:
    """Rule off groups of rows that have these sizes."""
    head, rule, body = table.partition("\\midrule\n")
    rows = body.splitlines(keepends=True)
    for start in np.cumsum(sizes[:-1], dtype=int):
        rows[start] = rule + rows[start]
    return head + rule + "".join(rows)


def _groups_and_rivals(sweep: Sweep, problem_keys: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the keys that group the rows, and those in which a group's rows differ.

    A plug-in's own key, which other plug-ins lack, makes further rivals.
    """
    own = [key for key in sweep.keys if sweep.runs[key].isna().any()]
    main = method_key(sweep) or main_key(sweep)
    shared = [key for key in sweep.keys if key not in own]
    shared.sort(key=lambda key: (key not in problem_keys, key == main))
    return shared[:-1], [*shared[-1:], *own]


def _with_spread(one: Quantity, runs: Sweep, spread: str | None) -> Estimate:
    found = one.of(runs)
    if spread == "interval" or one.is_bound:
        return found
    reach = runs.by_trial(one.column).std() if spread else math.nan
    return replace(found, low=found.mean - reach, high=found.mean + reach)


def _differences(rivals: Sequence[Sequence[tuple[Any, Sweep]]], one: Quantity) -> list[Estimate]:
    """Return each setting less the first of its group, with intervals that all hold together."""
    among, found = sum(len(group) - 1 for group in rivals), []
    for (_, first), *others in rivals:
        found.append(Estimate(math.nan, math.nan, math.nan, 0))
        found += [runs.minus(first, one.column, among) for _, runs in others]
    return [-difference for difference in found] if one.is_accuracy else found


def _clearly_best(rivals: Sequence[Sweep], one: Quantity) -> Sweep | None:
    """Return the setting whose paired differences from all others exclude 0, with 95% in all."""
    meaning = rivals[0].meaning(one.column)
    is_a_risk = meaning.in_units_of_risk and meaning.measure
    if len(rivals) < 2 or not (is_a_risk or meaning.measure in _ARE_BEST_WHEN_HIGH):
        return None
    better = -1 if is_a_risk else 1
    for runs in rivals:
        others = [other for other in rivals if other is not runs]
        if all(runs.minus(other, one.column, len(others)).sign == better for other in others):
            return runs
    return None


def _cells(estimates: Sequence[Estimate], one: Quantity) -> list[str]:
    """Write a column with one precision and one form of interval."""
    scale = 100 if one.is_rate else 1
    values = scale * np.array([(found.mean, found.low, found.high) for found in estimates])
    reaches = [scale * found.reach for found in estimates if found.reach > 0]
    means = abs(values[:, 0])
    sizes = reaches or means[means > 0] / (4 if one.is_rate else 20)  # two digits, or three
    decimals = -math.floor(math.log10(np.median(sizes) / 2.5)) if len(sizes) else 0
    decimals = min(max(decimals, 1) if one.is_rate else decimals, 6)
    if one.is_bound:  # a guarantee is never rounded in its favour
        outwards = np.floor if one.is_accuracy else np.ceil
        values = outwards((values * 10**decimals).round(6)) / 10**decimals
    is_symmetric, cells = all(found.is_symmetric for found in estimates), []
    for mean, low, high in values:
        numbers = (round(value, decimals) + 0.0 for value in (mean, low, high, high - mean))
        text, start, end, reach = (f"{value:.{max(decimals, 0)}f}" for value in numbers)
        if not np.isnan(high):
            text += rf" \pm {reach}" if is_symmetric else rf"\ [{start}, {end}]"
        cells.append("--" if np.isnan(mean) else f"${text}$")
    return cells


def _lines(heading: str) -> list[str]:
    return textwrap.wrap(heading, _HEADING_WIDTH, break_long_words=False) or [""]


def _stacked(heading: str) -> str:
    """Break a heading into lines. The braces are doubled for pandas, which formats a label."""
    lines = [escaped(line) for line in _lines(heading)]
    stack = r"\shortstack[r]{" + r"\\".join(lines) + "}" if len(lines) > 1 else lines[0]
    return stack.replace("{", "{{").replace("}", "}}")


def _printed_length(cell: str) -> int:
    return len(re.sub(r"\\[a-z]+|[${}\\]", "", cell))


def _legend(
    sweep: Sweep, shown: Sequence[Quantity], spread: str | None, table: str, delta: float
) -> str:
    trials, confidence = sweep.runs["trial"].nunique(), f"{100 * (1 - delta):g}\\%"
    sentences = (
        (trials > 1, f"Means of {trials} trials."),
        (sweep.has_intervals, _SPREADS[spread]),
        (
            any(one.is_bound for one in shown),
            f"A bound is the mean of the runs' own. Those on a risk each have {confidence} "
            "confidence.",
        ),
        (r"\boldmath" in table, "Bold is clearly best in its block, by paired differences."),
        ("global_risk" in sweep.runs, "Personalised methods count with their clients' own models."),
    )
    return " ".join(sentence for applies, sentence in sentences if applies).strip()
