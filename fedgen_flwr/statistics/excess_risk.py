"""The excess risk on made-up data, whose best linear model is known."""

from functools import lru_cache

import numpy as np

from clients.protocol.arrays import Array, Arrays
from clients.protocol.run import Run
from clients.protocol.statistic import Figures, Reveals, Sample, Statistic, Totals


class ExcessRisk(Statistic):
    """The excess over the best model of all clients, and over that of the clients that train.

    For inputs N(0, I), an excess risk is a squared distance. It has no formula unless the run's
    model is linear, so the model's slopes and intercept are found from what it predicts.
    """

    reveals = Reveals.ERRORS
    needs_outputs = False

    def add_up(self, rows: Sample) -> Arrays:
        inputs, weight = rows.host.run.task.inputs, rows.weights.sum()
        points = _test_points(inputs)
        outputs = rows.host.predict(points)[:, 0].astype(np.float64)
        slopes, intercept = outputs[1 : inputs + 1] - outputs[0], outputs[0]
        if not np.abs(points @ slopes + intercept - outputs).max() <= 1e-4 * np.abs(outputs).max():
            return {}
        own, common = rows.host.optima()
        return {
            "model": weight * np.append(slopes, intercept),
            "excess_risk": np.append(weight * common, 0),
            "semi_excess_risk": np.append(rows.weights @ own, 0),
        }

    def compare(self, totals: Totals, run: Run, figures: Figures) -> Figures:
        best = {name: mean for total in totals.values() for name, mean in total.means.items()}
        model = best.pop("model", None)
        return {name: float((model - own) @ (model - own)) for name, own in best.items()}


@lru_cache(maxsize=4)
def _test_points(inputs: int) -> Array:
    """Return the origin, the unit vectors, and points far enough out to show any bend."""
    scattered = 3 * np.random.default_rng(0).standard_normal((16, inputs))
    return np.vstack([np.zeros(inputs), np.eye(inputs), scattered], dtype=np.float32)
