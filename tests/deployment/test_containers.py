"""The images and the manual's steps, in real containers. CONTRIBUTING.md has the setup."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import fedgen_flwr
from fedgen_flwr.deploy.example_tables import example_tables
from fedgen_flwr.deploy.trial import compose_command
from fedgen_flwr.flower.engines.processes import free_port
from fedgen_flwr.flower.engines.submit import flower_environment
from tests.deployment.harness import admit_every_study, until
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


def in_image(target, *words, options=()):
    as_user = ("--rm", "--network=none", f"--user={USER}")
    return call(ENGINE, "run", *as_user, *options, f"fedgen-{target}", *words)


def test_the_small_image_has_only_what_a_site_needs_and_keeps_to_a_cpu_quota():
    packages = in_image("site-small", "pip", "list", "--format=freeze").splitlines()
    assert not {"torch", "ray", "matplotlib"} & {line.partition("==")[0] for line in packages}
    assert "With 95% confidence" in in_image("server", "fedgen", "run", "features=0")
    script = "from fedgen_flwr.flower.engines import cores; print(cores())"
    assert in_image("site-small", "python", "-c", script, options=["--cpus=1"]).strip() == "1"


def test_a_change_to_the_code_reinstalls_no_dependency(images, tmp_path):
    ignored = shutil.ignore_patterns(".venv", ".git", ".tools", "*cache*_")
    shutil.copytree(ROOT, source := tmp_path / "source", ignore=ignored)
    with (source / "clients/protocol/__init__.py").open("a") as file:
        file.write("# changed\n")
    changed = build("site-small", "fedgen-changed", source)["RootFS"]["Layers"]
    call(ENGINE, "rmi", "fedgen-changed")
    before = images["site-small"]["RootFS"]["Layers"]
    assert changed[:-2] == before[:-2]  # all but the copy of the code, and its installation
    assert changed[-1] != before[-1]


def test_one_command_tries_the_deployment(tmp_path):
    call("fedgen", "deploy", "trial", tmp_path / "trial", "--no-build")
    table = example_tables()["patients.csv"].query("site != 'synthetic-west'")
    local = run(
        dataset=table, label_column="disease", client_column="site", model="logistic", min_count=5
    )
    real = fedgen_flwr.load(tmp_path / "trial/results/trial")
    np.testing.assert_allclose(models(real), models(local), atol=1e-5)
    log = call("fedgen", "deploy", "log", "--folder", tmp_path / "trial/sites/synthetic-east")
    assert "left masked" in log
    assert "fedgen-trial" not in call(ENGINE, "ps", "--all")


class Consortium:
    """A deployment in containers. All share this machine, so sites reach the proxy on loopback."""

    def __init__(self, root, request, sites, **variables):
        self.root, self.folder, self.variables = root, root / "deployment", variables
        self.operator = {"FLWR_HOME": str(root / "flwr")}
        options = ["--server", "127.0.0.1", "--sites", ",".join(sites)]
        options += ["--port", free_port(), "--control-port", free_port(), "--columns", "all"]
        call("fedgen", "deploy", "init", self.folder, *options, **self.operator)
        for site in sites:
            admit_every_study(self.folder / "sites" / site)
        call("chown", "-R", USER, self.folder)
        (root / "shared.yaml").write_text("services: {site: {network_mode: host}}")
        self.sites = sites
        request.addfinalizer(lambda: self.server("down"))
        for site in sites:
            (root / site).mkdir()
            request.addfinalizer(partial(self.at, site, "down", "--volumes", "--remove-orphans"))

    def server(self, *words):
        files = [
            "-f",
            "docker/compose.server.yaml",
            "--env-file",
            self.folder / "server/server.env",
        ]
        return call(*compose_command(), *files, *words, FEDGEN_USER=USER)

    def at(self, site, *words, code=0, **changed):
        files = ["-f", "docker/compose.site.yaml", "-f", self.root / "shared.yaml"]
        own = ["-p", f"fedgen-{site}", "--env-file", self.folder / "sites" / site / "site.env"]
        variables = self.variables | {
            "FEDGEN_USER": USER,
            "FEDGEN_FOLDER": self.folder / "sites" / site,
            "FEDGEN_DATA": self.root / site,
        }
        return call(*compose_command(), *files, *own, *words, code=code, **variables | changed)

    def register(self):
        for site in self.sites:
            key = self.folder / f"server/{site}.pub"
            call("flwr", "supernode", "register", key, "fedgen", **self.operator)


def test_the_manuals_steps_survive_a_killed_site_and_give_the_local_models(tmp_path, request):
    table, sites = patients(), ("north", "south", "west")
    consortium = Consortium(tmp_path, request, sites, FEDGEN_FILE="rows.csv")
    folder, server, at = consortium.folder, consortium.server, consortium.at
    for site, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(tmp_path / site / "rows.csv", index=False)
    server("up", "--detach", "--wait")
    # With --rm, Podman 4.3 tells Compose that every container ended with 0.
    check = ("run", "--no-TTY", "site", "fedgen", "deploy", "check")
    assert "does not accept this site's key" in at("north", *check, code=1)
    consortium.register()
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
    environment = flower_environment() | consortium.operator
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


RESNET = {"model": "resnet56", "R": 2, "batch_size": 16, "lr": 0.001, "evaluate_every": 0}
RESNET_WORDS = [f"{key}={value}" for key, value in RESNET.items()]


@pytest.fixture(scope="module")
def photos():
    """Two sites' images, once the image with PyTorch is built."""
    print(f"site-cuda: {build('site-cuda', 'fedgen-site-cuda')['Size'] / 1e9:.2f} GB")
    x = np.random.default_rng(0).integers(256, size=(120, 32, 32, 3), dtype=np.uint8)
    return {"x": x, "y": np.arange(120) % 2, "client": np.repeat(["north", "south"], 60)}


