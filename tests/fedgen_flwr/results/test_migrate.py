"""What each release stored. Never regenerate the fixtures: they stand for users' folders.

Commit d294884 wrote format-1, 4d73da8 format-2 and 213e3a7 format-3. The last of them also wrote
readings.json, with `readings`. The tables have what today's defaults read differently: copied rows,
a repeated identifier, a code for a missing value, and the categories 250.0 and 250.00.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import fedgen_flwr
from fedgen_flwr.model.coefficients import coefficients
from fedgen_flwr.model.saved import open_model
from tests.fedgen_flwr.results.readings import readings
from tests.support import HOSPITALS, ROOT, command, models, patients, run

FIXTURES = ROOT / "tests/fixtures"
READINGS = json.loads((FIXTURES / "readings.json").read_text())
TABLES = {"format-1": "patients.csv", "format-2": "clinic.csv", "format-3": "visits.csv"}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Takes 'format-N/study', enters a copy of that format, and returns the study and table."""

    def enter(place):
        release, name = place.split("/")
        shutil.copytree(FIXTURES / release, tmp_path / release)
        monkeypatch.chdir(tmp_path / release)
        monkeypatch.syspath_prepend(tmp_path / release)
        return name, "visits.csv" if name.startswith("autos") else TABLES[release]

    return enter


def test_a_stored_models_weights_keep_the_intervals_that_they_were_stored_with():
    model = open_model(FIXTURES / "format-3-weights.safetensors")
    released = pd.read_csv(FIXTURES / "format-3-weights.csv").fillna({"reference": ""})
    found = coefficients(model.parameters, model.card)
    pd.testing.assert_frame_equal(found, released, rtol=1e-5)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("place", READINGS)
@pytest.mark.slow
def test_every_reading_command_gives_the_figures_of_the_last_release(place, stored):
    name, table = stored(place)
    before = contents(name)
    found = readings(name, table)
    for action, expected in READINGS[place].items():
        if (place, action) == ("format-1/exact", "evaluate"):
            # That release also left out 11 new rows, whose inputs equal those of trained ones.
            assert found[action][0] == expected[0] + 11 == 240 - 168
            continue
        own, released = (np.ravel(figures).tolist() for figures in (found[action], expected))
        assert own == pytest.approx(released, abs=2e-5), action
    assert command("show", name, "--certificates").code == 0
    assert command("list", "--output-dir", ".").code == 0
    assert before.items() <= contents(name).items()


@pytest.mark.parametrize("place", ["format-1/finished", "format-2/svm", "format-3/trees"])
def test_a_stored_study_is_shown_and_its_model_predicts_as_it_did(place, stored):
    name, table = stored(place)
    assert "With 95% confidence" in command("show", name).out or name == "trees"
    scores = fedgen_flwr.load(name).estimator().decision_function(pd.read_csv(table, dtype=str))
    assert scores[::7] == pytest.approx(READINGS[place]["predict"], abs=2e-5)


@pytest.mark.parametrize(
    "place",
    [
        *("format-1/finished", "format-1/exact", "format-2/logistic"),
        *("format-3/trees", "format-3/private"),
        pytest.param("format-3/frozen", marks=pytest.mark.slow),
    ],
)
def test_a_stored_models_export_predicts_as_the_model_did(place, stored):
    name, table = stored(place)
    assert command("export", name, "model.onnx").code == 0
    session, rows = onnxruntime.InferenceSession("model.onnx"), pd.read_csv(table, dtype=str)
    inputs = {
        one.name: rows[one.name].to_numpy(object if "string" in one.type else float)
        for one in session.get_inputs()
    }
    if name == "exact":
        (found,) = session.run(["output_value"], inputs)
    else:
        found = session.run(["output_scores"], inputs)[0] @ [-1, 1]
    assert found[::7] == pytest.approx(READINGS[place]["predict"], abs=1e-4)


@pytest.mark.parametrize("place", ["format-2/app", "format-3/app"])
def test_an_apps_interval_keeps_its_width(place, stored):
    results = fedgen_flwr.load(stored(place)[0])
    found, margin = results.means().iloc[0], results.runs["population_risk_margin"].iloc[0]
    width = found["population_risk_high"] - found["population_risk_low"]
    assert width == pytest.approx(2 * margin, rel=0.03)


