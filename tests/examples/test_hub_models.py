"""The examples with pretrained models. They download 90 MB and 47 MB from the hub."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

import fedgen_flwr
from tests.support import ROOT

pytestmark = pytest.mark.slow
PLAIN_PYTORCH = """
import numpy as np, torch
from examples.lora import Classifier, Task
module = Classifier(Task((32,), 2)).eval()
module.load_state_dict(torch.load("weights.pt"))
outputs = module(torch.tensor(np.load("tokens.npz")["x"])).detach()
np.save("scores.npy", outputs[:, 1] - outputs[:, 0])
"""


@pytest.fixture
def python(tmp_path):
    def call(*words):
        environment = os.environ | {"HF_HUB_OFFLINE": "0", "PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-2000:]

    return call


@pytest.mark.parametrize("name", ["lora", "new_head"])
def test_an_example_has_at_most_fifty_lines(name):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) <= 50


def test_lora_is_certified_small_and_exported(python, tmp_path):
    rng = np.random.default_rng(0)
    words = {"animal": ["dog", "cat", "horse", "sheep"], "tool": ["saw", "drill", "hammer", "axe"]}
    rows = [
        (f"I counted {number} of the {rng.choice(words[label])}s", label)
        for number, label in enumerate(rng.choice([*words], 160))
    ]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(tmp_path / "texts.csv", index=False)
    python("-m", "examples.lora", "texts.csv", "tokens.npz")
    keys = ("model=examples.lora:Classifier", "independent-init=true", "K=2", "R=4", "name=lora")
    python("-m", "fedgen_flwr", "run", "dataset=tokens.npz", *keys, "--nodes", "1")
    results = fedgen_flwr.load("lora")
    assert results.model().parameters.shape == (37_634,)
    assert sum(file.stat().st_size for file in results.path.rglob("*")) < 5e6
    assert results.certificates["value"][0] < 0.3

    python("-m", "fedgen_flwr", "export", "lora", "weights.pt")
    python("-m", "fedgen_flwr", "predict", "lora", "tokens.npz", "--output", "predicted.csv")
    python("-c", PLAIN_PYTORCH)
    scores = pd.read_csv(tmp_path / "predicted.csv")["score"]
    assert scores.to_numpy() == pytest.approx(np.load(tmp_path / "scores.npy"), abs=1e-3)


def test_a_new_head_learns_from_images_of_mixed_sizes(python, tmp_path):
    rng = np.random.default_rng(0)
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number, (top, left, height, width) in enumerate(rng.integers(60, 200, (60, 4))):
            Image.fromarray(photo[top:, left:][:height, :width]).save(folder / f"{number}.png")
    keys = ("model=examples.new_head:Classifier", "independent-init=true", "K=2", "R=3")
    python("-m", "fedgen_flwr", "run", "dataset=photos", *keys, "report=false", "--nodes", "1")
    assert fedgen_flwr.load().certificates["value"][0] < 0.4
