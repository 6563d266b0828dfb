"""The headline as tables of plain text, which the terminal and the page both show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgen_flwr.analysis.intervals import Estimate, number
from fedgen_flwr.analysis.meanings import CONTRASTS, FIGURES
from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.results.summary import Headline

Record = dict[str, Any]
_ROWS = {"empirical_": "training rows", "population_": "held-out rows", "unseen_": "unseen clients"}
_LEGENDS = {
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


@dataclass(frozen=True)
class Block:
    """A titled table, if it has rows, and the sentences below it."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()


def cell(value: object) -> str:
    """Write any value of a table. JSON has null where a figure is NaN."""
    if value is None:
        return "–"
    return number(value) if isinstance(value, float) else str(value)


def words(name: str) -> str:
    """Write a column's name as a heading."""
    return name.replace("_", " ")


def key_cell(value: object) -> str:
    """Write the value of a key."""
    if value is None or value != value:  # a key of another plug-in
        return "–"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _limit(value: float | None) -> str:
    """Write an upper bound, which must not be rounded down."""
    return "–" if value is None or np.isnan(value) else f"{math.ceil(value * 1e4 - 1e-6) / 1e4:.4f}"


def amounts_of(headline: Headline) -> Amounts:
    """Return how a headline's risks are written."""
    return Amounts(headline["risk_kind"])


def interval(record: Record, name: str, say: Amounts) -> str:
    """Write a record's figure with its interval, if it has one."""
    mean, low, high = np.array([record.get(name + end) for end in ("", "_low", "_high")], float)
    return say.cell(Estimate(mean, low, high, 0), name)


def settings_block(headline: Headline, swept: Sequence[str]) -> Block:
    """Risks and traffic for each setting."""
    if not (records := headline["settings"]):
        return Block("")
    keys, say = list(dict.fromkeys(["K", "n", "R", *swept])), amounts_of(headline)
    if any(record.get("rounds", record["R"]) != record["R"] for record in records):
        keys.append("rounds")
    figures = [figure for figure in FIGURES if figure in records[0]]
    trials = max(record["trials"] for record in records)
    uneven = any(record["trials"] < trials or record["diverged"] for record in records)
    guess = ["guess_risk"] if "guess_risk" in records[0] else []
    counts = ["trials", "diverged"] if uneven else []
    rows = [
        [
            *("all" if (key, record[key]) == ("n", 0) else key_cell(record[key]) for key in keys),
            *(interval(record, figure, say) for figure in figures + guess),
            f"{record['megabytes']:.4g}" if record["trials"] else "–",
            *(str(record[name]) for name in counts),
        ]
        for record in records
    ]
    count = (
        f"These are means of {'up to ' if uneven else ''}{trials} trials. " if trials > 1 else ""
    )
    lines = [count + headline["intervals"]] if headline["intervals"] else []
    if "population_personal_risk" in records[0]:
        lines.append("These are the errors of the global model, and not of the clients' own.")
    return Block(
        "Errors",
        [*map(words, keys), *map(say.name, figures + guess), "MB sent", *counts],
        rows,
        lines + headline["cautions"],
    )


def measures_block(headline: Headline, swept: Sequence[str]) -> Block:
    """The metrics and further losses of each setting, with a column for each kind of rows."""
    if not (records := headline["settings"]):
        return Block("")
    named = (name.removesuffix("_high") for name in records[0] if name.endswith("_high"))
    figures = [name for name in named if name not in FIGURES]
    groups = [g for g in _ROWS if g == "population_" or any(f.startswith(g) for f in figures)]
    measures = [
        name.removeprefix("population_") for name in figures if name.startswith("population_")
    ]
    rows, say = [], amounts_of(headline)
    for record in records:
        keys = [key_cell(record[key]) for key in swept]
        for measure in measures:
            cells = [interval(record, group + measure, say) for group in groups]
            rows += [[*keys, say.name(measure), *cells]] if set(cells) != {"–"} else []
        for name in (name for name in CONTRASTS if name in record):
            gain = interval(record, name, say)
            rows.append(
                [*keys, words(name), *(gain if g == "population_" else "–" for g in groups)]
            )
    header = [*map(words, swept), "measure", *map(_ROWS.get, groups, groups)]
    legends = [text for name, text in _LEGENDS.items() if name in figures]
    return Block("Other measures", header, rows, legends)