def test_a_guarantee_keeps_the_limits_of_the_rules_that_it_was_made_under(stored):
    name, _ = stored("format-3/second-rules")
    (guarantee,) = fedgen_flwr.load(name).headline_to_print()["guarantee"]
    assert "the clients that were drawn (2 of 3)" in guarantee
    assert "if the rows are independent" in guarantee


@pytest.mark.parametrize("place", ["format-1/twins", "format-3/groups", "format-3/grown"])
def test_a_stored_configuration_still_runs(place, stored, caplog):
    name, _ = stored(place)
    risks = run(f"{name}/config.toml").runs["population_risk"]
    assert "earlier release" in caplog.text
    assert len(risks) == len(old := fedgen_flwr.load(name).runs)
    if name == "twins":  # of a named data set, whose figures have not moved
        assert list(risks) == pytest.approx(list(old["population_risk"]))


@pytest.mark.parametrize(
    "place", ["format-1/stopped", "format-2/svm-stopped", "format-3/groups-stopped"]
)
def test_resume_runs_an_earlier_releases_study_anew_and_leaves_its_folder(place, stored):
    name, _ = stored(place)
    before = contents(name)
    results = fedgen_flwr.resume(name, trials=3, progress=False, report=False)
    assert contents(name) == before
    assert (results.path.parent, results.status) == (Path.cwd(), "finished")
    assert results.runs["trial"].nunique() == 3
    assert f"{name} is from an earlier release" in results.summary["notes"][0]


def test_an_old_folder_is_known_by_its_configuration_if_its_summary_is_cut_off(stored):
    name, _ = stored("format-1/exact")
    Path(name, "summary.json").write_text('{"format_ver')
    assert fedgen_flwr.resume(name, progress=False, report=False).path.name != name


def test_a_key_that_a_plugin_once_took_does_not_keep_its_folder_shut(stored):
    name, _ = stored("format-2/svm")
    config = Path(name, "parts/config.toml")
    text = re.sub(r'strategy = ".*"', 'strategy = "mine:Rule"', config.read_text())
    config.write_text(f'{text}optimizer = "lion"\nepsilon = 0.5\nfaulty = 0.3\n')
    found = fedgen_flwr.load(name).config
    assert (found["own-optimizer"], found["own-epsilon"]) == ("lion", "0.5")
    assert found["own-faulty"] == "0.3"


def test_a_stored_model_starts_a_study_that_knows_its_rows_and_how_it_was_picked(stored):
    name, table = stored("format-1/finished")
    keys = {"dataset": table, **HOSPITALS, "features": 40, "lr": 1e-9}
    keys |= {"kernel": "rbf", "gamma": 0.2, "intercept": False}
    results = run(**keys, init=name)
    start = fedgen_flwr.load(name).model().parameters
    np.testing.assert_allclose(models(results)[0], start, atol=1e-6)
    assert results.certificates.set_index("name")["complexity"]["holdout"] == np.log(8)

    # Away from its folder, nothing says among how many it was picked.
    shutil.copy(f"{name}/model.safetensors", "alone.safetensors")
    assert "holdout" in set(run(**keys, init="alone.safetensors").withheld["name"])


def test_todays_files_name_no_class(monkeypatch):
    monkeypatch.setattr("fedgen_flwr.study.recorder.CHECKPOINT_SECONDS", -1)
    monkeypatch.setattr("fedgen_flwr.study.recorder._CHECKPOINT_SHARE", 1e9)
    monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)
    files = contents(run(dataset=patients(), **HOSPITALS, model="logistic").path)
    assert {"checkpoint.safetensors", "000000.safetensors"} <= {path.name for path in files}
    classes = rb"ModelCard|DataSpec|Training|TrainedRows|Progress|ClientScores|Totals|Column\b"
    assert [path.name for path, content in files.items() if re.search(classes, content)] == []


def test_an_earlier_releases_study_is_paired_with_a_new_one_on_the_same_rows(stored):
    name, _ = stored("format-1/twins")
    new = run(f"{name}/config.toml")
    assert fedgen_flwr.compare(name, new)["paired"].iloc[-1]
