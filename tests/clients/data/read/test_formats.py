"""Tables in other formats, without a header, with dates and units, and past the limits."""

import gzip
import io
import lzma
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from clients.data.read import limits
from clients.protocol.errors import InputError
from tests.clients.data.read.test_sources import CLEAN, LINES, TABLE, load

DAYS = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(len(TABLE)), "D"))


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def saved(write, **options):
    write(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


FORMATS = {
    "a header that ends in a comma": "\n".join([LINES[0] + ",", *LINES[1:]]),
    "spaces": TABLE.to_csv(index=False, sep=" ", na_rep="NA"),
    "aligned with spaces": TABLE.to_string(index=False),
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped(**{"rows.csv": CLEAN, "__MACOSX/._rows.csv": "x"}),
    "JSON records": TABLE.to_json(orient="records", indent=2),
    "JSON lines": TABLE.to_json(orient="records", lines=True),
    "JSON lines from an old Mac": TABLE.to_json(orient="records", lines=True).replace("\n", "\r"),
    "Stata": saved(TABLE.to_stata, write_index=False, version=118),
    "old Stata": saved(TABLE.to_stata, write_index=False),
    "Feather": saved(TABLE.to_feather),
}


@pytest.mark.parametrize("form", FORMATS)
def test_other_formats_read_like_the_clean_file(tmp_path, form):
    assert load(tmp_path, FORMATS[form], "rows").fingerprint == load(tmp_path, CLEAN).fingerprint


def test_arff_reads_like_the_clean_file(tmp_path):
    table = TABLE.drop(columns="pain")
    head = (
        "% made for this test\n@RELATION t\n@attribute site {north,south,west}\n"
        "@attribute age numeric\n@attribute marker real\n@attribute ill {yes,no}\n@data\n"
    )
    arff = load(tmp_path, head + table.to_csv(index=False, header=False, na_rep="?"), "rows.arff")
    assert arff.fingerprint == load(tmp_path, table.to_csv(index=False)).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"$FL2@(#) IBM SPSS", "is an SPSS file"),
        (gzip.compress(b"RDX3\nX\n"), "is an R data file"),
        (zipped(a=CLEAN, b=CLEAN), "zip archive of a, b"),
        (gzip.compress(CLEAN.encode())[:-30], "could not be read"),
        ('[{"ill": 1, "x": {"y": 2}}]', "nested JSON"),
        (CLEAN.encode("utf-32"), "not text in UTF-8"),
    ],
    ids=range(6),
)
def test_a_format_that_is_not_read_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    "table", [TABLE, TABLE[["age", "marker", "age"]]], ids=["mixed", "numbers"]
)
def test_a_file_without_a_header_is_recognised_and_read_whole(tmp_path, table):
    text = table.to_csv(index=False, header=False)
    for label in ("", "ill", str(table.iloc[0, -1])):
        with pytest.raises(InputError, match=r"seems to have no header.*header=false"):
            load(tmp_path, text, label_column=label, client_column="")
    last = f"column_{table.shape[1]}"
    assert len(load(tmp_path, text, header=False, label_column=last, client_column="").x) == 420


def test_columns_that_are_named_by_counting_are_a_header(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(3, size=(50, 4)))
    dataset = load(tmp_path, table.to_csv(index=False), label_column="3", client_column="")
    assert dataset.x.shape == (50, 3)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%b %d, %Y"])
def test_dates_become_days(tmp_path, form):
    dataset = load(tmp_path, TABLE.assign(visit=DAYS.dt.strftime(form)).to_csv(index=False))
    assert dataset.x[:, -1].tolist() == list(range(18628, 18628 + len(TABLE)))
    assert "visit (date)" in dataset.notes[0].text


@pytest.mark.parametrize("form", ["{} y", "{}%", "${}", "{},000.50 €", "{}\u00a0000.50 €"])
def test_numbers_with_a_unit_are_numbers(tmp_path, form):
    table = TABLE.assign(age=TABLE["age"].map(form.format))
    expected = TABLE["age"] * 1000 + 0.5 if "€" in form else TABLE["age"]
    assert load(tmp_path, table.to_csv(index=False)).x[:, 0].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{at % 12 + 1}/{at % 11 + 1}/2021" for at in range(420)], "day or month first"),
        (DAYS.dt.strftime("%d/%m/%y"), "form is not clear"),
        (DAYS.astype(str).replace("2021-01-05", "soon"), "line 6, column 'extra': 'soon'"),
        ([f"{at} {'kg' if at % 2 else 'g'}" for at in range(420)], r"several units \(g, kg\)"),
        ([f"{at}/80" for at in range(420)], "mostly digits"),
    ],
)
def test_quantities_that_cannot_be_read_are_refused_with_the_choice(tmp_path, cells, message):
    text = TABLE.assign(extra=cells).to_csv(index=False)
    with pytest.raises(InputError, match=f"{message}.*categorical-columns=extra"):
        load(tmp_path, text)
    assert load(tmp_path, text, categorical_columns="extra").columns[1].kind == "category"


