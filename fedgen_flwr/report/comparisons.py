"""The tables that compare methods, tuned values and studies, also as a paper would print them."""

import math
from collections.abc import Sequence

import pandas as pd

from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import Block, Record, interval, key_cell, words
from fedgen_flwr.report.text import printable


def _estimates(records: Sequence[Record], say: Amounts) -> tuple[list[str], list[list[str]]]:
    """Return the headings and cells of the figures, each followed by its difference."""
    known = [n for f in _FIGURES for n in (f, f"{f}_difference") if f"{n}_high" in records[0]]
    names = {"generalization_error": "generalization error"}
    header = [
        "difference" if name.endswith("_difference") else names.get(name, say.name(name))
        for name in known
    ]
    return header, [[interval(r, name, say) for name in known] for r in records]


_FIGURES = (
    "population_risk",
    "generalization_error",
    "unseen_risk",
    "worst_tenth_risk",
    "global_risk",
    "population_auc",
    "alone_risk",
    "pooled_risk",
)


def methods_block(records: Sequence[Record], swept: Sequence[str], say: Amounts) -> Block:
    """Each method's risks, its differences from the first, and how soon it gets to a target."""
    if len(records) < 2:
        return Block("")
    header, cells = _estimates(records, say)
    rows = [
        [
            *(key_cell(record[key]) for key in swept),
            *own,
            key_cell(
                None if record["rounds_to_target"] == math.inf else record["rounds_to_target"]
            ),
            f"{record['megabytes']:.4g}",
        ]
        for record, own in zip(records, cells, strict=True)
    ]
    header = [
        *map(words, swept),
        *header,
        f"rounds to {say.plain(records[0]['target'])}",
        "MB sent",
    ]
    lines = [
        "A difference is from the first method, trial by trial. Its interval is widened so that "
        "all of them hold together with 95% (Bonferroni). The rounds are the median of the first "
        "evaluated round at or below that error, or a dash if half of the trials never get there. "
        "The megabytes count both directions."
    ]
    if "global_risk" in records[0]:
        lines.append(
            "For a personalised method, the global model has a column, and the other figures "
            "are those of the clients' own models. An unseen client makes its own on half of its "
            "rows, and is scored on the rest. The global model is the one that is saved and "
            "certified."
        )
    return Block("Methods", header, rows, lines)


def picks_block(records: Sequence[Record]) -> Block:
    """What `tune` picked."""
    rows = [
        [
            record["setting"] or "all",
            record["key"],
            ", ".join(f"{key_cell(value)} ({count}×)" for value, count in record["picks"]),
            f"at the {record['edge']} value" if record["edge"] else "",
        ]
        for record in records
    ]
    lines = (
        ["Each trial picks anew, on validation rows that no error above counts."] if rows else []
    )
    if any(record["edge"] for record in records):
        lines.append("Where most picks lie at an edge of the grid, try values beyond that edge.")
    return Block("Tuning", ["setting", "key", "picked", "edge of the grid"], rows, lines)


def studies_block(records: Sequence[Record], say: Amounts) -> Block:
    """Several studies, with their differences from the first."""
    header, cells = _estimates(records, say)
    rows = []
    for record, own in zip(records, cells, strict=True):
        how = {True: "paired", False: "not paired"}.get(record["paired"], "")
        versus = f"{record['versus']}, {how}".removeprefix(", ") if how else ""
        rows.append([record["study"], record["setting"], *own, versus, str(record["trials"])])
    lines = [f"Each ± is a 95% interval, and each difference is from {records[0]['study']}."]
    if any(record["paired"] is False for record in records):
        lines.append(
            "Studies that are not paired had other data, clients, n, seed or validation rows. "
            "Their difference includes the effect of that, and has Welch's interval."
        )
    return Block("Studies", ["study", "setting", *header, "against", "trials"], rows, lines)


def to_latex(block: Block) -> str:
    """Return a table for the package booktabs, with its sentences as comments."""
    table = pd.DataFrame(block.rows, columns=list(block.header)).map(printable)
    text = table.to_latex(index=False, escape=True)
    text = text.replace("±", r"$\pm$").replace("–", "--")
    return "".join(f"% {line}\n" for line in block.lines) + text
