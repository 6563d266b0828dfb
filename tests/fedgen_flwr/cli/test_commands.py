import re
import stat
import subprocess
import sys
import tomllib

import pytest
import typer.main

import fedgen_flwr
from clients.protocol import __version__
from fedgen_flwr import cli
from fedgen_flwr.report.terminal import TerminalWatcher
from tests.support import ROOT, command, small

QUICK = ["K=3", "n=20", "features=100"]


@pytest.mark.parametrize("name", [*typer.main.get_command(cli.app).commands, "deploy init"])
def test_every_command_has_help(name):
    outcome = command(*name.split(), "--help")
    assert (outcome.code, "Usage:" in outcome.out, "\\[" in outcome.out) == (0, True, False)


def test_a_long_run_logs_its_rounds_and_show_and_list_find_it(monkeypatch):
    assert "round " not in command("run", *QUICK, "R=4", "report=false").err
    monkeypatch.setattr(TerminalWatcher, "seconds_between_rounds", 0)
    outcome = command("run", *QUICK, "R=4", "name=first")
    rounds = re.findall(r"round +\d: error [\d.]+% on training rows, (.*) on new rows", outcome.err)
    assert len(rounds) == 4
    assert f"wrong for {rounds[-1]} of new rows" in outcome.out
    assert "config.toml R=1,4,5,10 trials=20`" in outcome.out
    assert "±" not in outcome.out
    assert outcome.out == command("show").out == command("show", "first").out
    assert command("list", "--json").json[0]["status"] == "finished"
    assert "Sweep one to get advice" in command("advise").err


def test_with_json_each_command_prints_one_document():
    ran = command("run", *QUICK, "R=1,4", "trials=3", "report=false", "--json").json
    assert len(ran["headline"]["settings"]) == 2
    assert command("resume", "trials=4", "--json").json["runs_finished"] == 8
    assert command("advise", "--tolerance", "0.9", "--json").json["rounds"][0]["choice"] == {"R": 1}
    assert command("report", "--json").json["report"] == f"{ran['path']}/report.html"
    assert {"R", "gamma"} < {row["key"] for row in command("keys", "--json").json}
    assert command("run", "R=0", "--json").json["status"] == "failed"


def test_a_failed_run_exits_1():
    outcome = command("run", "dataset=synthetic-regression", "model=linear", "lr=1e9", "R=2")
    assert outcome.code == 1
    assert "Every run diverged" in outcome.err


def test_the_report_is_self_contained_and_a_notebook_shows_the_same():
    results = small(R=[1, 2], K=[2, 3], trials=3)
    page, cell = results.report().read_text("utf-8"), results._repr_html_()
    for text in (page, cell):
        assert all(sentence in text for sentence in results.headline()["finding"].split(". "))
        assert text.count('src="data:image/png') == text.count("<img") == 11
        assert "Paired differences from R=1" in text
    assert not re.search(r"https?://|<script|<link", page)
    assert "fedgen run" in page
    assert (results.path / "figures/rate.pdf").read_bytes().startswith(b"%PDF")


def test_a_users_module_named_clients_is_explained(tmp_path):
    (tmp_path / "clients.py").write_text("")
    done = subprocess.run(
        [sys.executable, "-c", "import fedgen_flwr"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert f"{tmp_path / 'clients.py'} hides it. Rename" in done.stderr


def test_the_public_names_exist_and_the_version_is_the_projects():
    assert all(getattr(fedgen_flwr, name) for name in fedgen_flwr.__all__)
    assert __version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_deploy_init_keeps_secrets_to_their_owner_and_out_of_git_and_bundles(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    folder = tmp_path / "project/keys"
    words = ("deploy", "init", folder, "--sites", "a,b", "--server", "fl.example.org")
    assert "--columns" in command(*words).err
    outcome = command(*words, "--columns", "age,ill")
    assert "each can subtract its own sums" in outcome.out
    policy = tomllib.loads((folder / "sites/a/policy.toml").read_text())
    assert (policy["columns"], policy["secure-sums"]) == (["age", "ill"], ["a", "b"])
    assert "flwr supernode register" in outcome.out
    assert all(
        stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in [folder, *folder.rglob("*")]
    )
    assert {path.name for path in (folder / "sites/a").iterdir()} == {
        ".gitignore",
        "ca.crt",
        "site.key",
        "policy.toml",
        "site.env",
    }
    connections = tomllib.loads((tmp_path / "flwr/config.toml").read_text())["superlink"]
    assert (connections["default"], connections["fedgen"]["address"]) == ("local", "127.0.0.1:9093")
    subprocess.run(["git", "init", "-q"], cwd=folder.parent, check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=folder.parent) == b""
    bundled = {".py", ".toml", ".md", ".yaml", ".yml", ".json"}
    assert {path.name for path in folder.rglob("*") if path.suffix in bundled} == {"policy.toml"}
    assert "never overwritten" in command("deploy", "init", folder).err
    assert "is taken" in command("deploy", "init", tmp_path / "other").err