def test_a_few_texts_with_digits_stay_categories(tmp_path):
    table = TABLE.assign(extra=np.resize(["1st", "2nd", "3rd"], 420))
    assert load(tmp_path, table.to_csv(index=False)).columns[1].categories == ("1st", "2nd", "3rd")


def test_a_site_may_be_called_NA(tmp_path):
    assert load(tmp_path, CLEAN.replace("north", "NA")).owners.names == ("NA", "south", "west")


def test_a_formatted_cell_far_from_a_workbooks_table_costs_little(tmp_path):
    book = openpyxl.load_workbook(io.BytesIO(saved(TABLE.to_excel, index=False)))
    book.active["XFD100000"].number_format = "0.00"
    content = saved(book.save)
    tracemalloc.start()
    try:
        assert load(tmp_path, content, "far.xlsx").fingerprint == load(tmp_path, CLEAN).fingerprint
        assert tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()
    book.active["ZZ100000"] = 1
    with pytest.raises(InputError, match=r"more than 20,000,000 cells.*Clear any stray cells"):
        load(tmp_path, saved(book.save), "far.xlsx")
    book.active["ZZ100000"], book.active["XFD3"] = None, 1
    with pytest.raises(InputError, match="16,384 columns, and the limit is 10,000"):
        load(tmp_path, saved(book.save), "far.xlsx")


def test_a_workbooks_dates_and_whole_numbers_are_spelt_in_one_way(tmp_path):
    visits = DAYS + pd.to_timedelta(np.arange(len(DAYS)) % 2 * 12, "h")
    table = TABLE.assign(visit=visits, ward=np.resize(np.array([1, 2.5, "b"], object), len(TABLE)))
    keys = {"categorical_columns": "visit,ward"}
    book = load(tmp_path, saved(table.to_excel, index=False), "rows.xlsx", **keys)
    assert book.columns[-1].categories == ("1", "2.5", "b")
    assert book.fingerprint == load(tmp_path, table.to_csv(index=False), **keys).fingerprint


def test_an_npz_is_measured_before_it_is_expanded(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**10, 3)}
    claim = saved(np.lib.format.write_array_header_1_0, d=header)
    with pytest.raises(InputError, match="10,000,000,000 rows, and the limit"):
        load(tmp_path, zipped(**{"x.npy": claim}), "rows.npz")


@pytest.mark.parametrize("pack", [gzip.compress, lambda raw: zipped(a=raw)])
def test_a_compressed_file_is_measured_by_what_it_holds(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(limits, "MOST_BYTES", len(CLEAN) // 2)
    with pytest.raises(InputError, match="the limit is 0 GiB"):
        load(tmp_path, pack(CLEAN.encode()))


def test_too_many_columns_and_too_long_a_cell_name_their_limits(tmp_path):
    wide = ",".join(f"c{at}" for at in range(100_000))
    with pytest.raises(InputError, match="100,000 columns, and the limit is 10,000"):
        load(tmp_path, f"{wide}\n{wide}\n")
    for before, length in ((3, 200_000), (300, 200_000), (300, 40_000_000)):
        lines = [*LINES[:before], f"north,1,1,{'x' * length},no", *LINES[before:]]
        with pytest.raises(InputError, match="more than 131,072 characters"):
            load(tmp_path, "\n".join(lines))


def test_a_workbook_keeps_long_identifiers_and_old_dates(tmp_path):
    table = TABLE.assign(
        born=DAYS - pd.DateOffset(years=150), ward=np.arange(len(TABLE)) % 3 + 7700
    )
    keys = {"categorical_columns": "ward"}
    with zipfile.ZipFile(io.BytesIO(saved(table.to_excel, index=False))) as book:
        # Spreadsheets keep 15 digits, and other programs write them all.
        parts = {
            name: book.read(name).replace(b"<v>770", b"<v>12345678901234560")
            for name in book.namelist()
        }
    found = load(tmp_path, zipped(**parts), "rows.xlsx", **keys)
    plain = table.assign(ward=table["ward"] - 7700 + 123456789012345600).to_csv(index=False)
    assert found.fingerprint == load(tmp_path, plain, **keys).fingerprint
