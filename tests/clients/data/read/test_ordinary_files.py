"""Files as people really save them give the result of a clean one, or a message that helps."""

import bz2
import re
import shlex
import struct

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from clients.data.read import sources
from clients.data.read.files import read_sheet
from clients.protocol.data import DataSpec
from fedgen_flwr import InputError
from tests.support import HOSPITALS, command, patients, run

TABLE = patients()
LOGISTIC = HOSPITALS | {"model": "logistic", "baselines": False}


def load(path, **keys):
    return sources.load(DataSpec(str(path), **keys))


def as_clean(path, **keys):
    TABLE.to_csv(clean := path.with_name("clean.csv"), index=False)
    return load(path, **HOSPITALS, **keys).fingerprint == load(clean, **HOSPITALS).fingerprint


def advised(text, key):
    """Return the value that a message advises for a key, as a shell would hand it over."""
    return shlex.split(re.search(rf"{key}=('[^']*'|\S*[^\s.,])", text)[0])[0].partition("=")[2]


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("header", [False, None])
def test_row_names_are_no_input_with_or_without_a_header(tmp_path, separator, header):
    path = tmp_path / "from-r.txt"
    TABLE.to_csv(
        path, sep=separator, index_label=header if separator != " " else False, na_rep="NA"
    )
    assert as_clean(path)


@pytest.mark.parametrize("level", [1, 5, 9])
def test_bzip2_of_any_level(tmp_path, level):
    (path := tmp_path / "rows.csv.bz2").write_bytes(
        bz2.compress(TABLE.to_csv(index=False).encode(), level)
    )
    assert as_clean(path)


def test_a_sheet_is_named_by_subset(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "cohorts.xlsx") as book:
        TABLE[:50].to_excel(book, sheet_name="Pilot", index=False)
        TABLE.to_excel(book, sheet_name="Main study", index=False)
    with pytest.raises(InputError, match=r"'Pilot', 'Main study'.*subset='Main study'"):
        load(path, **HOSPITALS)
    assert as_clean(path, subset="Main study")
    TABLE.to_excel(path, sheet_name="Only", index=False)
    with pytest.raises(InputError, match="in the sheet 'Only'"):
        load(path, **HOSPITALS, subset="Main study")


def test_arff_with_accents_late_quotes_and_declared_categories(tmp_path):
    header = (
        "% a comment\n@RELATION r\n@attribute 'body weight' numeric\n@attribute code {1,2,3}\n"
        "@attribute town {Zürich,'St. Gallen, SG','d\\'Or'}\n@attribute label {a,b}\n@data\n"
    )
    rows = "70.5,1,Zürich,a\n? , 3, 'St. Gallen, SG', b\n81,2,'d\\'Or',a\n"
    (path := tmp_path / "rows.arff").write_text(header + rows, "utf-8")
    weight, code, town = (dataset := load(path)).columns
    assert (weight.kind, code.categories) == ("number", ("1", "2", "3"))
    assert town.categories == ("d'or", "st. gallen, sg", "zürich")
    np.testing.assert_array_equal(dataset.x[:, 0], [70.5, np.nan, 81])
    path.write_text(header + "70,1,Zürich\n", "utf-8")
    with pytest.raises(InputError, match="line 8"):
        load(path)


def test_a_dataframes_categories_of_numbers_stay_categories():
    table = TABLE.assign(ward=pd.Categorical(TABLE.index % 3))
    assert run(dataset=table, **LOGISTIC).model().card.schema.columns[-1].categories == tuple("012")


def test_stata_with_a_label_for_only_some_values(tmp_path):
    table = TABLE.assign(age=TABLE["age"].mask(TABLE.index < 6, 99), grade=TABLE.index % 3)
    labels = {"age": {99: "Refused"}, "grade": {1: "low", 2: "high"}}
    table.to_stata(
        path := tmp_path / "rows.dta", write_index=False, value_labels=labels, version=118
    )
    age, grade, *_ = (dataset := load(path, **HOSPITALS)).columns
    assert (age.kind, grade.categories) == ("number", ("0", "high", "low"))
    assert dataset.x[:, 0].max() == 99


def sas_transport(values):
    """Return a file of version 5 with one numeric column, for values from 0 to 15."""

    def record(kind, digits="0" * 30):
        return f"HEADER RECORD*******{kind:8}HEADER RECORD!!!!!!!{digits}  ".encode()

    stamp = b"01JAN20:00:00:00"
    head = record("LIBRARY") + b"SAS     SAS     SASLIB  9.4     Linux".ljust(64) + stamp
    head += stamp.ljust(80) + record("MEMBER", "0" * 17 + "1600000000140") + record("DSCRPTR")
    head += b"SAS     T       SASDATA 9.4     Linux".ljust(64) + stamp + stamp.ljust(80)
    column = struct.pack(">hhhh8s40s8s", 1, 0, 8, 1, b"LABEL   ", b" " * 40, b" " * 8)
    head += record("NAMESTR", "0000000001" + "0" * 20) + column.ljust(140, b"\0").ljust(160)
    numbers = (bytes([0x41, value << 4] if value else []).ljust(8, b"\0") for value in values)
    return head + record("OBS") + b"".join(numbers)


def test_a_zero_in_a_sas_transport_file_is_zero(tmp_path):
    (path := tmp_path / "rows.xpt").write_bytes(sas_transport(range(10)))
    assert read_sheet(path, DataSpec()).cells["LABEL"].to_pylist() == list(range(10))


def test_a_row_without_a_site_is_left_out_and_that_is_said(tmp_path):
    table = pd.concat([TABLE, TABLE[:1].assign(site="", age=1)])
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    assert as_clean(path)
    assert "1 rows without a client" in " ".join(map(str, load(path, **HOSPITALS).notes))


