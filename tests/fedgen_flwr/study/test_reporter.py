"""The process that draws the report while the command trains."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import fedgen_flwr
from tests.support import command, patients

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="no process is forked"
)


@contextmanager
def under_way(*keys, small=("K=3", "n=20", "features=100")):
    """Yield a command that has made its results folder, and its reporter."""
    words = [sys.executable, "-m", "fedgen_flwr", "run", *small, *keys]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as study:
        assert study.stderr.readline().startswith("Starting")
        (reporter,) = psutil.Process(study.pid).children()
        yield study, reporter


@pytest.mark.slow
def test_its_report_is_the_one_that_python_writes(tmp_path):
    patients().to_csv(file := tmp_path / "patients.csv", index=False)
    table = (f"dataset={file}", "label-column=ill", "client-column=site", "features=100")
    with under_way(*table, "unseen=each", "R=1,4", "trials=2", small=()) as (study, reporter):
        printed, said = study.communicate()
    assert "Report: " in printed
    assert "Traceback" not in said
    assert not reporter.is_running()
    results = fedgen_flwr.load()
    files = [results.path / "report.html", *results.path.glob("figures/*.png")]
    forked = [file.read_bytes() for file in files]
    results.report()
    assert forked == [file.read_bytes() for file in files]


@pytest.mark.slow
def test_its_error_is_the_commands(out):
    with under_way("name=blocked") as (study, reporter):
        reporter.suspend()
        (out / "blocked/report.html").mkdir()
        reporter.resume()
        assert "could not be written (Is a directory)" in study.communicate()[1]
    assert study.returncode == 1


@pytest.mark.slow
def test_if_it_is_killed_the_runs_are_kept_and_the_remedy_works():
    with under_way() as (study, reporter):
        reporter.kill()
        assert "The runs are kept, and `fedgen resume" in study.communicate()[1]
    assert (study.returncode, len(fedgen_flwr.load().runs)) == (1, 1)
    assert "Report: " in command("resume").out


def test_it_ends_if_the_command_is_killed():
    with under_way("passes=1000") as (study, _):
        study.kill()
        said = study.communicate(timeout=60)[1]  # the pipes stay open while the reporter lives
    assert "Traceback" not in said
