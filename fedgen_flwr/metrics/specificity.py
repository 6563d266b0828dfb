"""The share of the negative rows that raise no false alarm."""

from fedgen_flwr.metrics.sensitivity import Sensitivity


class Specificity(Sensitivity):
    """The share of the first class's rows that the model gets right."""

    label = 0
