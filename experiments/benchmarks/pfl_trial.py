"""One trial of `fedgen bench mlp` in Apple's pfl 0.6, which is no dependency of FedGen."""

import contextlib
import io
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from torch import Tensor
from torch.nn import functional

from experiments.benchmarks.small_networks import LR, Case


def pfl_trial(case: Case, x: Tensor, y: Tensor) -> None:
    """Train as the plain loop does. It scores nothing, which is to its advantage."""
    network: Any = case.network()
    network.loss = lambda inputs, labels: functional.cross_entropy(network(inputs), labels)
    network.metrics = lambda *_: {}

    def rows_of(client: int) -> Any:
        rows = client * case.n + torch.randperm(case.n)
        return Dataset((x[rows], y[rows]))

    clients = FederatedDataset(rows_of, get_user_sampler("random", list(range(case.K))))
    with contextlib.redirect_stdout(io.StringIO()):
        FederatedAveraging().run(
            NNAlgorithmParams(
                central_num_iterations=case.R,
                evaluation_frequency=case.R,
                train_cohort_size=case.per_round,
                val_cohort_size=0,
            ),
            SimulatedBackend(clients, None),
            PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0)),
            NNTrainHyperParams(
                local_num_epochs=1, local_learning_rate=LR, local_batch_size=case.batch
            ),
            NNEvalHyperParams(local_batch_size=None),
        )