def assert_equal_up_to_rounding(found, photos):
    local = run(dataset=tuple(photos.values()), **RESNET)
    start = run(dataset=tuple(photos.values()), **RESNET | {"lr": 1e-30})
    trained = local.model().card.layout.trained
    apart, moved = (np.linalg.norm((models(a) - models(local))[0, trained]) for a in (found, start))
    print(f"ResNet-56 differs from the local engine's by {apart / moved:.1e} of how far it moved")
    assert apart < 0.05 * moved  # another instruction set alone makes it 0.025


def test_resnet56_trains_across_two_sites_with_pytorch(photos, tmp_path, request):
    variables = {"FEDGEN_FILE": "rows.npz", "FEDGEN_TARGET": "site-cuda"}
    consortium = Consortium(tmp_path, request, ("north", "south"), **variables)
    consortium.server("up", "--detach", "--wait")
    consortium.register()
    for site in consortium.sites:
        own = photos["client"] == site
        np.savez(tmp_path / site / "rows.npz", x=photos["x"][own], y=photos["y"][own])
        consortium.at(site, "up", "--detach", "--wait")
    words = ("sites=north,south", "name=resnet", *RESNET_WORDS, "--engine", "fedgen")
    call("fedgen", "run", *words, **consortium.operator)
    assert_equal_up_to_rounding(fedgen_flwr.load(consortium.folder / "results/resnet"), photos)


def test_resnet56_trains_on_a_ray_head_and_a_worker(photos, tmp_path, request):
    np.savez(tmp_path / "photos.npz", **photos)
    (results := tmp_path / "results").mkdir()
    call("chown", "-R", USER, tmp_path)
    # The two share a network of their own, which has a loopback and no way out.
    services = {"head": {"network_mode": "none"}, "worker": {"network_mode": "service:head"}}
    (override := tmp_path / "loopback.json").write_text(json.dumps({"services": services}))
    variables = {"FEDGEN_HEAD": "127.0.0.2", "FEDGEN_ADDRESS": "127.0.0.3"}
    variables |= {"FEDGEN_USER": USER, "FEDGEN_TARGET": "site-cuda", "FEDGEN_RAY_PORT": free_port()}
    variables |= {"FEDGEN_DATA": tmp_path, "FEDGEN_RESULTS": results}
    files = ("-f", "docker/compose.ray.yaml", "-f", override)
    compose = partial(call, *compose_command(), *files, **variables)
    request.addfinalizer(lambda: compose("down", "--volumes"))
    for service in ("head", "worker"):
        compose("up", "--detach", "--wait", service)
    words = ("dataset=/data/photos.npz", "name=resnet", *RESNET_WORDS, "--engine", "ray")
    compose("exec", "--no-TTY", "head", "fedgen", "run", *words)
    status = compose("exec", "--no-TTY", "head", "ray", "status")
    assert status.partition("Pending")[0].count(" node_") == 2
    assert_equal_up_to_rounding(fedgen_flwr.load(results / "resnet"), photos)
