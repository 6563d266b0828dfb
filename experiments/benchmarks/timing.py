"""Timing rivals in turns, so that a busy machine slows them all."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(rivals: Mapping[str, Callable[[], object]], turns: int) -> dict[str, float]:
    """Return each rival's median time, after one turn that does not count."""
    spans: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + turns):
        for name, play in rivals.items():
            began = time.perf_counter()
            play()
            spans[name].append(time.perf_counter() - began)
    return {name: statistics.median(own[-turns:]) for name, own in spans.items()}
