"""Sites that stay up: through lost responses, stopped studies, large models and changes."""

import shutil
import time
from collections import Counter

import numpy as np
import psutil
import pytest

import fedgen_flwr
from tests.deployment.harness import Federation, rounds_of, until
from tests.support import DECLARED, HOSPITALS, models, patients, run, site_configs

pytestmark = pytest.mark.faults
in_ci = pytest.mark.deployment
on_the_flaky_sites = pytest.mark.xdist_group("flaky")
KEYS = {"R": 3, "passes": 3, "features": 200, "baselines": False, "report": False}
QUIET = {"label_column": "ill", "baselines": False, "report": False}


def files_of(table, folder):
    return {site["name"]: site["data"] for site in site_configs(table, folder)}


@pytest.fixture(scope="module")
def flaky(tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("flaky")
    with Federation(folder, files_of(patients(), folder), faulty="west") as running:
        yield running


@in_ci
@on_the_flaky_sites
@pytest.mark.parametrize(
    "faults",
    [
        ["drop pull-messages"],
        ["drop pull-object", "drop push-messages", "drop push-object", "fail pull-messages"],
        ["delay push-messages"],  # as if the site were still training
        ["restart"],
    ],
    ids=lambda faults: faults[0],
)
def test_a_fault_on_the_way_changes_no_model_and_trains_nothing_twice(flaky, faults):
    name = faults[0].replace(" ", "-")
    process = flaky.study(name, label_column="ill", **KEYS)
    next(rounds_of(process))
    began = time.monotonic()
    for fault in faults:
        if fault == "restart":
            flaky.services["proxy"].kill()
        else:
            (flaky.faults / fault).touch()
    flaky.finish(process)
    print(f"\nWith {faults}, the study's other rounds took {time.monotonic() - began:.0f} s")
    assert not list(flaky.faults.iterdir())
    real = fedgen_flwr.load(flaky.results(name))
    plain = run(dataset=patients(), **HOSPITALS, **KEYS, min_count=5)
    np.testing.assert_allclose(models(real), models(plain), rtol=0, atol=1e-6)
    north, west = (
        Counter(
            e["asked"]["round"]
            for e in flaky.records(site).entries()
            if "round" in e.get("asked", "")
        )
        for site in ("north", "west")
    )
    assert west == north


@in_ci
@on_the_flaky_sites
def test_a_failed_heartbeat_is_followed_by_another(flaky):
    (fault := flaky.faults / "fail send-node-heartbeat").touch()
    until(lambda: not fault.exists(), 60, "a heartbeat")
    failed_at, health = time.time(), flaky.records("west").folder / "online"
    until(lambda: health.stat().st_mtime > failed_at, 60, "the next heartbeat")
    assert "(HTTP 500)" in flaky.services["west"].log.read_text()


@in_ci
@on_the_flaky_sites
def test_a_site_that_is_working_outlives_a_stopped_study(flaky):
    site, process = flaky.services["west"], flaky.study("stopped", label_column="ill", **KEYS)
    before = site.process
    next(rounds_of(process))
    (fault := flaky.faults / "delay push-messages").touch()
    until(lambda: not fault.exists(), 60, "a reply")
    process.terminate()
    flaky.finish(process, code=130)
    until(lambda: "its message is dropped" in site.log.read_text(), 60, "the site to notice")
    assert (site.process, before.poll()) == (before, None)


def test_a_sites_memory_does_not_grow(tools, tmp_path):
    """Five studies of a model of 10 MB, of which two are stopped half-way."""
    keys = QUIET | {"model": "mlp", "hidden": "1600-1600", "schedule": "epochs", "batch_size": 64}
    keys |= {"evaluate_every": 0, "certificates": False}
    rounds = 40
    with Federation(tmp_path, files_of(patients((160,)), tmp_path)) as alone:
        site, at_once, resident = alone.services["north"], [], []
        first_process = site.process
        for number in range(5):
            is_stopped = number in (1, 3)
            process = alone.study(f"study-{number}", **keys, R=80 if is_stopped else rounds)
            if is_stopped:
                due = answered(site) + 5 + rounds
                until(lambda due=due: answered(site) >= due, 600, "enough rounds")
                process.terminate()
            alone.finish(process, code=130 if is_stopped else 0)
            at_once.append(psutil.Process(site.process.pid).memory_info().rss / 1e6)
            time.sleep(8)  # after which an idle site has returned what it freed
            resident.append(psutil.Process(site.process.pid).memory_info().rss / 1e6)
        print(
            f"\nThe site's MB as each study ends: {np.round(at_once)}; idle: {np.round(resident)}"
        )
        assert site.process is first_process
    assert max(resident) < 1.1 * resident[0]


def answered(site):
    return site.log.read_text().count("Answering a message")


@in_ci
def test_a_model_of_100_megabytes_finishes_two_rounds_under_masks(tools, tmp_path):
    keys = {"model": "mlp", "hidden": "5000-5000", "R": 2, "batch_size": 64, "epochs": 1}
    with Federation(tmp_path, files_of(patients((160, 140)), tmp_path)) as two:
        two.finish(two.study("large", **QUIET, **keys))
        results = fedgen_flwr.load(two.results("large"))
    assert results.config["secure-sums"]
    assert models(results).nbytes > 1e8
    assert results.runs["status"].tolist() == ["finished"]


@in_ci
def test_sites_keep_what_they_have_when_one_joins_or_leaves_and_the_certificate_changes(
    tools, tmp_path
):
    files = files_of(patients((160, 140, 120, 130)), tmp_path)
    first = {name: file for name, file in files.items() if name != "east"}
    private = QUIET | DECLARED | {"model": "logistic", "epsilon": 1, "passes": 2}
    with Federation(tmp_path, dict(first), later=["east"]) as sites:
        folders = {name: sites.folder / "sites" / name for name in files}
        edit_policies(map(folders.get, first), "epsilon = inf", "epsilon = 5")
        sites.finish(sites.study("three", **private))
        kept = {name: (folders[name] / "policy.toml").read_text() for name in first}
        spent = sites.records("north").spent()

        on_server = ("--deployment", sites.folder)
        said = sites.operate("fedgen", "deploy", "add", "east", "--columns", "all", *on_server)
        assert "give its own sums away" in (folders["east"] / "policy.toml").read_text()
        sites.files["east"] = files["east"]
        sites.start_site("east", "east", folders["east"])
        sites.operate("fedgen", "deploy", "renew", *on_server)
        for folder in folders.values():
            shutil.copy(sites.folder / "server/ca.crt", folder)
        for name in ("superlink", "studies", "proxy"):
            sites.services[name].kill()
        until(lambda: sites.request("north", sites.port, "/v1/fleet/x") == 404, 90, "the restart")
        assert kept == {name: (folders[name] / "policy.toml").read_text() for name in first}

        assert "change secure-sums" in sites.finish(sites.study("unaccepted", **private), code=2)
        line = next(line.strip() for line in said.splitlines() if "secure-sums =" in line)
        edit_policies(map(folders.get, first), 'secure-sums = ["north", "south", "west"]', line)
        sites.finish(sites.study("four", **private))
        assert sites.records("north").spent() == pytest.approx(2 * spent)
        assert "Study three" in sites.log("north")
        assert len(fedgen_flwr.load(sites.results("four")).clients) == 4

        leaver = sites.services["west"].process
        sites.operate("fedgen", "deploy", "remove", "west", *on_server)
        assert leaver.wait(60) == 1
        until(lambda: "give its own sums" in sites.services["west"].log.read_text(), 90, "a word")
        assert "HTTP 401" in sites.services["west"].log.read_text()


def edit_policies(folders, old, new):
    for folder in folders:
        text = (policy := folder / "policy.toml").read_text()
        assert old in text
        policy.write_text(text.replace(old, new))
