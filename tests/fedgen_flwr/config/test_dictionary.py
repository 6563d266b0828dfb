"""The key `dictionary`, and the command that drafts one."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import fedgen_flwr
from fedgen_flwr import InputError
from tests.support import DECLARED, HOSPITALS, command, dictionary_of, patients, run

TEXT = Path(DECLARED["dictionary"]).read_text("utf-8")


def edited(tmp_path, old, new):
    assert old in TEXT
    (path := tmp_path / "d.toml").write_text(TEXT.replace(old, new), "utf-8")
    return {"dictionary": str(path)}


def test_every_row_trains_and_nothing_about_the_columns_follows_from_the_rows():
    table = patients().assign(unlisted=1.5)
    results = run(dataset=table, **HOSPITALS, **DECLARED, model="logistic")
    card = results.model().card
    assert results.runs[["train_rows", "held_out_rows"]].sum(axis=1)[0] == len(table)
    assert card.schema.input_names == [
        "age", "marker", "marker is missing", "pain = none", "pain = mild", "pain = sévère",
    ]  # fmt: skip
    assert (card.task.scaling.mean[:2], card.task.scaling.deviation[:2]) == ((55, 5), (12.5, 2))
    assert results.estimator().score(table, table["ill"]) > 0.8


def test_a_fit_is_scikit_learns_with_the_declared_codes_and_reference(tmp_path):
    table = patients().fillna({"marker": -1})
    old = 'missing = [""]\n\n[pain]\ncategories = ["none", "mild", "sévère"]'
    keys = edited(tmp_path, old, 'missing = [-1]\n[pain]\ncategories = ["Sévère", "mild", "none"]')
    results = run(dataset=table, label_column="age", model="linear", held_out=0, **keys)
    gap = table["marker"] == -1
    x = np.column_stack([table["marker"].mask(gap, 5), gap, table["ill"] == "yes"])
    x = np.column_stack([x, table["pain"] == "mild", table["pain"] == "none"])
    names = ["marker", "marker is missing", "ill = yes", "pain = mild", "pain = none"]
    found = results.coefficients().set_index("input")["coefficient"][names]
    np.testing.assert_allclose(found, LinearRegression().fit(x, table["age"]).coef_, atol=1e-4)


def test_the_labels_last_category_is_the_positive_class_as_it_is_spelt_there(tmp_path):
    keys = edited(tmp_path, '["no", "yes"]', '["Yes", "No"]')
    assert run(dataset=patients(), **HOSPITALS, **keys, R=1).summary["classes"] == ["Yes", "No"]


def test_trees_still_reserve_rows_for_their_bins():
    results = run(dataset=patients(), **HOSPITALS, **DECLARED, model="trees", R=10)
    assert results.runs[["train_rows", "held_out_rows"]].sum(axis=1)[0] == 420 - 42
    assert results.runs["population_auc"][0] > 0.8


def test_a_resume_notices_an_edit(tmp_path):
    results = run(dataset=patients(), **HOSPITALS, **edited(tmp_path, "30", "30"), R=1)
    edited(tmp_path, "30", "20")
    with pytest.raises(InputError, match="have changed"):
        fedgen_flwr.resume(results, trials=2, progress=False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[30, 80]", "[80, 30]", r"\[age\]: usual must be two numbers"),
        ("[30, 80]", '["30", "80"]', "usual must be two numbers"),
        ("usual = [30", "usuall = [30", "Did you mean 'usual'"),
        ("usual = [30, 80]", "", "either usual"),
        ("[age]", "[ages]", "dictionary: there is no column 'ages'"),
        ("[age]", "[Marker]", "there twice"),
        ("[age]", "[a.ge]", "needs quotes"),
        ("= true", '= "yes"', "only public = true or false"),
        ('"mild"', '"NONE"', "list each one once"),
        ('"mild"', "“mild”", "straight quotes"),
        ('[""]', "0", "missing must be a list"),
        ('["no", "yes"]', '["no", "ja"]', "label yes, which the dictionary does not list"),
        ('categories = ["no", "yes"]', "usual = [0, 1]", r"no categories under \[ill\]"),
        ('categories = ["none", "mild", "sévère"]', "usual = [0, 1]", "not a usable number"),
    ],
)
def test_a_slip_is_refused_with_its_cause(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        run(dataset=patients(), **HOSPITALS, **edited(tmp_path, old, new))


def test_a_draft_has_round_ranges_and_names_nobody():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"patient_id": np.arange(600) // 6, "year": 2010 + np.arange(600) % 11})
    table = table.assign(
        name="name " + table["patient_id"].astype(str),
        blood=np.where(table["patient_id"] == 3, "Bombay", rng.choice(["A", "B"], 600)),
        dose=pd.Series(rng.integers(10, 50, 600)).astype(str) + " mg",
        seen=np.datetime64("2020-01-01") + rng.integers(700, size=600),
        income=np.where(table.index == 5, 99999999, rng.normal(3000, 500, 600).round()),
        public=rng.integers(2, size=600),
        y=rng.choice(["Well", "Ill"], 600, p=[0.8, 0.2]),
    )
    path = dictionary_of(table)
    found = tomllib.loads(Path(path).read_text("utf-8"))
    assert found.keys() == {"public", "Public", "year", "blood", "dose", "seen", "income", "y"}
    assert (found["year"], found["dose"]) == (
        {"usual": [2010, 2020]},
        {"usual": [10, 50], "unit": "mg"},
    )
    assert found["income"] == {"usual": [2000, 4000], "missing": [99999999]}
    assert (found["blood"]["categories"], found["y"]["categories"]) == (["A", "B"], ["Well", "Ill"])
    results = run(
        dataset=table, dictionary=path, model="logistic", epsilon=1, group_column="patient_id"
    )
    assert results.estimator().predict(table).shape == (600,)


def test_deploy_init_takes_the_allowed_columns_from_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    command("deploy", "init", tmp_path / "d", "--dictionary", DECLARED["dictionary"])
    policy = tomllib.loads((tmp_path / "d/sites/site-1/policy.toml").read_text())
    assert policy["columns"] == ["age", "ill", "marker", "pain"]


def test_a_drafts_range_is_that_of_all_visits():
    table = patients().assign(patient_id=np.arange(420) // 7, day=np.arange(420) % 7 * 100)
    drafted = tomllib.loads(Path(dictionary_of(table, **{"label-column": "ill"})).read_text())
    assert drafted["day"]["usual"] == [0, 600]


def test_a_dictionary_that_does_not_fit_the_table_is_noticed(tmp_path):
    keys = edited(tmp_path, '["none", "mild", "sévère"]', '["0", "1", "2"]')
    with pytest.raises(InputError, match="No row of column 'pain'"):
        run(dataset=patients(), **HOSPITALS, **keys)
    in_months = patients().assign(age=lambda table: 12 * table["age"])
    results = run(dataset=in_months, **HOSPITALS, **DECLARED, model="logistic")
    assert "column 'age' has many values far outside" in results.summary["warnings"][0]


@pytest.mark.parametrize("factor", [12, 0.1])
def test_private_training_refuses_a_column_in_another_unit(factor):
    table = patients().assign(age=lambda table: factor * table["age"])
    with pytest.raises(InputError, match="'age' has many values far outside"):
        run(dataset=table, **HOSPITALS, **DECLARED, model="logistic", epsilon=1)
