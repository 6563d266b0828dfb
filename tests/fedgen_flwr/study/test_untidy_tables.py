"""Tables that mislead a plain fit. With default keys each must give the known truth."""

import numpy as np
import onnxruntime
import openpyxl
import pandas as pd
import pytest

from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, on_grid, patients, run, site_grid

pytestmark = pytest.mark.slow

QUICK = {"model": "logistic", "baselines": False, "metrics": ""}
TABLE = patients()


def risk(results):
    return results.runs["population_risk"].mean()


def columns(results):
    return {column.name: column for column in results.model().card.schema.columns}


def saved(table, folder, name="rows.csv"):
    table.to_csv(folder / name, index=False)
    return folder / name


def exported_scores(results, folder, inputs):
    assert command("export", results.path, folder / "model.onnx").code == 0
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return session.run(["output_scores"], inputs)[0] @ [-1, 1]


def visits(people, each, name):
    """A person's outcome is a coin, so nothing beats 50% on new people."""
    rng = np.random.default_rng(0)
    persons = pd.DataFrame(
        {
            name: rng.permutation(people) * 7 + 1000,
            "site": np.arange(people) % 3,
            "height": rng.integers(150, 200, people),
            "weight": rng.normal(80, 12, people).round(1),
            "ill": rng.integers(2, size=people),
        }
    )
    table = persons.sample(people * each, replace=True, random_state=0, ignore_index=True)
    return table.assign(pulse=rng.normal(70, 9, len(table)).round(1))


@pytest.mark.parametrize(
    ("people", "each", "name", "dropped"),
    [(150, 10, "patient_id", True), (45, 70, "subject#", False), (45, 70, "x9", True)],
)
def test_a_repeated_identifier_is_the_group(people, each, name, dropped):
    keys = {"dataset": visits(people, each, name), **HOSPITALS, **QUICK, "model": "trees"}
    keys |= {"R": 25, "drop_columns": name if dropped else "", "evaluate_every": 0}
    results = run(**keys, trials=4)
    assert results.config["group-column"] == name
    assert any("has group-column=" in note for note in results.summary["notes"])
    assert 0.3 < risk(results) < 0.7
    assert risk(run(**keys, independent_rows=True)) < 0.2


def test_a_few_unrelated_values_are_no_identifier_for_being_named_pid():
    table = patients().assign(pid=lambda rows: np.arange(len(rows)) % 7)
    assert not run(dataset=table, **HOSPITALS, **QUICK).config.get("group-column")


def test_an_identifier_that_one_site_finds_is_for_its_owner_to_name(tmp_path):
    table = visits(600, 4, "patient_id").replace({"site": {0: "north", 1: "south", 2: "west"}})
    table = table[(table["site"] == "south") | ~table["patient_id"].duplicated()]
    keys = {"sites": "north,south,west", "label_column": "ill", **QUICK}
    with pytest.raises(InputError, match="Site south: Its file seems to have several rows"):
        on_grid(site_grid(table, tmp_path), **keys)


def test_two_identifiers_that_cut_across_each_other_are_refused_with_remedies_that_work():
    table = visits(100, 8, "patient_id").assign(customer_id=np.arange(800) % 90)
    with pytest.raises(InputError, match="group-column=patient_id or group-column=customer_id"):
        run(dataset=table, **HOSPITALS, **QUICK)
    for name in ("patient_id", "customer_id"):
        assert run(dataset=table, **HOSPITALS, **QUICK, group_column=name).status == "finished"


def test_test_rows_of_people_who_train_are_left_out(tmp_path):
    table = visits(200, 5, "patient_id").drop(columns="site")
    is_test = (table["patient_id"] > 2100) | (table.index < 30)
    saved(table[~is_test], tmp_path, "train.csv"), saved(table[is_test], tmp_path, "test.csv")
    results = run(dataset=tmp_path, label_column="ill", **QUICK, K=1, population="test")
    new = set(table["patient_id"][is_test]) - set(table["patient_id"][~is_test])
    assert results.runs["held_out_rows"][0] == len(new)


