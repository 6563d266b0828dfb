"""A results folder on disk. Finished stacks are its record; the CSV files are made from them."""

import io
import json
import shlex
import shutil
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import tomli_w
from filelock import FileLock, Timeout
from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile
from pydantic_core import to_json
from safetensors import SafetensorError, safe_open

from clients.data.read.decoding import read_toml
from clients.protocol.arrays import Array
from clients.protocol.codec import pack, unpack
from clients.protocol.errors import InputError, listing, suggest
from fedgen_flwr.config.catalogue import shapes
from fedgen_flwr.config.sweeps import Keys, output_directory
from fedgen_flwr.results import migrate
from fedgen_flwr.results import summary as summaries
from fedgen_flwr.results.cards import ModelCard, as_changes, card_from
from fedgen_flwr.results.files import to_csv, write_atomically
from fedgen_flwr.results.summary import Summary
from strategies.progress import RunProgress, StackProgress

CSV_TABLES = ("runs", "rounds", "certificates", "clients", "baselines", "contraction", "candidates")
_NOT_REPEATED = ("name", "resume", "accept-edits")
_NO_CERTIFICATES = ("K", "n", "R", "trial", "run", "name", "value", "confidence", "certifies")


@dataclass(frozen=True)
class Part:
    """One finished stack. `models` [runs, parameters] and `cards` are of the runs `modelled`.

    If some of those are checkpoints, `last_models` has the models after the last round.
    """

    runs: tuple[int, ...]
    tables: dict[str, pd.DataFrame]
    modelled: tuple[int, ...]
    models: Array
    cards: tuple[ModelCard, ...]
    last_models: Array | None = None


