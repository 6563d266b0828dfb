"""McMahan et al., "Communication-Efficient Learning of Deep Networks" (AISTATS 2017)."""

from fedgen_flwr import Algorithm


class FedAvg(Algorithm):
    """The weighted mean of the clients' models, which is what `Algorithm` does as it stands."""
