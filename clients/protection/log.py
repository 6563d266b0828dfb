"""What a site writes down about each request and its reply.

A reply is walked field by field, so a field that a later release adds cannot be missed.
"""

import math
from collections.abc import Iterator
from dataclasses import is_dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from clients.protection.masks import fingerprint
from clients.protocol.codec import digest_of
from clients.protocol.messages import (
    Describe,
    Failure,
    MaskedReply,
    Request,
    RoundReply,
    RoundRequest,
    Shape,
)
from clients.protocol.run import BY_CLIENT


def entry(reply: object, request: Request | None) -> dict[str, Any]:
    """Return a line of the log. `request` is None if it could not be read."""
    line: dict[str, Any] = {"time": datetime.now(UTC).isoformat(timespec="seconds")}
    line |= _asked(request) if isinstance(request, Request) else {"study": "", "asked": {}}
    if isinstance(reply, Failure):
        return line | {"refused": reply.reason, "kept_back": reply.kept_back}
    kind = type(request).__name__
    if isinstance(reply, MaskedReply):
        line["masked"] = _contents(reply.outline, kind)[1]
        reply = reply.by_site
    if isinstance(reply, RoundReply):
        shards = reply.values["receipt"][:, 0] if "receipt" in reply.values else ()
        sizes = np.concatenate([shards, *(scores.rows for scores in reply.scores.values())])
        line["rows"] = np.unique(sizes[sizes > 0]).astype(int).tolist()
    line["texts"], line["numbers"] = _contents(reply, kind)
    return line


def own_figures(reply: RoundReply, request: RoundRequest) -> dict[str, Any]:
    """Return a line with the site's figures for the last models that were scored; or nothing."""
    found = {}
    for at, number in enumerate(request.assignments.run.tolist()):
        run = request.runs[number]
        if request.scored[number] and request.round > run.last_scored:
            trained, held = (reply.scores[rows].take(slice(at, at + 1)) for rows in BY_CLIENT)
            figures = {"training risk": trained.means(), "held-out risk": held.means()}
            figures |= {"held-out rows": held.rows, **held.figures}
            found[digest_of(run).hex()[:8]] = {
                "model": run.training.model,
                "trial": run.trial,
                "rounds": run.rounds,
                **{name: float(own[0]) for name, own in figures.items() if np.isfinite(own[0])},
            }
    return {"study": request.setup.study, "own": found} if found else {}


def _asked(request: Request) -> dict[str, Any]:
    setup = request if isinstance(request, Describe) else request.setup
    asked = {"kind": type(request).__name__, "label": setup.data.label_column}
    runs = getattr(request, "runs", ())
    models = request.models if isinstance(request, Describe) else (r.training.model for r in runs)
    details = {"models": sorted(set(models)), "runs": len(runs)}
    if isinstance(request, RoundRequest):
        details["round"] = request.round
    keys = {site: fingerprint(key) for site, key in getattr(setup, "mask_keys", ())}
    return {"study": setup.study, "asked": asked | details, "fingerprints": keys}


def _contents(value: object, kind: str) -> tuple[dict[str, list[str]], dict[str, list[Any]]]:
    """Return every text in full, and the shapes of the numbers; both by their place."""
    texts: dict[str, dict[str, None]] = {}
    shapes: dict[str, dict[Any, None]] = {}
    for place, leaf in _leaves(value, kind):
        if isinstance(leaf, str):
            texts.setdefault(place, {})[leaf] = None
        elif 0 not in (shape := leaf.sizes if isinstance(leaf, Shape) else np.shape(leaf)):
            shapes.setdefault(place, {})[shape] = None
    return {k: list(v) for k, v in texts.items()}, {k: list(v) for k, v in shapes.items()}


def _leaves(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if is_dataclass(value) and not isinstance(value, Shape):
        value = vars(value)
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _leaves(part, f"{place}.{name}")
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part, place)
    elif isinstance(value, float) and math.isnan(value):  # it was kept back
        return
    elif value is not None and not (isinstance(value, str) and not value):
        yield place, value