class Folder:
    """Reads and writes the files of one study."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs_in: dict[Path, list[int]] = {}

    @classmethod
    def create(cls, output_dir: str, name: str, label: str) -> "Folder":
        """Make a new folder. An existing one is never reused."""
        parent = output_directory(output_dir)
        stem = name or f"{label}-{time.strftime('%Y%m%d-%H%M%S')}"
        path, attempts = parent / stem, count(2)
        try:
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                with suppress(FileExistsError):
                    path.mkdir()
                    return cls(path)
                if name:
                    raise InputError(
                        f"name={name!r}: {path} exists, and results are never overwritten. "
                        "Choose another name, or go on with `fedgen resume`."
                    )
                path = parent / f"{stem}-{next(attempts)}"
        except OSError as error:
            raise InputError(
                f"output-dir={str(parent)!r} cannot be written to ({error.strerror}). Choose "
                "another."
            ) from None

    def discard(self) -> None:
        """Remove a folder that was just created and has no results."""
        shutil.rmtree(self.path, ignore_errors=True)

    def locked(self) -> AbstractContextManager[object]:
        """Be the only writer. The system drops the lock if the process dies."""
        try:
            return FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise InputError(
                f"Another process is writing {self.path}. Wait for it, or stop it."
            ) from None
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be written to ({error.strerror}). Copy it elsewhere."
            ) from None

    def is_being_written(self) -> bool:
        """Whether a live process holds the lock."""
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def write_config(self, keys: Keys) -> None:
        """Store the configuration, and a copy by which an edit of it is noticed."""
        for path in (self.path / "parts/config.toml", self.path / "config.toml"):
            write_atomically(path, tomli_w.dumps(_to_store(keys)).encode())

    def read_config(self) -> Keys:
        """Return the stored configuration."""
        if not (path := self.path / "config.toml").is_file():
            raise InputError(
                f"{self.path} has no config.toml: its study never began. Start a new one."
            )
        return _stored_keys(read_toml(path))

    def read_original_config(self) -> Keys:
        """Return the configuration that made the results, though config.toml may be edited."""
        path = self.path / "parts/config.toml"
        try:
            return _stored_keys(tomllib.loads(path.read_text("utf-8")))
        except (OSError, tomllib.TOMLDecodeError, UnicodeError, RecursionError):
            raise InputError(
                f"{path} is missing or damaged. Copy an unedited config.toml there."
            ) from None

    def write_stages(self, stages: Sequence[Keys]) -> None:
        """Store the keys as they were asked: at first, and at each extension of the study."""
        text = tomli_w.dumps({"stage": [_to_store(keys) for keys in stages]})
        write_atomically(self.path / "parts/stages.toml", text.encode())

    def read_stages(self) -> list[Keys]:
        """Return those keys; none if the study has not got that far."""
        if not (path := self.path / "parts/stages.toml").exists():
            return []
        return [_stored_keys(stage) for stage in read_toml(path)["stage"]]

    def write_labels(self, labels: pd.DataFrame) -> None:
        """Store an extended study's runs in order, with keys that their parts may not have."""
        write_atomically(self.path / "parts/labels.parquet", labels.to_parquet(index=False))

    def require_unedited_config(self, stored: Keys) -> None:
        """Refuse a config.toml that was edited in a way that would mix two studies."""
        original = self.read_original_config().given
        edited = [
            key
            for key in original | stored.given
            if shapes(key) and original.get(key) != stored.given.get(key)
        ]
        if edited:
            raise InputError(
                f"{listing(edited)} was edited in {self.path / 'config.toml'}. Put it back (parts/ "
                "has the original); to add trials, use `fedgen resume RESULTS trials=N`."
            )

    def write_summary(self, summary: Summary, *, with_copy: bool = False) -> None:
        """Store the summary, with null for what is not a number. `resume` can use the copy."""
        text = to_json(summaries.spelling_inf(summary), indent=2, inf_nan_mode="null") + b"\n"
        if with_copy:
            write_atomically(self.path / "parts/summary.json", text)
        write_atomically(self.path / "summary.json", text)

    def summary_to_resume(self) -> Summary:
        """Return the summary, or if it is damaged, enough of one to go on."""
        return migrate.summary(summaries.stored_in(self.path) or summaries.new(), self.path)

    def read_summary(self) -> Summary:
        """Return the summary, if this release can read the folder."""
        if not (summary := summaries.read(self.path / "summary.json")):
            raise InputError(
                f"{self.path / 'summary.json'} is missing or damaged. The finished runs are kept, "
                f"and `fedgen resume {shlex.quote(str(self.path))}` writes it anew."
            )
        return migrate.summary(summary, self.path)

    def write_checkpoint(self, runs: tuple[int, ...], state: StackProgress) -> None:
        """Store the stack that is under way."""
        fields = vars(state) | {"runs": [vars(run) for run in state.runs], "numbers": runs}
        write_atomically(self.path / "checkpoint.safetensors", pack(fields))

    def read_checkpoint(self) -> tuple[tuple[int, ...], StackProgress] | None:
        """Return the run numbers and the state of the stack that was under way, if any."""
        if not (path := self.path / "checkpoint.safetensors").exists():
            return None
        with _damage_explained(path):
            fields = unpack(path.read_bytes())
            runs = [RunProgress(**run) for run in fields.pop("runs")]
            return fields.pop("numbers"), StackProgress(runs=runs, **fields)

    def add_part(self, part: Part) -> None:
        """Store a finished stack, which makes the checkpoint obsolete."""
        number = max((int(path.stem) for path in self._parts()), default=-1) + 1
        self.write_part(self.path / f"parts/{number:06d}.safetensors", part)
        (self.path / "checkpoint.safetensors").unlink(missing_ok=True)

    def write_part(self, path: Path, part: Part) -> None:
        """Write a part's file."""
        blobs = {
            f"table/{name}": table.to_parquet(index=False) for name, table in part.tables.items()
        }
        blobs["cards.json"] = json.dumps(list(as_changes(part.cards))).encode()
        tensors = {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}
        tensors |= {
            "runs": np.array(part.runs),
            "modelled": np.array(part.modelled, int),
            "models": part.models,
        }
        if part.last_models is not None:
            tensors["last_models"] = part.last_models
        write_atomically(path, safetensors.numpy.save(tensors))

    def stored_parts(self) -> Iterator[tuple[Path, Part]]:
        """Yield each part of a folder in today's format, with its file."""
        for path in self._parts():
            with _opened(path) as file:
                tensors = {name: file.get_tensor(name) for name in set(file.keys())}
                part = Part(
                    runs=tuple(tensors["runs"].tolist()),
                    tables={
                        name.removeprefix("table/"): _table_in(blob)
                        for name, blob in tensors.items()
                        if name.startswith("table/")
                    },
                    modelled=tuple(tensors["modelled"].tolist()),
                    models=tensors["models"],
                    cards=tuple(map(card_from, migrate.cards_in_part(file))),
                    last_models=tensors.get("last_models"),
                )
            yield path, part

    def _parts(self) -> list[Path]:
        return sorted((self.path / "parts").glob("[0-9]*.safetensors"))

    def finished_runs(self) -> set[int]:
        """Return the numbers of the runs that are stored."""
        for path in self._parts():
            if path not in self._runs_in:
                with _opened(path) as file:
                    self._runs_in[path] = file.get_tensor("runs").tolist()
        return {number for numbers in self._runs_in.values() for number in numbers}

    def read_table(self, name: str) -> pd.DataFrame:
        """Return a table over the stored runs, in their order; under `tune`, over those picked."""
        table = self._all_rows(name)
        if name == "candidates":
            return _with_picks(table)
        if len(table) and len(candidates := self.read_table("candidates")):
            table = table[table["run"].isin(candidates["run"][candidates["picked"]])]
        return table.reset_index(drop=True)

    def _all_rows(self, name: str) -> pd.DataFrame:
        pieces = []
        for path in self._parts():
            with _opened(path) as file:
                if f"table/{name}" in set(file.keys()):
                    piece = _table_in(file.get_tensor(f"table/{name}"))
                    pieces.append(migrate.table(name, piece, self.path))
        if not pieces:
            return pd.DataFrame(columns=_NO_CERTIFICATES if name == "certificates" else [])
        if not (path := self.path / "parts/labels.parquet").exists():
            table = pd.concat(pieces, ignore_index=True)
            return table.sort_values("run", key=abs, kind="stable", ignore_index=True)
        with _damage_explained(path):
            labels = pd.read_parquet(path)
        return labelled(labels, pd.concat(p.iloc[:, [*p].index("run") :] for p in pieces))

    def read_model(self, run: int, *, last: bool = False) -> tuple[Array, ModelCard]:
        """Return a run's model and its card. The `last` one may come after its checkpoint."""
        for path in self._parts():
            with _opened(path) as file:
                if run in (modelled := file.get_tensor("modelled").tolist()):
                    at = modelled.index(run)
                    name = "last_models" if last and "last_models" in set(file.keys()) else "models"
                    card = card_from(migrate.cards_in_part(file)[at])
                    return file.get_slice(name)[at : at + 1][0], card
        raise InputError(
            f"{self.path} has no model of run {run}. runs.csv lists the finished runs."
        )

    def publish(self) -> None:
        """Write the CSV files anew from the stored runs."""
        if self._parts():
            for name in CSV_TABLES:
                if len((table := self.read_table(name)).columns):
                    write_atomically(self.path / f"{name}.csv", to_csv(table).encode())


