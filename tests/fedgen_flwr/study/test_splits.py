"""Partitions that divide all rows at once."""

import numpy as np
import pytest
from flwr_datasets.partitioner import IidPartitioner, PathologicalPartitioner
from sklearn.datasets import load_digits

import fedgen_flwr
from fedgen_flwr import InputError
from tests.support import run

KEYS = {"model": "logistic", "schedule": "epochs", "R": 2}
EACH_CLASS = np.bincount(load_digits().target)


def counts(**keys):
    return np.array(run(**KEYS | keys).summary["class_counts"])


def test_a_dirichlet_split_divides_each_class_and_more_unevenly_at_a_small_alpha():
    uneven, even = (counts(partition="dirichlet-split", alpha=alpha) for alpha in (0.1, 1000))
    assert list(uneven.sum(axis=0)) == list(even.sum(axis=0)) == list(EACH_CLASS)
    assert (uneven.max(axis=0) / EACH_CLASS).mean() > 0.5
    assert (even.max(axis=0) / EACH_CLASS).mean() < 0.13


def test_sorted_shards_give_a_client_few_classes():
    table = counts(partition="classes", K=20)
    assert len(set(table.sum(axis=1))) == 1
    assert np.median((table > 0).sum(axis=1)) <= 3


def test_clients_of_unequal_sizes_count_by_size():
    results = run(**KEYS, partition="unequal")
    clients = results.clients
    assert clients["train_rows"].max() > 3 * clients["train_rows"].min()
    assert (clients["train_rows"] + clients["held_out_rows"]).sum() == EACH_CLASS.sum()
    weighted = np.average(clients["risk"], weights=clients["train_rows"])
    assert results.runs["population_risk"][0] == pytest.approx(weighted)


def test_any_partitioner_serves_and_its_study_can_go_on():
    partitioner = PathologicalPartitioner(8, "label", 3, class_assignment_mode="deterministic")
    assert list((counts(partition=partitioner) > 0).sum(axis=1)) == [3] * 8
    assert len(fedgen_flwr.resume(trials=2, progress=False).runs) == 2
    assert run(**KEYS, partition=IidPartitioner(6), unseen=2).config["K"] == 4


def test_a_split_gets_no_bound_for_a_new_client_and_no_predicted_slope():
    results = run(**KEYS, partition="dirichlet-split", unseen=4, K=[5, 10], trials=2)
    assert set(results.certificates["name"]) == {"holdout"}
    assert results.withheld["reason"].str.contains("not drawn independently").any()
    assert results.slopes()["predicted"].isna().all()


def test_all_training_rows_can_be_used_when_the_test_split_is_the_population(tmp_path):
    table, path = load_digits(as_frame=True).frame, tmp_path / "split"
    path.mkdir()
    table[:1500].to_parquet(path / "train.parquet")
    table[1500:].to_parquet(path / "test.parquet")
    for partition in ("iid", "classes"):
        results = run(**KEYS, dataset=path, partition=partition, population="test")
        assert 1340 <= results.runs["train_rows"][0] <= 1350  # a tenth scales the columns


def test_a_split_that_leaves_too_few_rows_is_refused():
    with pytest.raises(InputError, match="Lower K"):
        run(**KEYS, partition="dirichlet-split", K=500)


@pytest.mark.parametrize(
    ("keys", "trained", "held"),
    [
        ({"n": 30}, 120, 200),
        ({"n": 0}, 1596, 200),
        ({"n": 30, "lr": [0.1, 1], "tune": "lr"}, 120, 200),
        ({"n": 30, "partition": "dirichlet", "held_out": 40}, 120, 40),
        ({"n": 400, "held_out": 5000}, 1600, 196),
    ],
)
def test_a_whole_number_is_the_most_rows_that_are_held_out(keys, trained, held):
    row = run(**{"K": 4, "R": 2, "features": 0, "held_out": 203} | keys).runs.iloc[0]
    assert (row["train_rows"], row["held_out_rows"]) == (trained, held)


def test_a_costly_network_holds_out_fewer_rows_and_trains_as_before(monkeypatch):
    monkeypatch.setattr("fedgen_flwr.config.held_out._MOST_COSTLY_ROWS", 50)
    keys = {"K": 2, "n": 8, "R": 1, "epochs": 1, "nodes": 1}
    assert list(run(**keys, model="mlp,cnn").runs["held_out_rows"]) == [1780, 50]
    capped, whole = run(**keys, model="cnn"), run(**keys, model="cnn", held_out=10**6)
    assert whole.runs["held_out_rows"][0] == 1780
    assert (capped.model().parameters == whole.model().parameters).all()
