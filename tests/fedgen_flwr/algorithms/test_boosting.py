"""Boosted trees, against a plain version on the rows themselves, and against scikit-learn."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy import special
from sklearn.datasets import load_wine, make_friedman1
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from clients.learners.trees import forest, loops
from clients.protocol import bins
from clients.protocol.data import Column, Scaling, Schema
from experiments.benchmarks.tables import pooled_risk, trials_of
from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, models, patients, run

TREES = {"model": "trees", "baselines": False, "nodes": 1}


def plain_tree(x, gradients, curvatures, edges, levels):
    """Return each row's leaf, by trying every edge, and both ways for gaps, on the rows."""

    def worth(rows):
        return gradients[rows].sum() ** 2 / (curvatures[rows].sum() + 3)

    leaves = [np.ones(len(x), bool)]
    for _ in range(levels):
        children = []
        for node in leaves:
            lefts = [
                node & np.where(np.isnan(x[:, at]), gaps_left, x[:, at] < edge)
                for at, own in enumerate(edges)
                for edge in ([*own, np.inf] if own else ())
                for gaps_left in (False, True)
            ]
            splits = [(a, node & ~a) for a in lefts if 10 <= a.sum() <= node.sum() - 10]
            best = max(splits, key=lambda pair: sum(map(worth, pair)), default=(node,))
            children += best if sum(map(worth, best)) > worth(node) + 1e-9 else [node]
        leaves = children
    return leaves


def test_stumps_equal_plain_boosting():
    table = patients().drop(columns="pain")  # with so few inputs, every level sees them all
    results = run(dataset=table, **HOSPITALS, **TREES, R=6, depth=1)
    (trial,), edges = trials_of(results), results.model().card.task.edges
    x, y = trial.x[trial.train], trial.y[trial.train]
    outputs = np.zeros(len(y))
    for number in range(6):
        lr, chances = 0.22 * 3 ** ((number + 0.5) / 6 - 0.5), special.expit(outputs)
        gradients, curvatures = chances - y, chances * (1 - chances)
        for leaf in plain_tree(x, gradients, curvatures, edges, 1):
            outputs[leaf] -= lr * gradients[leaf].sum() / (curvatures[leaf].sum() + 3)
        if number == 0:
            outputs += special.logit(y.mean()) + lr * gradients.sum() / curvatures.sum()
    found = results.estimator().decision_function(table.iloc[trial.train])
    np.testing.assert_allclose(found, outputs, atol=1e-5)


def test_a_deep_tree_is_the_plain_one_while_the_gradients_stay():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.integers(8, size=600), "b": rng.integers(8, size=600)})
    table["y"] = table["a"] * table["b"] + rng.normal(size=600)
    keys = {"classes": "none", "K": 2, "lr": 1e-12, "weight_decay": 3, "depth": 3, "R": 3}
    results = run(dataset=table, **keys, **TREES)
    (trial,), model = trials_of(results), results.model()
    x, y, task = trial.x[trial.train], trial.y[trial.train], model.card.task
    sums = np.zeros((len(y), 1))
    loops.add_trees(
        forest.as_forest(model.parameters, task, 3)[2:],
        forest.Bins(forest.features_of(task))(x),
        sums,
    )
    gradients = (y.mean() - y) / task.label_scaling.deviation[0]
    leaves = plain_tree(x, gradients, np.ones(len(y)), task.edges, 3)
    assert len(leaves) == 8
    for leaf in leaves:
        expected = -gradients[leaf].sum() / (leaf.sum() + 3)
        np.testing.assert_allclose(sums[leaf] / (1e-12 * 3 ** (1 / 3)), expected, atol=1e-5)


@pytest.mark.slow
def test_the_forest_is_the_same_for_one_client_and_for_ten_sorted_by_label(monkeypatch):
    table = patients((300, 300, 300)).sort_values("ill", kind="stable")
    table["site"] = np.repeat(list("abcdefghij"), [30, 60, 90, 120, 150] * 2)
    edges = ((40.5, 50.5, 60.5, 70.5), (3.0, 4.0, 5.0, 6.0, 7.0), (), (0.5,), (0.5,), (0.5,))
    monkeypatch.setattr(bins, "bin_edges", lambda *_: edges)
    keys = TREES | {"label_column": "ill", "held_out": 0, "R": 15}
    one = run(dataset=table.drop(columns="site"), **keys)
    assert one.runs["K"].tolist() == [1]
    for more in ({}, {"secure_sums": True}):
        ten = run(dataset=table, client_column="site", **keys, **more)
        np.testing.assert_array_equal(models(ten), models(one))


