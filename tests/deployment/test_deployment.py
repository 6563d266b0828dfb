import json
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import fedgen_flwr
from fedgen_flwr.deploy.credentials import server_credentials, site_keys
from tests.deployment.harness import compose, until
from tests.support import DECLARED, HOSPITALS, RISKS, ROOT, command, models, patients, run
from tests.wards import (
    ALONE,
    AT_SITES,
    CELLS,
    first_sums_of_north,
    recover,
    with_names_and_notes,
    with_one_alone,
)

pytestmark = [pytest.mark.deployment, pytest.mark.xdist_group("deployment")]
LINEAR = {"model": "linear", "label_column": "age"}  # one round, where `logistic` takes 50
EXACT = {"model": "logistic", "R": 2, "baselines": False}
SHIFTED_CLOCK = """
import datetime
from flwr.supernode import node_auth_http_interceptor
from fedgen_flwr.cli import main
from fedgen_flwr.deploy import readiness

class Shifted(datetime.datetime):
    @classmethod
    def now(cls, zone=datetime.UTC):
        return datetime.datetime.now(zone) + datetime.timedelta(seconds={ahead})

node_auth_http_interceptor.now, readiness.datetime = Shifted.now, Shifted
main()
"""


def test_compose_accepts_every_file_and_nothing_is_open_or_root(tools):
    variables = {f"FEDGEN_{name}": "/x" for name in ("FOLDER", "DATA", "RESULTS")}
    variables |= {
        f"FEDGEN_{name}": "a"
        for name in ("SITE", "SITE_1", "SITE_2", "SITE_3", "SERVER", "HEAD", "ADDRESS")
    }
    variables |= {"FEDGEN_PORT": 1, "FEDGEN_CONTROL_PORT": 2}
    server, site, gpu, trial, ray, ray_gpu = (
        compose(*files.split(), **variables)
        for files in ("server", "site", "site gpu", "trial", "ray", "ray ray-gpu")
    )
    assert set(trial) == {*server, "site-1", "site-2", "site-3"}
    for service in (*gpu.values(), *ray_gpu.values()):
        assert service["build"]["target"] == "site-cuda"
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == [
            "gpu"
        ]
    for service in (*trial.values(), *site.values(), *ray.values()):
        assert (service["restart"], service["user"]) == ("unless-stopped", "1000:1000")
        assert "ports" not in service
        assert "--insecure" not in service["command"]


