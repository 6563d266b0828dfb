import numpy as np
import pytest

from experiments import claims
from fedgen_flwr.analysis.intervals import Estimate
from fedgen_flwr.config.recipes import built_in_recipes, read_recipe
from tests.support import command, patients


def images(folder, side):
    """A stand-in for every image set: a folder in the hub's layout, with writers."""
    import datasets
    from PIL import Image

    rng = np.random.default_rng(0)
    folder.mkdir()
    for split, rows in (("train", 240), ("test", 20)):
        pictures = [
            Image.fromarray(rng.integers(0, 256, (side, side), np.uint8)) for _ in range(rows)
        ]
        columns = {
            "image": pictures,
            "label": rng.integers(2, size=rows),
            "writer_id": np.arange(rows) % 6,
        }
        datasets.Dataset.from_dict(columns).to_parquet(folder / f"{split}.parquet")
    return folder


@pytest.mark.parametrize("name", built_in_recipes())
@pytest.mark.slow
def test_every_recipe_runs_at_a_small_size(name, tmp_path):
    recipe = read_recipe(name)
    given, first = recipe.keys.given, recipe.keys.first
    small = {"K": 2, "n": 12, "R": "1,2", "trials": 1, "report": "false"}
    small |= {
        key: 2 for key in ("repeats", "passes", "steps", "per-round", "unseen") if key in given
    }
    if first.noisy_clients:
        small["noisy-clients"] = 0.5
    if first.client_column:
        table = patients().rename(columns={"ill": "disease"})
        table.to_csv(path := tmp_path / "patients.csv", index=False)
        small["n"] = 0 if "held-out" in given else small["n"]
        small |= {"dataset": path, "drop-columns": "age", "categorical-columns": "pain"}
    elif first.model != "linear":
        folder = images(tmp_path / "images", 28 if "lenet" in first.model else 8)
        small |= {"dataset": folder, "partition": "natural" if "unseen" in given else "iid"}
    text = built_in_recipes()[name].read_text()
    if recipe.first_model:
        text = text[: text.index("[first-model]")] + "[first-model]\nR = 1\n"
    (path := tmp_path / "recipe.toml").write_text(text)
    outcome = command("run", path, *(f"{key}={value}" for key, value in small.items()), "--json")
    assert outcome.json["status"] == "finished", outcome.err
    assert len(command("list", "--json").json) == 1 + bool(recipe.first_model)
    assert {"name": name, "title": recipe.title} in command("recipes", "--json").json


@pytest.mark.parametrize(
    ("low", "high", "rises", "is_small"),
    [
        (0.1, 0.3, claims.HOLDS, claims.HOLDS),
        (-0.1, 0.9, claims.UNDECIDED, claims.UNDECIDED),
        (-0.9, -0.6, claims.FAILS, claims.FAILS),
        (0, 0, claims.FAILS, claims.HOLDS),
    ],
)
def test_verdicts_follow_the_interval(low, high, rises, is_small):
    effect = Estimate((low + high) / 2, low, high, 10)
    assert claims.directed("", effect, 1).verdict == rises
    assert claims.near("", effect, 0, 0.5).verdict == is_small


def test_the_svm_benchmark_compares_like_with_like():
    figures = command("bench", "svm", "dataset=digits", "repeats=1", "--json").json
    assert min(value for name, value in figures.items() if "correlation" in name) > 0.99
