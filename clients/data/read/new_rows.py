"""Rows that a saved model is applied to, read in the terms of the data it was trained on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from clients.data.dataset import Dataset, Labels
from clients.data.images import in_blocks, kept_rows
from clients.data.read import arrays, files, sources
from clients.data.read.arrays import all_resized
from clients.data.read.cells import Cells, are_whole_numbers, is_text, word_for
from clients.data.read.declared import read_declared
from clients.data.read.hub import read_hub
from clients.data.read.missing_codes import named_values
from clients.data.read.sheets import Sheet, find_column, find_label, with_distinct_headers
from clients.data.read.table import Table
from clients.data.split.pool import expand
from clients.protocol.arrays import Array
from clients.protocol.data import REGRESSION, Column, DataSpec, Schema
from clients.protocol.errors import InputError, listing, warning
from clients.protocol.labels import fold
from clients.protocol.model import Task


@dataclass(frozen=True)
class NewRows:
    """Raw inputs [rows, ...], their labels, and each row's number in its source.

    Zeros stand in for labels that were not asked for. `others` has a table's columns that are no
    inputs, as the file has them, by their headers.
    """

    x: Array
    y: Labels | Array
    numbers: Array
    others: dict[str, Cells]
    notes: tuple[str, ...] = ()

    def noting(self, *notes: str) -> "NewRows":
        """Return the rows with further notes."""
        return replace(self, notes=self.notes + notes)

    def keeping(self, kept: Array) -> "NewRows":
        """Return the rows marked in `kept`."""
        others = {header: cells.filter(kept) for header, cells in self.others.items()}
        return NewRows(
            kept_rows(self.x, kept), self.y[kept], self.numbers[kept], others, self.notes
        )

    def others_by_name(self) -> dict[str, Cells]:
        """Return the `others` under their folded headers."""
        return {fold(header): cells for header, cells in self.others.items()}


def read_file(path: Path, spec: DataSpec, schema: Schema, *, labelled: bool) -> NewRows:
    """Read a table, or for a model of images anything that the key `dataset` takes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    is_npz = arrays.is_npz(path)
    if schema.columns:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give one table.")
        if is_npz:
            sheet = arrays.load_arrays(path, labelled=labelled).as_sheet()
            spec = replace(spec, label_column="label")
        else:
            sheet = files.read_sheet(path, spec)
        return read_sheet(sheet, spec, schema, labelled=labelled)
    if path.is_file() and not (is_npz or files.holds_images(path)):
        raise InputError(
            f"The model takes rows of shape {schema.shape}, not a table. Give an .npz file with "
            "the array 'x', a folder of images, or a Parquet file of images."
        )
    # The caller looks for copies itself.
    spec = replace(spec, dataset=str(path.absolute()), client_column="", independent_rows=True)
    rows: Dataset | arrays.StoredArrays
    if labelled:
        rows = sources.load(spec)
    elif is_npz:
        rows = arrays.load_arrays(path, labelled=False)
    else:
        rows = read_hub(path.absolute(), spec, labelled=False)
    return NewRows(rows.x, rows.y, 1 + np.arange(len(rows.x)), {})


def fit_images(x: Array, task: Task, spec: DataSpec) -> Array:
    """Return rows that are no table in the model's shape; grey images need no channel axis."""
    if x.ndim == 4 and x.shape[1:] != task.shape == (*x.shape[2:], x.shape[1]):
        x = np.moveaxis(x, 1, 3)  # PyTorch has the channels first
    x = all_resized(x, spec.image_size)
    if x.shape[1:] != task.shape and (*x.shape[1:], 1) != task.shape:
        raise InputError(f"The rows have shape {x.shape[1:]}. The model needs {task.shape}.")
    if (
        x.dtype.kind == "f"
        and min(task.scaling.deviation) > 1
        and 0 < max((block.max() for block in in_blocks(x)), default=0) <= 1
    ):
        raise InputError(
            "These pixels run from 0 to 1, and the model was trained on whole numbers, such as 0 "
            "to 255. Give them unscaled."
        )
    return x.reshape((len(x), *task.shape))


def read_sheet(
    sheet: Sheet, spec: DataSpec, schema: Schema, *, labelled: bool, keep_empty: bool = False
) -> NewRows:
    """Pick the model's columns by name. Any others are ignored."""
    sheet, inputs = with_distinct_headers(sheet, spec), {column.name for column in schema.columns}
    headers = set(map(fold, sheet.cells.column_names))
    named = named_values(spec.missing, {*headers, *inputs, fold(spec.label_column)})
    missing = ",".join(str(value) for value in named if value.column in headers)
    spec = replace(spec, missing=missing, dictionary=(), is_private=False)
    table = Table([sheet], spec, keep_empty=keep_empty)
    for column in schema.columns:
        find_column(f"{sheet.name} lacks an input of the model", column.name, table.columns)
    label = find_label(table.columns, spec.label_column) if labelled else ""
    numeric = [column.name for column in schema.columns if column.kind == "number"]
    if labelled and spec.classes == REGRESSION:
        numeric.append(label)
    table.blank_missing()
    table.settle_numbers(numeric, schema.columns)
    table.keep_rows_with("label", label)
    y = table.targets(label) if labelled else np.zeros(len(table.rows))

    precision = "float32" if "single precision" in spec.quirks else "float64"
    x, own = np.empty((len(table.rows), len(inputs)), precision), []
    for index, column in enumerate(schema.columns):
        with table.noting_fault(column.name):
            x[:, index], found = _read_column(table, column)
            own.append(found)
    table.refuse_faults("Keys are for a new study. For this model, correct the rows themselves.")
    numbers, notes = table.rows + (sheet.first_line or 1), tuple(map(str, table.notes))
    others = {
        sheet.cells.column_names[at]: sheet.cells[at].take(table.rows)
        for at, name in enumerate(sheet.names)
        if name in table.columns and name not in inputs
    }
    return NewRows(expand(x, tuple(own), schema.columns), y, numbers, others, notes)


def _read_column(table: Table, column: Column) -> tuple[Array | float | None, Column]:
    if column.kind == "empty":
        return np.nan, column
    if column.is_declared or column.kind == "number":
        return read_declared(table, column)
    # Where the file stores numbers as numbers, they have no spelling, and the model's counts.
    spelt = {word_for(category): category for category in column.categories}
    by_value = are_whole_numbers(column.categories) or not is_text(table.columns[column.name])
    by_value &= len(spelt) == len(column.categories)
    values, found = table.categories(column.name, by_value=by_value)
    if by_value:
        found = replace(found, categories=tuple(spelt.get(w, w) for w in found.categories))
    if new := sorted(set(found.categories) - set(column.categories)):
        text = (
            f"the model never saw {listing(new)} in column {column.name!r}, or too seldom to use."
        )
        table.notes.append(warning(text))
    return values, found
