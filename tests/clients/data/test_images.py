"""Images that stay on disk give what images in memory give."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import fedgen_flwr
from clients.data import images
from clients.data.read import sources
from clients.protocol.data import DataSpec
from fedgen_flwr import Family, InputError
from fedgen_flwr.results import migrate

SIZE = (12, 10)


class Enlarging(nn.Sequential):
    family = Family(inputs="raw", image_size=SIZE, defaults={"optimizer": "adam", "lr": 0.01})

    def __init__(self, task):
        super().__init__(nn.Flatten(), nn.Linear(task.inputs, task.classes))


def pictures(count=120, sizes=((6, 6),)):
    rng = np.random.default_rng(0)
    y = np.arange(count) % 2
    return [
        rng.integers(0, 200 + 20 * label, (*sizes[at % len(sizes)], 3), np.uint8)
        for at, label in enumerate(y)
    ], y


def as_folder(path):
    x, y = pictures(sizes=((6, 6), (20, 15), (7, 9)))
    for at, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (path / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(pixels).convert("RGB" if at % 5 else "L")
        picture.save(path / "photos" / str(label) / f"{at:03}.png")
    return path / "photos"


def as_arrays(path):
    x, y = pictures()
    x = np.array(x)[..., 0].astype(np.uint16)
    np.savez_compressed(
        path / "a.npz", x_train=x[:90], y_train=y[:90], x_test=x[90:], y_test=y[90:]
    )
    return path / "a.npz"


def with_copies(path):
    x, y = pictures()
    np.savez(path / "a.npz", x=x + x[:40], y=np.append(y, y[:40]))
    return path / "a.npz"


def as_dataset(path):
    x, y = pictures()
    return torch.utils.data.TensorDataset(
        torch.tensor(np.array(x)).permute(0, 3, 1, 2) / 255, torch.tensor(y)
    )


@pytest.fixture
def on_disk(monkeypatch, tmp_path):
    def turn_on():
        monkeypatch.setattr(images, "MOST_BYTES_IN_MEMORY", 1000)
        monkeypatch.setenv("FEDGEN_CACHE_DIR", str(tmp_path / "cache"))
        sources._load.cache_clear()

    yield turn_on
    sources._load.cache_clear()


@pytest.mark.parametrize("source", [as_folder, as_arrays, with_copies, as_dataset])
def test_a_study_of_images_on_disk_equals_one_in_memory(source, on_disk, monkeypatch, tmp_path):
    keys = {"dataset": source(tmp_path), "model": Enlarging, "K": 2, "R": 2, "nodes": 1}
    wanted = fedgen_flwr.run(**keys, report=False)
    on_disk()
    monkeypatch.setattr(images, "_MOST_VALUES_AT_ONCE", 100 * 360)  # never all of them
    monkeypatch.setattr(images, "_BLOCK_VALUES", 1000)
    monkeypatch.setattr("clients.data.encoded._BLOCK_VALUES", 1000)
    found = fedgen_flwr.run(**keys | {"n": int(wanted.runs["n"][0])}, report=False)
    assert list((tmp_path / "cache").glob("*.pixels"))
    np.testing.assert_array_equal(found.model().parameters, wanted.model().parameters)
    assert found.summary["repeats"] == wanted.summary["repeats"]
    assert found.runs["population_risk"][0] == wanted.runs["population_risk"][0]


def test_each_picture_is_what_pillow_makes_of_its_file(on_disk, tmp_path):
    folder = as_folder(tmp_path)
    on_disk()
    x = sources.load(DataSpec(str(folder), image_size=SIZE)).x
    assert isinstance(x, images.ImagesOnDisk)
    for row, file in zip(x, sorted(folder.rglob("*.png")), strict=True):
        wanted = Image.open(file).convert("RGB").resize(SIZE[::-1], Image.Resampling.BILINEAR)
        np.testing.assert_array_equal(row, wanted)


def test_pixels_that_were_deleted_from_the_cache_are_decoded_again(on_disk, tmp_path):
    spec = DataSpec(str(with_copies(tmp_path)), image_size=SIZE)
    on_disk()
    wanted = sources.load(spec).x[:]
    for file in (tmp_path / "cache").glob("*.pixels"):
        file.unlink()
    sources._load.cache_clear()
    np.testing.assert_array_equal(sources.load(spec).x[:], wanted)


def test_a_shard_that_would_not_fit_is_refused(on_disk, monkeypatch, tmp_path):
    on_disk()
    monkeypatch.setattr(images, "_MOST_VALUES_AT_ONCE", 10 * 360)
    monkeypatch.setattr(images, "_BLOCK_VALUES", 1000)
    monkeypatch.setattr("clients.data.encoded._BLOCK_VALUES", 100)
    with pytest.raises(InputError, match="in memory at once"):
        fedgen_flwr.run(dataset=with_copies(tmp_path), model=Enlarging, K=2, R=1, nodes=1)


def test_an_unreadable_image_is_named(tmp_path):
    broken = as_folder(tmp_path) / "1/001.png"
    broken.write_bytes(broken.read_bytes()[:200])
    with pytest.raises(InputError, match=r"001\.png"):
        sources.load(DataSpec(str(tmp_path / "photos"), image_size=SIZE))


def test_an_earlier_releases_fingerprint_is_the_same_on_disk(on_disk, tmp_path):
    spec = DataSpec(str(with_copies(tmp_path)), image_size=SIZE)
    wanted = migrate._old_fingerprint(sources.load(spec))
    on_disk()
    assert isinstance(sources.load(spec).x, images.ImagesOnDisk)
    assert migrate._old_fingerprint(sources.load(spec)) == wanted
