"""Risks from the clients' scores of one model."""

import statistics
from collections.abc import Sequence

import numpy as np
import pandas as pd

from clients.protocol.run import RowSet
from clients.protocol.standard_errors import error_of_a_share
from clients.protocol.statistic import Figures
from fedgen_flwr.analysis.risks import spread_over_clients, with_gaps
from fedgen_flwr.flower.measured.replies import ClientAnswer, Score


def _by_set(clients: Sequence[ClientAnswer]) -> dict[str, list[tuple[Score, int]]]:
    """Return the scores on each set of rows, each with its client's size."""
    own = [client for client in clients if not client.unseen]
    training = [(c.training, c.training.rows) for c in own if c.training]
    sets: dict[str, list[tuple[Score, int]]] = {
        RowSet.TRAINED: training if len(training) == len(own) else [],
        RowSet.HELD_OUT: [(c.held, (c.training or c.held).rows) for c in own],
        RowSet.UNSEEN: [(c.held, c.held.rows) for c in clients if c.unseen],
    }
    return {rows: scores for rows, scores in sets.items() if scores}


def risks(clients: Sequence[ClientAnswer]) -> Figures:
    """Return the risks and gaps, with the standard errors that a study would record."""
    figures: Figures = {}
    for rows, scored in _by_set(clients).items():
        scores = [score for score, _ in scored]
        values = pd.DataFrame([{**score.further, "risk": score.risk} for score in scores])
        figures |= values.mean(skipna=False).add_prefix(f"{rows}_").to_dict()
        if scores[0].is_error_rate:
            units = len(scores) * statistics.harmonic_mean([score.rows for score in scores])
            figures[f"{rows}_risk_se"] = error_of_a_share(figures[f"{rows}_risk"], units)
        elif rows == RowSet.HELD_OUT:  # of a loss, only the spread over clients is known
            figures[f"{rows}_risk_se"] = float(values["risk"].sem())
            figures[f"{rows}_risk_degrees"] = len(scores) - 1
    return with_gaps(figures)


def spread(clients: Sequence[ClientAnswer]) -> dict[str, float]:
    """Return the percentiles over clients, and the means that are weighted by their rows."""
    sets = {
        rows: np.array([(s.risk, size) for s, size in own]).T
        for rows, own in _by_set(clients).items()
    }
    return spread_over_clients({rows: (own[0], own[1]) for rows, own in sets.items()})


def obstacle_to_bounds(scores: Sequence[Score]) -> str:
    """Return why these scores are no counts of errors that a bound could rest on, or ''."""
    for score in scores:
        if not score.is_error_rate:
            return f"the app reports no accuracy, and its risk ({score.kind}) is no share of rows"
        if abs((errors := score.risk * score.rows) - round(errors)) > 1e-6 * score.rows:
            return (
                "a client's accuracy is no whole number of its num-examples. Count rows, and not "
                "batches, and divide the right ones by all"
            )
    return ""
