"""The headline as tables of plain text, which the terminal and the page both show."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.run import RowSet
from fedgen_flwr.analysis.intervals import Estimate, number
from fedgen_flwr.analysis.meanings import CONTRASTS, FIGURES, UNLIMITED, meanings_of
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.report.amounts import Amounts, at
from fedgen_flwr.report.console import Block, table
from fedgen_flwr.report.finding import main_key
from fedgen_flwr.results import migrate
from fedgen_flwr.results.summary import Headline, Summary

Record = dict[str, Any]
_ROWS = {
    RowSet.TRAINED: "training rows",
    RowSet.HELD_OUT: "held-out rows",
    RowSet.UNSEEN: "unseen clients",
}
_LEGENDS = {
    "population_personal_risk": "Measures that do not name the own models are the global model's.",
    "membership": (
        "Membership is the AUC with which a row's loss tells training rows from held-out ones, "
        "where 0.5 is chance. It is one simple test, and so a lower limit of what the model gives "
        "away."
    ),
    "population_calibration": (
        "The calibration error is net of what chance adds, so 0 means only that these rows show "
        "none. Its interval needs trials that differ. On few rows, go by calibration-slope."
    ),
}


def cell(value: object) -> str:
    """Write any value of a table. JSON has null where a figure is NaN."""
    if value is None:
        return "–"
    return number(value) if isinstance(value, float) else str(value)


def key_cell(value: object) -> str:
    """Write the value of a key. A plug-in's own key has none in the settings of another."""
    if pd.isna(value):
        return "–"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _limit(value: Any) -> str:
    """Write an upper bound, which must not be rounded down."""
    return "–" if pd.isna(value) else f"{math.ceil(value * 1e3 - 1e-6) / 1e3:.3f}"


def key_cells(record: Record, keys: Iterable[str]) -> dict[str, str]:
    """Write the values that a record has for these keys."""
    return {key: key_cell(record[key]) for key in keys}


def estimate_in(record: Record, column: str) -> Estimate:
    """Read a column of a record with its interval. What the record lacks is NaN."""
    return Estimate(*np.array([record.get(column + end) for end in ("", "_low", "_high")], float))


def _with_intervals(record: Record) -> list[str]:
    return [name for name in record if f"{name}_high" in record]


def settings_block(headline: Headline, swept: Sequence[str], say: Amounts) -> Block:
    """Each setting's risks, beside the keys in which the settings differ."""
    if not (records := headline["settings"]):
        return Block()
    keys = [*swept, *(key for key in ("K", "n", "R") if len({r[key] for r in records}) > 1)]
    rows, uneven = [], are_uneven(records)
    for record in records:
        row = key_cells(record, keys)
        if row.get("n") == "0":
            row["n"] = "all"
        for figure in (*FIGURES, "guess_risk"):
            if figure in record:
                row[figure] = say.cell(estimate_in(record, figure), figure)
        rows.append(row | key_cells(record, ("trials", "diverged")) if uneven else row)
    lines = on_trials(headline)
    if "population_personal_risk" in records[0]:
        lines.insert(1, "These are the errors of the global model, and not of the clients' own.")
    return table("Errors", rows, *lines, heading=say.name)


def are_uneven(records: Sequence[Record]) -> bool:
    """Return whether some settings have fewer trials than others, or runs that diverged."""
    return len({r["trials"] for r in records}) > 1 or any(r["diverged"] for r in records)


def on_trials(headline: Headline) -> list[str]:
    """Say what a table's means and intervals are, and then what to mind in them."""
    records, text = headline["settings"], headline["intervals"]
    if (trials := max(record["trials"] for record in records)) > 1:
        count = f"up to {trials}" if are_uneven(records) else trials
        text = f"These are means of {count} trials. {text}"
    return [text, *headline["cautions"]]


def measures_block(records: Sequence[Record], summary: Summary, say: Amounts) -> Block:
    """The metrics and further losses of each setting, with a column for each kind of rows."""
    if not records:
        return Block()
    meanings = meanings_of(dict.fromkeys(migrate.limits(summary, records[0]), UNLIMITED))
    further = [name for name in _with_intervals(records[0]) if name not in FIGURES]
    columns: dict[str, dict[str, str]] = {}  # by measure, and then by the kind of rows
    for name in further:
        if name in CONTRASTS:
            columns[name] = {RowSet.HELD_OUT: name}
        elif name in meanings:
            columns.setdefault(meanings[name].measure, {})[meanings[name].rows] = name
    kinds = [kind for kind in _ROWS if any(kind in own for own in columns.values())]
    rows = []
    for record in records:
        for measure, own in columns.items():
            names = {_ROWS[kind]: own.get(kind, "") for kind in kinds}
            cells = {kind: say.cell(estimate_in(record, n), n) for kind, n in names.items()}
            if set(cells.values()) != {"–"}:
                labels = key_cells(record, summary["swept"])
                rows.append(labels | {"measure": say.name(measure)} | cells)
    return table("Other measures", rows, *(_LEGENDS[name] for name in _LEGENDS if name in further))


