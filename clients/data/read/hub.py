"""Hub data sets, folders in the hub's layout, and image folders."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tqdm import tqdm

from clients.data.caches import cache_directory
from clients.data.dataset import Dataset, Labels
from clients.data.images import collected
from clients.data.read.columns import to_dataset
from clients.data.read.sheets import Sheet, find_column, find_label
from clients.protocol.arrays import Array
from clients.protocol.data import REGRESSION, DataSpec
from clients.protocol.errors import InputError, Note

PATIENT_SECONDS = 5


def read_hub(source: Path | str, spec: DataSpec, *, labelled: bool = True) -> Dataset:
    """Read the split 'train', and a test split if there is one. Images need not be `labelled`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request, even for a local folder
    datasets.disable_progress_bars()
    with TemporaryDirectory() as scratch:
        options: dict[str, Any] = {"path": str(source), "name": spec.subset or None}
        if isinstance(source, Path):
            options["cache_dir"] = scratch
            if source.is_file():
                options |= {"path": "parquet", "data_files": str(source)}
        try:
            # Not through flwr-datasets, which would bring Matplotlib into a site's image.
            loaded = datasets.load_dataset(**options)
            train = loaded["train"]
        except Exception as error:
            remedy = "Give a folder of tables, or one with a subfolder of images for each class."
            if not isinstance(source, Path):
                remedy = (
                    "Check the name and the network, or set data-dir (or FEDGEN_DATA_DIR) to a "
                    f"folder that holds a copy named {spec.dataset!r}."
                )
            if "config" in str(error).lower():
                remedy = "Name one of its subsets with the key subset."
            reason = " ".join((str(error).strip() or type(error).__name__).splitlines()[:2])
            raise InputError(
                f"dataset={spec.dataset!r} could not be loaded from {source} ({reason}). {remedy}"
            ) from None
        found = {name: loaded[name] for name in ("train", "test", "validation") if name in loaded}
        images = [name for name, kind in train.features.items() if isinstance(kind, datasets.Image)]
        if images and not labelled:
            pixels = _pixels([found[n] for n in ("train", "test") if n in found], images[0], spec)
            return Dataset(pixels, np.zeros(len(pixels)))
        splits, notes = _usable(found, spec)
        test_rows = sum(map(len, splits[1:]))
        if images:
            return _decode_images(splits, images[0], test_rows, spec).noting(*notes)
        sheets = [Sheet(spec.dataset, split.data.table) for split in splits]
        return to_dataset(sheets, spec, test_rows).noting(*notes)


def _usable(found: dict[str, Any], spec: DataSpec) -> tuple[list[Any], list[Note]]:
    """Return the training split and perhaps a test split, without rows whose label is hidden."""
    import datasets

    splits, notes = {}, []
    label = find_label(found["train"].column_names, spec.label_column)
    for name, split in found.items():
        if isinstance(split.features[label], datasets.ClassLabel):
            known = split.data.column(label).to_numpy() >= 0  # the hub writes -1 for a hidden one
            if not known.all():
                rows = f"{(~known).sum():,} rows of the split {name!r}"
                notes.append(Note(f"{rows} have no label, and are left out."))
                split = datasets.Dataset(split.data.table.filter(known), split.info)
        if len(split):
            splits[name] = split
    if "train" not in splits:
        raise InputError(
            f"dataset={spec.dataset!r} has no labelled training rows. Check label-column."
        )
    if "validation" in splits:
        fate = "is not used" if "test" in splits else "serves as the test split"
        notes.append(Note(f"The split 'validation' {fate}."))
    return [*splits.values()][:2], notes


def _decode_images(splits: list[Any], column: str, test_rows: int, spec: DataSpec) -> Dataset:
    names = splits[0].column_names
    label = find_label(names, spec.label_column)
    client = "writer_id" if "writer_id" in names else ""
    if spec.client_column:
        client = find_column("client-column", spec.client_column, names)

    def values(name: str) -> Array:
        return np.concatenate([split.data.column(name).to_numpy() for split in splits])

    labels = values(label)
    if spec.classes == REGRESSION:
        y: Labels | Array = labels.astype(np.float64)
    else:
        # The named data sets go by class numbers, whichever copy of them is read.
        texts = getattr(splits[0].features[label], "names", None)
        is_named = texts and spec.dataset not in ("mnist", "femnist")
        y = Labels.of(np.array(texts)[labels] if is_named else labels)
    owners = Labels.of(values(client)) if client else None
    return Dataset(_pixels(splits, column, spec), y, owners, test_rows=test_rows)


def _pixels(splits: list[Any], column: str, spec: DataSpec) -> Array:
    """Return [rows, height, width, channels]: grey if every image is, and otherwise RGB."""
    return collected(
        _pictures(splits, column, spec), spec.image_size, cache_directory(), spec.dataset
    )


def _pictures(splits: list[Any], column: str, spec: DataSpec) -> Iterator[Array]:
    for split in splits:
        feature = split.features[column]
        files = split.select_columns([column]).cast_column(column, replace(feature, decode=False))
        rows = tqdm(files, "Decoding images", leave=False, delay=PATIENT_SECONDS)
        for number, row in enumerate(rows, 1):
            try:
                picture = _picture(feature.decode_example(row[column]), spec)
            except OSError as error:
                name = row[column]["path"] or f"row {number}"
                raise InputError(
                    f"dataset={spec.dataset!r} has an unreadable image, {name} ({error}). "
                    "Remove it."
                ) from None
            yield np.atleast_3d(picture)


def _picture(image: Any, spec: DataSpec) -> Array:
    """Return 8-bit pixels as uint8. Deeper ones become float32, since Pillow would clip them."""
    if image.mode.startswith(("I", "F")) and "8-bit images" not in spec.quirks:
        return np.asarray(image, np.float32)
    return np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
