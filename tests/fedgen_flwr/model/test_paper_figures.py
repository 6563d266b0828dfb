"""A prediction model's weights, the fit on every row, and the tables of sites and classes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits
from sklearn.metrics import confusion_matrix, roc_auc_score

import fedgen_flwr
from experiments.benchmarks.tables import trials_of
from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, patients, run


def test_a_fit_on_every_row_says_what_it_lacks_and_can_be_used(tmp_path):
    patients().to_csv(path := tmp_path / "rows.csv", index=False)
    out = command("run", f"dataset={path}", "label-column=ill", "model=logistic", "held-out=0").out
    assert "on 420 rows of rows.csv, from 1 client." in out
    assert "no certificate and no error on new rows" in out
    assert "Weights are not effects" in command("show").out
    results = fedgen_flwr.load()
    assert results.certificates.empty
    assert results.runs["population_risk"].isna().all()
    assert not (results.path / "figures/coefficients.pdf").exists()
    weights = pd.read_csv(results.path / "coefficients.csv")
    assert list(weights) == ["input", "coefficient", "odds_ratio", "reference"]
    assert "was trained on the rows of" in command("evaluate", results.path, path).err
    with pytest.raises(InputError, match="held-out=0"):
        results.means()
    with pytest.raises(InputError, match="one value"):
        run(dataset=path, label_column="ill", held_out=[0, 0.2])


@pytest.mark.slow
def test_the_table_of_sites_equals_pandas_but_for_small_cells():
    table = patients()
    table.loc[table.query("site == 'west' and pain == 'mild'").index[2:], "pain"] = "none"
    results = run(dataset=table, model="logistic", report=True, **HOSPITALS)
    found = results.sites.set_index(["variable", "client"])
    by_site = table.groupby("site")
    np.testing.assert_array_equal(found.loc["rows", "value"], by_site.size())
    np.testing.assert_allclose(found.loc["marker", "value"], by_site["marker"].mean(), 1e-6)
    np.testing.assert_allclose(found.loc["marker", "deviation"], by_site["marker"].std(), 1e-6)
    shares = pd.crosstab(table["site"], table["pain"], normalize="index")
    shares.loc["west", ["mild", "none"]] = np.nan  # two rows, and the largest cell
    for category in shares:
        np.testing.assert_allclose(found.loc[f"pain = {category}", "value"], shares[category])
    ill = (table["ill"] == "yes").groupby(table["site"]).mean()
    np.testing.assert_allclose(found.loc["outcome = yes", "value"], ill)
    assert f"<td>{ill['north']:.1%}</td>" in (results.path / "report.html").read_text("utf-8")
    assert run(dataset=table, secure_sums=True, features=20, **HOSPITALS).sites.empty


def test_each_classs_figures_equal_scikit_learns():
    table = load_digits(as_frame=True).frame.query("target < 4").iloc[:, [20, 21, 28, 36, -1]]
    results = run(
        dataset=table.reset_index(drop=True), model="logistic", K=2, independent_rows=True
    )
    (trial,), estimator = trials_of(results), results.estimator()
    rows, found = table.iloc[trial.held], results.by_class()
    confusion = confusion_matrix(rows["target"], estimator.predict(rows), normalize="true")
    np.testing.assert_allclose(found.filter(like="taken for"), confusion, atol=1e-6)
    np.testing.assert_allclose(found["sensitivity"], confusion.diagonal(), atol=1e-6)
    areas = roc_auc_score(
        rows["target"], estimator.predict_proba(rows), multi_class="ovr", average=None
    )
    np.testing.assert_allclose(found["auc"], areas, atol=0.01)  # from bins of five rows
    assert results.runs["population_auc"][0] == pytest.approx(areas.mean(), abs=1e-3)
