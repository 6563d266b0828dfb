"""Personalisation by fine-tuning, which the key `personalise` adds to any strategy."""

from collections.abc import Callable

from fedgen_flwr import Algorithm, Array, Job


class FineTune(Algorithm):
    """One more local training from the global model, as in Wang et al. (2019, arXiv 1910.10252)."""

    def personalise(self, job: Job, train: Callable[[Job], Array]) -> Array:
        return train(job)
