"""The slow checks with real processes: `make test-faults`."""

import re
import subprocess
import time

import numpy as np
import pandas as pd
import pytest

import fedgen_flwr
from fedgen_flwr.flower.engines.ray import short_scratch
from tests.deployment.harness import Federation, Network, Service, compose, rounds_of, until
from tests.support import HOSPITALS, SMALL, models, patients, run
from tests.wards import AT_SITES, totals_by_round

pytestmark = [pytest.mark.faults, pytest.mark.xdist_group("faults")]

EMPTY_APP = {
    "pyproject.toml": """
[project]
name = "empty"
version = "1.0.0"
description = ""
license = "Apache-2.0"
[tool.flwr.app]
publisher = "tests"
components = { serverapp = "empty:server", clientapp = "empty:client" }
""",
    "empty.py": """
import time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    while len(list(grid.get_node_ids())) < 3:
        time.sleep(1)
    for _ in range(6):
        began = time.monotonic()
        grid.send_and_receive([Message(RecordDict(), n, "train") for n in grid.get_node_ids()])
        print(f"took {time.monotonic() - began}", flush=True)
""",
}


def kill_a_site(federation):
    federation.services["south"].kill()


def cut_a_link(federation):
    if not federation.network.isolated:
        pytest.skip("network namespaces cannot be made here")
    federation.network.ip("west", "link set net down")
    time.sleep(30)
    federation.network.ip("west", "link set net up")


def restart_the_superlink(federation):
    federation.services["superlink"].kill()


LONG = {"R": 3, "passes": 5, "baselines": False, "report": False}
MODELS = {
    "logistic": {"model": "logistic", "R": 50, "passes": 1},
    "svm": {"features": 200},
    "mlp": {"model": "mlp", "hidden": "16", "device": "cpu", "evaluate_every": 1},
}
FIRST_LOGGED = {"logistic": 5, "svm": 2, "mlp": 2}


def assert_as_the_plain_simulation(real, keys):
    plain = run(dataset=patients(), **HOSPITALS, **keys, min_count=5)
    assert real.config["secure-sums"]
    np.testing.assert_allclose(models(real), models(plain), rtol=0, atol=1e-6)
    masked = run(dataset=patients(), **HOSPITALS, **keys, min_count=5, secure_sums=True)
    figures = [name for name in masked.rounds if name.endswith(("risk", "loss"))]
    np.testing.assert_allclose(real.rounds[figures], masked.rounds[figures], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("disturb", "model"),
    [
        *((kill_a_site, model) for model in MODELS),
        (cut_a_link, "svm"),
        pytest.param(restart_the_superlink, "svm", marks=pytest.mark.deployment),
    ],
)
def test_a_disturbed_run_ends_in_the_undisturbed_model(federation, disturb, model):
    name, keys = f"{disturb.__name__}-{model}", LONG | MODELS[model]
    process = federation.study(name, label_column="ill", **keys)
    assert next(rounds_of(process)) == FIRST_LOGGED[model]
    disturb(federation)
    assert process.poll() is None
    federation.finish(process)
    assert_as_the_plain_simulation(fedgen_flwr.load(federation.results(name)), keys)


@pytest.mark.parametrize("model", MODELS)
def test_a_study_that_lost_a_site_resumes_to_the_same_model(federation, model):
    name, keys = f"resumed-{model}", LONG | MODELS[model]
    process = federation.study(name, label_column="ill", wait=5, **keys)
    assert next(rounds_of(process)) == FIRST_LOGGED[model]
    with federation.services["west"].stopped():
        assert "stayed away" in federation.finish(process, code=1)
    federation.operate("fedgen", "resume", name, "wait=120", "--engine", "fedgen")
    assert_as_the_plain_simulation(fedgen_flwr.load(federation.results(name)), keys)


@pytest.mark.deployment
def test_with_secure_sums_each_rounds_total_is_the_plain_one(federation):
    studies = [AT_SITES | keys | {"R": 2, "baselines": False} for keys in MODELS.values()]
    with federation.sites_with(min_count=1):  # for the same solver
        masked = federation.overhear(*studies)
    with federation.sites_with(secure_sums=[], min_count=1):
        plain = federation.overhear(*studies)
    for one, other in zip(masked, plain, strict=True):
        assert all(hasattr(reply, "words") for _, reply in one.pairs()[-9:])
        totals = totals_by_round(one)
        assert len(totals) == 2
        np.testing.assert_allclose(totals, totals_by_round(other), rtol=0, atol=1e-6)


def seconds_per_exchange(federation, name, **keys):
    process = federation.study(name, label_column="ill", **LONG, **keys)
    logged = np.array([(round_, time.monotonic()) for round_ in rounds_of(process)])
    rounds, seconds = logged[-1] - logged[0]
    federation.finish(process)
    return seconds / rounds, fedgen_flwr.load(federation.results(name)).summary["seconds"]


def test_benchmark_an_exchange_beside_an_empty_flower_app(federation, tmp_path):
    """Prints the ratios. Speed is no matter for a test, so it checks only that all were run."""
    seconds_per_exchange(federation, "warm")
    masked, plain = [], []
    for turn in range(3):
        masked.append(seconds_per_exchange(federation, f"masked-{turn}"))
        with federation.sites_with(secure_sums=[]):
            plain.append(seconds_per_exchange(federation, f"plain-{turn}"))
    (app := tmp_path / "empty").mkdir()
    for name, text in EMPTY_APP.items():
        (app / name).write_text(text)
    with Federation(tmp_path, federation.files, are_stock=True) as stock:
        output = stock.operate("flwr", "run", app, "fedgen", "--stream")
    empty = [float(seconds) for seconds in re.findall(r"took (\S+)", output)][1:]
    assert len(empty) == 5
    (ours, study), (_, plain_study) = np.mean(masked, axis=0), np.mean(plain, axis=0)
    print(
        f"\nAn exchange: FedGen {ours:.2f} s, an empty app {np.mean(empty):.1f} s, ratio "
        f"{ours / np.mean(empty):.2f}. A study: {study:.1f} s with secure sums, {plain_study:.1f} "
        f"s without, ratio {study / plain_study:.2f}"
    )


