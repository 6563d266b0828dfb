"""What holds for every statistic and metric: split equals pooled, and masked equals plain."""

import pkgutil

import numpy as np
import pandas as pd
import pytest

from clients import node
from clients.protocol.messages import Reply
from examples.error_by_age import ErrorByAge
from fedgen_flwr import statistics
from fedgen_flwr.config.catalogue import BUILT_IN
from tests.support import HOSPITALS, SMALL, patients, run

pytestmark = pytest.mark.slow

TABLE = patients((200, 180, 160, 140)).assign(visit=lambda rows: rows.index // 2)
OF_NUMBERS, OF_HISTOGRAMS = (
    ["mae", "r2", "rmse"],
    ["auc", "average-precision", "calibration", "calibration-slope", "membership"],
)
OF_CLASSES = [name for name in BUILT_IN["metrics"] if name not in OF_NUMBERS]
MIXED = {"dataset": TABLE.drop(columns=["site", "visit"]), "label_column": "ill", "K": 3}
EXAMPLE = "examples.error_by_age:ErrorByAge"
STUDIES = {
    "classes": MIXED | {"model": "logistic", "metrics": ",".join([*OF_CLASSES, EXAMPLE])},
    "numbers": MIXED | {"label_column": "age", "model": "linear", "metrics": ",".join(OF_NUMBERS)},
    "margins": SMALL | {"personalise": "finetune", "lr": [0.1, 0.2], "tune": "lr"},
    "synthetic": {"dataset": "synthetic-regression", "model": "linear", "K": 3, "n": 30},
    "drift": {"dataset": "synthetic-regression", "model": "linear", "solver": "sgd", "drift": 1.0},
    "trees": MIXED | {"model": "trees", "R": 2},
    "network": {"model": "resnet8", "classes": "1,6", "K": 2, "n": 8, "R": 1, "batch_size": 4}
    | {"normalisation": "estimate"},
}
UNMASKED = {
    "groups": {"dataset": TABLE, **HOSPITALS, "group_column": "visit", "model": "logistic"}
    | {"unseen": 1, "min_count": 5, "metrics": f"auc,brier,{EXAMPLE}"},
    "sites": {"dataset": TABLE.drop(columns="visit"), **HOSPITALS, "model": "logistic"}
    | {"R": 2, "baselines": False},
    "split": SMALL | {"classes": "all", "partition": "dirichlet-split", "n": "auto", "R": 1},
}


@pytest.fixture
def compared(monkeypatch):
    """Have every request answered client by client too. Holds the measurements that agreed."""
    play, names = node.play_round, set()

    def twice(workspace, request):
        pooled, split, count = (
            play(workspace, request),
            Reply.empty(request),
            len(request.assignments.run),
        )
        for places in np.arange(count)[:, None]:
            part, runs = request.part(places)
            split.add(play(workspace, part), runs, places, count)
        for found, expected in zip(
            [*split.sums, split.by_client], [*pooled.sums, pooled.by_client], strict=True
        ):
            for key in (key for key in expected if "/" in key and expected[key]):
                names.add(key.partition("/")[2])
                assert found[key].keys() == expected[key].keys(), key
                for name, array in expected[key].items():
                    np.testing.assert_allclose(found[key][name], array, 1e-4, 1e-6, err_msg=key)
        return pooled

    monkeypatch.setattr(node, "play_round", twice)
    return names


def test_split_equals_pooled(compared, tmp_path):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        rows = pd.DataFrame({"x": rng.normal(size=90), "label": rng.integers(2, size=90)})
        rows.to_csv(tmp_path / f"{split}.csv", index=False)
    with_test_split = {"dataset": tmp_path, "population": "test", "K": 2, "R": 2, "features": 0}
    masked_sites = UNMASKED["sites"] | {"secure_sums": True, "R": 1, "metrics": ""}
    for keys in (*STUDIES.values(), *UNMASKED.values(), with_test_split, masked_sites):
        run(**keys, nodes=1)
    built_in = {file.name.replace("_", " ") for file in pkgutil.iter_modules(statistics.__path__)}
    metrics = {name.replace("-", "_") for name in BUILT_IN["metrics"]}
    assert compared >= {*built_in, *metrics, ErrorByAge.__name__.lower()}


@pytest.mark.parametrize("name", STUDIES)
def test_masked_equals_plain(name):
    plain, masked = (run(**STUDIES[name], secure_sums=choice).runs for choice in (False, True))
    # Masks leave no figure that pools the clients' rows with other weights.
    shared = plain.select_dtypes("number").drop(
        columns=["bytes_sent", "sensitivity", "specificity"], errors="ignore"
    )
    for column in shared:
        # A masked histogram's bins are merged until each has five people.
        is_binned = any(metric.replace("-", "_") in column for metric in OF_HISTOGRAMS)
        tolerance = {"rtol": 0.1, "atol": 0.03} if is_binned else {"rtol": 1e-4, "atol": 1e-7}
        np.testing.assert_allclose(masked[column], plain[column], **tolerance, err_msg=column)
