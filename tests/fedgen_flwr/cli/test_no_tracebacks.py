"""A full disk, a damaged file or an input that is too large gets one message."""

import errno
import shutil
import zipfile

import numpy as np
import openpyxl
import pytest
from numba.core import caching
from torch import nn

import fedgen_flwr
from clients.learners.compiling import compiled
from clients.protection.policy import read_policy
from fedgen_flwr import Family, InputError
from tests.support import command, run

PRIVATE = {"model": "logistic", "K": 2, "n": 20, "epsilon": 1, "passes": 2}


@pytest.fixture(autouse=True)
def _nothing_is_logged_with_a_traceback(caplog):
    yield
    assert [record for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def doubled(x):
    return 2 * x


def test_loops_are_compiled_although_their_cache_is_full_or_has_no_place(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "load", lambda *_: None)
    monkeypatch.setattr(caching.IndexDataCacheFile, "save", fail)
    assert compiled()(doubled)(2) == 4
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", fail)
    assert compiled()(doubled)(3) == 6


def test_a_ledger_that_cannot_be_written_or_is_damaged_is_named(cache):
    run(**PRIVATE)
    (ledger := cache / "sites/ledger.sqlite").write_text("not a database" * 100)
    with pytest.raises(InputError, match=r"ledger\.sqlite is damaged"):
        run(**PRIVATE)
    shutil.rmtree(ledger.parent)
    ledger.parent.touch()
    with pytest.raises(InputError, match="FEDGEN_CACHE_DIR"):
        run(**PRIVATE)


def test_a_private_study_that_resumes_without_its_secret_says_so(cache):
    def goes_on(trials):
        return fedgen_flwr.resume(trials=trials, progress=False).summary["warnings"]

    run(**PRIVATE)
    assert goes_on(2) == []
    shutil.rmtree(cache / "sites")
    assert "secret" in goes_on(3)[0]


@pytest.mark.parametrize("text", ['{"a":' * 50_000, "[" * 50_000], ids=["objects", "lists"])
def test_deeply_nested_json_is_refused(text, tmp_path):
    (path := tmp_path / "rows.json").write_text(text)
    with pytest.raises(InputError, match="nested JSON"):
        run(dataset=path)
    (run(K=2, n=10, features=0).path / "summary.json").write_text(text)
    assert "damaged" in command("show").err


def test_deeply_nested_toml_is_refused(tmp_path):
    (path := tmp_path / "deep.toml").write_text("R = " + "[" * 50_000)
    for read in (run, read_policy):
        with pytest.raises(InputError, match="nested too deeply"):
            read(path)


def on_tokens():
    return nn.Sequential(nn.Embedding(10, 3), nn.Flatten(), nn.Linear(12, 2))


on_tokens.family = Family(inputs="integers")


def test_a_token_id_beyond_the_vocabulary_is_refused_before_training_and_in_predictions():
    ids, labels = np.random.default_rng(0).integers(10, size=(100, 4)), np.arange(100) % 2
    model = run(dataset=(ids, labels), model=on_tokens, K=2, R=1).estimator()
    ids[77, 2] = 10
    for act in (lambda: model.predict(ids), lambda: run(dataset=(ids, labels), model=on_tokens)):
        with pytest.raises(InputError, match="beyond the vocabulary"):
            act()


def enormous():
    return nn.Linear(10**7, 10**7)


@pytest.mark.parametrize(
    "keys", [{"model": "mlp", "hidden": "-".join(["9999"] * 20)}, {"model": enormous}]
)
def test_a_network_that_is_too_large_is_refused(keys, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 16e9}))
    with pytest.raises(InputError, match="smaller network"):
        run(**keys)


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ('<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>', "beyond row 1,048,576"),
        ('<row r="3">' + "<c><v>1</v></c>" * 1_000_000 + "</row>", "more than 4 MiB"),
        ('<row r="3">' + "<c/>" * 20_000 + "</row>", "column 16,384"),
        (f'<row r="3"><c t="inlineStr"><is><t>{"a" * 10**7}</t></is></c></row>', "4 MiB"),
        (f'<row r="3"><c t="inlineStr"><is><t>{"a" * 10**6}</t></is></c></row>', "131,072"),
    ],
    ids=["far row", "huge row", "wide row", "huge cell", "long cell"],
)
def test_a_small_workbook_that_spans_too_much_is_refused(row, fault, tmp_path):
    (book := openpyxl.Workbook()).active.append(["x", "y"])
    book.active.append([1, 2])
    book.save(tmp_path / "plain.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "plain.xlsx") as plain,
        zipfile.ZipFile(tmp_path / "rows.xlsx", "w", zipfile.ZIP_DEFLATED) as changed,
    ):
        for name in plain.namelist():
            changed.writestr(name, plain.read(name).decode().replace("</sheetD", f"{row}</sheetD"))
    with pytest.raises(InputError, match=fault):
        run(dataset=tmp_path / "rows.xlsx")


@pytest.mark.parametrize(("option", "value"), [("nodes", "1"), ("engine", "local")])
def test_an_option_written_as_a_key_is_refused_with_its_spelling(option, value):
    outcome = command("run", f"{option}={value}")
    assert outcome.code == 2
    assert f"Write --{option} {value}." in outcome.err
