"""Runs the services of the Compose files as plain processes, each machine in a network namespace.

Commands, environments and volumes come from Compose itself. A volume's path in the container is
replaced by its source, which is the only change.
"""

import json
import os
import pickle
import re
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from clients.protection.records import Records
from fedgen_flwr.deploy.trial import compose_command
from fedgen_flwr.flower.engines.processes import end_process_tree, free_port
from fedgen_flwr.flower.engines.submit import flower_environment
from tests.support import ROOT, command, site_configs
from tests.wards import Heard, write_policy


def succeeds(*command):
    return (
        bool(shutil.which(command[0]))
        and not subprocess.run(command, capture_output=True, check=False).returncode
    )


def compose(*files, env_file=None, **variables):
    """Return the services, as Compose validates and resolves them."""
    command = [*compose_command(), *(f"--file={ROOT}/docker/compose.{name}.yaml" for name in files)]
    command += [f"--env-file={env_file}"] if env_file else []
    environment = (
        os.environ | {"FEDGEN_USER": "1000:1000"} | {k: str(v) for k, v in variables.items()}
    )
    return json.loads(
        subprocess.check_output([*command, "config", "--format=json"], env=environment)
    )["services"]


def until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.2)
    return found


def rounds_of(process):
    """Yield the number of each round that the command logs."""
    for line in iter(process.stderr.readline, ""):
        if found := re.match(r"round +(\d+)", line):
            yield int(found[1])


def admit_every_study(site_folder):
    policy = site_folder / "policy.toml"
    text = policy.read_text()
    for entry in ("revealing-models", "several-splits"):
        text = text.replace(f"{entry} = false", f"{entry} = true")
    policy.write_text(text)


class Network:
    """Machines on a bridge of their own, with no route out; or, without the right, loopback."""

    def __init__(self, machines):
        self._names = {
            machine: f"fg{os.getpid()}-{free_port()}-{at}" for at, machine in enumerate(machines)
        }
        hub = self._names[machines[0]]
        self.isolated = succeeds("ip", "netns", "add", hub)
        self.address = {
            m: f"10.77.0.{at + 1}" if self.isolated else "127.0.0.1"
            for at, m in enumerate(machines)
        }
        for at, machine in enumerate(machines if self.isolated else ()):
            if at:
                subprocess.run(["ip", "netns", "add", self._names[machine]], check=True)
                self.ip(
                    machines[0],
                    f"link add v{at} type veth peer name net netns {self._names[machine]}",
                )
                self.ip(machines[0], f"link set v{at} master net up")
            else:
                self.ip(machine, "link add net address 02:00:00:00:00:01 type bridge")
            for words in (
                f"addr add {self.address[machine]}/24 dev net",
                "link set net up",
                "link set lo up",
            ):
                self.ip(machine, words)

    def ip(self, machine, words):
        subprocess.run(["ip", "-n", self._names[machine], *words.split()], check=True)

    def on(self, machine, *command):
        prefix = ["ip", "netns", "exec", self._names[machine]] if self.isolated else []
        return [*prefix, *map(str, command)]

    def close(self):
        for name in self._names.values() if self.isolated else ():
            subprocess.run(["ip", "netns", "delete", name], check=True)


