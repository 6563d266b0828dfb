"""Code as a user would write it, for the keys that take `module:factory`."""

import numpy as np

import fedgen_flwr


class Halfway(fedgen_flwr.Algorithm):
    """Steps half of the way to the mean, plus a tenth of the step before."""

    def init(self, model):
        return {"last": np.zeros_like(model)}

    def update(self, state, round):
        step = (round.mean - round.model) / 2 + state["last"] / 10
        return round.model + step, {"last": step}


class AddMean(fedgen_flwr.Learner):
    """Adds its shard's mean row to every part of the model, in place; the counter counts rows."""

    layout = fedgen_flwr.Layout(weights=1, intercept=1, buffers=1, counters=1)

    def initial(self, rng):
        return np.zeros(4)

    def train(self, jobs):
        for job in jobs:
            job.model += [*[job.shard.x.mean()] * 3, len(job.shard.y)]
            yield job.model

    def predict(self, models, x):
        return np.tile(models[:, None, :1], (1, len(x), 1))


def perceptron(task):
    from torch import nn

    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(task.inputs, 16),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(16, task.classes),
    )


def frozen():
    class Frozen(fedgen_flwr.LocalRule):
        def loss(self, outputs, labels):
            return 0 * outputs.sum()

    return Frozen()


def adam():
    import torch

    class Adam(fedgen_flwr.LocalRule):
        def optimizer(self, groups, training):
            return torch.optim.Adam(groups, training.lr)

    return Adam()


def smooth_perceptron(task):
    from torch import nn

    return nn.Sequential(
        nn.Flatten(), nn.Linear(task.inputs, 8), nn.Tanh(), nn.Linear(8, task.classes or 1)
    )


def five_inputs():
    from torch import nn

    return nn.Linear(5, 2)


def lazy():
    from torch import nn

    return nn.Sequential(nn.LazyConv2d(4, 3), nn.Flatten(), nn.LazyLinear(10))


def with_drawn_buffers(task):
    import torch

    module = smooth_perceptron(task)
    module.register_buffer("order", torch.randperm(task.inputs))
    module.register_buffer("mask", torch.rand(task.inputs) > 0.1)
    return module


class GlobalNoise(fedgen_flwr.Algorithm):
    """Each client's model is a draw from NumPy's global generator; the server counts equal ones."""

    needs_models = True

    def finish(self, job, trained):
        return fedgen_flwr.Update(np.random.normal(size=len(trained)))  # noqa: NPY002

    def update(self, state, round):
        return np.full(len(round.model), len(np.unique(round.models, axis=0))), state
