"""A study in a sentence or two: what it learns, what its saved model is, and what comes next."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from clients.protocol.data import NAMED_DATASETS
from clients.protocol.errors import as_typed, listing
from fedgen_flwr.analysis.claims import scope_of
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.config.keys import Config
from fedgen_flwr.config.specs import data_spec
from fedgen_flwr.results.cards import ModelCard


def opening(configs: Sequence[Config]) -> str:
    """Say what is about to be learned, from the keys alone."""
    config, runs = configs[0], len(configs) * configs[0].trials * configs[0].repeats
    models = listing(dict.fromkeys(c.family.title or f"the model {c.model}" for c in configs))
    verb = "predict" if config.family.makes_predictions else "explain"
    aim = f"{verb} {config.label_column or 'the label'}"
    if " vs " in (classes := data_spec(configs).classes):
        aim = f"tell {classes.replace(' vs ', ' from ')}"
    data = f"the sites {config.sites}" if config.sites else _data_name(config.dataset)
    return f"Starting {runs:,} run{'s' * (runs > 1)} of {models} on {data}, to {aim}."


def _data_name(dataset: str) -> str:
    source = PurePath(dataset)
    return "your data" if source.parent.name == ".data" else source.name


def question(results: StoredStudy, row: "pd.Series[Any]") -> str:
    """Say what was predicted from what."""
    if results.foreign:
        return "A model that was trained outside FedGen, measured on its clients' rows"
    card = results.card(row["run"])
    classes, columns = card.schema.classes, card.schema.columns
    label = card.data.label_column or ("the class" if classes else "the label")
    if classes:
        label += f" ({' or '.join(classes) if len(classes) == 2 else f'{len(classes)} classes'})"
    inputs = f"{card.task.inputs:,} inputs"
    if columns:
        names = listing((column.name for column in columns), 4)
        inputs = f"{len(columns)} column{'s' * (len(columns) > 1)} ({names})"
    elif len(shape := card.task.shape) == 3:
        inputs = f"images of {shape[1]} × {shape[0]} pixels"
    return f"Predicting {label} from {inputs}, on {source_of(results, card)}"


def source_of(results: StoredStudy, card: ModelCard) -> str:
    """Name the data that a model was fitted to."""
    return "the sites' data" if results.config["sites"] else _data_name(card.data.dataset)


def next_step(results: StoredStudy, row: "pd.Series[Any]") -> str:
    """Return the one command that is most worth giving now."""
    folder, config = shlex.quote(str(results.path)), results.config
    if results.foreign:
        return "Run the app again with other seeds or settings, and then `fedgen compare` the runs."
    training = results.card(row["run"]).training
    evaluate = f"Test the model where it will be used: `fedgen evaluate {folder} FILE`."
    if results.holds_nothing_out or config["sites"] or results.runs["trial"].nunique() > 1:
        return evaluate
    has_shards = training.solver == "sgd" and config["schedule"] == "shards" and row["n"] >= 10
    needs_rounds = config["per-round"] or config["held-out"] == "checkpoint" or config["shard-size"]
    if has_shards and not (results.sweep.keys or results.is_private or needs_rounds):
        recipe = shlex.quote(str(results.path / "config.toml"))
        sweep = f"R={','.join(map(str, sorted({1, 5, 10, row['R']})))} trials=20"
        return f"See how the number of rounds matters: `fedgen run {recipe} {sweep}`."
    if results.sweep.corrected and "population_fixed_rows" in row:
        return evaluate  # more trials on the same rows would narrow nothing
    aim = "narrow the intervals" if results.sweep.has_intervals else "get error bars"
    return f"To {aim}, run more trials: `fedgen resume {folder} trials=20`."


def description(results: StoredStudy, row: "pd.Series[Any]") -> str:
    """Say which model a run trained, on what, and which class is the positive one."""
    if results.foreign:
        return _foreign_description(results, row)
    card = results.card(row["run"])
    text = f"The saved model is {trained_model(results, row)}."
    has_positive = card.data.dataset not in NAMED_DATASETS or results.summary.get("metrics")
    if len(card.schema.classes) == 2 and has_positive:
        other, positive = card.schema.classes
        turned = as_typed("classes", f"{positive} vs {other}")
        text += f" The positive class is {positive!r}; to make it {other!r}, set {turned}."
    return text


def trained_model(results: StoredStudy, row: "pd.Series[Any]") -> str:
    """End the sentence 'The model is ...' with a run's model, its training and its rows."""
    card, scope = results.card(row["run"]), scope_of(results, row)
    model = card.title or card.family.title or f"the model {card.training.model}"
    method = results.value_in(row, "strategy")
    method = card.family.fitted_by if card.training.solver == "exact" else method
    rounds = f"{row['rounds']} round{'s' * int(row['rounds'] != 1)}"
    if pd.notna(row.get("checkpoint_round")):
        rounds = f"the first {row['checkpoint_round']:.0f} of {rounds}"
    data = _data_name(card.data.dataset)
    clients = f"{scope.clients} client{'s' * (scope.clients != 1)}"
    if scope.trained < scope.clients:
        clients = f"{scope.trained} of the {clients}"
    rows = "groups" if card.data.group_column else "rows"
    return (
        f"{model}, trained by {method} in {rounds} on {row['train_rows']:,.0f} {rows} of {data}, "
        f"from {clients}"
    )


def _foreign_description(results: StoredStudy, row: "pd.Series[Any]") -> str:
    after = f"after round {row['rounds']} with {row['K']} clients"
    what = f"The model is the app's own, {after}."
    if results.foreign.get("shards"):
        what += " Each round trained on another shard of the clients' rows, as their receipts show."
    if results.foreign["source"] == "weights":
        weights, data = (PurePath(results.config[key]).name for key in ("init", "dataset"))
        what = f"The model is {results.config['model']} with {weights}, scored on all of {data}."
    if results.foreign.get("personal"):
        return (
            f"Each client scores its own model: the app's {after}, together with what the client "
            f"keeps. No figure is about the global model. The error is the {results.risk_kind}."
        )
    kind = results.risk_kind
    return f"{what} It is judged by {kind if kind.startswith('1') else f'its {kind}'}."
