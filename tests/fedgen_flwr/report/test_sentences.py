"""A printed sentence is about what was measured: which clients, which rows, which class."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, roc_auc_score

import fedgen_flwr
from tests.support import HOSPITALS, ROOT, command, patients, run

LOGISTIC = {"client_column": "site", "model": "logistic", "baselines": False}


def bound_in(results):
    return float(re.search(r"at most ([\d.]+)%", results.headline()["guarantee"][0])[1]) / 100


def error_on(results, table):
    return 1 - results.estimator().score(table, table["y"])


def uneven(seed, times=1):
    """One large noisy site, and four small clean ones."""
    rng, site = (
        np.random.default_rng(seed),
        np.repeat(range(5), np.array([2000] + [200] * 4) * times),
    )
    x = rng.normal(size=len(site))
    y = (x > 0) ^ (rng.random(len(x)) < np.where(site, 0.02, 0.35))
    return pd.DataFrame({"x": x, "site": site, "y": y.astype(int)})


def test_rows_count_the_same_and_the_guarantee_holds_on_new_ones():
    results = run(dataset=uneven(0), **LOGISTIC)
    assert 0.24 < error_on(results, uneven(1, 10)) < bound_in(results) < 0.31
    assert "counts by its number of training rows" in results.headline()["guarantee"][0]


@pytest.mark.parametrize("keys", [{"weights": "uniform"}, {"weights": "size", "n": 100}])
def test_it_is_said_when_every_site_counts_the_same(keys):
    results = run(dataset=uneven(0), **LOGISTIC, **keys)
    assert bound_in(results) < 0.2  # and a quarter of all new rows are wrong
    assert "every client counts the same" in results.headline()["guarantee"][0]
    assert "Every client counts the same" in results.headline()["finding"]


def turning(seed, rows):
    """Twenty sites, whose boundaries turn through half a circle."""
    x, site = np.random.default_rng(seed).normal(size=(20 * rows, 2)), np.repeat(range(20), rows)
    y = x[:, 0] * np.cos(site * np.pi / 19) + x[:, 1] * np.sin(site * np.pi / 19) > 0
    return pd.DataFrame(x, columns=["a", "b"]).assign(site=site, y=y.astype(int))


def test_the_guarantee_covers_clients_that_were_never_drawn():
    keys = LOGISTIC | {"dataset": turning(0, 300), "schedule": "epochs", "R": 2, "per_round": 1}
    results = run(**keys, metrics="balanced-error")
    truth, row = error_on(results, turning(1, 1000)), results.runs.iloc[0]
    assert "from all 20 clients" in results.headline()["guarantee"][0]
    assert "from 2 of the 20 clients" in results.headline()["description"]
    assert truth < bound_in(results) < truth + 0.05
    assert row["population_risk"] == pytest.approx(results.clients["risk"].mean())
    assert row["population_balanced_error"] == pytest.approx(row["population_risk"], abs=0.01)


def test_bounds_from_training_rows_name_only_the_clients_that_were_drawn():
    results = run(dataset=turning(0, 100), client_column="site", features=0, baselines=False,
                  schedule="epochs", R=2, per_round=1)  # fmt: skip
    about = results.certificates.set_index("name")["certifies"]
    assert about["pac-bayes-linear"].startswith("for the clients that were drawn")
    assert about["holdout"] == "population risk"


def noise(seed, rows=200):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 12)).round(3)).add_prefix("x")
    return table.assign(y=rng.integers(2, size=rows), site=rng.choice(list("ABCD"), rows))


MEMORISING = {"client_column": "site", "features": 1000, "gamma": 1.0, "baselines": False}


def test_copies_count_once_and_the_guarantee_says_so(tmp_path):
    pd.concat([noise(0)] * 5).to_csv(path := tmp_path / "copies.csv", index=False)
    results = run(dataset=path, **MEMORISING)
    assert "800 of the 1,000 rows are copies" in results.summary["warnings"][0]
    assert "new distinct rows" in results.headline()["guarantee"][0]
    assert bound_in(results) > 0.5
    np.testing.assert_array_equal(
        results.model().parameters, run(dataset=noise(0), **MEMORISING).model().parameters
    )
    trained = results.runs["train_rows"][0]
    assert command("evaluate", results.path, path, "--json").json["rows"] == 200 - trained

    stated = run(dataset=path, **MEMORISING, independent_rows=True)
    assert bound_in(stated) < 0.3
    assert "copies" not in " ".join(stated.summary["warnings"])


def visits(patients, each=8):
    rng = np.random.default_rng(0)
    table = noise(0, patients).loc[np.repeat(range(patients), each)]
    table.iloc[:, :12] += rng.normal(0, 0.1, (len(table), 12))
    return table.assign(who=[f"P{number:04}" for number in table.index])


@pytest.mark.parametrize(("name", "dropped"), [("patient_id", True), ("who", True), ("who", False)])
def test_a_repeated_identifier_makes_the_guarantee_one_for_new_patients(name, dropped):
    keys = {"dataset": visits(100).rename(columns={"who": name}), **MEMORISING}
    keys["drop_columns"] = name * dropped
    results = run(**keys)
    assert bound_in(results) > 0.5  # the labels are noise
    assert "errs on at most" in results.headline()["guarantee"][0]
    assert "of the rows of new" in results.headline()["guarantee"][0]
    assert b"P00" not in (results.path / "model.safetensors").read_bytes()
    assert bound_in(run(**keys, independent_rows=True)) < 0.5


def test_an_identifier_among_the_groups_that_were_asked_for_withholds_the_guarantee():
    table = visits(100).assign(family_id=lambda rows: rows.index // 2)
    results = run(dataset=table, **MEMORISING, group_column="who")
    assert results.certificates.empty
    assert "'family_id' may be far higher" in results.headline()["finding"]


def test_odds_ratios_are_those_of_reference_coding():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.normal(60, 10, 3000).round(2),
            "arm": rng.choice(["drug", "placebo"], 3000),
            "dose": np.where(rng.random(3000) < 0.2, np.nan, rng.normal(5, 1, 3000)),
            "stage": rng.choice(["i", "ii", "iii"], 3000),
        }
    )
    odds = (table["age"] - 60) / 20 - 0.7 * (table["arm"] == "drug") + table["dose"].isna()
    table["y"] = rng.random(3000) < special.expit(odds + (table["stage"] == "iii"))
    results = run(dataset=table, model="logistic", weight_decay=0)
    model, found = results.estimator(), results.coefficients().set_index("input")

    # The model's own log odds are linear in these columns, so a fit to them recovers its terms.
    mean_dose = results.model().card.task.scaling.mean[3]
    coded = pd.get_dummies(table[["age", "arm", "stage"]], prefix_sep=" = ", dtype=float)
    coded = coded.drop(columns=["arm = placebo", "stage = i"])
    coded["dose"], coded["dose is missing"] = table["dose"].fillna(mean_dose), table["dose"].isna()
    coded["(intercept)"] = 1
    terms = np.linalg.lstsq(coded.to_numpy(float), model.decision_function(table))[0]
    np.testing.assert_allclose(found["coefficient"][coded.columns], terms, atol=1e-4)
    pooled = LogisticRegression(C=1e9, solver="newton-cg").fit(coded.iloc[:, :-1], table["y"])
    assert found["odds_ratio"]["arm = drug"] == pytest.approx(np.exp(pooled.coef_[0, 1]), rel=0.1)
    assert found.loc["arm = placebo", ["odds_ratio", "reference"]].tolist() == [1, "placebo"]
    assert found["reference"]["stage = iii"] == "i"
    assert not results.headline()["warnings"]


@pytest.mark.parametrize(
    ("common", "rare", "positive"),
    [
        ("normal", "cancer", "cancer"),
        ("yes", "no", "yes"),
        ("Relapse", "no relapse", "Relapse"),
        ("positive", "negative", "positive"),
        ("stage 2, mild", "stage 1, severe", "stage 1, severe"),
    ],
)
@pytest.mark.slow
def test_the_positive_class_is_the_affirmative_or_the_rarer_and_can_be_turned(
    common, rare, positive
):
    table = patients().fillna({"marker": 5})
    table["ill"] = np.where((table["ill"] == "yes") & (table["age"] > 50), rare, common)
    keys = {"dataset": table, **HOSPITALS, "model": "logistic", "target_sensitivity": 0.9}
    results, is_positive = run(**keys), table["ill"] == positive
    description, model = results.headline()["description"], results.estimator()
    assert f"The positive class is {positive!r}" in description
    assert model.flag(table)[is_positive].mean() > 0.8
    assert model.flag(table)[~is_positive].mean() < 0.5
    assert get_scorer("roc_auc")(model, table, table["ill"]) > 0.8
    assert roc_auc_score(table["ill"], model.predict_proba(table)[:, 1]) > 0.8

    (advice,) = shlex.split(re.search(r"classes=.*(?=\.$)", description)[0])
    turned = run(**keys, classes=advice.partition("=")[2])
    assert turned.summary["classes"] == results.summary["classes"][::-1]
    assert turned.estimator().score(table, table["ill"]) == model.score(table, table["ill"])


def rare_class(strength):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    return pd.DataFrame({"x": x, "y": rng.random(4000) < special.expit(strength * x - 3.5)})


def test_a_model_that_ranks_a_rare_class_well_is_not_called_useless():
    results = run(dataset=rare_class(1.1), model="logistic")
    (warning,) = results.headline()["warnings"]
    assert re.search(r"ranks the rows well \(AUC 0\.[78].*target-sensitivity", warning)
    assert "no better than always guessing" in results.headline()["guarantee"][0]
    assert results.certificates["vacuous"].all()
    assert "no better" in run(dataset=rare_class(0), model="logistic").headline()["warnings"][0]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"schedule": "epochs"},
        {"held_out": "checkpoint"},
        {"model": "logistic", "solver": "exact"},
    ],
)
@pytest.mark.slow
def test_the_keys_that_a_warning_advises_are_taken(keys):
    keys = {"dataset": rare_class(0)[:600], "K": 2, "R": 3, "features": 0} | keys
    keys.pop("features" if "model" in keys else "", None)
    warning = run(**keys).headline()["warnings"][-1]
    advised = re.findall(r"([\w-]+)=([\w.,]+\w|\w)", warning)
    assert advised
    for key, value in advised:
        assert run(**keys, **{key: value}).status == "finished"


@pytest.mark.slow
def test_baselines_do_not_depend_on_a_sweep_of_the_weights():
    keys = {"dataset": uneven(0), "client_column": "site", "model": "logistic,svm", "features": 0}
    swept = run(**keys, weights="uniform,size").methods().set_index(["weights", "model"])
    for weights, near in (("uniform", 0.09), ("size", 0.26)):
        alone = run(**keys, weights=weights).methods().set_index("model")
        risks = ["alone_risk", "pooled_risk"]
        pd.testing.assert_frame_equal(swept.loc[weights][risks], alone[risks], check_like=True)
        assert alone["alone_risk"]["logistic"] == pytest.approx(near, abs=0.04)


def test_a_sweep_says_where_a_setting_is_not_what_it_would_be_alone():
    results = run(dataset=patients(), **HOSPITALS, model="logistic", strategy="fedavg,fedprox")
    assert any("add solver=sgd" in note for note in results.summary["notes"])


def test_intervals_stay_within_what_a_figure_can_be():
    results = run(dataset=patients((60, 50, 40)), **HOSPITALS, model="logistic", trials=2)
    means = results.means().iloc[0]
    assert 1 >= means["population_auc_high"] > means["population_auc"]
    assert 0 <= means["population_risk_low"] < means["population_risk"]
    printed = command("show").out
    for mean, half in re.findall(r"(?m)^(?:AUC|sensitivity) .*?([\d.]+) ± ([\d.]+)", printed):
        assert float(mean) + float(half) <= 1


def test_the_second_releases_guarantee_is_shown_with_its_weights():
    stored = fedgen_flwr.load(ROOT / "tests/fixtures/format-2/logistic")
    assert "counts the same" not in stored.headline()["guarantee"][0]
    printed = command("show", stored.path).out
    assert stored.headline()["guarantee"][0].rstrip(".") + ", when every client counts" in printed


@pytest.mark.parametrize("numbers", [[f"R{at}" for at in range(1000)], 7 * np.arange(1000) % 1000])
def test_copies_are_found_although_each_has_a_number_of_its_own(numbers):
    results = run(dataset=pd.concat([noise(0)] * 5).assign(entry=numbers), **MEMORISING)
    assert results.summary["repeats"]["copies"] == 800
    assert bound_in(results) > 0.5


def test_a_class_of_a_few_rows_gets_a_warning_and_no_interval_of_width_zero():
    table = rare_class(0)[:600].assign(y=lambda t: t.index % 200 == 0)
    results = run(dataset=table, model="logistic", trials=3)
    assert any("too few to judge" in text for text in results.headline()["warnings"])
    means = results.means().iloc[0]
    assert means["population_specificity"] == 1
    assert 0.97 < means["population_specificity_low"] < 0.995
