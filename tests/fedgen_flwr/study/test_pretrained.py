"""Modules with frozen layers, token ids, images of mixed sizes, and Adam."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from clients.inspection import _share_a_history
from clients.learners.registry import make_learner
from clients.protocol.job import Job, Shard
from fedgen_flwr import Family, InputError, Task, Training
from tests.support import command, run

BACKBONE = {"seed": 7}


class OnImages(nn.Module):
    family = Family(inputs="raw", image_size=(6, 8), defaults={"optimizer": "adam", "lr": 0.1})

    def __init__(self, task):
        super().__init__()
        self.head = nn.Linear(4, task.classes)
        with torch.random.fork_rng():
            torch.manual_seed(BACKBONE["seed"])
            self.backbone = nn.Sequential(nn.Conv2d(3, 4, (6, 8)), nn.BatchNorm2d(4), nn.Flatten())
        self.backbone.requires_grad_(False)

    def forward(self, pixels):
        return self.head(self.backbone(pixels / 128 - 1))


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(120):
        (folder := tmp_path / "photos" / ("dark", "light")[number % 2]).mkdir(
            exist_ok=True, parents=True
        )
        pixels = rng.integers(100, size=(*rng.integers(5, 20, 2), 3)) + 150 * (number % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return tmp_path / "photos"


@pytest.mark.slow
def test_a_frozen_backbone_is_neither_stored_nor_sent_nor_moved(photos, tmp_path, monkeypatch):
    keys = {"dataset": photos, "model": f"{__name__}:OnImages", "K": 2, "R": 4, "epochs": 5}
    results = run(**keys, independent_init=True)
    assert results.model().parameters.shape == (4 * 2 + 2,)
    assert results.runs["bytes_sent"][0] == 2 * 4 * 2 * 4 * 10
    assert results.runs["population_risk"][0] < 0.1
    assert results.certificates["name"].tolist() == ["holdout"]
    assert "independent-init" in run(**keys).withheld["reason"][0]
    assert command("predict", results.path, photos).out.count("light") > 50

    assert "as they are" in command("export", results.path, tmp_path / "weights.pt").out
    (module := OnImages(Task((6, 8, 3), 2))).load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert not module.backbone[1].running_mean.any()
    x = np.random.default_rng(0).integers(256, size=(9, 6, 8, 3), dtype=np.uint8)
    expected = module.eval()(torch.tensor(x).permute(0, 3, 1, 2).float()).softmax(1).detach()
    assert results.estimator().predict_proba(x) == pytest.approx(expected.numpy(), abs=1e-5)

    monkeypatch.setitem(BACKBONE, "seed", 8)
    again = run(**keys, init=str(tmp_path / "weights.pt"))  # the file brings the backbone
    stored = again.model().card.layout.named(again.model().parameters)
    assert (stored["backbone.0.weight"] == module.backbone[0].weight.numpy()).all()
    assert not stored["backbone.1.running_mean"].any()
    with pytest.raises(InputError, match="not those that it was trained with"):
        results.estimator().predict(x)


def undeclared(task):
    return nn.Sequential(nn.EmbeddingBag(50, 8), nn.Linear(8, task.classes))


def on_tokens(task):
    return undeclared(task)


on_tokens.family = Family(inputs="integers")


def test_a_module_gets_token_ids_as_they_are(tmp_path):
    ids = np.random.default_rng(0).integers(2, 50, size=(400, 6))
    ids[:, 3] = labels = np.arange(400) % 2
    keys = {"dataset": (ids, labels), "K": 2, "optimizer": "adamw", "lr": 0.1}
    results = run(**keys, model=on_tokens)
    assert results.runs["population_risk"][0] < 0.05
    command("export", results.path, tmp_path / "weights.safetensors")
    module = on_tokens(Task((6,), 2))
    module.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert (module(torch.tensor(ids)).argmax(1).numpy() == results.estimator().predict(ids)).all()
    with pytest.raises(InputError, match="For token ids"):
        run(**keys, model=undeclared)
    with pytest.raises(InputError, match="takes whole numbers"):
        run(**keys | {"dataset": (ids / 2, labels)}, model=on_tokens)


@pytest.mark.parametrize("trainer", ["plain", "fused", "side-by-side"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_is_pytorchs_on_every_path(kind, trainer):
    keys = {"hidden": "7", "epochs": 4, "batch_size": 9, "weight_decay": 0.3, "trainer": trainer}
    learner = make_learner(Task((5,), 3), Training("mlp", optimizer=kind.__name__.lower(), **keys))
    rng = np.random.default_rng(0)
    x, y, start = rng.normal(size=(9, 5)).astype("f"), rng.integers(3, size=9), learner.initial(rng)
    module = learner.module_of(start)[0]
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim > 1)} for p in module.parameters()]
    optimizer = kind(groups, lr=0.05)
    for _ in range(4):
        optimizer.zero_grad()
        functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y)).backward()
        optimizer.step()
    expected = nn.utils.parameters_to_vector(module.parameters()).detach().numpy()
    for model in learner.train([Job(start, Shard(x, y), 0, 9, lr=0.05)] * 2):
        assert model == pytest.approx(expected, abs=1e-4)


def test_values_that_agree_by_chance_in_a_large_layer_are_no_history():
    first, second = np.random.default_rng(0).random((2, 100_000), np.float32)
    second[:2] = first[:2]
    assert not _share_a_history(first, second)
    second[:1000] = first[:1000]
    assert _share_a_history(first, second)
