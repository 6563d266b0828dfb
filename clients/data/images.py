"""Images that stay on disk, and are read and enlarged only when a shard or a score needs them."""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np

from clients.protocol.arrays import Array
from clients.protocol.errors import InputError, listing

MOST_BYTES_IN_MEMORY = 500_000_000
"""Images that would take more stay on disk."""
_BLOCK_VALUES = 1 << 22
_MOST_VALUES_AT_ONCE = 2_000_000_000


@dataclass(frozen=True)
class ImagesOnDisk:
    """Stands in for an array [rows, height, width, ...]. Indexing its rows reads them.

    Attributes:
        file: Has the pictures end to end, in the type `stored_type`.
        starts, shapes: Each picture's first byte, [rows], and its shape there, [rows, axes].
        row_shape, row_type: What a picture is stretched and converted to when it is read.
    """

    file: str
    stored_type: str
    starts: Array
    shapes: Array
    row_shape: tuple[int, ...]
    row_type: str

    nbytes = 0
    """What it takes of the memory."""

    def __post_init__(self) -> None:
        Path(self.file).stat()  # a cache that has lost the file must notice

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array."""
        return len(self), *self.row_shape

    @property
    def ndim(self) -> int:
        """That of the array."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the array."""
        return np.dtype(self.row_type)

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[Array]:
        return chain.from_iterable(in_blocks(self))

    def __getitem__(self, index: Any) -> Array:
        if isinstance(index, int | np.integer):
            return self[[index]].squeeze(0)
        starts, shapes = self.starts[index], self.shapes[index]
        if len(starts) * math.prod(self.row_shape) > _MOST_VALUES_AT_ONCE:
            raise InputError(
                f"{len(starts):,} images of shape {self.row_shape} would be in memory at once, and "
                f"the limit is {_MOST_VALUES_AT_ONCE:,} values. For smaller shards raise R or K, "
                "or lower n. noisy-clients needs all images at once, so leave it out."
            )
        rows = np.empty((len(starts), *self.row_shape), self.row_type)
        with Path(self.file).open("rb") as file:
            for row, start, shape in zip(rows, starts.tolist(), shapes.tolist(), strict=True):
                file.seek(start)
                picture = np.empty(shape, self.stored_type)
                if file.readinto(picture.data) < picture.nbytes:
                    raise InputError(f"{self.file} is damaged. Delete it, and it is made anew.")
                picture = resized(picture.astype(self.row_type, copy=False), self.row_shape[:2])
                row[:] = np.atleast_3d(picture) if row.ndim == 3 else picture
        return rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def astype(self, dtype: Any) -> "ImagesOnDisk":
        """Return images that are read in another type."""
        return replace(self, row_type=np.dtype(dtype).name)

    def reshape(self, shape: tuple[int, ...]) -> "ImagesOnDisk":
        """Return images that are read at another size, or with an axis for their one channel."""
        return replace(self, row_shape=shape[1:])


def kept_rows(x: Array | ImagesOnDisk, kept: Array) -> Any:
    """Return `x[kept]`. Images on disk stay there."""
    if isinstance(x, ImagesOnDisk):
        return replace(x, starts=x.starts[kept], shapes=x.shapes[kept])
    return x[kept]


def not_enlarged(x: Array | ImagesOnDisk) -> Any:
    """Return rows that are equal wherever those of `x` are, and quicker to read if they can be."""
    if isinstance(x, ImagesOnDisk) and (x.shapes == x.shapes[0]).all():
        return replace(x, row_shape=tuple(x.shapes[0].tolist()))
    return x


def in_blocks(x: Array | ImagesOnDisk, most_rows: int = _BLOCK_VALUES) -> Iterator[Array]:
    """Yield all rows, a few megabytes at a time."""
    rows = min(most_rows, 1 + _BLOCK_VALUES // max(1, math.prod(x.shape[1:])))
    return (x[first : first + rows] for first in range(0, len(x), rows))


def collected(pictures: Iterable[Array], size: tuple[int, ...], folder: Path, name: str) -> Array:
    """Return pictures as [rows, height, width, ...], at a `size` if one is given.

    If they are too many for the memory, they stay in a file in `folder`. `name` is their source's.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as scratch:
        shapes, sizes, types, digest = [], [0], set(), sha256()
        path = Path(scratch, "pixels")
        with path.open("wb") as file:
            for picture in pictures:
                shrinks = size and math.prod(picture.shape[:2]) > math.prod(size)
                stored = np.ascontiguousarray(resized(picture, size) if shrinks else picture)
                sizes.append(file.write(stored.data))
                digest.update(stored.data)
                shapes.append(stored.shape)
                types.add(stored.dtype.str)
        _require_alike(shapes, types, name, are_resized=bool(size))
        row_shape = (*(size or shapes[0][:2]), *max(shape[2:] for shape in shapes))
        (kind,), starts = types, np.cumsum(sizes[:-1])
        images = ImagesOnDisk(str(path), kind, starts, np.array(shapes), row_shape, kind)
        if math.prod(images.shape) * images.dtype.itemsize <= MOST_BYTES_IN_MEMORY:
            return images[:]
        kept = path.replace(folder / f"{digest.hexdigest()[:24]}.pixels")
        return cast("Array", replace(images, file=str(kept.absolute())))


def _require_alike(
    shapes: list[tuple[int, ...]], types: set[str], name: str, *, are_resized: bool
) -> None:
    if len(sizes := {shape[:2] for shape in shapes}) > 1 and not are_resized:
        raise InputError(
            f"dataset={name!r} has images of different sizes "
            f"({listing((f'{w}x{h}' for h, w in sorted(sizes)), 4)}). Resize them to one size, "
            "or give your module a Family with an image_size."
        )
    if len(types) > 1:
        raise InputError(
            f"dataset={name!r} has both 8-bit images and deeper ones, whose pixels have other "
            "ranges. Save all at one depth."
        )


def require_disk(size: int, folder: Path, name: str) -> None:
    """Refuse rows for which a folder's disk has no room."""
    free = shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists())).free
    if size > free:
        raise InputError(
            f"{name} holds {size / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB "
            "free. Make room there, or use a sample of its rows."
        )


def resized(image: Array, size: tuple[int, ...]) -> Array:
    """Stretch an image to a height and a width, with Pillow's bilinear filter."""
    if not size or image.shape[:2] == size:
        return image
    from PIL import Image

    def stretched(pixels: Array) -> Array:
        return np.asarray(
            Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BILINEAR)
        )

    if image.shape[2:] == (3,) and image.dtype == np.uint8:  # Pillow takes such channels together
        return stretched(image)
    channels = np.moveaxis(np.atleast_3d(image), 2, 0)
    return np.dstack(list(map(stretched, channels))).reshape(*size, *image.shape[2:])
