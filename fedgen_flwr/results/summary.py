"""The content of summary.json."""

import json
import math
import platform
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, cast

from clients.protocol import __version__

FORMAT_VERSION = 4

Records: TypeAlias = list[dict[str, Any]]


class ChosenModel(TypedDict):
    """The saved model's run and its swept keys, and among how many runs it was chosen."""

    run: int
    setting: dict[str, Any]
    among: int
    is_picked: bool


class Headline(TypedDict, total=False):
    """A study's conclusions. It also has the chosen setting's mean of each figure, by its name."""

    description: str
    guarantee: list[str]
    privacy: list[str]
    question: str
    answer: str
    finding: str
    saved_setting: str
    next: str
    risk_kind: str
    warnings: list[str]
    cautions: list[str]
    intervals: str
    advice: list[str]
    gains: str
    unit: str
    effects: Records
    coefficients: Records
    coefficients_legend: str
    model: ChosenModel
    settings: Records
    differences: Records
    methods: Records
    rounds_to: Records
    picked: Records
    certificates: Records
    withheld: Records
    clients: Records
    measures_by_client: Records
    worst_served: Records
    new_site: Records
    sites_left_out: Records
    new_site_finding: list[str]


class Summary(TypedDict, total=False):
    """`new` gives the first fields, the plan the next, and the study's end its `headline`."""

    format_version: int
    status: Literal["running", "finished", "interrupted", "failed"]
    error: str
    started: str
    seconds: float
    progress: float
    exchanges: int
    runs_planned: int
    runs_finished: int
    versions: dict[str, str]
    notes: list[str]
    warnings: list[str]
    device: str
    trainer: str
    fingerprint: dict[str, str]
    noise_marks: dict[str, str]
    code: dict[str, str]
    classes: list[str]
    class_counts: list[list[int]]
    swept: list[str]
    problem_keys: list[str]
    tuned: list[str]
    metrics: list[str]
    limits: dict[str, list[str]]
    sites: Records
    patients: Records
    repeats: dict[str, Any]
    resolved_by_setting: Records
    intervals: str
    unknown_history: bool
    omits_undrawn_clients: bool
    is_private: bool
    may_lack_figures: bool
    foreign: dict[str, str]
    run_config: dict[str, Any]
    headline: Headline | None


def candidates_of(headline: Headline) -> int:
    """Among how many runs a study chose its model. With one setting, it takes the first."""
    return headline["model"]["among"] if headline["model"]["is_picked"] else 1


def spelling_inf(value: Any, name: str = "") -> Any:
    """Return records in which `epsilon=inf` is a text, since JSON has no such number."""
    if isinstance(value, dict):
        return {key: spelling_inf(part, key) for key, part in value.items()}
    if isinstance(value, list):
        return [spelling_inf(part) for part in value]
    return "inf" if name in ("epsilon", "versus") and value == math.inf else value


def new() -> Summary:
    """Return the summary of a study that has only just started."""
    versions = {"fedgen": __version__, "python": platform.python_version()}
    for package in ("flwr", "numpy", "numba", "torch"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "format_version": FORMAT_VERSION,
        "status": "running",
        "error": "",
        "started": datetime.now(UTC).isoformat(timespec="microseconds"),
        "seconds": 0.0,
        "exchanges": 0,
        "runs_planned": 0,
        "runs_finished": 0,
        "versions": versions,
        "notes": [],
        "warnings": [],
    }


def duration(seconds: float) -> str:
    """Round a time to the unit that a person would say."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds" if seconds >= 1.5 else "a second"


def read(path: Path) -> Summary:
    """Return the summary in a file, as it was stored; nothing if it is missing or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        summary = json.loads(path.read_bytes())
        if isinstance(summary, dict) and "format_version" in summary:
            return cast("Summary", summary)
    return {}


def stored_in(folder: Path) -> Summary:
    """Return a folder's summary, or else its copy from the start of the study, or else nothing."""
    return read(folder / "summary.json") or read(folder / "parts/summary.json")
