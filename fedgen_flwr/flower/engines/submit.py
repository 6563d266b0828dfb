"""Submitting a study to a SuperLink with Flower's own command, and following it to its end."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections import deque
from collections.abc import Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tomli_w

from clients.protocol import __version__
from clients.protocol.errors import InputError, Note, RunError
from fedgen_flwr.config.objects import without_a_file
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.report.watcher import EVENT_PREFIX, Watcher

_RECONNECT_SECONDS = 120
_SERVER_MODULE = """\
from fedgen_flwr.flower.server import submitted_app

app = submitted_app({keys!r}, {label!r}, {dictionary!r}, {with_rounds})
"""


def flower_environment() -> dict[str, str]:
    """Return an environment in which Flower finds its own programs and calls nobody."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    quiet = {
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return {**os.environ, **quiet, **no_proxy_for_loopback(), "PATH": path, "PYTHONUNBUFFERED": "1"}


def no_proxy_for_loopback() -> dict[str, str]:
    """Return the variables without which Flower calls even this machine through a user's proxy."""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if direct != "*":
        direct = ",".join(filter(None, [direct, "127.0.0.1", "localhost"]))
    return {"no_proxy": direct, "NO_PROXY": direct}


def write_bundle(folder: Path, keys: Keys, label: str, *, with_rounds: bool) -> None:
    """Write a Flower app that runs the installed FedGen, with the user's own modules beside it."""
    folder.mkdir()
    components = {"serverapp": "fedgen_server:app", "clientapp": "fedgen_flwr.client_app:app"}
    project = {
        "project": {
            "name": "fedgen-study",
            "version": __version__,
            "description": "A FedGen study",
            "license": "Apache-2.0",
            "dependencies": [],
        },
        "tool": {"flwr": {"app": {"publisher": "fedgen", "components": components}}},
    }
    (folder / "pyproject.toml").write_text(tomli_w.dumps(project), "utf-8")
    dictionary = keys.first.dictionary and Path(keys.first.dictionary).expanduser().read_bytes()
    module = _SERVER_MODULE.format(
        keys=keys.flat(), label=label, dictionary=dictionary or b"", with_rounds=with_rounds
    )
    (folder / "fedgen_server.py").write_text(module, "utf-8")
    in_files = set(keys.references()) - set(without_a_file(keys))
    for module in {re.split(r"[.:]", reference)[0] for reference in in_files}:
        if spec := PathFinder.find_spec(module, [str(Path.cwd())]):
            if spec.submodule_search_locations is None:
                shutil.copy(str(spec.origin), folder)
            else:
                shutil.copytree(module, folder / module, ignore=_not_python)


def _not_python(folder: str, names: list[str]) -> list[str]:
    """Only code goes into a bundle: no data, and no secrets."""
    return [
        n for n in names if n.startswith(".") or not (n.endswith(".py") or Path(folder, n).is_dir())
    ]


class Submission:
    """One study on a SuperLink. `flwr run` exits 0 whatever happens, so the events decide."""

    def __init__(self, connection: str, watcher: Watcher, environment: Mapping[str, str]) -> None:
        self._connection, self._watcher, self._environment = connection, watcher, environment
        self._run_id = ""
        self._events = 0
        self._tail: deque[str] = deque(maxlen=12)

    def run(self, keys: Keys, label: str, options: Sequence[str] = ()) -> None:
        """Submit the study, and return when it has finished."""
        with TemporaryDirectory() as scratch:
            bundle = Path(scratch, "fedgen-study")
            write_bundle(bundle, keys, label, with_rounds=bool(self._watcher.on_round))
            if self._follow("run", str(bundle), self._connection, "--stream", *options):
                return
        if not self._run_id:
            raise InputError(
                f"--engine {self._connection}: Flower could not submit the study "
                f"({self._last_words()}). If that is your server, start it. Otherwise give "
                "local, ray, or a SuperLink that `flwr config list` names."
            )
        # The stream broke off, as it does when the SuperLink restarts.
        deadline = time.monotonic() + _RECONNECT_SECONDS
        while time.monotonic() < deadline:
            if status := self._status():
                if self._follow("log", self._run_id, self._connection, "--stream"):
                    return
                if status.startswith("finished"):
                    break
                deadline = time.monotonic() + _RECONNECT_SECONDS
            time.sleep(2)
        raise RunError(
            f"Flower's run {self._run_id} ended without a result ({self._last_words()}). "
            "`fedgen resume` goes on from its last checkpoint."
        )

    def stop(self) -> None:
        """Ask the SuperLink to stop the run."""
        if self._run_id:
            self._flwr("stop", self._run_id, self._connection)

    def _last_words(self) -> str:
        return " ".join(self._tail)[-600:]

    def _flwr(self, *arguments: str) -> str:
        command = ["flwr", *arguments]
        return subprocess.run(
            command, env=self._environment, capture_output=True, text=True, check=False
        ).stdout

    def _status(self) -> str:
        answer = self._flwr("ls", self._connection, "--run-id", self._run_id, "--format", "json")
        try:
            return json.loads(answer)["runs"][0]["status"]
        except (ValueError, LookupError):
            return ""

    def _follow(self, *arguments: str) -> bool:
        """Pass the log's new events to the watcher. Return whether the study finished."""
        process = subprocess.Popen(
            ["flwr", *arguments],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        with process:
            try:
                seen = 0
                for line in process.stdout or ():
                    if not line.startswith(EVENT_PREFIX):
                        self._remember(line)
                    elif (seen := seen + 1) > self._events:  # `flwr log` starts from the beginning
                        self._events = seen
                        if self._pass_on(*json.loads(line.removeprefix(EVENT_PREFIX))):
                            return True
            finally:
                process.kill()
        return False

    def _remember(self, line: str) -> None:
        if text := re.sub(r"\x1b\[[\d;]*m|[│╭╮╰╯─]", "", line).strip():
            self._tail.append(text)
        if started := re.search(r"Successfully started run (\d+)", text):
            self._run_id = started[1]

    def _pass_on(self, kind: str, *arguments: Any) -> bool:
        if kind == "failed":
            raise (InputError if arguments[0] else RunError)(arguments[1])
        if kind == "note":
            arguments = (Note(*arguments),)
        if kind in ("started", "finished"):
            arguments = (Path(arguments[0]), *arguments[1:])
        getattr(self._watcher, kind)(*arguments)
        return kind == "finished"
