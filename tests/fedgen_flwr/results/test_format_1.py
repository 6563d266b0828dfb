"""What the first release stored. Never regenerate the fixtures: they stand for users' folders."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedgen_flwr
from tests.support import ROOT, command, models, run

STUDIES = ["autos", "exact", "twins"]
FIGURES = "^(empirical_risk|population_risk|bytes_sent)$"


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_as_stored(results, name):
    tables = {"runs": FIGURES, "certificates": "^value", "contraction": "^q_"}
    for table, columns in tables.items():
        stored = getattr(fedgen_flwr.load(name), table).filter(regex=columns)
        found = getattr(results, table).filter(regex=columns)[: len(stored)]
        pd.testing.assert_frame_equal(found, stored, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("name", STUDIES)
def test_a_stored_configuration_gives_its_figures(name):
    shutil.copy(f"{name}/config.toml", "copy.toml")
    assert_as_stored(run("copy.toml"), name)


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.slow
def test_a_checkpoint_goes_on_to_the_stored_figures_and_takes_more_trials(name):
    resumed = fedgen_flwr.resume(f"{name}-stopped", trials=2, progress=False)
    assert_as_stored(resumed, name)
    assert fedgen_flwr.resume(name, trials=2, progress=False).report().exists()
    assert command("show", name).code == 0


def test_a_stored_model_predicts_and_starts_a_study_under_its_own_rules():
    assert command("evaluate", "autos", "visits.csv", "--json").json["risk"] < 0.4
    table = pd.read_csv("patients.csv")
    assert fedgen_flwr.load("exact").estimator().score(table, table["age"]) > 0.1
    keys = {"dataset": "patients.csv", "label_column": "ill", "client_column": "site"}
    keys |= {"features": 40, "lr": 1e-9}
    results = run(**keys, init="finished")
    start = fedgen_flwr.load("finished").model().parameters
    np.testing.assert_allclose(models(results)[0], start, atol=1e-6)
    assert results.certificates.set_index("name")["complexity"]["holdout"] == np.log(8)

    # Away from its folder, nothing says among how many it was picked.
    shutil.copy("finished/model.safetensors", "alone.safetensors")
    assert "holdout" in set(run(**keys, init="alone.safetensors").withheld["name"])


def test_a_truncated_summary_does_not_block_resume():
    summary = fedgen_flwr.load("exact").path / "summary.json"
    summary.write_bytes(summary.read_bytes()[:100])
    assert len(fedgen_flwr.resume("exact", trials=2, progress=False).runs) == 2
