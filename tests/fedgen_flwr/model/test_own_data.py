"""A user's table, from the study to the model's use."""

import html
import io

import numpy as np
import pandas as pd
import pytest
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import NaturalIdPartitioner
from scipy import stats
from sklearn import metrics

from clients.data.read import sources
from clients.data.split.dealing import deal_rows
from clients.data.split.pool import Pool
from clients.protocol.data import DataSpec
from clients.protocol.run import Partition
from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, models, patients, run

KEYS = {**HOSPITALS, "features": 200, "R": 2, "lr": 0.05}


@pytest.fixture
def path(tmp_path):
    patients().to_csv(tmp_path / "patients.csv", index=False)
    return tmp_path / "patients.csv"


def test_a_file_a_dataframe_and_a_federated_dataset_give_the_same_model(path):
    expected, table = models(run(dataset=path, **KEYS)), patients()
    unnamed = {key: value for key, value in KEYS.items() if key not in HOSPITALS}
    federated = FederatedDataset(
        dataset="csv",
        data_files=str(path),
        partitioners={"train": NaturalIdPartitioner("site")},
        shuffle=False,
        keep_default_na=False,
        na_values=[""],
    )
    for results in (
        run(dataset=table, **KEYS),
        run(dataset=(table[["age", "marker", "pain"]], table["ill"], table["site"]), **unnamed),
        run(dataset=federated, label_column="ill", **unnamed),
    ):
        np.testing.assert_array_equal(models(results), expected)


def test_arrays_train_and_the_estimator_takes_arrays_and_returns_the_labels_type():
    x = np.random.default_rng(0).normal(100, 30, size=(600, 11))
    y = np.where(x[:, 10] > 100, 7, -1)
    estimator = run(dataset=(x, y), features=0, K=3).estimator()
    assert metrics.get_scorer("accuracy")(estimator, x, y) == estimator.score(x, y) > 0.85
    assert metrics.get_scorer("roc_auc")(estimator, x, y) > 0.97
    assert (
        run(dataset=(x, 3 * x[:, 0] - 40), model="linear").estimator().score(x, 3 * x[:, 0] - 40)
        > 0.9999
    )


def test_scaling_comes_from_reserved_rows_that_no_risk_counts(path):
    results, table = run(dataset=path, **KEYS), patients()
    pool = Pool(sources.load(DataSpec(str(path), **HOSPITALS)), "all")
    reserved = table.iloc[np.concatenate(list(pool.reserved.values()))][["age", "marker"]]
    scaling = results.model().card.task.scaling
    np.testing.assert_allclose(
        [scaling.mean[:2], scaling.deviation[:2]],
        [reserved.mean(), reserved.std(ddof=0)],
        rtol=1e-5,
    )
    assert (
        results.runs[["train_rows", "held_out_rows"]].iloc[0].sum()
        == len(table) - len(reserved)
        == 378
    )

    # The saved model, through the estimator, gives each site's reported figures on its own rows.
    rows_of, estimator = deal_rows(pool, Partition(partition="natural"), 0), results.estimator()
    for site in results.clients.itertuples():
        held = table.iloc[rows_of(site.client, site.train_rows).held]
        assert not set(held.index) & set(reserved.index)
        predicted = estimator.predict(held)
        assert site.risk == pytest.approx((predicted != held["ill"]).mean())
        assert site.sensitivity == pytest.approx(
            metrics.recall_score(held["ill"], predicted, pos_label="yes")
        )
        assert site.specificity == pytest.approx(
            metrics.recall_score(held["ill"], predicted, pos_label="no")
        )
        assert site.guess_risk == pytest.approx(
            1 - table.query("site == @site.client")["ill"].value_counts(normalize=True).max()
        )


def test_alone_and_pooled_are_what_they_say():
    x = np.random.default_rng(0).normal(size=(900, 1))
    sites = np.repeat(["a", "b", "c"], [500, 200, 200])
    slopes = np.where(sites == "a", 1.0, -1.0)
    results = run(dataset=(x, slopes * x[:, 0], sites), model="linear", R=2, weights="uniform")
    risks = results.baselines.pivot_table("risk", "client", "baseline")
    assert (risks["alone"] < 1e-9).all()
    # The federation weighs sites alike and sides with the two; pooling sides with the large one.
    federated = results.clients.set_index("client")["risk"]
    assert risks["pooled"]["a"] < 1.2 < federated["a"]
    assert risks["pooled"]["b"] > federated["b"]


