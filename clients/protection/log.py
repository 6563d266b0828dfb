"""What a site writes down about each request and its reply.

A reply is walked field by field, so a field that a later release adds cannot be missed.
"""

from collections.abc import Iterator
from dataclasses import is_dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from clients.protection.masks import fingerprint
from clients.protocol.codec import digest_of
from clients.protocol.messages import (
    JOB,
    ROWS,
    Describe,
    Failure,
    MaskedReply,
    Reply,
    Request,
    RoundRequest,
    Shape,
)
from clients.protocol.metric import statistic_of
from clients.protocol.run import RowSet

_OWN_ROWS = {RowSet.TRAINED: "training ", RowSet.HELD_OUT: "held-out ", RowSet.DEALT: ""}


def entry(reply: object, request: Request | None) -> dict[str, Any]:
    """Return a line of the log. `request` is None if it could not be read."""
    line: dict[str, Any] = {"time": datetime.now(UTC).isoformat(timespec="seconds")}
    line |= _asked(request) if isinstance(request, Request) else {"study": "", "asked": {}}
    if isinstance(reply, Failure):
        return line | {"refused": reply.reason, "kept_back": reply.kept_back}
    kind = type(request).__name__
    if isinstance(request, RoundRequest):
        line["statistics"] = _statistics(request)
    if isinstance(reply, MaskedReply):
        line["masked"] = _contents(reply.outline, f"{kind}.sums")[1]
        reply = reply.plain
    if isinstance(reply, Reply):
        shards = reply.by_client.get(JOB, {}).get("receipt", np.zeros((0, 2)))[:, 0]
        sizes = np.concatenate([shards, *reply.by_client.get(ROWS, {}).values()])
        line["rows"] = np.unique(sizes[sizes > 0]).astype(int).tolist()
    line["texts"], line["numbers"] = _contents(reply, kind)
    return line


def own_figures(reply: Reply, request: RoundRequest) -> dict[str, Any]:
    """Return a line with the site's figures for the last models that were scored; or nothing."""
    found = {}
    for at, number in enumerate(request.assignments.run.tolist()):
        run = request.runs[number]
        figures = {
            word + name: float(own[at])
            for rows, word in _OWN_ROWS.items()
            for one in run.measurements
            if rows == RowSet.HELD_OUT or one.statistic.key != "metrics"
            for name, own in reply.by_client.get(one.key(rows), {}).items()
            if own.ndim == 1 and np.isfinite(own[at]) and not name.endswith("_se")
        }
        if figures:
            figures["held-out rows"] = float(reply.by_client[ROWS][RowSet.HELD_OUT][at])
            about = {"model": run.training.model, "trial": run.trial, "rounds": run.rounds}
            found[digest_of(run).hex()[:8]] = about | figures
    return {"study": request.setup.study, "own": found} if found else {}


def _statistics(request: RoundRequest) -> dict[str, tuple[str, str]]:
    """Return the trait and the title of each of a request's statistics, by its name."""
    measurements = {one for run in request.runs for one in run.measurements}
    statistics = {one.name: statistic_of(one) for one in measurements}
    return {name: (own.reveals, own.title) for name, own in sorted(statistics.items())}


def _asked(request: Request) -> dict[str, Any]:
    setup = request if isinstance(request, Describe) else request.setup
    asked = {"kind": type(request).__name__, "label": setup.data.label_column}
    runs = getattr(request, "runs", ())
    models = request.models if isinstance(request, Describe) else (r.training.model for r in runs)
    details = {"models": sorted(set(models) - {""}), "runs": len(runs)}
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
    elif np.asarray(value).dtype.kind == "f" and np.isnan(value).all():  # it was kept back
        return
    elif value is not None and not (isinstance(value, str) and not value):
        yield place, value