class Service:
    """One service's process. Like Docker, it restarts the process if the service says so."""

    def __init__(self, spec, network, machine, home, *, restart=True):
        home.mkdir(parents=True)
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        mounts = {mount.partition(":")[0]: home for mount in spec.get("tmpfs", ())}
        mounts |= {
            v["target"]: v["source"] if v["type"] == "bind" else home for v in spec["volumes"]
        }
        targets = "|".join(sorted(map(re.escape, mounts), key=len, reverse=True))

        def mounted(text):
            if not mounts:
                return text
            return re.sub(
                rf"(?<![\w.])({targets})(?![\w.])", lambda found: str(mounts[found[1]]), text
            )

        self._command = network.on(machine, *map(mounted, spec["command"]))
        self.environment = flower_environment() | {"HOME": str(home), "FLWR_HOME": str(home)}
        for name in ("OMP_NUM_THREADS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            self.environment.pop(name, None)
        self.environment |= {
            name: mounted(value) for name, value in spec.get("environment", {}).items()
        }
        self.log, self._lock = home / "log", threading.Lock()
        self._restart = restart and spec["restart"] == "unless-stopped"
        self._start()
        threading.Thread(target=self._supervise, daemon=True).start()

    def _start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self._command,
                env=self.environment,
                cwd=self.log.parent,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _supervise(self):
        while self._restart:
            time.sleep(2)
            with self._lock:
                if self._restart and self.process.poll() is not None:
                    end_process_tree(self.process)
                    self._start()

    def kill(self):
        with self._lock:
            end_process_tree(self.process)

    @contextmanager
    def stopped(self):
        """End the process as `docker stop` does, and start it again afterwards."""
        with self._lock:
            self.process.terminate()
            yield

    def stop(self):
        self._restart = False
        self.kill()


class Federation:
    """`fedgen deploy init` and the commands that it prints, for sites that have these files.

    Sites that `are_stock` are Flower's own SuperNodes, for a benchmark. A `faulty` site connects
    through `faulty_proxy.py`, and the `later` ones have a machine but are not yet in it.
    """

    def __init__(
        self, folder: Path, files: dict[str, Path], *, are_stock=False, faulty="", later=()
    ):
        self._are_stock, self._faulty = are_stock, faulty
        self.faults = folder / "faults"
        self.folder, self.files, self.services = folder / "deployment", files, {}
        self._homes, self.network = folder / "homes", Network(["server", *files, *later])
        self.port, self.control_port = free_port(), free_port()
        self.environment = flower_environment() | {"FLWR_HOME": str(folder / "operator")}

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self):
        self.operate(
            "fedgen", "deploy", "init", self.folder, "--server", self.network.address["server"],
            "--sites", ",".join(self.files), "--port", self.port,
            "--control-port", self.control_port, "--columns", "all",
        )  # fmt: skip
        server = compose("server", env_file=self.folder / "server/server.env")
        for name in ("superlink", "studies", "proxy"):
            self.services[name] = Service(server[name], self.network, "server", self._homes / name)
            until(
                lambda: self.request("server", self.control_port, "/health") == 200,
                90,
                "the SuperLink",
            )
        for site in self.files:
            self.operate(
                "flwr", "supernode", "register", self.folder / f"server/{site}.pub", "fedgen"
            )
            admit_every_study(self.folder / "sites" / site)
            if site == self._faulty:
                self._put_a_faulty_proxy_before(site)
            self.start_site(site, site, self.folder / "sites" / site)

    def _put_a_faulty_proxy_before(self, site):
        self.faults.mkdir()
        port, settings = free_port(), self.folder / "sites" / site / "site.env"
        settings.write_text(settings.read_text().replace(f":{self.port}", f":{port}"))
        words = [ROOT / "tests/deployment/faulty_proxy.py", self.network.address["server"], port]
        words += [self.port, self.folder / "server", self.faults]
        spec = {"command": ["python", *map(str, words)], "volumes": [], "restart": "no"}
        self.services["faulty"] = Service(spec, self.network, "server", self._homes / "faulty")

    def records(self, site):
        return Records(self._homes / site)

    @contextmanager
    def sites_with(self, table=None, **policy):
        """Change the sites' files and policies for a while. Running sites read both anew."""
        policies = [self.folder / "sites" / site / "policy.toml" for site in self.files]
        before = {path: path.read_bytes() for path in (*policies, *map(Path, self.files.values()))}
        try:
            for path in policies if policy else ():
                write_policy(path, **policy)
            if table is not None:
                site_configs(table, Path(self.files["north"]).parent)
            yield
        finally:
            for path, content in before.items():
                path.write_bytes(content)

    def overhear(self, *studies):
        """Run studies from the bundle `curious_app`, and return what its server got in each."""
        app = Path(tempfile.mkdtemp(dir=self.folder.parent), "app")
        shutil.copytree(ROOT / "tests/deployment/curious_app", app)
        shutil.copy(ROOT / "tests/wards.py", app)
        (app / "plan.json").write_text(json.dumps({"folder": str(app.parent), "studies": studies}))
        output = self.operate("flwr", "run", app, "fedgen", "--stream")
        assert (app.parent / "heard").exists(), output
        assert [path.name for path in app.parent.glob("ran at*")] == ["ran at studies"]
        return [Heard(**one) for one in pickle.loads((app.parent / "heard").read_bytes())]

    def log(self, site):
        words = ["--folder", self.folder / "sites" / site, "--records", self._homes / site]
        return command("deploy", "log", *words).out

    def start_site(self, name, machine, folder, **options):
        variables = {"FEDGEN_FOLDER": folder, "FEDGEN_DATA": self.files[machine]}
        spec = compose("site", env_file=folder / "site.env", **variables)["site"]
        if self._are_stock:
            spec["command"] = [
                "flower-supernode",
                f"--superlink={spec['environment']['FEDGEN_SERVER']}",
                "--root-certificates=/secrets/ca.crt",
                "--auth-supernode-private-key=/secrets/site.key",
                f"--port={free_port()}",
            ]
        self.services[name] = Service(spec, self.network, machine, self._homes / name, **options)
        return self.services[name]

    def __exit__(self, *_):
        for service in self.services.values():
            service.stop()
        self.network.close()

    def launch(self, *command, **options):
        command = self.network.on("server", *command)
        return subprocess.Popen(
            command,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def finish(self, process, code=0):
        try:
            out, err = process.communicate(timeout=900)
        finally:
            process.kill()
        logs = "".join(
            f"\n--- {name}\n{s.log.read_text()[-1500:]}" for name, s in self.services.items()
        )
        assert process.returncode == code, out + err + logs
        return out + err

    def operate(self, *command, code=0, **options):
        """Run a command on the server's machine, and return its output."""
        return self.finish(self.launch(*command, **options), code)

    def study(self, name, **keys):
        pairs = [
            f"{key}={value}"
            for key, value in {"sites": ",".join(self.files), "name": name, **keys}.items()
        ]
        return self.launch("fedgen", "run", *pairs, "--engine", "fedgen")

    def results(self, name):
        return self.folder / "results" / name

    def request(self, machine, port, path, method="GET"):
        """Return the HTTP status that `machine` gets from the server; None: no connection."""
        script = (
            "import http.client, ssl, sys; _, host, port, ca, method, path = sys.argv;"
            "c = http.client.HTTPSConnection(host, int(port), timeout=5, "
            "context=ssl.create_default_context(cafile=ca));c.request(method, path); "
            "print(c.getresponse().status)"
        )
        host = "127.0.0.1" if machine == "server" else self.network.address["server"]
        command = self.network.on(
            machine, "python", "-c", script, host, port, self.folder / "server/ca.crt", method, path
        )
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, check=False
        )
        return None if done.returncode else int(done.stdout)
