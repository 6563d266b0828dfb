"""`model=effects` against statsmodels, on the complete rows with a dummy for each site."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats

import fedgen_flwr
from fedgen_flwr import InputError
from tests.fedgen_flwr.study.test_resume import interrupt_after
from tests.support import command, run

SITES = {"label_column": "y", "client_column": "site", "model": "effects"}
COLUMNS = ["coefficient", "standard_error", "coefficient_low", "coefficient_high", "p_value"]
TERMS = {"age": "age", "severity": "severity", "treated[T.yes]": "treated = yes"}
FORMULA = "y ~ age + severity + treated"


def patients(seed=0, sizes=(400, 250, 100, 50), number=False):
    """Sicker sites treat more, the treatment halves the odds, and the severity has gaps."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(sizes)), sizes)
    level, severity = np.linspace(-1.5, 1.5, len(sizes))[site], rng.normal(size=len(site))
    treated = rng.random(len(site)) < special.expit(level + severity)
    age = rng.normal(60, 10, len(site)).round(1)
    log_odds = level + severity + np.log(0.5) * treated + (age - 60) / 30
    y = 10 * log_odds + rng.normal(0, 9, len(site))
    return pd.DataFrame(
        {
            "site": [f"site {at}" for at in site],
            "age": age,
            "severity": np.where(rng.random(len(site)) < 0.2, np.nan, severity.round(3)),
            "treated": np.where(treated, "yes", "no"),
            "y": y.round(2) if number else (rng.random(len(site)) < special.expit(log_odds)) * 1,
        }
    )


def reference(table, formula=f"{FORMULA} + site", **options):
    if table["y"].dtype.kind == "f":
        return smf.ols(formula, table.dropna()).fit(**options)
    return smf.logit(formula, table.dropna()).fit(disp=False, maxiter=200, **options)


