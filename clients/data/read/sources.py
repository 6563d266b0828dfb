"""From the key `dataset` to a decoded data set."""

import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from clients.data.caches import cached
from clients.data.dataset import Dataset, Labels
from clients.data.read.as_asked import as_asked
from clients.protocol.data import NAMED_DATASETS, REGRESSION, DataSpec, Scaling
from clients.protocol.errors import InputError, listing, suggest

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".csv.gz", ".tsv.gz")
_HUB_IDS = {"mnist": "ylecun/mnist", "cifar10": "uoft-cs/cifar10", "femnist": "flwrlabs/femnist"}
_PIXEL_SCALING = {
    "mnist": ((0.1307,), (0.3081,)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
}
_OTHER_PIXELS = ((0.5,), (0.3,))


def load(spec: DataSpec) -> Dataset:
    """Return the data set that `spec` names, from memory or the cache if it is unchanged."""
    source = locate(spec)
    # Classes are selected later, so that every selection shares one decoded copy.
    reading = replace(spec, data_dir="", classes=REGRESSION if spec.classes == REGRESSION else "")
    reading = replace(reading, trains_on_slice=False)
    files = _files(source) if isinstance(source, Path) else []
    stamps = tuple((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    return _load(source, reading, stamps)


def locate(spec: DataSpec) -> Path | str:
    """Return the file or folder that `spec` names, or else 'digits' or a hub id."""
    name = spec.dataset
    if name == "digits":
        return name
    folder = spec.data_dir or os.environ.get("FEDGEN_DATA_DIR", "")
    if spec.data_dir and not Path(folder).expanduser().is_dir():
        raise InputError(f"data-dir={folder!r} is not a folder. Correct it, or leave it out.")
    places = [] if name in NAMED_DATASETS else [Path(name).expanduser()]
    places += [Path(folder).expanduser() / name] if folder else []
    for place in places:
        if place.exists():
            return place.resolve()
    if name in _HUB_IDS:
        return _HUB_IDS[name]
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not name.lower().endswith(TABLE_SUFFIXES):
        return name
    raise InputError(
        f"dataset={name!r} was not found (looked for {listing(p.absolute() for p in places)})."
        f"{suggest(name, NAMED_DATASETS)} Give one of {listing(NAMED_DATASETS)}, a hub id such "
        "as owner/name, or a path; under `flwr run` the path must be absolute."
    )


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    found = (path for path in source.rglob("*") if not path.name.startswith((".", "~$")))
    return sorted(path for path in found if path.is_file())


@lru_cache(maxsize=4)
def _load(source: Path | str, spec: DataSpec, stamps: object) -> Dataset:
    def decode() -> Dataset:
        dataset = as_asked(_decode(source, spec), spec)
        if spec.time_column and not dataset.columns:
            raise InputError("time-column is for tables, and these are images. Leave it out.")
        if spec.dictionary and not dataset.columns:
            raise InputError("dictionary is for tables. Leave it out, and name classes instead.")
        if not dataset.columns and spec.dataset not in NAMED_DATASETS:
            from clients.data.read.copies import (  # pandas is slow to import
                counted_once,
                find_copies,
            )

            dataset = counted_once(dataset, find_copies(dataset, spec), spec)
        if dataset.x.dtype == np.uint8 and dataset.scaling is None:
            mean, deviation = _PIXEL_SCALING.get(spec.dataset, _OTHER_PIXELS)
            scaling = Scaling(tuple(255 * m for m in mean), tuple(255 * d for d in deviation))
            dataset = replace(dataset, scaling=scaling)
        dataset = replace(dataset, is_all_declared=not spec.reserves)
        return replace(dataset, fingerprint=dataset.digest())

    return cached((str(source), spec, stamps), decode)


def _refuse_subset(spec: DataSpec) -> None:
    if spec.subset:
        raise InputError("subset is for a workbook, or a data set of the hub. Leave it out.")


def _decode(source: Path | str, spec: DataSpec) -> Dataset:
    # Each reader is imported on demand: they are slow to load, and a warm cache needs none.
    if source == "digits":
        _refuse_subset(spec)
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = digits.images.astype(np.uint8)[..., None]
        return Dataset(images, Labels.of(digits.target), scaling=Scaling((4.884,), (6.017,)))

    from clients.data.read import arrays, files

    if isinstance(source, Path):
        if arrays.is_npz(source):
            _refuse_subset(spec)
            return arrays.read_arrays(source, spec)
        tables = [
            file
            for file in _files(source)
            if file == source
            or (file.parent == source and file.name.lower().endswith(TABLE_SUFFIXES))
        ]
        # A .txt file in a folder is far more often a note on the data than the data.
        tables = [file for file in tables if file == source or file.suffix.lower() != ".txt"]
        is_hub_copy = spec.subset and not all(f == source or f.suffix == ".xlsx" for f in tables)
        if tables and not is_hub_copy and not files.holds_images(tables[0]):
            return files.read_tables(tables, spec, folder=source.is_dir())

    from clients.data.read.hub import read_hub

    return read_hub(source, spec)
