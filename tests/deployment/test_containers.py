"""The images and the manual's steps, in real containers. docs/deployment.md has the variables."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import fedgen_flwr
from fedgen_flwr.deploy.example_tables import example_tables
from fedgen_flwr.deploy.trial import compose_command
from fedgen_flwr.flower.engines.processes import free_port
from fedgen_flwr.flower.engines.submit import flower_environment
from tests.deployment.harness import until
from tests.support import HOSPITALS, ROOT, models, patients, run

pytestmark = pytest.mark.containers
ENGINE = os.environ.get("FEDGEN_CONTAINER_ENGINE", "docker")
USER = "4321:4321" if os.getuid() == 0 else f"{os.getuid()}:{os.getgid()}"
"""A user whom no image knows."""


def call(*words, code=0, cwd=ROOT, **variables):
    environment = flower_environment() | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
        timeout=1200,
    )
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout if code == 0 else done.stdout + done.stderr


def inspect(name):
    return json.loads(call(ENGINE, "inspect", name))[0]


def build(target, tag, folder=ROOT):
    options = ["--format=docker"] if ENGINE == "podman" else []  # its own has no health checks
    if base := os.environ.get("FEDGEN_BASE_IMAGE"):
        options.append(f"--build-arg=BASE_IMAGE={base}")
    words = ["build", "--network=host", "--file=docker/Dockerfile", f"--target={target}"]
    call(ENGINE, *words, *options, f"--tag={tag}", ".", cwd=folder)
    return inspect(tag)


@contextmanager
def podman_like_docker(folder):
    """Serve Docker's API, and run the health checks, which Podman leaves to systemd."""
    stop, socket = threading.Event(), folder / "podman.sock"

    def check_health():
        while not stop.wait(3):
            for name in call(
                "podman", "ps", "--filter=name=fedgen-", "--format={{.Names}}"
            ).split():
                subprocess.run(
                    ["podman", "healthcheck", "run", name], capture_output=True, check=False
                )

    service = subprocess.Popen(
        ["podman", "system", "service", "--time=0", f"unix://{socket}"], stderr=subprocess.DEVNULL
    )
    threading.Thread(target=check_health, daemon=True).start()
    try:
        until(socket.exists, 30, "Podman's service")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DOCKER_HOST", f"unix://{socket}")
            yield
    finally:
        stop.set()
        service.terminate()


@pytest.fixture(scope="module", autouse=True)
def images(tmp_path_factory):
    assert shutil.which(ENGINE), "set FEDGEN_CONTAINER_ENGINE to docker or podman"
    assert compose_command(), "Docker Compose is needed"
    built = {target: build(target, f"fedgen-{target}") for target in ("server", "site-small")}
    print({target: f"{image['Size'] / 1e9:.2f} GB" for target, image in built.items()})
    if ENGINE != "podman":
        yield built
        return
    with podman_like_docker(tmp_path_factory.mktemp("engine")):
        yield built


def in_small_image(*words, options=()):
    return call(
        ENGINE,
        "run",
        "--rm",
        "--network=none",
        f"--user={USER}",
        *options,
        "fedgen-site-small",
        *words,
    )


def test_the_small_image_trains_without_pytorch_and_ray_and_keeps_to_a_cpu_quota():
    packages = in_small_image("pip", "list", "--format=freeze").splitlines()
    assert not {"torch", "ray"} & {line.partition("==")[0] for line in packages}
    assert "With 95% confidence" in in_small_image("fedgen", "run", "features=0")
    script = "from fedgen_flwr.flower.engines import cores; print(cores())"
    assert in_small_image("python", "-c", script, options=["--cpus=1"]).strip() == "1"


def test_a_change_to_the_code_reinstalls_no_dependency(images, tmp_path):
    ignored = shutil.ignore_patterns(".venv", ".git", ".tools", "*cache*_")
    shutil.copytree(ROOT, source := tmp_path / "source", ignore=ignored)
    with (source / "clients/protocol/version.py").open("a") as file:
        file.write("# changed\n")
    changed = build("site-small", "fedgen-changed", source)["RootFS"]["Layers"]
    call(ENGINE, "rmi", "fedgen-changed")
    before = images["site-small"]["RootFS"]["Layers"]
    assert changed[:-2] == before[:-2]  # all but the copy of the code, and its installation
    assert changed[-1] != before[-1]


