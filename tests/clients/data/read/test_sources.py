import codecs

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from clients.data.read import limits, sources
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError
from tests.support import HOSPITALS, patients

TABLE = patients()
CLEAN = TABLE.to_csv(index=False)
LINES = CLEAN.splitlines()


def load(tmp_path, content, name="rows.csv", **spec):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return sources.load(DataSpec(str(path), **{**HOSPITALS, **spec}))


def edited(line, column, value):
    cells = LINES[line - 1].split(",")
    cells[column] = value
    return "\n".join([*LINES[: line - 1], ",".join(cells), *LINES[line:]])


VARIANTS = {
    "semicolons and decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "tabs": TABLE.to_csv(index=False, sep="\t"),
    "byte-order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "shouting header": "\n".join([" Site , AGE ,Marker,Pain,ILL", *LINES[1:]]),
    "spaces after commas": CLEAN.replace(",", ", "),
    "empty rows": "\n".join(["", *LINES[:5], "", ",,,,", "  ", *LINES[5:], "", ""]),
    "title": "Export of 3 May, all sites\n\n" + CLEAN,
    "padded title": "Patients,,,,\n,,,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + TABLE.to_csv(index=False, sep=";"),
    "NA": TABLE.to_csv(index=False, na_rep="NA"),
    "question marks": TABLE.to_csv(index=False, na_rep="?"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "other order of columns": TABLE.iloc[:, ::-1].to_csv(index=False),
    "other case in a category": CLEAN.replace("mild", "Mild", 7),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_files_as_people_save_them_read_like_the_clean_one(tmp_path, variant):
    assert (
        load(tmp_path, VARIANTS[variant], "saved.csv").fingerprint
        == load(tmp_path, CLEAN).fingerprint
    )


def test_the_values_are_those_that_pandas_reads(tmp_path):
    dataset = load(tmp_path, CLEAN)
    assert [column.name for column in dataset.columns] == ["age", "marker", "pain"]
    np.testing.assert_allclose(dataset.x[:, :2], TABLE[["age", "marker"]], rtol=1e-6)
    assert (
        np.array(dataset.columns[2].categories)[dataset.x[:, 2].astype(int)].tolist()
        == TABLE["pain"].tolist()
    )
    assert np.array(dataset.y.names)[dataset.y.codes].tolist() == TABLE["ill"].tolist()
    assert f"marker {TABLE['marker'].isna().sum()}" in dataset.notes[0].text


def test_parquet_xlsx_and_a_file_for_each_client_read_alike(tmp_path):
    TABLE.to_parquet(tmp_path / "rows.parquet")
    TABLE.to_excel(tmp_path / "rows.xlsx", index=False, startrow=2)
    (folder := tmp_path / "sites").mkdir()
    (folder / "notes.txt").write_text("Collected in May.")
    for site, rows in TABLE.groupby("site"):
        rows.drop(columns="site").to_csv(folder / f"{site}.csv", index=False)
    specs = [DataSpec(str(tmp_path / f"rows.{kind}"), **HOSPITALS) for kind in ("parquet", "xlsx")]
    specs.append(DataSpec(str(folder), label_column="ill"))
    assert {sources.load(spec).fingerprint for spec in specs} == {load(tmp_path, CLEAN).fingerprint}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (edited(7, 1, "sixty"), r"line 7, column 'age': 'sixty' is not a usable number"),
        ("Title\n\n" + edited(7, 2, "inf"), r"line 9, column 'marker'"),
        (edited(9, 2, "1,5"), r"line 9: 6 cells"),
        (edited(9, 2, '"1,5"'), r"decimal point in .* decimal comma in '1,5' \(rows.csv, line 9"),
        (edited(4, 1, '"1,234"').replace(".", ""), r"decimal=point or decimal=comma"),
        (CLEAN.replace("marker", "Ill", 1), r"two columns named"),
        (CLEAN.replace("ill", "il", 1), r"no column 'ill'. Did you mean 'il'"),
        (LINES[0] + "\n", r"no rows"),
        ("", r"is empty"),
        (b"\xd0\xcf\x11\xe0 old", r"Save it as xlsx or CSV"),
        (b"PK\x03\x04 cut short", r"could not be read"),
    ],
    ids=range(11),
)
def test_an_ambiguous_or_broken_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(("decimal", "value"), [("point", 1234), ("comma", 1.234)])
def test_the_key_decimal_settles_a_doubtful_number(tmp_path, decimal, value):
    dataset = load(tmp_path, edited(2, 1, '"1,234"').replace(".", ""), decimal=decimal)
    assert dataset.x[0, 0] == pytest.approx(value)


def test_a_named_value_is_missing_however_it_is_written(tmp_path):
    dataset = load(tmp_path, edited(2, 2, "0.00"), missing="marker=0,pain=None")
    assert np.isnan(dataset.x[0, 1])
    assert dataset.columns[2].categories == ("mild", "sévère")


