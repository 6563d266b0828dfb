"""What the first paper's public code computes; docs/reproduction.md has the details."""

from fedgen_flwr import Algorithm


class Relay(Algorithm):
    """Each client goes on from the weights of the one before. Only intercepts are averaged."""

    in_turn = True
