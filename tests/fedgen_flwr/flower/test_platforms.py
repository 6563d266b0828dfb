"""What differs from one machine, container or hub data set to the next."""

import subprocess
import sys
import tomllib
from importlib import metadata

import datasets
import numpy as np
import pytest
from flwr.app import DEFAULT_TTL
from packaging.requirements import Requirement
from PIL import Image

from clients.data.read import hub, sources
from clients.protocol.data import DataSpec
from fedgen_flwr import InputError
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.engines import ray
from fedgen_flwr.flower.engines.local import LocalGrid
from fedgen_flwr.flower.engines.processes import free_port
from tests.support import ROOT, command, on_grid, patients, site_grid

INIT = ("deploy", "init", "--columns", "all")
SITES = {"sites": "north,south,west", "label-column": "ill", "R": 1, "baselines": False}


def test_a_message_outlives_a_long_timeout(tmp_path):
    lives = []

    class Watching(LocalGrid):
        def push_messages(self, messages):
            lives.extend(message.metadata.ttl for message in messages)
            return super().push_messages(messages)

    on_grid(site_grid(patients(), tmp_path, Watching), **SITES, features=0, timeout=2 * DEFAULT_TTL)
    assert min(lives) > 2 * DEFAULT_TTL


def test_a_site_says_so_if_it_trains_on_the_cpu_beside_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("clients.hardware.DEVICES", tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    (tmp_path / "nvidia0").touch()
    for device, count in (("auto", 3), ("cpu", 0)):
        results = on_grid(
            site_grid(patients(), tmp_path), **SITES, model="mlp", hidden="4", device=device
        )
        assert sum("driver 580" in warning for warning in results.summary["warnings"]) == count


def test_arrays_are_read_from_a_file_without_a_suffix(tmp_path):
    with (tmp_path / "rows").open("wb") as file:
        np.savez(file, x=np.eye(4), y=[0, 1, 0, 1])
    assert sources.load(DataSpec(str(tmp_path / "rows"))).x.shape == (4, 4)


def test_a_low_port_gets_the_step_that_lets_the_proxy_bind_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    low = command(*INIT, tmp_path / "low", "--port", 443).out
    assert "sysctl net.ipv4.ip_unprivileged_port_start=443" in low
    assert "sysctl" not in command(*INIT, tmp_path / "high", "--connection", "b").out


def test_a_check_without_a_server_names_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "flwr"))
    command(*INIT, tmp_path / "d", "--server", "127.0.0.1", "--port", free_port())
    outcome = command(
        "deploy", "check", "--folder", tmp_path / "d/sites/site-1", "--data", tmp_path / "no.csv"
    )
    assert outcome.code == 1
    assert [line.split()[:2] for line in outcome.out.splitlines()][:2] == [
        ["FAILED", "data"],
        ["FAILED", "server"],
    ]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("cnn", "num-supernodes=6 client-resources-num-cpus=4 client-resources-num-gpus=1.000"),
        ("svm", "num-supernodes=42 client-resources-num-cpus=1 client-resources-num-gpus=0.000"),
    ],
)
def test_a_ray_clusters_own_cores_and_gpus_are_counted(model, expected, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "unused")
    monkeypatch.setattr(ray, "_cluster", lambda: [(2, 0), (32, 4), (8, 2)])
    assert ray.federation_config(Keys.parse({"model": model}), None) == expected


def test_the_local_engine_needs_no_ray_and_an_intel_mac_is_asked_for_none():
    script = "import sys; sys.modules['ray'] = None; import fedgen_flwr; fedgen_flwr.run(R=1)"
    subprocess.run([sys.executable, "-c", script], check=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours, flowers = (
        next(r for r in map(Requirement, requirements) if r.name == "ray")
        for requirements in (project["dependencies"], metadata.requires("flwr"))
    )
    assert ours.specifier == flowers.specifier
    assert not ours.marker.evaluate({"sys_platform": "darwin", "platform_machine": "x86_64"})
    assert not ours.marker.evaluate({"sys_platform": "win32", "python_version": "3.13"})
    assert ours.marker.evaluate({"sys_platform": "linux", "platform_machine": "x86_64"})


def write_images(folder, **splits):
    folder.mkdir(exist_ok=True)
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"])
    )
    for name, labels in splits.items():
        pictures = [Image.new("L", (4, 4), 10 * at) for at in range(len(labels))]
        table = datasets.Dataset.from_dict({"image": pictures, "label": labels}, features)
        table.to_parquet(folder / f"{name}.parquet")
    return str(folder)


def test_hidden_labels_are_left_out_and_the_validation_split_then_tests(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(hub, "PATIENT_SECONDS", 0)
    folder = write_images(tmp_path / "set", train=[0, 1, -1, 0], test=[-1] * 5, validation=[1, 0])
    dataset = sources.load(DataSpec(folder))
    assert (list(dataset.y.codes), dataset.test_rows) == ([0, 1, 0, 1, 0], 2)
    assert list(dataset.x[:, 0, 0, 0]) == [0, 10, 30, 0, 10]
    assert len(dataset.notes) == 3
    assert "Decoding images" in capsys.readouterr().err


def test_a_subset_can_be_named(tmp_path):
    (folder := tmp_path / "set").mkdir()
    write_images(folder / "few", train=[0, 1])
    write_images(folder / "many", train=[0, 1, 1])
    configs = "".join(
        f"- config_name: {n}\n  data_files: {n}/train.parquet\n" for n in ("few", "many")
    )
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert len(sources.load(DataSpec(str(folder), subset="many")).x) == 3
    with pytest.raises(InputError, match=r"few.*with the key subset"):
        sources.load(DataSpec(str(folder)))