def test_it_learns_as_well_as_scikit_learn_and_finds_the_columns_that_matter():
    x, y = make_friedman1(2000, 8, noise=1, random_state=0)
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    results = run(dataset=table, classes="none", K=3, **TREES)
    pooled = pooled_risk(results, HistGradientBoostingRegressor())
    assert results.runs["population_risk"][0] < 1.15 * pooled
    assert set(results.importance()["column"][:5]) == {f"x{at}" for at in range(5)}
    assert results.importance()["importance"].sum() == pytest.approx(1)


@pytest.mark.slow
def test_more_classes_get_probabilities_and_a_report():
    results = run(dataset=load_wine(as_frame=True).frame, K=2, trials=3, report=True, **TREES)
    pooled = pooled_risk(results, HistGradientBoostingClassifier())
    assert results.runs["population_risk"].mean() < pooled + 0.04
    assert results.runs["population_auc"].min() > 0.98
    page = (results.path / "report.html").read_text("utf-8")
    assert all(words in page for words in ("boosted trees", "importance", "taken for 2"))
    assert results.rounds["round"].max() == 50


def test_a_missing_value_takes_its_own_way():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=900), "b": rng.normal(size=900)})
    table["y"] = (table["a"] > 0.5) | (gaps := rng.random(900) < 0.2)
    results = run(dataset=table.assign(a=table["a"].mask(gaps)), depth=1, R=10, K=3, **TREES)
    assert results.runs["population_risk"][0] < 0.03


def test_a_client_scores_only_the_newest_tree_and_that_changes_nothing(monkeypatch):
    scored, add_trees = [], loops.add_trees
    monkeypatch.setattr(loops, "add_trees", lambda t, *a: scored.append(len(t)) or add_trees(t, *a))
    keys = TREES | HOSPITALS | {"dataset": patients(seed=7), "R": 12}
    quick = run(**keys)
    assert max(scored) == 1
    monkeypatch.setattr(forest._Known, "take", lambda *_: None)
    np.testing.assert_array_equal(models(run(**keys)), models(quick))
    assert max(scored) == 11


def test_baselines_tuning_and_class_weights_work():
    keys = TREES | {"dataset": patients(), "R": 8, "baselines": True, **HOSPITALS}
    results = run(**keys, depth=[1, 3], tune="depth", class_weight="balanced")
    pooled = results.baselines.query("baseline == 'pooled'")["risk"]
    np.testing.assert_allclose(pooled, results.clients["risk"])
    assert results.certificates["name"].tolist() == ["holdout"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: np.exp(rng.normal(0, 3, 1000)),
        lambda rng: rng.normal(2003, 4, 1000),
        lambda rng: rng.exponential(1e4, 1000) * (rng.random(1000) < 0.4),
    ],
    ids=["skewed", "far from zero", "mostly zero"],
)
def test_no_bin_of_a_column_holds_many_different_values(draw):
    rng, schema = np.random.default_rng(0), Schema((1,), (), (Column("a"),))
    counted, new = draw(rng), draw(rng)
    scaling = Scaling((counted.mean(),), (counted.std(),))
    grid = bins.first_grid(schema, scaling)
    grid = bins.finer_grid(grid, bins.count_on_grid(counted[:, None], schema, grid))
    counts = bins.count_on_grid(counted[:, None], schema, grid)
    (edges,) = bins.bin_edges(grid, counts, schema, scaling, 5)
    assert len(edges) < bins.MOST_BINS
    assert np.bincount(np.searchsorted(edges, np.unique(new))).max() < 50


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dataset": "digits", "label_column": "", "client_column": ""}, "is for tables"),
        ({"epochs": 3}, "no meaning for model=trees"),
        ({"strategy": "fedprox"}, "no meaning for model=trees"),
        ({"R": 100_000}, "the limit is"),
        ({"model": "logistic", "depth": 3}, "would have no effect"),
    ],
)
def test_what_trees_cannot_do_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(**TREES | HOSPITALS | {"dataset": patients()} | keys)


