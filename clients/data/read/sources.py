"""From the key `dataset` to a decoded data set."""

import os
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from clients.data.caches import cached
from clients.data.dataset import Dataset, Labels
from clients.protocol.data import NAMED_DATASETS, REGRESSION, DataSpec, Scaling
from clients.protocol.errors import InputError, listing, suggest

_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".csv.gz", ".tsv.gz")
"""A .txt file in a folder is far more often a note on the data than the data."""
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
    classes = REGRESSION if spec.classes == REGRESSION else ""
    reading = replace(spec, data_dir="", classes=classes, trains_on_slice=False)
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
    is_a_table = name.lower().endswith((*_TABLE_SUFFIXES, ".txt"))
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not is_a_table:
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
    return cached((str(source), spec, stamps), lambda: _decode(source, spec))


def _decode(source: Path | str, spec: DataSpec) -> Dataset:
    # The readers are slow to import, and a warm cache needs none.
    from clients.data.read import arrays, copies, files, hub

    is_npz = isinstance(source, Path) and arrays.is_npz(source)
    if spec.subset and (is_npz or source == "digits"):
        raise InputError("subset is for a workbook, or a data set of the hub. Leave it out.")
    if source == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = digits.images.astype(np.uint8)[..., None]
        dataset = Dataset(images, Labels.of(digits.target), scaling=Scaling((4.884,), (6.017,)))
    elif is_npz:
        dataset = arrays.read_arrays(Path(source), spec)
    elif (tables := _tables(source, spec)) and not files.holds_images(tables[0]):
        dataset = files.read_tables(tables, spec, folder=tables != [source])
    else:
        dataset = hub.read_hub(source, spec)

    dataset = arrays.as_asked(dataset, spec)
    if not dataset.columns:
        if spec.time_column:
            raise InputError("time-column is for tables, and these are images. Leave it out.")
        if spec.dictionary:
            raise InputError("dictionary is for tables. Leave it out, and name classes instead.")
        if spec.dataset not in NAMED_DATASETS:
            dataset = copies.counted_once(dataset, copies.find_copies(dataset, spec), spec)
    if dataset.x.dtype == np.uint8 and dataset.scaling is None:
        mean, deviation = _PIXEL_SCALING.get(spec.dataset, _OTHER_PIXELS)
        scaling = Scaling(tuple(255 * m for m in mean), tuple(255 * d for d in deviation))
        dataset = replace(dataset, scaling=scaling)
    dataset = replace(dataset, is_all_declared=not spec.reserves)
    return replace(dataset, fingerprint=dataset.digest())


def _tables(source: Path | str, spec: DataSpec) -> list[Path]:
    """Return the file, or the tables in a folder; none for the hub or a copy of its subsets."""
    if not isinstance(source, Path):
        return []
    if not source.is_dir():
        return [source]
    found = (file for file in _files(source) if file.parent == source)
    tables = [file for file in found if file.name.lower().endswith(_TABLE_SUFFIXES)]
    return [] if spec.subset and any(file.suffix != ".xlsx" for file in tables) else tables
