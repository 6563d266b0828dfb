"""What earlier releases stored, in today's terms. No other file knows an earlier format.

Each function lets today's format through as it is, and none writes a file. Formats 2 and 3 have
the key `rules`, the edition of the defaults that made them; format 1 followed the first edition.
A later release could add runs to a folder, so each part of a folder is judged by itself.
"""

import json
import logging
import operator
import re
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from scipy import special

from clients.data.dataset import Dataset, Labels
from clients.data.images import in_blocks
from clients.data.read import sources
from clients.protocol.data import DataSpec, Quirk
from clients.protocol.errors import InputError
from clients.protocol.metric import Metric
from clients.protocol.plugins import build
from clients.protocol.run import Plugin
from clients.protocol.standard_errors import error_of_a_share
from fedgen_flwr.config.catalogue import BUILT_IN, KEYS, OWN_KEYS
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.results.cards import Fields, ModelCard
from fedgen_flwr.results.summary import FORMAT_VERSION, Summary, candidates_of, stored_in

_SERVER_KEYS = ("server-lr", "server-momentum", "server-epsilon")
"""Every old configuration has these, whether or not its strategy takes them."""
_ONCE_FREE = ("depth", "epsilon", "min-count", "optimizer")
"""A user's plug-in could take these keys before format 3."""
_FREE_IN_FORMAT_3 = ("fault", "faulty")
_QUIRKS: dict[int, tuple[Quirk, ...]] = {
    3: ("merges 1 and 1.0",),
    2: ("merges 1 and 1.0", "8-bit images", "keeps copies", "keeps row names"),
    1: ("merges 1 and 1.0", "8-bit images", "keeps copies", "keeps row names", "single precision"),
}
LOG_PLACES = {
    "Initialise": "a first model, which is made from no row",
    "SumColumns.described.*": "each column's mean and spread, or its shares, over all rows",
    "SumColumns.*": "sums, counts and histograms of the rows reserved for scaling",
    "RoundRequest.*model*": "the model as trained on this site's rows",
    "RoundRequest.carried": "the model as trained on this site's rows",
    "RoundRequest.sent.*": "the algorithm's sums over the rows, such as gradients",
    "RoundRequest.values.*": "each round's receipt and size, and whether the training diverged",
    "RoundRequest.*losses*": "the count of errors, and sums of other losses",
    "RoundRequest.scores.*": "how many rows were scored, and the site's own metrics",
    "RoundRequest.totals.*": "the sums that metrics are made from, such as a histogram of scores",
    "RoundRequest.evidence.*": "the labels' counts, and sums for certificates and intervals",
}
"""Words for what a site's log of format 3 says has left, by its place in the reply."""
_OLD_FINGERPRINT_LENGTH = 16
_PLAIN_BOUNDS = ("population risk", "a new client's expected risk")
_IN_DOUBT = "if the rows are independent, which a warning puts in doubt"


def is_from_an_earlier_release(folder: Path) -> bool:
    """Whether a results folder has an earlier format, even if its summary is damaged."""
    if stored := stored_in(folder):
        return stored["format_version"] < FORMAT_VERSION
    return _is_old(_stored_config(folder))


def keys(table: Fields) -> Fields:
    """Return the keys of a configuration file."""
    if not _is_old(table):
        return table
    idle = [name for name in _SERVER_KEYS if table.get(name) == OWN_KEYS[name].default]
    upgraded = {name: value for name, value in table.items() if name not in ("rules", *idle)}
    if any(":" in str(table.get(key, "")) for key in BUILT_IN):
        is_before_format_3 = "on-missing" in table and "row-clip" not in table
        for name in upgraded.keys() & (_ONCE_FREE + _FREE_IN_FORMAT_3):
            if (
                is_before_format_3
                or name in _FREE_IN_FORMAT_3
                or not _is_allowed(name, table[name])
            ):
                upgraded[f"own-{name}"] = upgraded.pop(name)
    return upgraded


def recipe(table: Fields) -> Fields:
    """Return the keys of a configuration file that is about to run, and say if it is an old one."""
    if _is_old(table):
        logging.getLogger("fedgen").warning(
            "This configuration is from an earlier release of FedGen. It runs under today's "
            "defaults, so the figures may differ from those of that release."
        )
    return keys(table)


def _is_old(table: Fields) -> bool:
    is_format_1 = table.keys() >= {"on-missing", "tail", *_SERVER_KEYS} and "tune" not in table
    return "rules" in table or is_format_1