def skewed(kind, rng, rows):
    normal = rng.normal(size=rows)
    if kind == "eight decades":
        return 10 ** rng.uniform(1, 9, rows)
    if kind == "narrow, with outliers":
        return np.where(rng.random(rows) < 0.02, 4e6, 7.4 + normal / 10)
    return np.where(rng.random(rows) < 0.3, 0, 1.7e9 + 3e4 * normal)


@pytest.mark.parametrize("kind", ["eight decades", "narrow, with outliers", "times and zeros"])
@pytest.mark.parametrize("secure", [False, True])
def test_the_bins_follow_the_quantiles_of_any_column(kind, secure):
    values = skewed(kind, np.random.default_rng(0), 9000)
    table = pd.DataFrame({"x": values, "site": np.arange(9000) % 3, "ill": np.arange(9000) % 2})
    results = run(
        dataset=table, **HOSPITALS, **TREES, R=1, secure_sums=secure, independent_rows=True
    )
    (edges,) = results.model().card.task.edges
    spread_out = values[pd.Series(values).map(pd.Series(values).value_counts()) == 1]
    assert np.bincount(np.searchsorted(edges, spread_out)).max() < 0.03 * len(spread_out)


def test_one_split_divides_categories_into_the_best_two_sets():
    rng = np.random.default_rng(0)
    codes, is_risky = rng.integers(60, size=3000), rng.random(60) < 0.5
    table = pd.DataFrame({"code": [f"dx{chr(97 + c % 26)}{chr(97 + c // 26)}" for c in codes]})
    results = run(dataset=table.assign(y=is_risky[codes]), **TREES, R=1, depth=1, lr=1)
    assert results.runs["population_risk"][0] == 0


@pytest.mark.slow
def test_many_categories_are_learned_and_exported(tmp_path):
    rng = np.random.default_rng(0)
    codes, odds = rng.integers(300, size=6000), rng.choice([-2, 2], 300)
    table = pd.DataFrame({"code": [f"dx{chr(97 + c % 26)}{chr(97 + c // 26)}" for c in codes]})
    table["x"], table["y"] = rng.normal(size=6000), rng.random(6000) < special.expit(odds[codes])
    table.loc[::50, "code"] = None
    results = run(dataset=table, **TREES)
    assert results.runs["population_risk"][0] < 0.19  # the truth has 0.13
    assert results.importance()["column"][0] == "code"

    table.loc[1::50, "code"] = "never seen"
    assert command("export", results.path, tmp_path / "model.onnx").code == 0
    inputs = {"code": table["code"].fillna("").to_numpy(object), "x": table["x"].to_numpy()}
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output_scores"], inputs)
    expected = results.estimator().decision_function(table)
    np.testing.assert_allclose(scores[:, 1] - scores[:, 0], expected, atol=1e-5)


def test_a_model_whose_classes_tie_is_scored_by_what_it_predicts():
    table = pd.DataFrame({"x": 1.0 + np.arange(24) / 7, "ill": ["no", "yes"] * 12})
    results = run(**TREES, dataset=table, label_column="ill", K=1, R=1, n=2, trials=8)
    assert set(results.runs["empirical_risk"]) == {0, 0.5}  # one row of each class makes a tie


def test_no_edge_follows_an_outlier_and_no_leaf_is_one_persons():
    schema, edges = Schema((1,), (), (Column("a"),)), []
    for outlier in (5, 7.7):
        values = np.append(np.random.default_rng(0).normal(size=60), outlier)[:, None]
        grid = bins.first_grid(schema, Scaling())
        edges += bins.bin_edges(
            grid, bins.count_on_grid(values, schema, grid), schema, Scaling(), 5
        )
    assert edges[0] == edges[1]

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"patient_id": np.arange(2400) // 12, "a": rng.normal(size=2400)})
    table["height"] = rng.normal(size=200)[table["patient_id"]]
    table["y"] = rng.normal(size=200)[table["patient_id"]]
    keys = {
        "dataset": table.drop(columns="a"),
        "independent_rows": True,
        "group_column": "patient_id",
    }
    results = run(**keys, model="trees", classes="none", R=1, held_out=0)
    people = table.assign(leaf=results.estimator().predict(table)).groupby("leaf")["patient_id"]
    assert people.ngroups > 1
    assert people.nunique().min() >= 5
