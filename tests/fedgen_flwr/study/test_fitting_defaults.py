"""A key that nobody set is never the reason for a refusal."""

import pandas as pd
import pytest

from fedgen_flwr import InputError
from tests.support import HOSPITALS, on_grid, patients, run, site_grid

QUICK = {"features": 20, "baselines": False, "metrics": ""}


@pytest.mark.parametrize(("rows", "K", "R"), [(120, 10, 8), (30, 4, 4), (8, 1, 5)])
def test_K_and_R_fit_a_small_table(rows, K, R):
    table = patients([rows]).drop(columns="site")
    row = run(dataset=table, label_column="ill", **QUICK).runs.iloc[0]
    assert (row["K"], row["R"]) == (K, R)


def test_an_R_that_was_asked_for_is_refused_and_not_lowered():
    with pytest.raises(InputError, match="R=10"):
        run(dataset=patients([120]), label_column="ill", R=10, **QUICK)


def test_R_fits_the_smallest_client_but_rounds_on_all_rows_stay():
    keys = {"dataset": patients([200, 200, 8]), **HOSPITALS, "baselines": False}
    results = run(**keys, features=20)
    assert results.config["R"] == results.clients["train_rows"].min() == 5
    assert any(note.startswith("R is 5") for note in results.summary["notes"])
    assert run(**keys, model="logistic").config["R"] == 10


def test_R_fits_a_sites_min_rows(tmp_path):
    grid = site_grid(patients([200, 200, 110]), tmp_path)
    assert on_grid(grid, sites="north,south,west", label_column="ill", **QUICK).config["R"] == 7


def test_each_setting_of_a_sweep_gets_the_R_that_it_would_alone():
    assert list(run(n=[4, 30], K=2, features=20).runs["R"]) == [4, 10]


def test_a_site_of_one_row_is_left_out():
    results = run(dataset=patients([150, 150, 1]), **HOSPITALS, **QUICK)
    assert list(results.clients["client"]) == ["north", "south"]
    assert any("only one row" in note and "(west)" in note for note in results.summary["notes"])


@pytest.mark.parametrize("partition", ["dirichlet", "dirichlet-split", "classes", "unequal"])
@pytest.mark.parametrize("rare", [False, True])
def test_every_partition_runs_on_a_small_table(partition, rare):
    table = patients([250]).drop(columns="site")
    if rare:
        table = pd.concat([table[table["ill"] == "no"], table[table["ill"] == "yes"][:25]])
    results = run(dataset=table, label_column="ill", partition=partition, trials=3, **QUICK)
    assert len(results.runs) == 3


@pytest.mark.parametrize(
    "keys", [{"classes": "1 vs 6"}, {"K": 50}, {"n": 500}, {"K": 40, "partition": "dirichlet"}]
)
def test_n_and_K_fit_a_named_data_set(keys):
    assert run(**keys, features=20).status == "finished"