def _is_allowed(name: str, value: object) -> bool:
    with suppress(InputError):
        return name in KEYS and bool(Keys.parse({name: value}))
    return False


def summary(stored: Summary, folder: Path) -> Summary:
    """Return a summary with the entries that later formats added. Refuse a later release's."""
    if (version := stored["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, from a later FedGen. Upgrade to open it.")
    if version == FORMAT_VERSION:
        return stored
    added: Any = {"warnings": [note for note in stored.get("notes", ()) if "Warning: " in note]}
    upgraded: Summary = added | stored
    if _stored_config(folder).get("rules", 1) in (1, 2):
        upgraded["omits_undrawn_clients"] = True
        upgraded["repeats"] = stored.get("repeats", {}) | {"are_kept": True}
    if headline := stored.get("headline"):
        model: Any = {"is_picked": len(headline["settings"]) > 1} | headline["model"]
        lacking: Any = {"risk_kind": "risk", "methods": [], "warnings": []}
        upgraded["headline"] = lacking | headline | {"model": model}
    return upgraded


def limits(stored: Summary, columns: Iterable[str]) -> dict[str, list[str]]:
    """Return the limits of a study's measures. Earlier formats have them only as columns."""
    if stored["format_version"] >= FORMAT_VERSION:
        return stored.get("limits", {})
    pattern = r"population_(?!risk|personal_risk|fixed_rows)(.*)(?<!_se)"
    found = {
        match[1]: ["-inf", "inf"] for name in columns if (match := re.fullmatch(pattern, name))
    }
    for name in stored.get("metrics", ()):
        if reference := BUILT_IN["metrics"].get(name.replace("_", "-")):
            found[name] = list(map(str, build(Plugin("metrics", reference), Metric).limits))
    return found


def table(name: str, stored: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Return one part's share of a table, with the columns that later formats added."""
    if name == "runs" and "lost_clients" not in stored:
        lost = stored["remark"].str.count(", ") + 1
        stored = stored.assign(lost_clients=lost.where(stored["status"] == "incomplete", 0))
    if "population_risk_margin" in stored:  # another app's run, with half its interval's width
        is_rate = stored_in(folder)["foreign"]["risk"] == "error rate"
        degrees = np.inf if is_rate else stored["K"] - 1
        error = stored["population_risk_margin"] / special.stdtrit(degrees, 0.975)
        return stored.assign(population_risk_se=error, population_risk_degrees=degrees)
    if name in ("runs", "clients") and "empirical_risk_se" not in stored:
        return _with_standard_errors(stored, folder)
    if name == "certificates" and "about_rows_in_doubt" in stored:
        return stored.assign(about_proviso=np.where(stored["about_rows_in_doubt"], _IN_DOUBT, ""))
    if name == "certificates" and "about_quantity" not in stored:
        config, words = _stored_config(folder), stored["certifies"]
        population = stored.get("population", config.get("population"))
        return stored.assign(
            about_quantity=np.where(stored["name"] == "new-client-mean", "mean", "risk"),
            about_rows=np.where(population == "test", ["test split"] * len(stored), "own"),
            about_tolerance=config.get("error-tolerance", 0.0),
            about_proviso=words.mask(words.isin(_PLAIN_BOUNDS), ""),
        )
    return stored


def _with_standard_errors(stored: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Give error rates the standard errors that follow from their counts of rows."""
    study = stored_in(folder)
    if not study.get("classes") or "foreign" in study or "held_out_rows" not in stored:
        return stored
    if study["format_version"] >= FORMAT_VERSION:
        return stored
    held = stored["held_out_rows"]
    if "population_risk_weighted" in stored:  # or else a mean over clients is worth fewer rows
        held = held.where(np.isclose(stored["population_risk"], stored["population_risk_weighted"]))
    units = {
        "risk": held,
        "population_risk": stored.get("population_fixed_rows", held),
        "unseen_risk": stored.get("unseen_fixed_rows", np.nan),
    }
    errors = {name: error_of_a_share(stored[name], units[name]) for name in stored.filter(units)}
    return stored.join(pd.DataFrame(errors).add_suffix("_se"))


def cards_in_part(part: Any) -> list[Fields]:
    """Return the cards of an open part. It stores only the fields that differ from the last."""
    if "cards.json" in set(part.keys()):
        return list(accumulate(json.loads(part.get_tensor("cards.json").tobytes()), operator.or_))
    header = safetensors.numpy.load(part.get_tensor("cards").tobytes())["header"]
    packed = json.loads(header.tobytes())

    def plain(item: Any) -> Any:
        match item:
            case {"object": number}:
                return plain({"dict": packed["objects"][number][1]})
            case {"dict": entries}:
                return {name: plain(entry) for name, entry in entries.items()}
            case list():
                return [plain(entry) for entry in item]
        return item

    return [_picked(_card(fields), 1) for fields in plain(packed["root"])]


def card_in_file(metadata: dict[str, str], path: Path) -> Fields:
    """Return the card of a model file."""
    fields: Fields = json.loads(metadata["card"])
    if int(metadata["format_version"]) >= FORMAT_VERSION:
        return fields
    # A card of format 1 does not say how its model was picked, but its folder does.
    stored: Summary = stored_in(path.parent) if path.name == "model.safetensors" else {}
    if stored and (headline := summary(stored, path.parent).get("headline")):
        return _picked(_card(fields), candidates_of(headline))
    return _card(fields)


def _card(old: Fields) -> Fields:
    """Spell out how the model's rows were read, which its edition of the rules implied."""
    data, training = dict(old["data"]), dict(old["training"])
    rules = data.pop("rules", 1)
    data["quirks"] = _QUIRKS[rules]
    if rules == 1 and data.get("header", "auto") == "auto":
        data["header"] = True
    # Dates, clock times and numbers with a unit were categories until FedGen could read them.
    textual = [
        column["name"] for column in old["schema"]["columns"] if column["kind"] == "category"
    ]
    data["categorical_columns"] = ",".join(filter(None, [data["categorical_columns"], *textual]))
    training["omits_frozen_layers"] = training.pop("frozen_layers", "") == "are omitted"
    return old | {"data": data, "training": training, "findings": _standard_errors(old)}


def _standard_errors(old: Fields) -> Fields:
    """Return what format 3 stored for the intervals of a model's weights; 0 is no interval."""
    if not (errors := old.get("errors")):
        return {}
    values, start = list(errors["values"]), 0
    for column in old["schema"]["columns"]:
        stop = start + max(len(column["categories"]), 1) + column["marks_gaps"]
        if column["name"] in old["unsettled"]:
            values[start:stop] = [0] * (stop - start)
        elif f"{column['name']} is missing" in old["unsettled"]:
            values[stop - 1] = 0
        start = stop
    return {"standard_errors": values, "degrees": [errors["degrees"]]}


def _picked(card: Fields, candidates: int) -> Fields:
    """Fill in how a model was picked, unless it goes on from one of which that is unknown."""
    if card.get("picked_from") or len(card["trained_on"]) > 1:
        return card
    return card | {"picked_from": candidates}


def recognising(card: ModelCard, data: DataSpec) -> ModelCard:
    """Return a card that has today's fingerprint of these data, wherever it had an earlier one."""
    stored = {fingerprint for rows in card.trained_on for fingerprint in rows.fingerprints}
    if not any(len(fingerprint) == _OLD_FINGERPRINT_LENGTH for fingerprint in stored):
        return card
    try:
        dataset = sources.load(data)
    except InputError:
        return card
    renewed = {_old_fingerprint(dataset): dataset.fingerprint}
    records = (
        replace(rows, fingerprints=tuple(renewed.get(one, one) for one in rows.fingerprints))
        for rows in card.trained_on
    )
    return replace(card, trained_on=tuple(records))


def _old_fingerprint(dataset: Dataset) -> str:
    """Hash a data set as formats 1 to 3 did, through Python's spelling of its columns."""
    columns = [
        f"Column(name={column.name!r}, kind={column.kind!r}, categories={column.categories!r})"
        for column in dataset.columns
    ]
    listed = f"({columns[0]},)" if len(columns) == 1 else f"({', '.join(columns)})"
    digest = sha256(f"({dataset.x.shape}, {listed}, {dataset.test_rows})".encode())
    x = dataset.x.astype(np.float32) if dataset.is_widened else dataset.x
    for part in chain(in_blocks(x), (dataset.y, dataset.owners)):
        if isinstance(part, Labels):
            digest.update(repr(part.names).encode() + part.codes.tobytes())
        elif part is not None:
            digest.update(np.ascontiguousarray(part).data)
    if dataset.groups:
        digest.update(dataset.groups.codes.tobytes())
    return digest.hexdigest()[:_OLD_FINGERPRINT_LENGTH]


def _stored_config(folder: Path) -> Fields:
    with suppress(OSError, ValueError, RecursionError):
        return tomllib.loads((folder / "parts/config.toml").read_text("utf-8"))
    return {}