def measures_by_client_block(records: Sequence[Record], say: Amounts) -> Block:
    """Each named client's metrics."""
    rows = [
        key_cells(record, ("client", "rows"))
        | {name: say.cell(estimate_in(record, name), name) for name in _with_intervals(record)}
        for record in records
    ]
    return table("Measures by client", rows, heading=say.name)


def differences_block(records: Sequence[Record], sweep: Sweep, say: Amounts) -> Block:
    """Paired differences between the values of the main key, with a column for each figure."""
    if not records:
        return Block()
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    key, figures = str(main_key(sweep)), sweep.main_figures
    keys = [*(other for other in sweep.keys if other != key), key]
    for record in records:
        labels, figure = key_cells(record, keys), record["figure"]
        row = rows.setdefault(tuple(labels.values()), labels)
        if figure in figures:
            found = Estimate(*np.array([record["mean"], record["low"], record["high"]], float))
            row[figure] = say.cell(found, figure)
    title = f"Paired differences from {label({key: records[0]['versus']})}"
    return table(title, list(rows.values()), heading=say.name)


def model_block(headline: Headline) -> Block:
    """Which run's model is saved, where there was a choice."""
    model = headline["model"]
    if model["among"] == 1 and not headline.get("picked"):
        return Block()
    text = "That is the model in model.safetensors, which is written when the study finishes."
    if any("global_risk" in method for method in headline["methods"]):
        text += " It is chosen among global models, since the clients' own models are not saved."
    if headline["certificates"] and model["is_picked"]:
        text += (
            " The study has several settings, so its guarantee is widened to hold for any "
            f"of the {model['among']} runs. A key that you pick with tune=KEY needs no widening."
        )
    if left_out := model["setting"].get("left_out"):
        text += f" It was trained without {left_out}; for a model of all, leave unseen out."
    return Block(f"The model to use: run {model['run']}{at(model['setting'])}", [text])


def certificates_block(headline: Headline, *, with_vacuous: bool) -> Block:
    """All that is certified of the saved model, and what is withheld."""
    among, records = headline["model"]["among"], headline["certificates"]
    limits = {"value": "at most"}
    if headline["model"]["is_picked"]:
        limits = {
            "if_picked": f"at most, as the best of {among} runs",
            "value": "if fixed beforehand",
        }
    if among > 1:
        limits["mean"] = "mean of its setting's runs"
    rows = [
        {
            "bound": record["name"] + (" (no better than guessing)" if record["vacuous"] else ""),
            **{heading: _limit(record.get(name)) for name, heading in limits.items()},
            "confidence": (
                f"{100 * record['confidence']:.12g}%" if (record["confidence"] or 0) > 0 else "none"
            ),
            "what it bounds": record["certifies"],
        }
        for record in records
        if with_vacuous or not record["vacuous"]
    ]
    lines = []
    if len(rows) > 1:
        lines.append("Each bound holds by itself. The smallest of several has less confidence.")
    if len(rows) < len(records):
        lines.append("Bounds that guessing would meet are left out; certificates.csv has them.")
    lines += [f"Withheld: {w['name']}, because {w['reason']}." for w in headline["withheld"]]
    return replace(table("Certificates", rows), lines=lines)


def clients_block(headline: Headline, summary: Summary, say: Amounts) -> Block:
    """Each named client's risk beside its baselines, or else the worst served."""
    if worst := headline["worst_served"]:
        named = ", ".join(f"{item['client']} ({say.plain(item['risk'])})" for item in worst)
        return Block("Clients", [f"The clients with the highest {say.noun} are {named}."])
    if not (records := headline["clients"]):
        return Block()

    def written(name: str, value: Any) -> str:
        if not isinstance(value, float) or math.isnan(value):
            return cell(value)
        if name in ("sensitivity", "specificity"):
            return f"{value:.2f}"
        return f"{value:.0f}" if name == "train_rows" else say.plain(value)

    rows = [{name: written(name, value) for name, value in one.items()} for one in records]
    headings = {
        "train_rows": f"training {headline.get('unit', 'rows')}",
        "risk": say.noun,
        "as_unseen": "if left out",
        "commonest_class": "constant guess",
        "alone": "if alone",
        "pooled": "if pooled",
    }
    meanings = {
        "risk": f"The {say.noun} is that of the federation's model on the client's held-out rows.",
        "as_unseen": "'If left out' is for a model that was trained without the client.",
        "commonest_class": "The constant guess is the commonest class of all the client's rows.",
        "alone": "'If alone' is for a model that the client trains by itself.",
        "pooled": "'If pooled' is for one model trained on everyone's rows in one place.",
    }
    legend = " ".join(text for name, text in meanings.items() if name in records[0])
    if "sensitivity" in records[0]:
        legend += f" The sensitivity is for {summary['classes'][1]!r}."
    setting = {k: v for k, v in headline["model"]["setting"].items() if k in summary["swept"]}
    return table(
        f"Clients{at(setting)}",
        rows,
        legend,
        headline.get("gains", ""),
        heading=lambda name: headings.get(name, name),
    )


def records_block(title: str, frame: pd.DataFrame, *legend: str) -> Block:
    """Any table, with the usual digits for its figures."""
    return table(title, frame.astype(object).map(cell).to_dict("records"), *legend)