def test_compose_reads_back_a_folder_with_quotes_in_its_name(tools, tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    folder = tmp_path / """Anna's "$keys" \\ #1"""
    assert command("deploy", "init", folder, "--columns", "all").code == 0
    services = compose("server", env_file=folder / "server/server.env").values()
    sources = {volume["source"] for service in services for volume in service["volumes"]}
    assert str(folder / "results").replace("$", "$$") in sources  # as Compose prints a dollar


def test_three_sites_over_tls_get_the_local_engines_models_in_the_exchanges_of_one_run(federation):
    keys = {"R": 3, "trials": 3, "baselines": False, "per-round": 2}
    keys["strategy"] = "fedavg,examples.scaffold:Scaffold"
    for site in federation.files:
        (examples := federation.folder / "sites" / site / "examples").mkdir()
        shutil.copy(ROOT / "examples/scaffold.py", examples)
    with federation.sites_with(
        secure_sums=[], min_count=1, plug_ins=["examples.scaffold:Scaffold"]
    ):
        output = federation.finish(federation.study("svm", label_column="ill", **keys))
    assert f"Results: {federation.results('svm')}" in output
    real, local = (
        fedgen_flwr.load(federation.results("svm")),
        run(dataset=patients(), **HOSPITALS, **keys),
    )
    np.testing.assert_allclose(models(real), models(local), atol=1e-5)
    np.testing.assert_allclose(real.runs[RISKS], local.runs[RISKS], atol=1e-9)
    # Two more for the set-up, and up to one for each site to describe itself as it connects.
    assert real.summary["exchanges"] <= (3 + 1) + 2 + 3
    assert (real.path / "report.html").exists()


def test_forbidden_requests_are_refused_and_logged_and_the_bundle_never_runs(federation):
    forbidden = {
        "there is no column 'pain'": {"label_column": "pain"},
        "does not list the plug-in 'curious:learner'": {"model": "curious:learner"},
        "no other file": {"dataset": federation.files["south"]},
        "rows is below this site's min-rows=10": {"R": 20},
        "requires secure sums": {"secure_sums": False},
    }
    with federation.sites_with(columns=["age", "marker", "ill"]):
        outcomes = federation.overhear(*(AT_SITES | keys for keys in forbidden.values()))
    refused = "".join(re.findall(r"Refused.*\n(?:    - .*\n)+", federation.log("north")))
    for message, heard in zip(forbidden, outcomes, strict=True):
        assert message in heard.error
        assert message in refused


def test_the_server_receives_no_name_and_no_note(federation):
    table, secrets = with_names_and_notes(3)
    tries = ({}, {"independent_rows": True}, {"label_column": "name"}, {"time_column": "note"})
    with federation.sites_with(table, group_column="code"):
        grouped = AT_SITES | LINEAR | {"group_column": "code"}
        outcomes = federation.overhear(*(grouped | keys for keys in tries))
    assert [bool(heard.error) for heard in outcomes] == [False, False, True, True]
    everything = b"".join(heard.bytes for heard in outcomes).lower()
    assert b"cholesterol" in everything
    assert [secret for secret in secrets if secret.encode() in everything] == []


def test_no_patient_is_recovered_from_a_sites_own_sums(federation):
    table = with_one_alone()
    for row, (column, value, _) in enumerate(CELLS.values(), 5):  # rows that north trains on
        table.loc[row, [*ALONE, column]] = [*ALONE.values(), value]
    for least, expected in ((1, ALONE), (5, None)):
        with federation.sites_with(table, secure_sums=[], min_count=least):
            (heard,) = federation.overhear(AT_SITES | EXACT)
        sums = first_sums_of_north(heard)
        for *_, name in CELLS.values():
            assert (
                recover(*sums, name) == expected
                if expected
                else not sums[-1][sums[0].index(name)].any()
            )


def test_exact_fits_under_the_default_policy_are_those_without_protection(federation, tmp_path):
    table = with_one_alone("a category").drop(columns="implant")  # which only south has
    table.loc[::25, "blood"], table.loc[::31, "smoker"] = "rare", None  # now all sites have these
    table["lone"] = (table.index == 3).astype(int)
    with federation.sites_with(table):
        output = federation.finish(federation.study("linear", **LINEAR))
        assert "would give such sums away: lone." in " ".join(output.split())
        real = fedgen_flwr.load(federation.results("linear"))
        plain = run(dataset=table, **HOSPITALS | LINEAR, drop_columns="lone")
        pd.testing.assert_frame_equal(
            real.coefficients(), plain.coefficients(), atol=1e-6, rtol=1e-6
        )
        keys = {"model": "effects", "label_column": "ill"}
        assert "own sums: lone" in federation.finish(federation.study("refused", **keys), code=2)
        federation.finish(federation.study("effects", **keys, drop_columns="lone"))
    real = fedgen_flwr.load(federation.results("effects"))
    plain = run(dataset=table, **HOSPITALS | keys, drop_columns="lone")
    pd.testing.assert_frame_equal(real.coefficients(), plain.coefficients(), atol=1e-6, rtol=1e-6)


def test_a_dictionary_on_the_operators_machine_travels_with_the_study(federation):
    federation.finish(
        federation.study(
            "private", label_column="ill", model="logistic", epsilon=2, passes=2, **DECLARED
        )
    )
    results = fedgen_flwr.load(federation.results("private"))
    assert results.model().card.privacy.epsilon == 2
    assert results.config["dictionary"] != DECLARED["dictionary"]


def test_bad_input_at_the_sites_exits_2(federation):
    assert "there is no column 'il'" in federation.finish(
        federation.study("bad", label_column="il"), code=2
    )


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("site.key", site_keys()[0], "does not accept this site's key"),
        ("ca.crt", server_credentials("localhost")["ca.crt"], "CERTIFICATE_VERIFY_FAILED"),
    ],
    ids=["an unregistered key", "a wrong authority"],
)
def test_a_site_with_wrong_credentials_is_refused(federation, tmp_path, file, content, complaint):
    shutil.copytree(federation.folder / "sites/north", folder := tmp_path / "site")
    (folder / file).write_bytes(content)
    stranger = federation.start_site(f"wrong-{file}", "north", folder, restart=False)
    until(lambda: complaint in stranger.log.read_text(), 60, f"{complaint} in {stranger.log}")
    assert stranger.process.wait(60) == 1
    assert complaint in stranger.log.read_text().partition("Error: ")[2]
    assert "SuperNode ID" not in stranger.log.read_text()
    assert "SuperNode ID" in federation.services["north"].log.read_text()


@pytest.mark.parametrize(("ahead", "failed"), [(0, []), (8, ["clock"]), (-400, ["clock"])])
def test_a_site_is_told_whether_it_is_ready_and_its_node_stays_connected(federation, ahead, failed):
    script = SHIFTED_CLOCK.format(ahead=ahead)
    words = ["--folder", federation.folder / "sites/north", "--data", federation.files["north"]]
    words = federation.network.on(
        "north", "python", "-c", script, "deploy", "check", *words, "--json"
    )
    done = subprocess.run(words, env=federation.environment, capture_output=True, check=False)
    findings = {finding["subject"]: finding for finding in json.loads(done.stdout)}
    assert [subject for subject, finding in findings.items() if not finding["ready"]] == failed
    assert done.returncode == bool(failed)
    assert "160 rows" in findings["data"]["text"]
    assert ("key" in findings) == (not failed)
    assert ("set-ntp" in findings["clock"]["text"]) == bool(failed)
    nodes = json.loads(federation.operate("flwr", "supernode", "ls", "fedgen", "--format", "json"))
    assert [node["status"] for node in nodes["nodes"]] == ["online"] * 3


def test_a_site_reaches_the_fleet_routes_and_no_others(federation):
    def status(machine, port, path):
        return federation.request(machine, port, path, "POST")

    control = "/v1/control/list-runs"
    assert status("server", federation.control_port, control) not in (None, 403, 404)
    assert status("north", federation.port, "/v1/fleet/pull-messages") not in (None, 403, 404, 502)
    for path in (
        control,
        "/v1/runtime/get-nodes",
        "/health",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
    ):
        assert status("north", federation.port, path) == 403
    if federation.network.isolated:
        assert status("north", federation.control_port, control) is None
