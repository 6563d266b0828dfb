"""Real Flower and Ray processes."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile

import numpy as np
import psutil
import pytest
import torch
from flwr.cli.app_cmd.publish import _collect_file_paths, _validate_files

import fedgen_flwr
from clients.learners.neural.learner import NetworkLearner
from fedgen_flwr.flower.engines import cores, ray
from fedgen_flwr.flower.engines.processes import end_process_tree, free_port
from fedgen_flwr.flower.engines.submit import flower_environment
from tests.fedgen_flwr.algorithms import toy
from tests.fedgen_flwr.flower.test_measured import direct_risks
from tests.support import RISKS, ROOT, SMALL, command, hear_ctrl_c, models, run

pytestmark = pytest.mark.engines

RULE = """
import fedgen_flwr

class rule(fedgen_flwr.Algorithm):
    def update(self, state, round):
        return (round.model + round.mean) / 2, state
"""


def watch(process, seen):
    """Add a process's descendants to `seen`; return whether it still runs."""
    if process.poll() is None:
        try:
            seen.update(psutil.Process(process.pid).children(recursive=True))
        except psutil.Error:
            return False
        time.sleep(0.1)
    return process.poll() is None


def survivors(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_ray_agrees_with_local_with_a_users_rule_beside_ours(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(RULE)
    for example in ("scaffold.py", "balanced.py"):
        shutil.copy(ROOT / "examples" / example, tmp_path)
    keys = SMALL | {"K": 6, "intercept": True, "trials": 2, "per_round": 4, "global_lr": 0.8}
    keys |= {"strategy": "fedavg,relay,mine:rule,scaffold:Scaffold"}
    keys |= {"metrics": "balanced:BalancedError"}
    ray, local = run(**keys, engine="ray", nodes=5), run(**keys)
    np.testing.assert_allclose(models(ray), models(local), atol=1e-6)
    figures = [*RISKS, "population_balancederror"]
    np.testing.assert_allclose(ray.runs[figures], local.runs[figures], atol=1e-9)
    assert set(ray.differences("strategy")["strategy"]) == set(keys["strategy"].split(",")[1:])


def test_on_ray_each_example_under_each_fault_equals_a_plain_version(monkeypatch):
    monkeypatch.chdir(ROOT)
    toy.assert_all_equal_their_plain_versions(run(**toy.STUDY, engine="ray", nodes=2))


NOTEBOOK = """
import numpy, torch, fedgen_flwr
from flwr.serverapp.strategy import FedAdam

class Half(fedgen_flwr.Algorithm):
    def finish(self, job, trained):
        return fedgen_flwr.Update((job.start + trained) / 2)

net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
keys = dict(model=net, strategy=[Half, lambda: Half(), FedAdam()], K=2, R=2, epochs=1, report=False)
rows = []
ray = fedgen_flwr.run(**keys, engine="ray", nodes=1, on_round=rows.append)
assert len(rows) == len(ray.rounds) > 0
local = fedgen_flwr.run(**keys)
for run in range(3):
    numpy.testing.assert_allclose(ray.model(run).parameters, local.model(run).parameters, atol=1e-6)
"""


def test_a_notebooks_objects_work_on_ray():
    subprocess.run([sys.executable, "-c", NOTEBOOK], check=True)


def test_ray_sends_nothing_to_the_users_proxy(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # which never answers
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "example.org")
        assert run(**SMALL, engine="ray", nodes=1).status == "finished"
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_ray_agrees_with_local_on_personalised_and_compressed_methods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for example in ("moon.py", "top_k.py"):
        shutil.copy(ROOT / "examples" / example, tmp_path)
    keys = {"model": "resnet8", "K": 2, "n": 16, "R": 2, "lr": 0.01, "local": "moon:Contrast"}
    keys |= {"strategy": "fedper,fedbn,ditto,moon:Moon,top_k:TopK", "evaluate_every": 0}
    ray, local = run(**keys, engine="ray", nodes=1), run(**keys)
    np.testing.assert_allclose(models(ray), models(local), atol=1e-5)
    figures = [*RISKS, "population_personal_risk", "bytes_sent"]
    np.testing.assert_allclose(ray.runs[figures], local.runs[figures], atol=1e-9)


@pytest.mark.parametrize(
    ("words", "code"),
    [("dataset=synthetic-regression model=linear lr=1e9", 1), ("R=100 passes=1000", 130)],
)
def test_ray_exits_with_the_truth_and_leaves_no_process(words, code, out):
    seen = set()
    with subprocess.Popen(
        [sys.executable, "-m", "fedgen_flwr", "run", *words.split(), "--engine", "ray"],
        stderr=subprocess.PIPE,
        preexec_fn=hear_ctrl_c,
        text=True,
    ) as process:
        while watch(process, seen):
            if (
                code == 130
                and list(out.glob("*/summary.json"))
                and fedgen_flwr.load().summary["runs_planned"]
            ):
                process.send_signal(signal.SIGINT)
                process.wait(60)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == code
    assert len(seen) > 5
    assert survivors(seen) == []
    assert fedgen_flwr.load().status == ("failed" if code == 1 else "interrupted")


def test_ray_leaves_no_process_after_kill_9(out):
    seen, words = set(), ["run", "R=100", "passes=1000", "--engine", "ray"]
    with subprocess.Popen([sys.executable, "-m", "fedgen_flwr", *words]) as process:
        while watch(process, seen):
            if list(out.glob("*/summary.json")) and fedgen_flwr.load().summary["runs_planned"]:
                process.kill()
    assert len(seen) > 5
    deadline = time.monotonic() + 60
    while survivors(seen) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert survivors(seen) == []
    assert fedgen_flwr.load().status == "interrupted"


def test_an_unknown_connection_is_bad_input():
    outcome = command("run", "--engine", "nowhere")
    assert outcome.code == 2
    assert "local, ray, or a SuperLink" in outcome.err


@pytest.fixture
def flwr(tmp_path):
    """Flower's own command, whose detached SuperLink is ended afterwards."""
    ports = {
        name: str(free_port())
        for name in ("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT")
    }
    environment, seen = flower_environment() | ports | {"FLWR_HOME": str(tmp_path / "flwr")}, set()

    def call(*words):
        with (tmp_path / "log").open("w+") as log:
            process = subprocess.Popen(
                ["flwr", *words], cwd=tmp_path, env=environment, stdout=log, stderr=log
            )
            while watch(process, seen):
                pass
            log.seek(0)
            return log.read()

    yield call
    for process in survivors(seen):
        if process.is_running() and os.getsid(process.pid) == process.pid:
            end_process_tree(process)


def as_on_flower_hub(folder):
    """Copy the files that `flwr app publish` would upload, if it would accept them."""
    files = _collect_file_paths(ROOT.resolve())
    _validate_files(files)
    for file in files:
        target = folder / file.relative_to(ROOT.resolve())
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    return folder


def test_flwr_run_trains_refuses_bad_input_and_runs_another_app(flwr, tmp_path):
    copy = as_on_flower_hub(tmp_path / "from-the-hub")
    log = flwr("run", str(copy), "--run-config", "R=5 features=0", "--stream")
    assert len(re.findall(r"round +\d: error", log)) == 5
    results = fedgen_flwr.load()
    assert f"Results: {results.path}" in log
    np.testing.assert_allclose(models(results), models(run(R=5, features=0)), atol=1e-6)

    log = flwr("run", str(ROOT), "--run-config", "R=500", "--stream")
    assert log.count("a client has only n=100") == 1
    assert 'File "' not in log
    assert "only n=100" in command("show").out
    assert "finished:failed" in flwr("ls", "--format", "json")

    flwr("run", str(ROOT / "examples/own_app"), "--stream")
    results = fedgen_flwr.load()
    assert results.clients["client"].tolist() == ["shop-0", "shop-1"]
    assert results.runs["population_risk"][0] < 0.25


def test_flwr_run_measures_an_ordinary_app_with_flowers_own_strategies(flwr, tmp_path):
    for strategy in ("FedAvg", "FedAdam"):
        config = f"strategy='{strategy}' rounds=2 model-file='{tmp_path / 'model.pt'}'"
        log = flwr("run", str(ROOT / "examples/measure_app"), "--run-config", config, "--stream")
        results, risks = fedgen_flwr.load(), direct_risks(torch.load(tmp_path / "model.pt"), 2)
        assert f"Results: {results.path}" in log
        assert list(results.runs[RISKS[:2]].iloc[0]) == pytest.approx(risks.mean(axis=0))


def test_the_built_wheel_runs_a_recipe_on_both_engines_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    shutil.move(
        site / "experiments/recipes/rounds-effect.toml",
        site / "experiments/recipes/from-the-wheel.toml",
    )
    for engine in ("local", "ray"):
        words = [
            "run",
            "from-the-wheel",
            "dataset=digits",
            "trials=1",
            "R=2",
            "features=0",
            "report=false",
            "--engine",
            engine,
        ]
        subprocess.run(
            [sys.executable, "-m", "fedgen_flwr", *words],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(site)},
            check=True,
        )
    assert [study["status"] for study in command("list", "--json").json] == ["finished"] * 2


SHARING = """
import os, pathlib, torch

class net(torch.nn.Linear):
    def __init__(self, task):
        super().__init__(task.inputs, task.classes)

    def forward(self, x):
        if self.training:
            card = os.environ["CUDA_VISIBLE_DEVICES"]
            pathlib.Path({folder!r}, f"gpu{{card}}-{{os.getpid()}}").touch()
        return super().forward(x.flatten(1))
"""


@pytest.mark.skipif(cores() < 2, reason="each node needs a core")
def test_two_nodes_share_one_of_rays_logical_gpus(tmp_path, monkeypatch):
    (tmp_path / "sharing.py").write_text(SHARING.format(folder=str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    keys = {"model": "sharing:net", "trainer": "plain", "K": 4, "n": 30, "R": 6, "report": False}
    wanted = run(**keys, nodes=1)
    (tmp_path / f"gpu0-{os.getpid()}").unlink()
    monkeypatch.setattr(ray, "gpu_count", lambda: 1)  # Ray goes by the count, and needs no card
    monkeypatch.setattr(NetworkLearner, "copies_that_fit", lambda _: 2)
    found = run(**keys, engine="ray")
    workers = {path.name for path in tmp_path.glob("gpu*")} - {f"gpu0-{os.getpid()}"}
    assert [name.partition("-")[0] for name in workers] == ["gpu0", "gpu0"]
    np.testing.assert_allclose(models(found), models(wanted), atol=1e-5)
