"""`fedgen dictionary`: a draft of a table's data dictionary, for its user to check."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from clients.data.cell_rule import cell_sizes, count
from clients.data.dataset import Dataset
from clients.data.read import sources
from clients.data.read.column_warnings import is_identifier
from clients.data.read.missing_codes import named_values
from clients.data.read.sheets import find_label
from clients.protocol.arrays import Array
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import DATE, REGRESSION, Column, DataSpec
from clients.protocol.errors import ColumnError, InputError
from clients.protocol.labels import positive_last

_HEADING = """\
# A draft from the table's rows, for the key dictionary. Check every entry.
# usual: the range of most values; others may lie outside it.
# categories: the reference first; for the label, the positive class last.
# missing: the codes for a missing value. With this entry, whether one is missing is an input.
# Set public = true once all of this may be published. Only then can epsilon be used.
public = false
"""
_MOST_CLASSES = 30
_MOST_DAYS_ROUNDED = 1000
_Role: TypeAlias = Literal["input", "classes", "number"]


def draft(spec: DataSpec) -> str:
    """Return a dictionary with rounded ranges, and no category of only a few people."""
    reading = replace(spec, classes="all", has_label=False, dictionary=())
    dataset = sources.load(reading)
    if not dataset.columns:
        raise InputError("A dictionary is for a table. For images, name the classes with classes.")
    if dataset.missing_codes:
        missing = ",".join(filter(None, [spec.missing, *dataset.missing_codes]))
        reading = replace(reading, missing=missing)
        dataset = sources.load(reading)
    names, label = [column.name for column in dataset.columns], ""
    if spec.label_column:
        find_label(names, spec.label_column)
    with suppress(ColumnError):
        label = find_label(names, spec.label_column)

    parts = [_HEADING]
    for at, column in enumerate(dataset.vetted):
        role: _Role = "input"
        if column.name == label:
            role = "number" if spec.classes == REGRESSION else "classes"
        lines = list(_entries(dataset, at, role))
        codes = [
            v.text for v in named_values(reading.missing, names) if v[::2] == (column.name, True)
        ]
        if lines and (codes or column.marks_gaps):
            lines.append(f"missing = {_text([_plain(code) for code in codes] or [''])}")
        if lines:
            parts.append("\n".join([f"[{_header(column.name)}]", *lines, ""]))
        else:
            reason = "it names people, or too few share a value"
            parts.append(f"# {_header(column.name)} is left out: {reason}.\n")
    return "\n".join(parts)


def _entries(dataset: Dataset, at: int, role: _Role) -> Iterator[str]:
    column, rows = dataset.columns[at], np.flatnonzero(~np.isnan(dataset.x[:, at]))
    values = dataset.x[rows, at].astype(float)
    is_a_name = column.name == dataset.identifier or is_identifier(column, dataset.x[:, at])
    if is_a_name or count(dataset.people, rows) < FEWEST_PEOPLE:
        return
    distinct, codes = np.unique(values, return_inverse=True)
    people = cell_sizes(codes, dataset.people, rows)
    is_label, is_flag = role == "classes", role == "input" and set(distinct) == {0, 1}
    are_classes = is_label and len(distinct) <= _MOST_CLASSES and not (distinct % 1).any()
    if column.categories or are_classes or is_flag:
        names = column.categories or [f"{value:.0f}" for value in distinct]
        common = {n: size for n, size in zip(names, people, strict=True) if size >= FEWEST_PEOPLE}
        if common:
            yield f"categories = {_text(_in_order(common, is_label=is_label))}"
            if len(common) < len(names):
                yield f"# Categories of fewer than {FEWEST_PEOPLE} people are not listed."
        return
    longest_step = _MOST_DAYS_ROUNDED if column.unit == DATE else math.inf
    if ends := _usual_range(values, distinct[people.argmax()], dataset, rows, longest_step):
        if column.unit == DATE:
            yield "usual = [{}, {}]".format(*(np.datetime64(round(end), "D") for end in ends))
            return
        yield "usual = [{:.15g}, {:.15g}]".format(*ends)
        if column.unit:
            yield f"unit = {_text(column.unit)}"


def _in_order(people: dict[str, int], *, is_label: bool) -> list[str]:
    names = list(people)
    if is_label:
        return list(positive_last(people)) if len(names) == 2 else names
    reference = Column("", "category", tuple(name.lower() for name in names)).reference
    return sorted(names, key=lambda name: name.lower() != reference)


def _usual_range(
    values: Array, commonest: float, dataset: Dataset, rows: Array, longest_step: float
) -> list[float]:
    """Return the 5th and 95th percentiles, rounded outwards to one digit of their distance.

    An end has a few people beyond it, so that it is nobody's value.
    """
    is_other = values != commonest
    if count(dataset.people, rows[is_other]) < FEWEST_PEOPLE:
        return []
    low, high = np.quantile(values, [0.05, 0.95])
    by_person = pd.Series(values).groupby(rows if dataset.people is None else dataset.people[rows])
    tail = min(FEWEST_PEOPLE / by_person.ngroups, 0.25)
    low = max(low, by_person.min().quantile(tail))
    high = min(high, by_person.max().quantile(1 - tail))
    if low >= high:  # nearly all have one value
        others = values[values != low]
        low, high = sorted([low, np.median(others) if len(others) else low + 1])
    if low == high:
        low, high = low - 1, high + 1
    step = min(10.0 ** math.floor(math.log10(high - low) + 1e-6), longest_step)
    return [math.floor(low / step + 1e-4) * step, math.ceil(high / step - 1e-4) * step]


def _header(name: str) -> str:
    if name == "public":  # letter case is ignored in a column's name
        return "Public"
    return name if re.fullmatch(r"[a-z0-9_-]+", name) else _text(name)


def _plain(code: str) -> str | int:
    return int(code) if re.fullmatch(r"-?(0|[1-9]\d{0,14})", code) else code


def _text(value: object) -> str:
    """Write a text or a list for TOML, with escapes for what a terminal would act on."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in text)