def test_one_command_tries_the_deployment(tmp_path):
    call("fedgen", "deploy", "trial", tmp_path / "trial", "--no-build")
    table = example_tables()["patients.csv"].query("site != 'synthetic-west'")
    local = run(dataset=table, label_column="disease", client_column="site", R=3, min_count=5)
    real = fedgen_flwr.load(tmp_path / "trial/results/trial")
    np.testing.assert_allclose(models(real), models(local), atol=1e-5)
    log = call("fedgen", "deploy", "log", "--folder", tmp_path / "trial/sites/synthetic-east")
    assert "left masked" in log
    assert "fedgen-trial" not in call(ENGINE, "ps", "--all")


def test_the_manuals_steps_survive_a_killed_site_and_give_the_local_models(tmp_path, request):
    folder, table, sites = tmp_path / "deployment", patients(), ("north", "south", "west")
    operator = {"FLWR_HOME": tmp_path / "flwr"}
    ports = ["--port", free_port(), "--control-port", free_port()]
    call(
        "fedgen",
        "deploy",
        "init",
        folder,
        "--server",
        "127.0.0.1",
        "--sites",
        ",".join(sites),
        *ports,
        **operator,
    )
    for site, rows in table.groupby("site"):
        (tmp_path / site).mkdir()
        rows.drop(columns="site").to_csv(tmp_path / site / "rows.csv", index=False)
    call("chown", "-R", USER, folder)
    # Here all share one machine, so the sites reach the proxy on its loopback.
    (shared := tmp_path / "shared.yaml").write_text("services: {site: {network_mode: host}}")
    runtime_ports = {site: free_port() for site in sites}

    def server(*words):
        files = ["-f", "docker/compose.server.yaml", "--env-file", folder / "server/server.env"]
        return call(*compose_command(), *files, *words, FEDGEN_USER=USER)

    def at(site, *words, code=0, **changed):
        files = ["-f", "docker/compose.site.yaml", "-f", shared, "-p", f"fedgen-{site}"]
        variables = {
            "FEDGEN_USER": USER,
            "FEDGEN_FOLDER": folder / "sites" / site,
            "FEDGEN_DATA": tmp_path / site,
            "FEDGEN_FILE": "rows.csv",
            "FEDGEN_RUNTIME_PORT": runtime_ports[site],
        }
        own = ["--env-file", folder / "sites" / site / "site.env"]
        return call(*compose_command(), *files, *own, *words, code=code, **variables | changed)

    request.addfinalizer(lambda: server("down"))
    for site in sites:
        request.addfinalizer(lambda site=site: at(site, "down", "--volumes", "--remove-orphans"))
    server("up", "--detach", "--wait")
    # With --rm, Podman 4.3 tells Compose that every container ended with 0.
    check = ("run", "--no-TTY", "site", "fedgen", "deploy", "check")
    assert "does not accept this site's key" in at("north", *check, code=1)
    for site in sites:
        call("flwr", "supernode", "register", folder / f"server/{site}.pub", "fedgen", **operator)
    assert "160 rows" in at("north", *check)
    assert "FEDGEN_USER to its owner" in at("north", *check, code=2, FEDGEN_USER="999:999")
    for site in sites:
        at(site, "up", "--detach", "--wait")

    # An editor saves by putting a new file in the old one's place.
    table.loc[table["site"] == "north", "age"] += 1
    table.query("site == 'north'").drop(columns="site").to_csv(
        draft := tmp_path / "draft", index=False
    )
    draft.replace(tmp_path / "north/rows.csv")

    keys = {"R": 4, "passes": 25, "trials": 2, "baselines": False}
    words = [
        f"sites={','.join(sites)}",
        "label-column=ill",
        "name=study",
        *(f"{k}={v}" for k, v in keys.items()),
    ]
    environment = flower_environment() | {"FLWR_HOME": str(operator["FLWR_HOME"])}
    with subprocess.Popen(
        ["fedgen", "run", *words, "--engine", "fedgen"], env=environment
    ) as study:
        try:
            until((folder / "results/study/checkpoint.safetensors").exists, 300, "the first round")
            at("south", "kill")
            assert study.poll() is None
            at("south", "start")
            assert study.wait(600) == 0
        finally:
            study.kill()
    real = fedgen_flwr.load(folder / "results/study")
    np.testing.assert_allclose(
        models(real), models(run(dataset=table, **HOSPITALS, **keys, min_count=5)), atol=1e-5
    )
    assert "left masked" in at("south", "run", "--no-TTY", "site", "fedgen", "deploy", "log")
    assert (real.path / "report.html").stat().st_uid == int(USER.partition(":")[0])
    assert inspect("fedgen-server-proxy-1")["State"]["Health"]["Status"] == "healthy"