def test_all_unreadable_columns_are_listed_at_once():
    table = TABLE.astype({"age": str}).assign(
        code=[f"{8000 + row}/3" for row in TABLE.index],
        weight=[f"{row} {'kg' if row % 2 else 'lb'}" for row in TABLE.index],
    )
    table.loc[7, "age"] = "sixty"
    with pytest.raises(InputError, match="3 columns cannot be read") as refusal:
        run(dataset=table, **LOGISTIC)
    assert all(word in str(refusal.value) for word in ("'sixty'", "8000/3", "kg, lb"))


def test_advice_works_for_a_name_with_a_comma_and_a_bracket():
    table = TABLE.assign(**{"Histology, (3rd)": [f"{8000 + row}/3" for row in TABLE.index]})
    table["Dose, mg"] = np.where(TABLE.index % 9, TABLE.index % 20 + 5, -999)
    with pytest.raises(InputError) as refusal:
        run(dataset=table, **LOGISTIC)
    keys = LOGISTIC | {"drop_columns": advised(str(refusal.value), "drop-columns") + ", pain"}
    (warning,) = run(dataset=table, **keys).summary["warnings"]
    results = run(dataset=table, **keys, missing=advised(warning, "missing"))
    assert [(c.name, c.marks_gaps) for c in results.model().card.schema.columns] == [
        ("age", False), ("dose,_mg", True), ("marker", True),
    ]  # fmt: skip


@pytest.mark.slow
def test_addresses_and_rare_texts_are_no_inputs_and_are_not_stored():
    table = TABLE.assign(
        address=[f"{row} {('Ash Road', 'Oak Way')[row % 2]}" for row in TABLE.index],
        contact=[f"person{row}@example.invalid" for row in TABLE.index],
        pain=TABLE["pain"].mask(TABLE.index < 4, "private remark"),
    )
    results = run(dataset=table, **LOGISTIC, report=True)
    stored = b"".join(path.read_bytes() for path in results.path.rglob("*") if path.is_file())
    assert not re.search(b"ash road|example.invalid|private remark", stored, re.IGNORECASE)
    assert results.estimator().score(TABLE, TABLE["ill"]) > 0.8


def test_a_module_of_a_fixed_width_gets_the_table_as_it_is():
    results = run(dataset=TABLE, **HOSPITALS, model="tests.plugins:five_inputs", R=2)
    assert results.model().card.task.inputs == 5  # and 6 with the gaps of the marker


@pytest.mark.slow
def test_a_first_model_keeps_its_inputs_and_its_positive_class_on_other_rows():
    def named(table, rare):
        return table.assign(ill=np.where((table["age"] > 70) == rare, "a", "b"))

    keys = HOSPITALS | {"features": 0, "baselines": False}
    first = run(dataset=named(TABLE, True), **keys)
    other = named(patients(seed=1).dropna(), False).replace({"pain": {"mild": "dull"}})
    second = run(dataset=other, **keys, init=first.path)
    assert second.model().card.schema == first.model().card.schema
    assert any("no input for pain = dull" in text for text in second.summary["warnings"])


def test_whether_a_value_is_missing_is_an_input():
    table = TABLE.assign(lab=np.where(TABLE["ill"] == "yes", np.sin(TABLE.index), np.nan))
    assert run(dataset=table, **LOGISTIC).runs["population_risk"][0] == 0


@pytest.mark.parametrize(
    ("code", "is_named"), [(-999, True), (99, True), (-1, True), (11.5, False)]
)
def test_a_doubtful_code_for_a_missing_value_is_warned_of(code, is_named):
    table = TABLE.assign(marker=TABLE["marker"].abs().fillna(code))
    warnings = run(dataset=table, **LOGISTIC).summary["warnings"]
    assert [advised(text, "missing") for text in warnings] == [f"marker={code}"] * is_named


def test_a_label_that_one_site_spells_differently_is_refused_with_a_remedy_that_works():
    is_ill = TABLE["ill"] == "yes"
    spelt = np.where(TABLE["site"] == "west", is_ill.astype(str), is_ill.astype(int).astype(str))
    with pytest.raises(InputError, match=r"True \(at west\)") as refusal:
        run(dataset=TABLE.assign(ill=spelt), **LOGISTIC)
    mended = run(
        dataset=TABLE.assign(ill=spelt), **LOGISTIC, classes=advised(str(refusal.value), "classes")
    )
    np.testing.assert_array_equal(
        mended.model().parameters, run(dataset=TABLE, **LOGISTIC).model().parameters
    )


@pytest.mark.parametrize(
    ("kind", "top", "suffix"),
    [(np.uint16, 65535, "png"), (np.uint16, 4095, "png"), (np.float32, 1, "tiff")],
)
def test_deep_images_keep_their_depth(tmp_path, kind, top, suffix):
    rng = np.random.default_rng(0)
    for name, level in (("dark", 0.3), ("light", 0.6)):
        (folder := tmp_path / "images" / name).mkdir(parents=True)
        for number in range(30):
            pixels = top * rng.uniform(level, level + 0.2, (4, 4))
            Image.fromarray(pixels.astype(kind)).save(folder / f"{number}.{suffix}")
    results = run(dataset=tmp_path / "images", model="logistic", K=2, R=2)
    assert results.runs["population_risk"][0] == 0
    predicted = pd.DataFrame(command("predict", results.path, tmp_path / "images", "--json").json)
    assert list(predicted["prediction"]) == ["dark"] * 30 + ["light"] * 30
