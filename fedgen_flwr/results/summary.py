"""The content of summary.json."""

import platform
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from clients.protocol.errors import Note
from fedgen_flwr.version import __version__

FORMAT_VERSION = 3


def new() -> dict[str, Any]:
    """Return the summary of a study that has only just started."""
    versions = {"fedgen": __version__, "python": platform.python_version()}
    for package in ("flwr", "numpy", "numba", "torch"):
        try:
            versions[package] = version(package)
        except PackageNotFoundError:
            continue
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


def tell(summary: dict[str, Any], note: Note, show: Callable[[Note], None]) -> None:
    """Show a note that the summary does not have yet, and keep it there unless it is passing."""
    if str(note) in summary["notes"]:
        return
    show(note)
    if note.level != "progress":
        summary["notes"].append(str(note))
    if note.level == "warning":
        summary["warnings"].append(str(note))


def duration(seconds: float) -> str:
    """Round a time to the unit that a person would say."""
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds" if seconds >= 1.5 else "a second"