@pytest.mark.slow
def test_each_site_is_left_out_in_turn_and_that_is_no_guarantee(path):
    outcome = command(
        "run",
        f"dataset={path}",
        "label-column=ill",
        "client-column=site",
        "unseen=each",
        "R=1,2",
        "trials=2",
        "features=100",
    )
    assert "no guarantee" in outcome.out
    clients = command("show", "--json").json["headline"]["clients"]
    assert [client["client"] for client in clients] == ["north", "south", "west"]
    assert all(0 < client["as_unseen"] < 0.5 for client in clients)
    assert "new-client-mean, new-client-quantile, because" in command("show", "--certificates").out


def test_advice_covers_passes_and_the_named_model_is_at_the_advised_setting(path):
    results = run(
        dataset=path,
        **KEYS | {"R": 1, "lr": 0.003, "epochs": 1},
        passes=[1, 60],
        trials=6,
        baselines=False,
    )
    (advice,) = results.advise()
    assert advice.choice == results.headline()["model"]["setting"] == {"passes": 60}
    assert results.summary["intervals"] == "corrected"


def test_evaluate_and_predict_apply_the_saved_model_to_a_new_site(path, tmp_path):
    results, new = (
        run(dataset=path, **KEYS, name="study"),
        patients((90,), seed=5).drop(columns="site"),
    )
    new.loc[3, "pain"] = "unheard-of"
    new.iloc[:, ::-1].to_csv(file := tmp_path / "new.csv", sep=";", decimal=",", index=False)
    expected = results.estimator().predict(new)
    found = command("evaluate", "study", file, "--json").json
    test = stats.binomtest(int((expected != new["ill"]).sum()), 90)
    assert (found["low"], found["high"]) == pytest.approx(tuple(test.proportion_ci()))
    wider = stats.binomtest(
        round(found["risk"] * found["rows_needed"]), found["rows_needed"]
    ).proportion_ci()
    assert wider.high - wider.low == pytest.approx((found["high"] - found["low"]) / 2, rel=0.02)
    assert "unheard-of" in found["notes"][0]
    assert "They are left out" in command("evaluate", "study", path).out

    new.drop(columns="ill").to_csv(file, index=False)
    predicted = pd.read_csv(io.StringIO(command("predict", "study", file).out))
    assert (predicted["prediction"].tolist(), predicted["row"][0]) == (expected.tolist(), 2)
    new.drop(columns="age").to_csv(file, index=False)
    assert "no column 'age'" in command("predict", "study", file).err


def test_users_text_stays_text(tmp_path):
    names = {"north": "<script>alert(1)</script>", "south": "=SUM(A1)", "west": "[red]$x_{$\x1b[2J"}
    patients().replace({"site": names}).to_csv(path := tmp_path / "rows.csv", index=False)
    outcome = command(
        "run",
        f"dataset={path}",
        "label-column=ill",
        "client-column=site",
        "features=0",
        f"output-dir={tmp_path}",
        "name=r",
    )
    assert "[red]$x_{$\\x1b[2J" in outcome.out
    assert "\x1b" not in outcome.out
    page = (tmp_path / "r/report.html").read_text("utf-8")
    assert "<script>" not in page
    assert html.escape(names["north"]) in page
    assert "'=SUM(A1)" in set(pd.read_csv(tmp_path / "r/clients.csv")["client"])


def test_the_estimator_never_guesses_the_order_of_columns_and_reads_labels_as_the_study_did():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 12))).add_prefix("x")
    y = np.digitize(x["x10"], [0, 1])
    estimator = run(dataset=(x, y), classes="0 vs 1,2", features=0, K=2).estimator()
    assert estimator.score(x, y.astype(float)) == estimator.score(x, y) > 0.85
    with pytest.raises(InputError, match="Give a DataFrame"):
        estimator.predict(x.to_numpy())


def test_a_rows_prediction_does_not_depend_on_the_rows_beside_it(path):
    estimator, table = run(dataset=path, **KEYS).estimator(), patients()
    none = (table["pain"] == "none").to_numpy()
    np.testing.assert_allclose(
        estimator.decision_function(table[none]), estimator.decision_function(table)[none]
    )


def test_a_model_of_flat_arrays_evaluates_such_arrays(tmp_path):
    x = np.random.default_rng(0).normal(size=(300, 3))
    np.savez(file := tmp_path / "rows.npz", x=x, y=x[:, 0] > 0)
    assert (
        command("evaluate", run(dataset=file, features=0, K=2).path, file, "--json").json["risk"]
        < 0.1
    )
