"""Hub data sets, folders in the hub's layout, and image folders, through flwr-datasets."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from clients.data.columns import to_dataset
from clients.data.dataset import Dataset, Labels
from clients.data.sheets import Sheet, find_column, find_label
from clients.protocol.errors import InputError, listing
from clients.protocol.specs import REGRESSION, Array, DataSpec


def read_hub(source: Path | str, spec: DataSpec, *, labelled: bool = True) -> Dataset:
    """Read the splits 'train' and, if there is one, 'test'. Images need not be `labelled`."""
    os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets
    import flwr_datasets.common.telemetry
    from flwr_datasets import FederatedDataset

    flwr_datasets.common.telemetry.FLWR_TELEMETRY_ENABLED = os.environ["FLWR_TELEMETRY_ENABLED"]
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request, even for a local folder
    datasets.disable_progress_bars()
    with TemporaryDirectory() as scratch:
        options: dict[str, Any] = {"dataset": str(source)}
        if isinstance(source, Path):
            options["cache_dir"] = scratch
            if source.is_file():
                options |= {"dataset": "parquet", "data_files": str(source)}
        try:
            federated = FederatedDataset(partitioners={}, shuffle=False, **options)
            splits = [federated.load_split("train")]
        except Exception as error:
            remedy = "Give a folder of tables, or one with a subfolder of images for each class."
            if not isinstance(source, Path):
                remedy = (
                    "Check the name and the network, or set data-dir (or FEDGEN_DATA_DIR) to a "
                    f"folder that holds a copy named {spec.dataset!r}."
                )
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise InputError(
                f"dataset={spec.dataset!r} could not be loaded from {source} ({reason}). {remedy}"
            ) from None
        try:
            splits.append(federated.load_split("test"))
        except ValueError:  # how flwr-datasets says that there is no such split
            test_rows = 0
        else:
            test_rows = len(splits[1])

        features = splits[0].features
        images = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
        if images and not labelled:
            pixels = _pixels(splits, images[0], spec)
            return Dataset(pixels, np.zeros(len(pixels)))
        if images:
            return _decode_images(splits, images[0], test_rows, spec)
        sheets = [Sheet(spec.dataset, split.data.table) for split in splits]
        return to_dataset(sheets, spec, test_sheets=len(sheets) - 1)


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
    elif texts := getattr(splits[0].features[label], "names", None):
        # The named data sets go by class numbers, whichever copy of them is read.
        y = Labels.of(labels if spec.dataset in ("mnist", "femnist") else np.array(texts)[labels])
    else:
        y = Labels.of(labels)
    owners = Labels.of(values(client)) if client else None
    return Dataset(_pixels(splits, column, spec), y, owners, test_rows=test_rows)


def _pixels(splits: list[Any], column: str, spec: DataSpec) -> Array:
    """Return [rows, height, width, channels]: grey if every image is, and otherwise RGB."""
    pictures: list[Array] = []
    for split in splits:
        try:
            for batch in split.select_columns([column]).iter(1024):
                pictures += [
                    np.asarray(image.convert("L" if image.mode in ("1", "L", "LA") else "RGB"))
                    for image in batch[column]
                ]
        except OSError as error:
            raise InputError(
                f"dataset={spec.dataset!r} has an unreadable image ({error}). Remove it."
            ) from None
    if len(sizes := {picture.shape[:2] for picture in pictures}) > 1:
        raise InputError(
            f"dataset={spec.dataset!r} has images of different sizes "
            f"({listing((f'{w}x{h}' for h, w in sorted(sizes)), 4)}). Resize them to one size."
        )
    channels = 3 if any(picture.ndim == 3 for picture in pictures) else 1
    pixels = np.empty((len(pictures), *sizes.pop(), channels), np.uint8)
    for index, picture in enumerate(pictures):
        pixels[index] = np.atleast_3d(picture)
    return pixels
