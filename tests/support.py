"""What many tests share."""

import contextlib
import io
import json
import signal
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

import fedgen_flwr
from fedgen_flwr import cli, client_app
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.server import study_app
from fedgen_flwr.report.watcher import Watcher
from tests.wards import OPEN, write_policy

ROOT = Path(__file__).parent.parent
RISKS = ["empirical_risk", "population_risk", "generalization_error"]
SMALL = {"K": 4, "n": 24, "R": 3, "features": 600, "epochs": 6, "lr": 0.2}
HOSPITALS = {"label_column": "ill", "client_column": "site"}
DECLARED = {"dictionary": str(ROOT / "tests/fixtures/patients.toml")}
"""The dictionary of `patients`."""


def run(*recipe, **keys):
    return fedgen_flwr.run(*recipe, **{"progress": False, "report": False, **keys})


def small(**keys):
    return run(**{**SMALL, **keys})


def hear_ctrl_c():
    """For `preexec_fn`: a background job ignores SIGINT, and so would its children."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def models(results):
    return np.array([results.model(number).parameters for number in results.runs["run"]])


def on_grid(grid, **keys):
    """Run a study on a grid of the test's own."""
    watcher = Watcher()
    grid.serve(study_app(Keys.parse({"report": False, **keys}), watcher))
    return fedgen_flwr.load(watcher.folder)


def patients(sizes=(160, 140, 120), seed=0):
    """A table with sites, a category, a text label and missing values."""
    rng, rows = np.random.default_rng(seed), sum(sizes)
    table = pd.DataFrame(
        {
            "site": np.repeat(["north", "south", "west", "east"][: len(sizes)], sizes),
            "age": rng.integers(30, 80, rows),
            "marker": rng.normal(5, 2, rows).round(2),
            "pain": rng.choice(["none", "mild", "sévère"], rows),
        }
    )
    risk = (table["age"] - 55) / 10 + (table["marker"] - 5) + 2 * (table["pain"] == "sévère")
    table["ill"] = np.where(risk + rng.normal(size=rows) > 0.7, "yes", "no")
    table.loc[rng.random(rows) < 0.05, "marker"] = np.nan
    return table


def dictionary_of(table, **keys):
    """Draft a table's dictionary, mark it as public, and return its file."""
    folder = Path(tempfile.mkdtemp(dir=Path.home()))
    table.to_csv(folder / "table.csv", index=False)
    draft = command("dictionary", folder / "table.csv", *(f"{k}={v}" for k, v in keys.items())).out
    (path := folder / "dictionary.toml").write_text(
        draft.replace("\npublic = false", "\npublic = true")
    )
    return str(path)


def site_configs(table, folder, policy=OPEN, **extra):
    """Save each site's rows and a policy, and return the nodes' own configurations."""
    write_policy(policy_file := folder / "policy.toml", **policy)
    configs = []
    for name, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(path := folder / f"{name}.csv", index=False)
        own = {"data": str(path), "policy": str(policy_file), "records": str(folder / name)}
        configs.append({"name": name, **own, **extra.get(name, {})})
    return configs


def site_grid(table, folder, grid=LocalGrid, **extra):
    return grid(client_app.app, site_configs(table, folder, **extra))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*words):
    """Run `fedgen` in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["fedgen", *map(str, words)]),
        mock.patch("signal.signal"),
        mock.patch("fedgen_flwr.cli.gc"),
        mock.patch("fedgen_flwr.study.reporter.standing_by", contextlib.nullcontext),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            return Outcome(stop.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")
