"""What the SVM and the regressions share: outputs that are affine in the encoded rows."""

from abc import abstractmethod

import numpy as np

from clients.learners.base import Learner, outputs_of, with_first_class
from clients.protocol.arrays import Array
from clients.protocol.model import Layout, RowGradients, Task, Training


def affine_outputs(models: Array, x: Array, layout: Layout) -> Array:
    """Return [runs, rows, outputs] of models that are [outputs, inputs] weights, then intercepts.

    In float64, so that the side on which a row falls does not depend on the stack's shape.
    """
    x = x.reshape(len(x), -1).astype(np.float64)
    weights = models[:, layout.part("weights")].reshape(-1, x.shape[1]).astype(np.float64)
    outputs = (weights @ x.T).reshape(len(models), -1, len(x)).mT
    if layout.intercept:
        outputs += models[:, None, layout.part("intercept")]
    return outputs


def design_matrix(x: Array, layout: Layout) -> Array:
    """Return rows in float64, with a last column of ones if the model has an intercept."""
    x = x.reshape(len(x), -1).astype(np.float64)
    return np.column_stack([x, np.ones(len(x))]) if layout.intercept else x


class AffineLearner(Learner):
    """A flat model is [outputs, width] weights, then an intercept for each output if it has any."""

    survives_fork = True
    scores_stacks = True

    def __init__(self, task: Task, training: Training) -> None:
        self._training, self._outputs = training, outputs_of(task)
        self.layout = Layout(self._outputs * task.inputs, self._outputs * training.intercept)

    def initial(self, rng: np.random.Generator) -> Array:
        model = np.zeros(self.layout.size)
        if self._training.init == "sphere":
            for vector in model[self.layout.part("weights")].reshape(self.layout.vectors, -1):
                rng.standard_normal(out=vector)
                vector /= np.linalg.norm(vector)
        return model

    def predict(self, models: Array, x: Array) -> Array:
        return with_first_class(affine_outputs(models, x, self.layout))

    def row_gradients(self, model: Array, x: Array, y: Array, seed: int) -> RowGradients:
        x = x.reshape(len(x), -1)
        weights, intercepts = self._parts(model)
        slopes = self._slopes(x @ weights.T + intercepts, y)
        by_intercepts = [(slopes, np.ones((len(x), 1)))] if self.layout.intercept else []
        return [(slopes, x), *by_intercepts]

    @abstractmethod
    def _slopes(self, outputs: Array, y: Array) -> Array:
        """Return the derivative of each row's loss by its outputs, [rows, outputs]."""

    def _parts(self, model: Array) -> tuple[Array, Array]:
        """Return copies of the weights [outputs, width] in float32, and of the intercepts or 0s."""
        weights = model[self.layout.part("weights")].astype(np.float32).reshape(self._outputs, -1)
        intercepts = np.zeros(self._outputs)
        intercepts[: self.layout.intercept] = model[self.layout.part("intercept")]
        return weights, intercepts
