"""The estimates of `model=effects` in words and as a table."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from clients.protocol.errors import listing
from fedgen_flwr.algorithms.within_sites import Verdict
from fedgen_flwr.analysis.intervals import number
from fedgen_flwr.model.coefficients import effects_table
from fedgen_flwr.model.effects import gaps_by_column
from fedgen_flwr.report import console
from fedgen_flwr.report.blocks import Record
from fedgen_flwr.report.console import Block
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.summary import Headline

_MOST_NAMED = 3
_REASONS = {
    Verdict.CONSTANT: "does not vary within any site, among the rows that were fitted",
    Verdict.COLLINEAR: "follows from other columns, or has no rows to be compared with",
    Verdict.SEPARATES: (
        "separates the outcomes, alone or with other columns: all rows of a category, or beyond "
        "some value, have the same one"
    ),
    Verdict.ONE_GROUP: "is told apart by the rows of a single value of group-column",
}


def per_step(card: ModelCard) -> pd.DataFrame:
    """Return each input's difference or odds ratio for its step: `effect`, `low` and `high`."""
    table = effects_table(card)
    ends = table[["coefficient", "coefficient_low", "coefficient_high"]].mul(table["step"], axis=0)
    table[["effect", "low", "high"]] = np.exp(ends.clip(-700, 700)) if card.schema.classes else ends
    steps = (table["step"].map(", per {:g} ".format) + table["unit"]).str.rstrip()
    per = steps.where((table["reference"] == "") & table["coefficient"].notna(), "")
    return table.assign(input=table["input"] + per)


def on_effects(card: ModelCard, data: str) -> Headline:
    """Return all that a headline says of a fit to the data of this name."""
    table, classes = per_step(card), card.schema.classes
    label = card.data.label_column or "the label"
    outcome = f"the odds of {label} = {classes[1]}" if classes else label
    measure = "odds ratio" if classes else "difference"
    columns = listing((column.name for column in card.schema.columns), 4)
    sentences = _finding(table, outcome, measure, card)
    return Headline(
        question=f"The effects of {columns} on {outcome}, in {data}",
        answer=sentences[0],
        finding=" ".join(sentences),
        description=_description(card),
        warnings=[*_rows_left_out(card), *_no_estimates(table, measure, card)],
        effects=[
            {
                "input": row["input"],
                "reference": row["reference"],
                measure: _written(row, "effect"),
                "95% interval": _interval(row),
                "p": _p_value(row["p_value"]),
            }
            for row in table.to_dict("records")
        ],
        next="Check that the table has every confounder. The report's coefficients.csv, and "
        "`results.coefficients()`, have all the estimates.",
    )


def effects_block(records: Sequence[Record]) -> Block:
    """Each effect with its interval."""
    legend = (
        "Each figure holds the other columns fixed. A number's is for the step that it names, and "
        "a category's is against its reference. The coefficients have a number's for one unit."
    )
    return console.table("Effects", records, legend)


def _finding(table: pd.DataFrame, outcome: str, measure: str, card: ModelCard) -> list[str]:
    """Return the answer, and then what qualifies it."""
    if table["p_value"].isna().all():
        return [f"No {measure} can be estimated from these rows."]
    clear = table[table["p_value"] < 0.05].sort_values("p_value")
    within = " and within each site" if card.task.has_sites else ""
    text = f"No input that has an estimate shows a clear effect on {outcome}"
    if len(clear):
        named = (
            f"{'higher' if row['coefficient'] > 0 else 'lower'} with {row['input']} ({measure} "
            f"{_written(row, 'effect')}; 95% interval: {_interval(row)})"
            for row in clear.head(_MOST_NAMED).to_dict("records")
        )
        verb = "are" if card.schema.classes else "is"
        text = f"With the other columns held fixed{within}, {outcome} {verb} {'; '.join(named)}"
    return [
        f"{text}.",
        f"Estimates with p < 0.05: {len(clear)} of {table['p_value'].count()}, without a "
        "correction for their number.",
        "An effect is a cause only if no confounder is missing from the table.",
    ]


def _description(card: ModelCard) -> str:
    (rows,), (sites,) = card.findings["fitted_rows"], card.findings["clients"]
    intercepts = "one intercept, since no client-column names sites"
    if card.task.has_sites:
        intercepts = f"an intercept for each of {sites:.0f} sites" if sites > 1 else "one intercept"
    text = (
        f"The model is a {'logistic' if card.schema.classes else 'linear'} regression on "
        f"{rows:,.0f} complete rows, with no penalty and {intercepts}."
    )
    if card.data.group_column:
        clusters = f"{card.findings['fitted_groups'][0]:,.0f} groups"
        text += f" The intervals use the bias-corrected sandwich, with the {clusters} as clusters."
    return text


def _rows_left_out(card: ModelCard) -> Iterator[str]:
    rows, complete, fitted, fitted_sites = (
        card.findings[name][0] for name in ("rows", "complete_rows", "fitted_rows", "clients")
    )
    if gaps := gaps_by_column(card):
        columns = listing((f"{name} ({count:,})" for name, count in gaps.items()), 20)
        yield (
            f"{rows - complete:,.0f} of the {rows:,.0f} rows are left out for a gap in {columns}. "
            "That can bias the effects if a gap depends on the outcome."
        )
    sites = len(card.trained_on[-1].clients)
    if card.task.has_sites and fitted_sites < sites:
        yield f"{sites - fitted_sites:.0f} of the {sites} sites have no row in the fit."
    if fitted < complete:
        yield (
            f"{complete - fitted:,.0f} complete rows are left out, because all complete rows of "
            "their site have the same outcome, and so show no effect."
        )


def _no_estimates(table: pd.DataFrame, measure: str, card: ModelCard) -> Iterator[str]:
    if lone := [column.name for column in card.schema.columns if len(column.categories) == 1]:
        yield f"No {measure} is shown for {listing(lone, 20)}: only one category is not rare."
    for verdict, reason in _REASONS.items():
        names = table.loc[table["verdict"] == verdict, "input"]
        if len(names):
            subject = "each" if len(names) > 1 else "it"
            yield f"No {measure} can be estimated for {listing(names, 20)}: {subject} {reason}."


def _written(row: Record, name: str) -> str:
    """Write an effect or an end of its interval, with the digits that the interval supports."""
    if np.isnan(row["low"]):
        return "–" if np.isnan(row["effect"]) else f"{row['effect']:g}"
    if "odds_ratio" in row and not 1e-4 < row[name] < 1e6:
        return f"{row[name]:.1e}"
    precision = row["effect"] - row["low"]
    return number(row[name], min(precision, row[name]) if "odds_ratio" in row else precision)


def _interval(row: Record) -> str:
    return "–" if np.isnan(row["low"]) else f"{_written(row, 'low')} to {_written(row, 'high')}"


def _p_value(value: float) -> str:
    if np.isnan(value):
        return "–"
    return "< 0.001" if value < 0.001 else f"{value:.3f}"
