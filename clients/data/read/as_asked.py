"""Rows in the form that a model's family asks for: unscaled, or images of one size."""

from dataclasses import replace

import numpy as np

from clients.data.dataset import Dataset
from clients.data.read import limits
from clients.protocol.arrays import Array
from clients.protocol.data import DataSpec, Scaling
from clients.protocol.errors import InputError


def as_asked(dataset: Dataset, spec: DataSpec) -> Dataset:
    """Return a data set with the `inputs` and the `image_size` of the spec."""
    if spec.inputs == "standardised" and not spec.image_size:
        return dataset
    if dataset.columns:
        raise InputError(
            "The model takes its inputs as they are, and a table's columns have no order. Give an "
            ".npz file with the arrays x and y, or in Python dataset=(x, y)."
        )
    dataset = replace(dataset, x=all_resized(dataset.x, spec.image_size))
    return dataset if spec.inputs == "standardised" else replace(dataset, scaling=Scaling())


def all_resized(images: Array, size: tuple[int, ...]) -> Array:
    """Return images [rows, height, width, ...] at a size, if one is given."""
    if not size or images.ndim < 3 or images.shape[1:3] == size:
        return images
    limits.check_values(len(images), size[0] * size[1] * images[0, 0, 0].size)
    return np.array([resized(image, size) for image in images])


def resized(image: Array, size: tuple[int, ...]) -> Array:
    """Stretch an image to a height and a width, with Pillow's bilinear filter."""
    from PIL import Image

    if not size or image.shape[:2] == size:
        return image
    channels = np.moveaxis(np.atleast_3d(image), 2, 0)
    planes = [
        Image.fromarray(c).resize((size[1], size[0]), Image.Resampling.BILINEAR) for c in channels
    ]
    return np.dstack([*map(np.asarray, planes)]).reshape(*size, *image.shape[2:])