def test_a_resnet_finishes_a_round(tools, tmp_path):
    from PIL import Image

    rng = np.random.default_rng(0)
    for site, label, number in np.ndindex(2, 2, 40):
        (folder := tmp_path / f"site{site}/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(folder / f"{number}.png")
    with Federation(tmp_path, {name: tmp_path / name for name in ("site0", "site1")}) as sites:
        sites.finish(sites.study("resnet", model="resnet56", R=1, report=False))
        results = fedgen_flwr.load(sites.results("resnet"))
    assert results.model().card.layout.weights == 853_018 - 8 * 65
    assert results.runs["status"].tolist() == ["finished"]


@pytest.mark.deployment
def test_four_hospitals_as_supernodes_equal_the_simulation(tools, real_data, tmp_path):
    table, files = real_data / "heart-disease/train.csv", {}
    for site, rows in pd.read_csv(table, dtype=str).groupby("site"):
        files[site] = tmp_path / f"{site}.csv"
        rows.drop(columns="site").to_csv(files[site], index=False)
    keys = {
        "label_column": "disease",
        "drop_columns": "num",
        "missing": "chol=0",
        "model": "logistic",
        "baselines": False,
    }
    with Federation(tmp_path, files) as hospitals:
        for policy in hospitals.folder.glob("sites/*/policy.toml"):  # as `deploy init` wrote it
            policy.write_text(re.sub(r"(models|splits) = true", r"\1 = false", policy.read_text()))
        hospitals.finish(hospitals.study("heart", **keys))
        real = fedgen_flwr.load(hospitals.results("heart"))
    simulated = run(dataset=table, client_column="site", min_count=5, secure_sums=True, **keys)
    np.testing.assert_allclose(models(real), models(simulated), atol=1e-5)
    assert real.new_site()["low"].count() == 4
    assert real.patients["value"].count() > 60
    pd.testing.assert_frame_equal(real.new_site(), simulated.new_site(), atol=1e-6)
    pd.testing.assert_frame_equal(real.patients, simulated.patients)
    pd.testing.assert_frame_equal(real.decision_curve(), simulated.decision_curve(), atol=1e-6)
    page = (real.path / "report.html").read_text()
    assert all(part in page for part in ("At one new site", "Decision curve", "<td>people</td>"))


PROBE = """
import os, pathlib, torch

def net(task):
    machine = pathlib.Path(os.environ["FEDGEN_CACHE_DIR"]).name
    pathlib.Path({folder!r}, f"gpu-{{os.environ.get('CUDA_VISIBLE_DEVICES')}}-{{machine}}").touch()
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(task.inputs, task.classes))
"""


def test_a_simulation_works_on_both_nodes_of_a_ray_cluster(tools, tmp_path, request):
    network = Network(["head", "worker"])
    request.addfinalizer(network.close)
    if not network.isolated:
        pytest.skip("network namespaces cannot be made here")
    scratch, services = short_scratch(), {}
    request.addfinalizer(scratch.cleanup)
    for machine in ("head", "worker"):
        addresses = {
            "FEDGEN_HEAD": network.address["head"],
            "FEDGEN_ADDRESS": network.address[machine],
        }
        spec = compose(
            "ray", FEDGEN_DATA=tmp_path, FEDGEN_RESULTS=tmp_path / "results", **addresses
        )[machine]
        # Each machine's own disk: a node that has decoded the data has been given work.
        spec["environment"] |= {
            "RAY_TMPDIR": scratch.name,
            "FEDGEN_CACHE_DIR": str(tmp_path / f"cache-{machine}"),
        }
        spec["command"].append("--num-gpus=1")  # Ray schedules by the count, and needs no card
        service = services[machine] = Service(spec, network, machine, tmp_path / machine)
        request.addfinalizer(service.stop)
        until(
            lambda log=service.log: "Ray runtime started" in log.read_text(),
            120,
            f"Ray's {machine}",
        )
    keys = SMALL | {"trials": 8, "report": False}
    pairs = [f"{key}={value}" for key, value in keys.items()]
    command = network.on(
        "head", "fedgen", "run", *pairs, "name=cluster", "--engine", "ray", "--nodes", 4
    )
    subprocess.run(command, env=services["head"].environment, check=True, timeout=400)
    np.testing.assert_allclose(
        models(fedgen_flwr.load(tmp_path / "results/cluster")), models(run(**keys)), atol=1e-5
    )
    assert all(list(tmp_path.glob(f"cache-{machine}/*.rows")) for machine in services)

    (tmp_path / "probe.py").write_text(PROBE.format(folder=str(tmp_path)))
    command = network.on(
        "head", "fedgen", "run", "model=probe:net", "trials=8", "R=2", "--engine", "ray"
    )
    subprocess.run(command, env=services["head"].environment, cwd=tmp_path, check=True, timeout=400)
    assert {path.name for path in tmp_path.glob("gpu-*")} == {
        "gpu-0-cache-head",
        "gpu-0-cache-worker",
    }
