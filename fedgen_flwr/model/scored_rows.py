"""A file's labelled rows that are new to a saved model, with the model's outputs."""

from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np

from clients.data.dataset import Labels
from clients.data.read.cells import as_words
from clients.data.read.copies import copied_rows
from clients.data.read.identifiers import repeated_identifiers
from clients.data.read.new_rows import NewRows
from clients.protocol.errors import InputError, listing
from clients.protocol.labels import as_spelt, fold
from clients.protocol.run import RowSet
from clients.protocol.statistic import Sample
from fedgen_flwr.model.predicting import Predictor, read_rows, unusual_notes
from fedgen_flwr.model.saved import SavedModel
from fedgen_flwr.model.trained_rows import groups_of, in_order_of_groups, trained_rows_among
from fedgen_flwr.results.cards import ModelCard

_RECALIBRATED = (
    "The model's intercept was refitted to a site's rows, and FedGen cannot check that none of "
    "these were among them. It has no certificate."
)


@dataclass(frozen=True)
class ScoredRows:
    """The `rows` as one client's, and what was noted of them.

    `fingerprint` is a hash of a table's rows in any order, and '' for images.
    """

    rows: Sample
    notes: tuple[str, ...]
    fingerprint: str


def score_file(model: SavedModel, path: Path) -> ScoredRows:
    """Read a file, leave out what is not new to the model, and apply the model to the rest."""
    card = model.card
    rows = _new_rows(model, path)
    y = np.asarray(rows.y)
    outputs, groups, fingerprint = Predictor(model).outputs(rows.x), None, ""
    if card.schema.columns:
        contents = sorted(map(np.ndarray.tobytes, np.column_stack([rows.x, y])))
        fingerprint = sha256(b"".join(contents)).hexdigest()
    if fingerprint in card.recalibrated_on:
        raise InputError(
            f"The model's intercept was refitted to the rows of {path.name}, so they would flatter "
            "it. Give other rows of that site."
        )
    if card.data.group_column:
        order, groups = in_order_of_groups(groups_of(rows, card))
        outputs, y = outputs[order], y[order]
    units = np.array([len(y if groups is None else groups)])
    values = {"labels": y, "outputs": outputs}
    sample = Sample(RowSet.UNSEEN, card.schema, values, {}, units, np.ones(1), groups)
    notes = (*rows.notes, _RECALIBRATED) if card.recalibrated_on else rows.notes
    return ScoredRows(sample, notes, fingerprint)


def _new_rows(model: SavedModel, path: Path) -> NewRows:
    """Read a file's rows and labels, without copies and those that the model was trained on."""
    card, rows = model.card, read_rows(model, path, labelled=True)
    has_groups = bool(card.data.group_column)
    rows = rows if card.data.independent_rows or has_groups else _independent(rows, card)
    rows = _with_class_numbers(rows.noting(*unusual_notes(card, rows)), card, path)
    trained = trained_rows_among(rows, card)
    if trained is None:
        why = "The study's data are not here as they were"
        return rows.noting(
            f"{'A private model has no record of its data' if card.privacy else why}, so FedGen "
            "cannot check that these rows are new to the model. If they are not, the interval does "
            "not hold."
        )
    is_pretrained = card.pretrained and not card.recalibrated_on  # which has a note of its own
    if len({record.fingerprints for record in card.trained_on}) > 1 or is_pretrained:
        rows = rows.noting(
            "The model goes on from weights that may have been trained on other data, and FedGen "
            "cannot check that these rows were not among those."
        )
    if not trained.any():
        return rows
    if (~trained).sum() < 2:
        raise InputError(
            f"The model was trained on the rows of {path.name}, so they say nothing of its risk. "
            "Give rows that are new to it"
            + (", under group names that the study did not have." if has_groups else ".")
        )
    whose = "the groups of " if has_groups else ""
    note = (
        f"Warning: the model was trained on {whose}{trained.sum():,} of these {len(trained):,} "
        f"rows (first: row {rows.numbers[trained.argmax()]}). They are left out."
    )
    if has_groups:
        note += " That goes by their names alone. If they are others, give them other names."
    return rows.keeping(~trained).noting(note)


def _independent(rows: NewRows, card: ModelCard) -> NewRows:
    """Count copies once, and warn of a repeated identifier: the interval needs separate cases."""
    labels = rows.y.codes if isinstance(rows.y, Labels) else rows.y
    if (copied := copied_rows(rows.x, labels)).any():
        note = (
            f"Warning: {copied.sum():,} of the {len(copied):,} rows are copies of earlier ones, "
            "which is more than chance explains. Each counts once."
        )
        rows, labels = rows.keeping(~copied).noting(note), labels[~copied]
    if not rows.others:
        return rows
    others, owners = rows.others_by_name(), np.zeros(len(labels), int)
    if (client := others.pop(fold(card.data.client_column), None)) is not None:
        owners = as_words(client)[0] + 1
    others.pop(fold(card.data.label_column), None)
    values = {str(at): column for at, column in enumerate([labels, *rows.x.T])}
    if not (names := repeated_identifiers(others, values, owners)):
        return rows
    name = names[0]
    return rows.noting(
        f"Warning: column {name!r} looks like an identifier that several rows share. Such rows are "
        f"not independent, so the interval is too narrow. If the model was trained on other rows "
        f"of the same {name!r}, the risk is too low as well."
    )


def _with_class_numbers(rows: NewRows, card: ModelCard, path: Path) -> NewRows:
    """Return the rows that the model knows a label for, with its numbers for their classes."""
    if not isinstance(rows.y, Labels):
        return rows
    numbers = card.label_numbers
    names = [as_spelt(name, numbers) if card.schema.columns else name for name in rows.y.names]
    y = np.array([numbers.get(name, -1) for name in names])[rows.y.codes]
    rows = replace(rows, y=y)
    if not (strange := [name for name in names if name not in numbers]):
        return rows
    if card.data.classes == "all" or (y < 0).all():
        raise InputError(
            f"{path.name} has the labels {listing(strange)}. Code them as the model's: "
            f"{listing(card.schema.classes)}."
        )
    note = f"{(y < 0).sum():,} rows of other classes ({listing(strange)}) were left out."
    return rows.keeping(y >= 0).noting(note)
