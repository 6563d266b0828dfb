"""A run's data, clients, model and training, in the sentences of a methods section."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from clients.protocol.errors import listing
from fedgen_flwr.analysis.claims import scope_of
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.config.catalogue import KEYS
from fedgen_flwr.report.description import question, trained_model
from fedgen_flwr.results.cards import ModelCard

_PARTITIONS = {
    "natural": "The clients are those that the data name.",
    "iid": "The rows were dealt to the clients at random.",
    "dirichlet": "Each client drew its mix of classes from a Dirichlet distribution with α = "
    "{alpha:g}, and then its rows from that mix.",
    "dirichlet-split": "Each class was divided among the clients in shares from a Dirichlet "
    "distribution with α = {alpha:g}.",
    "classes": "Each client got {classes_per_client} shards of the rows sorted by class.",
    "unequal": "The rows were dealt at random, in sizes from a Dirichlet distribution with α = "
    "{alpha:g}.",
}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


def setup_in_words(results: StoredStudy, row: "pd.Series[Any]") -> Iterator[str]:
    """Yield the sentences for the run in this row of runs.csv."""
    card = results.card(row["run"])
    yield f"The task was p{question(results, row)[1:]}."
    if card.schema.columns and len(card.schema.classes) == 2:
        yield f"The positive class is {card.schema.classes[1]!r}."
    yield from _columns(card)
    deal, unit = card.trained_on[-1].deal, "groups" if card.data.group_column else "rows"
    if not results.config["sites"]:
        yield "The federation was simulated on one machine."
    yield _PARTITIONS.get(deal.partition, "A partitioner made the clients.").format(**vars(deal))
    if deal.n:
        yield f"Each client had {deal.n:,} training {unit}."
    if scope_of(results, row).weighting == "size":
        yield f"Each client counts by its number of training {unit}."
    yield f"The model is {trained_model(results, row)}."
    yield from _model(card)
    if card.training.solver == "sgd":
        yield from _local_training(results, row)
    if own := [f"{k}={v}" for k, v in results.config.items() if k not in KEYS and v != "auto"]:
        yield f"The methods' own settings were {listing(own, 100)}."
    if "is_faulty" in results.clients and (faulty := scope_of(results, row).faulty):
        fault = results.value_in(row, "fault")
        yield f"Of the clients, {faulty} had the fault '{fault}'. Their rows were scored unchanged."


def _columns(card: ModelCard) -> Iterator[str]:
    """Say how a table's columns became inputs."""
    if not card.schema.columns:
        return
    reserved = "about a tenth of each client's rows (at most 1,000)"
    if not card.trained_on[-1].deal.trains_on_slice:
        reserved += ", which counts in no figure"
    source = "the ranges of a data dictionary" if card.data.dictionary else reserved
    if card.family.needs_bins:
        yield (
            f"Numbers were binned at the quantiles of {reserved}. Each split sent missing values "
            "its better way."
        )
    else:
        yield (
            f"Numbers were standardised by {source}. Categories were one-hot encoded, and a "
            "missing number became its column's mean."
        )
        if marked := [column.name for column in card.schema.columns if column.marks_gaps]:
            yield f"A further input marks the missing values of {listing(marked, 100)}."
    if card.data.group_column:
        yield (
            f"A group is all rows with one {card.data.group_column}. Its rows stayed together, and "
            "it counts once in the training and in every error."
        )


def _model(card: ModelCard) -> Iterator[str]:
    training, family = card.training, card.family
    if "hidden" in family.input_keys:
        widths = training.hidden.split("-")
        layers = "one hidden layer" if len(widths) == 1 else "hidden layers"
        yield f"It has {layers} of {' and '.join(widths)} units, with ReLU."
    if "features" in family.input_keys and training.features:
        yield (
            f"It has {training.features:,} random Fourier features of an RBF kernel with γ = "
            f"{training.gamma:.3g}{', plus a linear kernel' if training.kernel == 'mixed' else ''}."
        )
    if family.grows:
        yield (
            f"Each round adds a tree of up to {training.depth} levels, with an L2 penalty (weight "
            f"decay) of {training.weight_decay:g} on its leaves. The step size rises about "
            f"threefold over the rounds, and is {training.lr:g} in the middle."
        )
    elif training.weight_decay:
        yield f"The weights have an L2 penalty (weight decay) of {training.weight_decay:g}."
    else:
        yield "The weights have no penalty."


def _local_training(results: StoredStudy, row: "pd.Series[Any]") -> Iterator[str]:
    training = results.card(row["run"]).training
    length = f"{training.epochs} local epoch{'s' * (training.epochs > 1)} a round"
    if training.steps:
        length = f"{training.steps} steps in all"
    clauses = (
        (training.anneal != 1, f", which fell to {training.anneal:g} of that over the training"),
        (training.lr_decay != 1, f", times {training.lr_decay:g} after each round"),
        (training.momentum, f", with a momentum of {training.momentum:g}"),
        (training.augment, ", on random crops and flips"),
    )
    yield (
        f"Clients trained by {_OPTIMIZERS[training.optimizer]} for {length}, with batches of up to "
        f"{training.batch_size} and a step size of {training.lr:g}"
        f"{''.join(clause for applies, clause in clauses if applies)}."
    )
    if per_round := results.value_in(row, "per-round"):
        yield f"Each round drew {per_round} of the clients."
    if (schedule := results.value_in(row, "schedule")) == "shards":
        yield (
            "Each client's rows were cut into disjoint shards, of which a round used one "
            "(Sefidgaran et al. 2024)."
        )
    elif schedule == "epochs":
        yield "A round used all of a client's training rows."