def acidity(code, rows=1500):
    """The pH tells the outcome for all but 4.5% of the rows; 3% lack it."""
    rng = np.random.default_rng(0)
    ph = rng.normal(7.4, 0.1, rows).round(3)
    table = pd.DataFrame({"site": np.arange(rows) % 3, "ph": ph.astype(object)})
    table["ill"] = ph + rng.normal(0, 0.01, rows) < 7.4
    table.loc[::33, "ph"] = code
    return table.assign(pulse=rng.normal(70, 9, rows).round(1))


@pytest.mark.parametrize("code", [99999999, -9999, -2147483648, 9999.9])
def test_a_usual_code_is_missing_in_the_study_its_predictions_and_its_export(code, tmp_path):
    results = run(dataset=saved(acidity(code), tmp_path), **HOSPITALS, **QUICK)
    assert risk(results) < 0.09
    assert results.config["missing"] == f"ph={code}"
    rows = pd.DataFrame({"ph": [code, np.nan], "pulse": 70.0})
    coded, blank = results.estimator().decision_function(rows)
    assert coded == blank
    inputs = {name: rows[name].to_numpy(float) for name in rows}
    assert exported_scores(results, tmp_path, inputs) == pytest.approx([blank] * 2, abs=1e-4)


def test_a_code_can_be_kept_and_a_doubtful_one_stays_a_question(tmp_path):
    path = saved(acidity(99999999), tmp_path)
    kept = run(dataset=path, **HOSPITALS, **QUICK, missing="ph!=99999999")
    assert risk(kept) > 0.3
    assert kept.summary["warnings"] == []
    doubtful = run(dataset=saved(acidity(0), tmp_path, "zero.csv"), **HOSPITALS, **QUICK)
    assert doubtful.config["missing"] == ""
    assert any("missing=ph=0" in note for note in doubtful.summary["notes"])


def test_a_code_within_a_columns_range_is_a_value():
    table = TABLE.assign(income=np.where(TABLE.index % 40, TABLE.index * 97, 9999))
    assert run(dataset=table, **HOSPITALS, **QUICK).config["missing"] == ""


def test_a_code_that_one_site_finds_holds_at_all(tmp_path):
    table = acidity(-9999).replace({"site": {0: "north", 1: "south", 2: "west"}})
    table.loc[table["site"] == "west", "ph"] = -9999  # which by itself is only a constant
    keys = {"sites": "north,south,west", "label_column": "ill", **QUICK}
    results = on_grid(site_grid(table, tmp_path), **keys)
    assert results.clients.set_index("client")["risk"]["south"] < 0.1


def test_a_code_in_the_label_is_a_missing_label():
    table = TABLE.assign(age=TABLE["age"].mask(TABLE.index % 50 == 0, -9999))
    assert risk(run(dataset=table, label_column="age", model="linear")) < TABLE["age"].var()


def test_a_workbooks_error_cells_are_missing(tmp_path):
    table, book = acidity("#DIV/0!"), openpyxl.Workbook()
    table.loc[table.index % 5 < 3, "ph"] = "#VALUE!"
    for row in [list(table), *table.to_numpy().tolist()]:
        book.active.append(row)
    book.save(tmp_path / "rows.xlsx")
    ph = columns(run(dataset=tmp_path / "rows.xlsx", **HOSPITALS, **QUICK))["ph"]
    assert (ph.kind, ph.marks_gaps) == ("number", True)


def test_a_header_with_an_equals_sign_can_have_a_code():
    table = acidity(-9999).rename(columns={"ph": "ph (7=neutral, 1=acid)"})
    assert risk(run(dataset=table, **HOSPITALS, **QUICK)) < 0.09


def test_declared_categories_are_compared_as_they_were_written(tmp_path):
    codes = np.random.default_rng(0).choice(["250.0", "250.00", "038.1", "38.1"], len(TABLE))
    table = TABLE.assign(icd=codes, ill=np.isin(codes, ["250.0", "38.1"]))
    results = run(dataset=saved(table, tmp_path), **HOSPITALS, **QUICK, categorical_columns="icd")
    assert risk(results) == 0
    assert (results.estimator().predict(table) == table["ill"]).all()
    inputs = {name: table[name].to_numpy(float) for name in ("age", "marker")}
    inputs |= {name: table[name].to_numpy(object) for name in ("icd", "pain")}
    assert ((exported_scores(results, tmp_path, inputs) > 0) == table["ill"]).all()


