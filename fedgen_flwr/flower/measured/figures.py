"""Risks, intervals and certificates from the clients' scores of one model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from fedgen_flwr.analysis.statistics import estimate
from fedgen_flwr.certificates.base import Granted, Verdicts, Withheld
from fedgen_flwr.certificates.holdout import held_out_evidence
from fedgen_flwr.certificates.new_client import new_client_bounds
from fedgen_flwr.flower.measured.replies import Score
from fedgen_flwr.study.risks import spread_over_clients

_UNCHECKED = ", if those rows played no part in its training, which FedGen cannot check"


@dataclass(frozen=True)
class ClientScores:
    """One client's score on rows that did not train, and if it gave one, on those that did.

    It is `personal` if the model that it scores has parts that the client keeps.
    """

    name: str
    unseen: bool
    held: Score
    training: Score | None = None
    personal: bool = False


def risks(clients: Sequence[ClientScores]) -> dict[str, float]:
    """Return the risks and gaps, each with the `_margin` of its 95% interval, and their spread."""
    trained = [client for client in clients if not client.unseen]
    own, new = [c.held for c in trained], [c.held for c in clients if c.unseen]
    figures = {"population_risk": _mean(own), "population_risk_margin": _margin(own, of_rows=True)}
    if all(client.training for client in trained):
        figures["empirical_risk"] = _mean([c.training for c in trained if c.training])
        figures["generalization_error"] = figures["population_risk"] - figures["empirical_risk"]
        figures["generalization_error_margin"] = figures["population_risk_margin"]
    if new:
        figures["unseen_risk"] = _mean(new)
        # A few clients can agree by luck, so their own rows set a floor.
        margins = _margin(new, of_rows=False), _margin(new, of_rows=True)
        figures["unseen_risk_margin"] = margin = float(np.max(margins))
        figures["participation_gap"] = figures["unseen_risk"] - figures["population_risk"]
        figures["participation_gap_margin"] = math.hypot(margin, figures["population_risk_margin"])
    return figures


def spread(clients: Sequence[ClientScores]) -> dict[str, float]:
    """Return the percentiles over clients, and the means that are weighted by their rows."""
    training = [c.training or Score(np.nan, 0 if c.unseen else c.held.rows) for c in clients]
    sums = {}
    for split, scores in (("train", training), ("held", [client.held for client in clients])):
        sums[f"{split}/count/rows"] = np.array([score.rows for score in scores])
        sums[f"{split}/risk"] = np.array([score.risk * score.rows for score in scores])
    figures = spread_over_clients(
        sums, np.array([client.unseen for client in clients]), sums["train/count/rows"]
    )
    return {name: value for name, value in figures.items() if not np.isnan(value)}


def _mean(scores: Sequence[Score]) -> float:
    return float(np.mean([score.risk for score in scores]))


def _margin(scores: Sequence[Score], *, of_rows: bool) -> float:
    """Go by the rows, of which only an error rate tells the variance, or else by the clients."""
    values, rows = np.array([(score.risk, score.rows) for score in scores]).T
    if of_rows and scores[0].is_error_rate:
        smoothed = (values * rows + 1) / (rows + 2)
        error = math.sqrt((smoothed * (1 - smoothed) / rows).sum()) / len(scores)
        return float(special.ndtri(0.975) * error)
    found = estimate(values)
    return found.high - found.mean


def certificates(own: Sequence[Score], new: Sequence[Score], delta: float, new_if: str) -> Verdicts:
    """Yield the bounds for these clients, and under the condition `new_if` for a new one."""
    if reason := next(_obstacles([*own, *new]), ""):
        yield Withheld("all", reason)
        return
    rows = np.array([score.rows for score in own])
    evidence = held_out_evidence(_mean(own), rows, np.ones(len(own)), delta)
    yield Granted("holdout", evidence, f"population risk{_UNCHECKED}")
    if new:
        yield from new_client_bounds(np.array([score.risk for score in new]), delta, new_if)


def _obstacles(scores: Sequence[Score]) -> Iterator[str]:
    for score in scores:
        if not score.is_error_rate:
            yield f"the app reports no accuracy, and its risk ({score.kind}) is no share of rows"
        if abs((errors := score.risk * score.rows) - round(errors)) > 1e-6 * score.rows:
            yield (
                "a client's accuracy is no whole number of its num-examples. Count rows, and not "
                "batches, and divide the right ones by all"
            )