def labelled(labels: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Put each run's keys before its rows. A key that is named like a column gets a suffix."""
    return labels.merge(table, on="run", suffixes=("_key", ""))


def _with_picks(candidates: pd.DataFrame) -> pd.DataFrame:
    """Mark the lowest validation risk of each group whose candidates under `tune` have all ended.

    A tie goes to the first in the sweep. If none reached its last round, one that diverged is
    picked, so that the results say so.
    """
    if candidates.empty:
        return candidates
    ended = candidates.groupby("group")["run"].transform("size") == candidates["candidates"]
    rank = candidates["status"].map({"finished": 0, "diverged": 1, "given up": 2})
    ranked = candidates.assign(rank=rank)[ended].sort_values(["rank", "validation_risk"])
    picked = ranked.drop_duplicates("group")["run"]
    return candidates.assign(picked=candidates["run"].isin(picked))


def _table_in(blob: Array) -> pd.DataFrame:
    """Read a stored table. On a small one, `pd.read_parquet` takes twice as long."""
    table: pd.DataFrame = ParquetFile(io.BytesIO(blob.tobytes())).read().to_pandas()
    return table


def _to_store(keys: Keys) -> dict[str, Any]:
    return {key: value for key, value in keys.flat().items() if key not in _NOT_REPEATED}


def _stored_keys(table: dict[str, Any]) -> Keys:
    return Keys.parse(migrate.keys(table))


@contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ArrowException, OSError, ValueError, LookupError, TypeError):
        raise InputError(
            f"{path} is damaged. Delete it, and `fedgen resume` redoes its runs."
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with _damage_explained(path), safe_open(path, "numpy") as file:
        yield file


def list_folders(output_dir: str = "") -> list[Folder]:
    """Return the results folders, oldest first."""

    def started(path: Path) -> str:
        summary = summaries.stored_in(path)
        if not summary and (path / "parts/config.toml").is_file():
            changed = (path / "parts/config.toml").stat().st_mtime
            return datetime.fromtimestamp(changed, UTC).isoformat()
        return str(summary.get("started", ""))

    dated = sorted((started(path), path) for path in output_directory(output_dir).glob("*/"))
    return [Folder(path) for date, path in dated if date]


def find_folder(results: str | Path = "", output_dir: str = "") -> Folder:
    """Return the folder at a path or with a name; by default the latest."""
    parent = output_directory(output_dir)
    if not results:
        if folders := list_folders(output_dir):
            return folders[-1]
        raise InputError(f"There are no results in {parent}. Start a study with `fedgen run`.")
    for path in (Path(results).expanduser(), parent / results):
        if (path / "summary.json").is_file() or (path / "parts/config.toml").is_file():
            return Folder(path.absolute())
    names = (folder.path.name for folder in list_folders(output_dir))
    raise InputError(
        f"{str(results)!r} is no results folder, here or in {parent}."
        f"{suggest(str(results), names)} `fedgen list` shows them."
    )