@pytest.mark.parametrize("wards", [["1.0", "2.0", "3.0"], ["1", "2", "3"], ["1.0", "1.5", "2.0"]])
def test_a_category_is_recognised_where_new_rows_hold_it_as_a_number(wards, tmp_path):
    ward = np.resize(wards, len(TABLE))
    path = saved(TABLE.assign(ward=ward, ill=ward == wards[0]), tmp_path)
    model = run(dataset=path, **HOSPITALS, **QUICK, categorical_columns="ward").estimator()
    rows = pd.read_csv(path, dtype={"ward": float})
    assert (model.predict(rows) == rows["ill"]).all()


def test_labels_that_differ_in_letter_case_are_one_class_also_between_sites(tmp_path):
    ill = TABLE["ill"].mask(TABLE.index % 7 == 0, TABLE["ill"].str.upper())
    table = TABLE.assign(ill=ill.mask(TABLE["site"] == "west", ill.str.title()))
    results = run(dataset=table, **HOSPITALS, **QUICK)
    assert results.summary["classes"] == ["no", "yes"]
    assert risk(results) == risk(run(dataset=TABLE, **HOSPITALS, **QUICK))
    keys = {"sites": "north,south,west", "label_column": "ill", **QUICK}
    assert risk(on_grid(site_grid(table, tmp_path), **keys)) == pytest.approx(risk(results))
    shouted = saved(patients(seed=1).assign(ill=lambda t: t["ill"].str.upper()), tmp_path)
    assert command("evaluate", results.path, shouted, "--json").json["risk"] < 0.2


@pytest.mark.parametrize(("stray", "rows"), [("sick.", 1), ("sick.", 30), ("sikc", 2), ("Sum", 1)])
def test_a_stray_label_is_refused_with_its_line_and_a_remedy_that_works(stray, rows, tmp_path):
    table = TABLE.replace({"ill": {"yes": "sick", "no": "well"}})
    table.loc[10 : 9 + rows, "ill"] = stray
    keys = {"dataset": saved(table, tmp_path), **HOSPITALS, **QUICK}
    with pytest.raises(InputError, match=r"line 12, .* classes=sick,well"):
        run(**keys)
    assert run(**keys, classes="sick,well").summary["classes"] == ["sick", "well"]


def test_classes_that_only_look_alike_stay_apart():
    grades = np.resize(["stage 1", "stage 2", "B+", "B-"], len(TABLE))
    grades[0] = "stage 3"
    with pytest.raises(InputError, match="Fewer than 5 people have the label stage 3"):
        run(dataset=TABLE.assign(ill=grades), **HOSPITALS, **QUICK)
    grades[:5] = "stage 3"
    results = run(dataset=TABLE.assign(ill=grades), **HOSPITALS, **QUICK)
    assert len(results.summary["classes"]) == 5


def test_a_label_of_y_or_blank_names_the_blanks_and_the_way_to_read_them(tmp_path):
    table = TABLE.assign(ill=TABLE["ill"].map({"yes": "Y", "no": ""}))
    keys = {"dataset": (path := saved(table, tmp_path)), **HOSPITALS, **QUICK}
    with pytest.raises(InputError, match=rf"blank in {(table['ill'] == '').sum()} .*ill!=blank"):
        run(**keys)
    results = run(**keys, missing="ill!=blank")
    assert results.summary["classes"] == ["blank", "Y"]
    assert risk(results) == risk(run(dataset=TABLE, **HOSPITALS, **QUICK))
    assert command("evaluate", results.path, path, "--json").json["risk"] < 0.25


@pytest.mark.parametrize("form", ["%H:%M", "%I:%M:%S %p"])
def test_clock_times_are_numbers(form, tmp_path):
    minutes = np.random.default_rng(0).integers(24 * 60, size=len(TABLE))
    times = pd.to_datetime(minutes, unit="m").strftime(form)
    table = TABLE.assign(arrival=times, ill=minutes > 12.5 * 60)
    results = run(dataset=saved(table, tmp_path), **HOSPITALS, **QUICK)
    assert risk(results) < 0.06
    assert results.model().card.task.scaling.mean[1] == pytest.approx(12, abs=3)
    assert results.estimator().score(table, table["ill"]) > 0.95