def measures_by_client_block(records: Sequence[Record], say: Amounts) -> Block:
    """Each named client's metrics."""
    names = (
        [name.removesuffix("_high") for name in records[0] if name.endswith("_high")]
        if records
        else []
    )
    rows = [[r["client"], r["rows"], *(interval(r, n, say) for n in names)] for r in records]
    return Block("Measures by client", ["client", "rows", *map(say.name, names)], rows)


def differences_block(records: Sequence[Record], say: Amounts) -> Block:
    """Paired differences, with a column for each figure."""
    if not records:
        return Block("")
    keys = list(records[0])[: list(records[0]).index("versus")]
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for record in records:
        row = rows.setdefault(tuple(key_cell(record[key]) for key in keys), {})
        mean, low, high = np.array([record[part] for part in ("mean", "low", "high")], float)
        row[record["figure"]] = say.cell(Estimate(mean, low, high, 0), record["figure"])
    figures = list(dict.fromkeys(record["figure"] for record in records))
    title = f"Paired differences from {label({keys[-1]: records[0]['versus']})}"
    return Block(
        title,
        [*map(words, keys), *map(say.name, figures)],
        [[*labels, *(row.get(f, "–") for f in figures)] for labels, row in rows.items()],
    )


def model_block(headline: Headline) -> Block:
    """Which run's model is saved, where there was a choice."""
    model = headline["model"]
    if model["among"] == 1 and not headline.get("picked"):
        return Block("")
    where = f" at {label(model['setting'])}" if model["setting"] else ""
    text = "That is the model in model.safetensors, which is written when the study finishes."
    if any("global_risk" in method for method in headline["methods"]):
        text += " It is chosen among global models, since the clients' own models are not saved."
    if headline["certificates"] and model["is_picked"]:
        text += (
            " Its setting was chosen by the results, so its guarantee is widened to hold for any "
            f"of the {model['among']} runs. A key that you pick with tune=KEY needs no widening."
        )
    if left_out := model["setting"].get("left_out"):
        text += f" It was trained without {left_out}; for a model of all, leave unseen out."
    return Block(f"The model to use: run {model['run']}{where}", lines=[text])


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
        [
            record["name"] + (" (no better than guessing)" if record["vacuous"] else ""),
            *(_limit(record.get(name)) for name in limits),
            f"{100 * record['confidence']:.12g}%" if (record["confidence"] or 0) > 0 else "none",
            record["certifies"],
        ]
        for record in records
        if with_vacuous or not record["vacuous"]
    ]
    lines = (
        ["Each bound holds by itself. The smallest of several has less confidence."]
        if len(rows) > 1
        else []
    )
    if len(rows) < len(records):
        lines.append("Bounds that guessing would meet are left out; certificates.csv has them.")
    lines += [f"Withheld: {w['name']}, because {w['reason']}." for w in headline["withheld"]]
    return Block(
        "Certificates", ["bound", *limits.values(), "confidence", "what it bounds"], rows, lines
    )


def clients_block(headline: Headline, classes: Sequence[str]) -> Block:
    """Each named client's risk beside its baselines, or else the worst served."""
    say = amounts_of(headline)
    if worst := headline["worst_served"]:
        named = ", ".join(f"{item['client']} ({say.plain(item['risk'])})" for item in worst)
        return Block("Clients", lines=[f"The clients with the highest {say.noun} are {named}."])
    if not (records := headline["clients"]):
        return Block("")

    def written(name: str, value: Any) -> str:
        if not isinstance(value, float) or math.isnan(value):
            return cell(value)
        if name in ("sensitivity", "specificity"):
            return f"{value:.2f}"
        return f"{value:.0f}" if name == "train_rows" else say.plain(value)

    rows = [[written(*pair) for pair in record.items()] for record in records]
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
    positive = f" The sensitivity is for {classes[1]!r}." if "sensitivity" in records[0] else ""
    per_run = {"left_out", *(pick["key"].replace("-", "_") for pick in headline.get("picked", ()))}
    setting = {k: v for k, v in headline["model"]["setting"].items() if k not in per_run}
    title = f"Clients at {label(setting)}" if setting else "Clients"
    return Block(
        title,
        [headings.get(name, words(name)) for name in records[0]],
        rows,
        [legend + positive, *filter(None, [headline.get("gains")])],
    )


def records_block(
    title: str, records: Sequence[Record], lines: Sequence[str] = (), keys: Sequence[str] = ()
) -> Block:
    """Any table."""
    rows = [
        [key_cell(v) if k in keys else cell(v) for k, v in record.items()] for record in records
    ]
    return Block(title, list(map(words, records[0])), rows, lines) if records else Block("")
