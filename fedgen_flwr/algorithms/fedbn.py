"""Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization"
(ICLR 2021)."""

from fedgen_flwr import Algorithm, Array, InputError, Layout


class FedBN(Algorithm):
    """Each client keeps its batch normalisation: the statistics, the scales and the shifts."""

    def stays(self, layout: Layout) -> Array:
        if not (own := layout.where(lambda tensor: "BatchNorm" in tensor.kind)).any():
            raise InputError(
                "strategy=fedbn needs a network with batch normalisation. Choose one, such as "
                "model=resnet8."
            )
        return own