def assert_equal_to(results, fit, terms=TERMS, degrees=0):
    found = results.coefficients().set_index("input").loc[[*terms.values()], COLUMNS]
    expected = pd.concat([fit.params, fit.bse, fit.conf_int(), fit.pvalues], axis=1)
    if degrees:  # GEE has only normal intervals
        expected.iloc[:, 2:4] = np.transpose(stats.t.interval(0.95, degrees, fit.params, fit.bse))
        expected.iloc[:, 4] = 2 * stats.t.sf(abs(fit.tvalues), degrees)
    np.testing.assert_allclose(found, expected.loc[[*terms]], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("number", [False, True])
def test_effects_equal_statsmodels_with_and_without_groups(number, masked):
    table = patients(number=number)
    keys = SITES | {"secure_sums": masked, "classes": "none" if number else "auto"}
    assert_equal_to(run(dataset=table, **keys), reference(table))

    table["patient"] = table["site"] + np.random.default_rng(0).integers(30, size=800).astype(str)
    family = sm.families.Gaussian() if number else sm.families.Binomial()
    model = smf.gee(f"{FORMULA} + site", "patient", table.dropna(), family=family)
    fit = model.fit(cov_type="bias_reduced")
    degrees = table.dropna()["patient"].nunique() - 1
    assert_equal_to(run(dataset=table, group_column="patient", **keys), fit, degrees=degrees)


def test_an_input_that_only_one_patient_has_gets_no_estimate():
    table = patients(number=True).assign(patient=lambda rows: rows.index // 10)
    table["drug"] = (table["patient"] == 3).astype(int)
    results = run(dataset=table, group_column="patient", classes="none", **SITES)
    assert results.coefficients().query("coefficient.isna()")["input"].tolist() == ["drug"]
    assert "a single value of group-column" in results.headline()["warnings"][-1]


@pytest.mark.parametrize("keys", [{}, {"K": 4}, {"K": 3, "partition": "unequal"}], ids=str)
def test_made_up_clients_share_one_intercept(keys):
    table = patients().drop(columns="site")
    results = run(dataset=table, label_column="y", model="effects", **keys)
    assert_equal_to(results, reference(table, FORMULA))


def test_a_year_beside_its_square_has_an_estimate():
    table, rng = patients(), np.random.default_rng(1)
    year = rng.integers(2010, 2021, len(table))
    table = table.assign(year=year, year2=year**2, centred=(year - 2015) ** 2)
    fit = reference(table, f"{FORMULA} + year + centred + site")
    results = run(dataset=table.drop(columns="centred"), **SITES)
    assert_equal_to(results, fit, TERMS | {"centred": "year2"})


def test_a_rare_input_with_a_large_effect_on_a_rare_outcome_is_reached():
    table = patients(sizes=(4000, 3000)).assign(gene=0)
    table["y"] *= np.random.default_rng(1).random(7000) < 0.02
    table.loc[:7, ["gene", "severity"]] = 1, 0
    table.loc[:7, "y"] = [0, 1, 1, 1] * 2
    fit = reference(table, f"{FORMULA} + gene + site", start_params=[-4] + [0] * 4 + [7])
    assert fit.params["gene"] > 6
    assert_equal_to(run(dataset=table, **SITES), fit, TERMS | {"gene": "gene"})


@pytest.mark.parametrize("masked", [False, True])
def test_an_input_with_no_estimate_is_blank_with_its_reason_and_spoils_no_other(masked):
    table = patients()
    is_carrier = (table.index % 20 == 0) & (table["y"] == 1)
    weight = np.random.default_rng(1).normal(70, 9, len(table)).round(1)
    more = {"gene": np.where(is_carrier, "yes", "no"), "kg": weight, "pounds": weight * 2.5}
    table = table.assign(**more, beds=table["site"].str[-1].astype(int) * 17.3)
    results = run(dataset=table, secure_sums=masked, **SITES)
    blank = results.coefficients().query("coefficient.isna()")["input"]
    assert sorted(blank) == ["beds", "gene = yes", "kg", "pounds"]
    said = " ".join(results.headline()["warnings"])
    for words in ("beds: it does not vary", "kg, pounds: each follows", "gene = yes: it separates"):
        assert words in said
    assert_equal_to(results, reference(table[~is_carrier], f"{FORMULA} + kg + site"))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_classes_that_a_number_separates_entirely_give_no_estimate():
    table = patients()
    results = run(dataset=table.assign(y=(table["age"] > 61) * 1), report=True, **SITES)
    assert results.coefficients()["p_value"].isna().all()
    assert results.headline()["finding"].startswith("No odds ratio can be estimated")


def test_a_site_with_one_class_and_rare_categories_are_handled_as_with_dummies():
    table = patients()
    table.loc[table["site"] == "site 3", "y"] = 0
    table.loc[[0, 1, 2, 3], ["treated", "severity"]] = "zinc", 0.1
    table.loc[[0, 1, 2, 3], "y"] = [0, 1, 0, 1]
    results = run(dataset=table, **SITES)
    assert_equal_to(results, reference(table.query("site != 'site 3'")))
    assert "zinc" not in results.coefficients().to_string()
    assert "1 of the 4 sites have no row in the fit." in results.headline()["warnings"]
    assert "each of 3 sites" in results.headline()["description"]


def test_the_report_has_the_table_the_plot_and_the_rows_left_out(tmp_path):
    (table := patients()).to_csv(path := tmp_path / "rows.csv", index=False)
    out = command("run", f"dataset={path}", "label-column=y", "client-column=site", "model=effects")
    gaps, results = table["severity"].isna().sum(), fedgen_flwr.load()
    page = (results.path / "report.html").read_text("utf-8")
    age = np.exp(10 * reference(table).params["age"])
    for text in (out.out, page, command("show").out):
        assert f"{gaps} of the 800 rows are left out for a gap in severity" in text
        assert f"age, per 10 (odds ratio {age:.2f};" in text
        assert "is an input too" not in text
    assert (results.path / "figures/coefficients.pdf").exists()
    stored = pd.read_csv(results.path / "coefficients.csv")
    np.testing.assert_allclose(stored["odds_ratio_low"], results.coefficients()["odds_ratio_low"])
    pd.testing.assert_frame_equal(
        run(results.path / "config.toml").coefficients(), results.coefficients()
    )
    for words in (("predict", results.path, path), ("evaluate", results.path, path)):
        assert "makes no predictions" in command(*words).err


def test_a_study_without_sites_repeats_from_its_configuration():
    first = run(dataset=patients().drop(columns="site"), label_column="y", model="effects")
    again = run(first.path / "config.toml")
    pd.testing.assert_frame_equal(again.coefficients(), first.coefficients())


def test_the_cell_rule_changes_no_row_and_names_a_column_with_a_small_cell():
    table = patients()
    table.loc[table["site"] == "site 3", "severity"] = [np.nan, *np.linspace(-1, 1, 49)]
    assert_equal_to(run(dataset=table, min_count=3, secure_sums=True, **SITES), reference(table))
    table.loc[table["site"] == "site 3", "treated"] = ["yes"] * 48 + ["no"] * 2
    assert_equal_to(run(dataset=table, min_count=3, secure_sums=True, **SITES), reference(table))
    table["treated"] = table["treated"].where(table["site"] == "site 3", "yes")
    with pytest.raises(InputError, match="own sums: treated = yes"):
        run(dataset=table, min_count=3, secure_sums=True, **SITES)
    table.loc[table.dropna().index[0], "treated"] = "no"
    with pytest.raises(InputError, match="away: treated"):
        run(dataset=table, min_count=4, secure_sums=True, **SITES)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"held_out": 0.3}, "Leave out held-out"),
        ({"weights": "uniform"}, "Leave out held-out, n, weights"),
        ({"n": 20}, "Leave out held-out, n|held-out=0"),
        ({"K": 2}, "Leave K out"),
        ({"R": 5}, "R=auto"),
        ({"trials": 3}, "Leave out trials"),
        ({"epsilon": 1}, "epsilon does not go with"),
        ({"weight_decay": 0.1}, "Leave it out"),
        ({"metrics": "auc"}, "Leave metrics out"),
        ({"model": "logistic,effects"}, "one value"),
        ({"label_column": "site", "client_column": ""}, "two classes or a number"),
        ({"label_column": "age"}, "classes=none"),
    ],
    ids=str,
)
def test_keys_that_would_change_the_estimates_are_refused(keys, remedy):
    with pytest.raises(InputError, match=remedy):
        run(dataset=patients(), **SITES | keys)


def test_tiny_sites_are_refused_for_odds_ratios_and_exact_for_a_number():
    with pytest.raises(InputError, match="fewer than 20"):
        run(dataset=patients(sizes=[12] * 30), **SITES)
    table = patients(sizes=[12] * 30, number=True)
    assert_equal_to(run(dataset=table, classes="none", **SITES), reference(table))


def test_an_interrupted_fit_resumes_to_the_same_estimates(monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_after(patch, 8)
        with pytest.raises(KeyboardInterrupt):
            run(dataset=patients(), **SITES, name="cut", nodes=1)
    expected = run(dataset=patients(), **SITES).coefficients()
    pd.testing.assert_frame_equal(fedgen_flwr.resume("cut").coefficients(), expected)
