"""The commands that a site's owner runs."""

import inspect

import pandas as pd
import pytest
from flwr.supercore.inflatable import inflatable_utils

from fedgen_flwr import client_app
from fedgen_flwr.deploy.readiness import train_a_step
from fedgen_flwr.deploy.site import SiteFolder
from fedgen_flwr.flower.connection import shorten_back_off
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.engines.processes import free_port
from tests.support import command, on_grid, patients, site_configs
from tests.wards import AT_SITES, SITES

pytestmark = pytest.mark.slow

SGD = ("model=logistic", "solver=sgd")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    options = ["--sites", ",".join(SITES), "--server", "127.0.0.1", "--port", free_port()]
    assert (
        command("deploy", "init", tmp_path / "d", *options, "--columns", "age,pain,ill").code == 0
    )
    site_configs(patients(), tmp_path)
    own = (tmp_path / "d/sites" / name for name in SITES)
    return [SiteFolder(at, tmp_path / f"{at.name}.csv", at / "records") for at in own]


def check(site, *keys):
    outcome = command(
        "deploy", "check", "--folder", site.folder, "--data", site.data, *keys, "--json"
    )
    return {finding["subject"]: finding for finding in outcome.json}


def bullets(text):
    return {line.strip() for line in text.splitlines() if line.startswith("    - ")}


def test_the_check_foretells_what_the_log_then_shows(folders):
    north = folders[0]
    found = check(north, "label-column=ill", "model=logistic")
    assert "Only these columns may be read: age, pain, ill" in found["policy"]["text"]
    assert "Names of categories: 'mild', 'none', 'sévère'" in found["study"]["text"]
    assert "No request has come yet" in command("deploy", "log", "--folder", north.folder).out

    grid = LocalGrid(client_app.app, [site.node_config for site in folders])
    on_grid(grid, **AT_SITES, model="logistic", name="first")
    log = command("deploy", "log", "--folder", north.folder).out
    assert log.startswith("Study first, begun 20")
    fingerprint = found["policy"]["text"].rpartition(" is ")[2].rstrip(".")
    assert f"- north: {fingerprint}" in bullets(log)
    differing = ("The site's pub", "The sites that", "A random name", *SITES, "logistic")
    before, after = (
        {line for line in bullets(text) if not line.removeprefix("- ").startswith(differing)}
        for text in (found["study"]["text"], log)
    )
    assert before == after
    assert check(north, "label-column=ill", "model=logistic")["study"]["ready"]  # with pinned keys
    assert "- logistic: trial 0, rounds 50, training risk 0." in log
    assert not any("Describe." in line or "Request." in line for line in after)  # all have words


def test_the_check_says_why_a_study_would_be_refused(folders):
    found = check(folders[0], "label-column=ill", *SGD, "R=50")["study"]
    assert not found["ready"]
    assert "min-rows=10" in found["text"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ((*SGD, "R=50"), "'west'"),
        ((), "revealing-models"),
        (("model=logistic", "trials=5"), "several-splits"),
    ],
)
def test_the_check_blames_no_other_site(folders, keys, words):
    text = check(folders[2], "label-column=ill", *keys)["study"]["text"].splitlines()[0]
    assert words in text
    assert [name for name in ("north", "south", "stand-in") if name in text] == []


def test_a_small_site_that_only_evaluates_passes_the_check(folders):
    west = folders[2]
    pd.read_csv(west.data).head(18).to_csv(west.data, index=False)
    settings = west.folder / "site.env"
    settings.write_text(settings.read_text().replace("ROLE=train", "ROLE=unseen"))
    assert check(west, "label-column=ill", "R=2", "classes=no,yes")["study"]["ready"]


def test_the_check_is_unsure_where_only_the_other_sites_rows_can_tell(folders):
    west = folders[2]
    table = pd.read_csv(west.data)
    table.assign(ill=["yes"] + ["no"] * (len(table) - 1)).to_csv(west.data, index=False)
    found = check(west, "label-column=ill", "model=logistic", "classes=no,yes")["study"]
    assert found["ready"] is None


def test_the_check_finds_a_repeated_patient_number_without_a_study(folders):
    north = folders[0]
    table = pd.read_csv(north.data)
    table.assign(patient_id=table.index // 2).to_csv(north.data, index=False)
    found = check(north)["data"]
    assert (found["ready"], 'group-column = "patient_id"' in found["text"]) == (False, True)


def test_a_step_of_training_is_what_the_check_of_a_gpu_takes(monkeypatch):
    steps = []
    monkeypatch.setattr("torch.optim.SGD.step", lambda own: steps.extend(own.param_groups))
    train_a_step("cpu")
    assert all(weights.grad is not None for weights in steps[0]["params"])


def test_the_check_has_words_for_all_that_trees_send(folders):
    policy = folders[0].folder / "policy.toml"
    policy.write_text(
        policy.read_text().replace("revealing-models = false", "revealing-models = true")
    )
    found = check(folders[0], "label-column=ill", "model=trees", "R=2")["study"]
    assert found["ready"]
    assert not any("Request." in line or "Sums." in line for line in bullets(found["text"]))


def test_a_damaged_line_of_the_log_hides_no_other(folders):
    grid = LocalGrid(client_app.app, [site.node_config for site in folders])
    folders[0].records.mkdir()
    (folders[0].records / "log.jsonl").write_bytes(b'{"time": "\xe2')
    on_grid(grid, **AT_SITES, model="logistic")
    log = command("deploy", "log", "--folder", folders[0].folder).out
    assert "1 lines of the log are damaged" in log
    assert "Requests from the server: 63," in log


def test_a_folder_without_a_policy_is_refused_with_the_command_that_writes_one(folders):
    north = folders[0]
    (north.folder / "policy.toml").unlink()
    settings = north.folder / "site.env"  # as the first release wrote it
    settings.write_text(settings.read_text() + "FEDGEN_MIN_ROWS=10\n")
    outcome = command("deploy", "site", "--folder", north.folder, "--data", north.data)
    assert (outcome.code, "`fedgen deploy policy --folder" in outcome.err) == (2, True)
    words = ("deploy", "policy", "--folder", north.folder, "--sites", ",".join(SITES))
    assert command(*words, "--columns", "age,ill").code == 0
    assert check(north, "label-column=ill", "model=logistic")["study"]["ready"]
    assert "never overwritten" in command(*words, "--columns", "all").err


def test_flower_still_has_the_back_off_that_is_shortened():
    shorten_back_off()
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        assert inspect.signature(pull).parameters["initial_backoff"].default < 0.1
