"""The exact solver of `model=linear`, which the key `solver` chooses."""

import numpy as np

from clients.learners.affine import design_matrix
from fedgen_flwr import Algorithm, Array, Arrays, Job, Round, Update


class LeastSquares(Algorithm):
    """The minimiser, of least norm, of the squared error on the shards seen so far.

    Each client sends its shard's share of the means of x xᵀ and x y, and the server solves the
    normal equations.
    """

    trains = False

    def init(self, model: Array) -> Arrays:
        return {"moments": np.zeros((len(model), len(model) + 1))}

    def finish(self, job: Job, trained: Array) -> Update:
        x = design_matrix(job.shard.x, job.layout)
        moments = x.T * job.row_weights @ np.column_stack([x, job.shard.y]) / job.client_rows
        return Update(trained, send={"moments": moments})

    def update(self, state: Arrays, round: Round) -> tuple[Array, Arrays]:
        moments = state["moments"] + round.means["moments"]
        if not round.layout.intercept:
            return np.linalg.lstsq(moments[:, :-1], moments[:, -1])[0], {"moments": moments}
        # The intercept stays out of the norm, so a row of no known category gets their mean level.
        means = moments[-1] / moments[-1, -2]
        centred = moments[:-1] - np.outer(moments[:-1, -2], means)
        slopes = np.linalg.lstsq(centred[:, :-2], centred[:, -1], rcond=1e-12)[0]
        return np.append(slopes, means[-1] - slopes @ means[:-2]), {"moments": moments}