def test_a_limit_counts_as_the_next_number_beyond_it(tmp_path):
    clipped = TABLE.assign(age=TABLE["age"].clip(34, 70))
    written = clipped.astype({"age": str}).replace({"age": {"70": "> 69", "34": "<35"}})
    results = run(dataset=saved(written, tmp_path), **HOSPITALS, **QUICK)
    plain = run(dataset=clipped, **HOSPITALS, **QUICK)
    assert (results.model().parameters == plain.model().parameters).all()
    oldest = written["age"] == "> 69"
    scores = results.estimator().decision_function
    assert (scores(written[oldest]) == scores(clipped[oldest])).all()


def test_two_columns_of_one_name_are_both_inputs_but_two_labels_are_refused(tmp_path):
    table = TABLE.rename(columns={"marker": "age"})
    results = run(dataset=(path := saved(table, tmp_path)), **HOSPITALS, **QUICK)
    assert list(columns(results)) == ["age", "age_2", "pain"]
    assert risk(results) == risk(run(dataset=TABLE, **HOSPITALS, **QUICK))
    assert command("predict", results.path, path).code == 0
    with pytest.raises(InputError, match="two columns named 'ill'"):
        run(dataset=saved(TABLE.rename(columns={"pain": "ill"}), tmp_path, "b.csv"), **HOSPITALS)


def test_one_remedy_covers_all_of_a_columns_stray_cells(tmp_path):
    table = TABLE.astype({"age": str})
    table.loc[[3, 9], "age"] = ["refused", "unknown"]
    keys = {"dataset": saved(table, tmp_path), **HOSPITALS, **QUICK}
    with pytest.raises(InputError, match="missing=age=refused,age=unknown "):
        run(**keys)
    assert columns(run(**keys, missing="age=refused,age=unknown"))["age"].kind == "number"


@pytest.mark.parametrize(
    "names", [("{}_images", "{}_labels"), ("x_{}", "y_{}")], ids=["MedMNIST", "Keras"]
)
def test_arrays_that_come_with_a_test_split_keep_it(names, tmp_path):
    rng, arrays = np.random.default_rng(0), {}
    for split, rows in {"train": 200, "val": 20, "test": 60}.items():
        labels = rng.integers(2, size=(rows, 1), dtype=np.uint8)
        pixels = rng.integers(150, size=(rows, 9, 9), dtype=np.uint8) + 90 * labels[:, :, None]
        arrays |= {names[0].format(split): pixels, names[1].format(split): labels}
    np.savez(tmp_path / "scans.npz", **arrays)
    results = run(dataset=tmp_path / "scans.npz", model="logistic", population="test")
    assert (results.runs["held_out_rows"][0], risk(results)) == (60, 0)


def test_a_rare_test_that_tells_the_label_is_no_leak():
    marker = np.where(TABLE.index % 10, np.nan, (TABLE["ill"] == "yes") + TABLE.index / 1000)
    assert run(dataset=TABLE.assign(lab=marker), **HOSPITALS, **QUICK).summary["warnings"] == []


def test_a_dash_among_dates_is_missing_in_new_rows_too():
    days = pd.date_range("2021-01-01", periods=len(TABLE)).strftime("%Y-%m-%d")
    table = TABLE.assign(visit=np.where(TABLE.index % 9, days, "-"))
    scores = run(dataset=table, **HOSPITALS, **QUICK).estimator().decision_function
    assert (scores(table) == scores(table.replace({"visit": {"-": None}}))).all()


def test_new_rows_may_have_further_columns_of_any_type(tmp_path):
    results, rows = run(dataset=TABLE, **HOSPITALS, **QUICK), patients(seed=1)
    rows.assign(
        patient_id=[f"p{row // 3}" for row in rows.index],
        seen=pd.Timestamp("2021-01-01"),
        ward=pd.Categorical(np.resize(["a", "b"], len(rows))),
    ).to_parquet(path := tmp_path / "new.parquet")
    outcome = command("evaluate", results.path, path)
    assert outcome.code == 0
    assert "'patient_id' looks like an identifier" in outcome.out + outcome.err