def test_rows_without_a_label_are_left_out_and_that_is_said(tmp_path):
    dataset = load(tmp_path, edited(6, 4, "?"))
    assert len(dataset.x) == len(TABLE) - 1
    assert "1 rows without a label were left out (first: rows.csv, line 6)." in map(
        str, dataset.notes
    )


def test_identifiers_and_columns_that_give_the_label_away_are_warned_of(tmp_path):
    ill, rng = TABLE["ill"] == "yes", np.random.default_rng(0)
    table = TABLE.assign(
        patient_id=rng.permutation(len(TABLE)),
        name=[f"p{at}" for at in range(len(TABLE))],
        stage=ill * rng.integers(1, 4, len(TABLE)),
        bill=ill * 1000 + rng.random(len(TABLE)),
    )
    warned = [
        note.text.split("'")[1]
        for note in load(tmp_path, table.to_csv(index=False)).notes
        if note.level == "warning"
    ]
    assert warned == ["bill", "patient_id", "stage"]  # a column of names is no input at all


@pytest.mark.parametrize(
    ("limit", "value"), [("MOST_ROWS", 100), ("MOST_CATEGORIES", 2), ("MOST_COLUMNS", 4)]
)
def test_a_table_beyond_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=f"limit is {value}"):
        load(tmp_path, CLEAN)


def test_a_changed_file_is_read_again(tmp_path):
    assert load(tmp_path, CLEAN).x[0, 0] != load(tmp_path, edited(2, 1, "111")).x[0, 0] == 111


def test_an_image_folder_is_read(tmp_path):
    for label, shade in (("cat", 10), ("dog", 200)):
        (tmp_path / "pets" / label).mkdir(parents=True)
        for number in range(3):
            Image.new("RGB", (5, 4), (shade, 0, number)).save(
                tmp_path / "pets" / label / f"{number}.png"
            )
    dataset = sources.load(DataSpec("pets", data_dir=str(tmp_path)))
    assert dataset.x.shape == (6, 4, 5, 3)
    assert dict(
        zip(np.array(dataset.y.names)[dataset.y.codes], dataset.x[:, 0, 0, 0], strict=True)
    ) == {"cat": 10, "dog": 200}


@pytest.mark.parametrize("name", ["mnist", "someone/some-data"])
def test_a_data_set_that_cannot_be_had_is_an_error(name):
    with pytest.raises(InputError, match=r"could not be loaded.*data-dir"):
        sources.load(DataSpec(name))


def test_a_train_and_a_test_file_are_the_two_splits(tmp_path):
    TABLE[:300].to_csv(tmp_path / "train.csv", index=False)
    pd.DataFrame(TABLE[300:]).to_csv(tmp_path / "test.csv", index=False)
    dataset = sources.load(DataSpec(str(tmp_path), **HOSPITALS))
    assert (dataset.test_rows, dataset.x[-1, 0]) == (120, TABLE["age"].iloc[-1])
    TABLE[:9].to_csv(tmp_path / "val.csv", index=False)
    with pytest.raises(InputError, match=r"and also val\.csv"):
        sources.load(DataSpec(str(tmp_path), **HOSPITALS))


def test_codes_that_only_look_like_equal_numbers_stay_apart(tmp_path):
    content = "icd,ill,site\n250.1,1.1,01\n250.10,1.10,1\n038.9,2.0,1\n38.9,2,1\n"
    dataset = load(tmp_path, content, categorical_columns="icd")
    assert dataset.columns[0].categories == ("038.9", "250.1", "250.10", "38.9")
    assert (dataset.y.names, dataset.owners.names) == (("1.1", "1.10", "2"), ("01", "1"))


def test_a_workbooks_numbers_are_not_read_with_its_texts_decimal_comma(tmp_path):
    table = pd.DataFrame({"a": [1.125, 2.375, "NA"], "b": "1,5", "ill": [0, 1, 1], "site": "x"})
    table.to_excel(path := tmp_path / "rows.xlsx", index=False)
    x = sources.load(DataSpec(str(path), **HOSPITALS)).x
    np.testing.assert_array_equal(x, [[1.125, 1.5], [2.375, 1.5], [np.nan, 1.5]])


def test_a_row_of_totals_is_pointed_at_and_accents_match_however_they_are_composed(tmp_path):
    assert "'Total' has only one row (rows.csv, line 422)" in " ".join(
        map(str, load(tmp_path, CLEAN + "Total,1,1,mild,no\n").notes)
    )
    decomposed = CLEAN.replace("é", "e\u0301", 5)
    assert load(tmp_path, decomposed).fingerprint == load(tmp_path, CLEAN).fingerprint
