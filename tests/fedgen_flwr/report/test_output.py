"""Output that holds users' text, and files that cannot be written or were damaged."""

import csv
import errno
import os
import subprocess
import sys
import warnings

import pytest

import fedgen_flwr
from fedgen_flwr.report.paper import sites_block
from fedgen_flwr.results import files
from tests.support import HOSPITALS, command, patients, run, small


def renamed(name):
    return patients().replace({"site": {"north": name}})


def test_a_carriage_return_in_a_name_splits_no_row():
    results = run(dataset=renamed("a\r=1+1"), **HOSPITALS, features=0)
    with (results.path / "clients.csv").open(newline="") as file:
        assert [row["client"] for row in csv.DictReader(file)] == ["a\r=1+1", "south", "west"]


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    renamed("Łódź").to_csv(path := tmp_path / "rows.csv", index=False)
    words = [f"dataset={path}", "label-column=ill", "client-column=site", "features=0"]
    shown = subprocess.check_output(
        [sys.executable, "-m", "fedgen_flwr", "run", *words, "report=false"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert "\\u0141ód\\u017a" in shown.decode("cp1252")


def test_a_name_is_not_read_as_markup_or_as_an_emoji():
    name = "[bold]a:smile:"
    run(dataset=renamed(name), **HOSPITALS, features=0)
    lines = command("show").out.splitlines()
    assert any(line.startswith(name) for line in lines)  # in a table
    assert any(line.startswith(f"Clients: {name}") for line in lines)


def test_no_figure_draws_a_box_for_a_chinese_name():
    results = run(dataset=renamed("北京"), **HOSPITALS, features=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        assert "北京" in results.report().read_text("utf-8")


def test_the_rate_is_drawn_with_the_margin_that_tuning_picked():
    results = small(R=[1, 2], margin=[0.1, 0.3], tune="margin")
    assert (results.report().parent / "figures/rate.png").exists()


def test_a_column_named_rows_has_a_row_of_its_own_beside_the_count():
    results = run(dataset=patients().rename(columns={"age": "rows"}), **HOSPITALS, features=0)
    counts, means = (row for row in sites_block(results.sites).rows if row[0] == "rows")
    assert counts[1:] == ["160", "140", "120"]
    assert len(means) == len(counts)


def test_a_full_disk_leaves_no_part_of_the_predictions(tmp_path, monkeypatch):
    patients().to_csv(path := tmp_path / "rows.csv", index=False)
    words = ["predict", run(dataset=path, **HOSPITALS, features=0).path, path]
    words += ["--output", tmp_path / "predicted.csv"]

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(files.os, "fsync", full)
        assert "No space left" in command(*words).err
    assert command(*words).code == 0


def test_damage_inside_a_part_is_explained():
    results = small()
    part = next(results.path.glob("parts/*.safetensors"))
    part.write_bytes(part.read_bytes().replace(b"PAR1", b"\0\0\0\0"))
    assert "is damaged. Delete it" in command("report").err


def test_resume_mends_a_truncated_summary_of_the_latest_study():
    small(name="earlier")
    (summary := small(name="latest").path / "summary.json").write_text('{"format_ver')
    assert f"fedgen resume {summary.parent}" in command("show").err
    assert command("resume").code == 0
    assert fedgen_flwr.load("latest").status == "finished"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run", "A recipe or a TOML"),
        ("predict", "Rows in the form"),
        ("deploy init", "A new folder"),
    ],
)
def test_help_describes_the_positional_arguments(name, text):
    assert text in " ".join(command(*name.split(), "--help").out.replace("│", "").split())
