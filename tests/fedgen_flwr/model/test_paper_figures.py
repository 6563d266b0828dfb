"""Intervals against statsmodels, the fit on every row, and the tables of sites and classes."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.metrics import confusion_matrix, roc_auc_score

import fedgen_flwr
from experiments.benchmarks.tables import trials_of
from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, patients, run

TABLE = patients().dropna().assign(sick=lambda rows: (rows["ill"] == "yes").astype(int))
TABLE["patient"] = TABLE["site"] + np.random.default_rng(0).integers(60, size=len(TABLE)).astype(
    str
)
INPUTS = "marker + C(pain, Treatment('none'))"
FIT = {"client_column": "site", "held_out": 0, "weight_decay": 0}


def fitted(model, *, drop=("patient",), **keys):
    label = "ill" if model == "logistic" else "age"
    table = TABLE.drop(columns=[*drop, "sick", *["ill"] * (model == "linear")])
    return run(dataset=table, model=model, label_column=label, **FIT | keys)


def assert_equal_to(results, fit):
    table = results.coefficients().set_index("input")
    names = {"Intercept": "(intercept)", "marker": "marker", "age": "age"}
    names |= {f"C(pain, Treatment('none'))[T.{c}]": f"pain = {c}" for c in ("mild", "sévère")}
    table = table.loc[[names[name] for name in fit.params.index]]
    columns = ["coefficient", "standard_error", "coefficient_low", "coefficient_high", "p_value"]
    expected = np.column_stack([fit.params, fit.bse, fit.conf_int(), fit.pvalues])
    np.testing.assert_allclose(table[columns], expected, rtol=0, atol=1e-4)
    if "odds_ratio" in table:
        np.testing.assert_allclose(table["odds_ratio_high"], np.exp(expected[:, 3]), rtol=1e-4)


def statsmodels(model):
    if model == "logistic":
        return smf.logit(f"sick ~ age + {INPUTS}", TABLE)
    return smf.ols(f"age ~ {INPUTS}", TABLE)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("model", ["logistic", "linear"])
def test_intervals_equal_statsmodels_with_and_without_groups(model, masked):
    assert_equal_to(fitted(model, secure_sums=masked), statsmodels(model).fit())
    clusters = {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(TABLE["patient"])[0]}}
    grouped = fitted(model, drop=(), group_column="patient", secure_sums=masked)
    assert_equal_to(grouped, statsmodels(model).fit(**clusters))


def test_unequal_weights_get_the_sandwich():
    weights = 100 / TABLE.groupby("site")["age"].transform("size")
    linear = smf.wls(f"age ~ {INPUTS}", TABLE, weights=weights)
    assert_equal_to(fitted("linear", weights="uniform"), linear.fit(cov_type="HC0"))
    family = sm.families.Binomial()
    logistic = smf.glm(f"sick ~ age + {INPUTS}", TABLE, family=family, var_weights=weights)
    assert_equal_to(fitted("logistic", weights="uniform"), logistic.fit(cov_type="HC0"))


def test_a_column_that_repeats_another_gets_no_interval():
    table = TABLE.drop(columns=["sick", "patient"]).assign(months=12 * TABLE["age"])
    found = run(dataset=table, model="logistic", label_column="ill", **FIT).coefficients()
    has_interval = found.set_index("input")["p_value"].notna()
    assert has_interval[["age", "months", "marker"]].tolist() == [False, False, True]


def test_a_fit_on_every_row_says_what_it_lacks_and_can_be_used(tmp_path):
    patients().to_csv(path := tmp_path / "rows.csv", index=False)
    out = command("run", f"dataset={path}", "label-column=ill", "model=logistic", "held-out=0").out
    assert "on 420 rows of rows.csv, from 1 client." in out
    assert "no certificate and no error on new rows" in out
    assert "weight-decay=0.0001 makes them and the p-values approximate" in out
    assert "95% interval" in command("show").out
    results = fedgen_flwr.load()
    assert results.certificates.empty
    assert results.runs["population_risk"].isna().all()
    assert (results.path / "figures/coefficients.pdf").exists()
    assert "odds_ratio_low" in pd.read_csv(results.path / "coefficients.csv")
    assert "was trained on the rows of" in command("evaluate", results.path, path).err
    with pytest.raises(InputError, match="held-out=0"):
        results.means()
    with pytest.raises(InputError, match="one value"):
        run(dataset=path, label_column="ill", held_out=[0, 0.2])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_plot_leaves_out_odds_ratios_that_no_axis_can_hold():
    table = load_breast_cancer(as_frame=True).frame
    results = run(dataset=table, model="logistic", K=4, report=True)
    known = results.coefficients().iloc[:-1].dropna(subset="p_value")
    too_wide = known[["coefficient_low", "coefficient_high"]].abs().max(axis=1) > np.log(1e100)
    assert too_wide.any()
    page = (results.path / "report.html").read_text("utf-8")
    assert f"It shows {(~too_wide).sum()} of the 30 inputs" in page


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
    np.testing.assert_allclose(found["auc"], areas, atol=2e-3)
    assert results.runs["population_auc"][0] == pytest.approx(areas.mean(), abs=1e-3)
