"""`fedgen bench privacy`: FedGen's private training on MNIST, beside Opacus on the pooled rows."""

import time
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

import fedgen_flwr
from clients.data.read import sources
from clients.learners.encoders import Standardise
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError

_BATCH, _EPOCHS = 512, 10
_STEP_SIZES = {"logistic": 0.5, "mlp": 1.0}


def benchmark(model: str = "logistic", epsilon: float = 1.0) -> dict[str, float]:
    """The test error and the CPU seconds of ten private clients, and of Opacus in one place."""
    if not find_spec("opacus"):
        raise InputError("This benchmark needs Opacus. Run: pip install opacus")
    keys: dict[str, Any] = {"dataset": "mnist", "model": model, "K": 10, "n": 6000}
    keys |= {"population": "test", "evaluate_every": 0, "report": False, "progress": False}
    sources.load(DataSpec("mnist"))
    torch.set_num_threads(1)
    with TemporaryDirectory() as folder:
        began = time.process_time()
        results = fedgen_flwr.run(epsilon=epsilon, output_dir=folder, nodes=1, **keys)
        seconds, card = time.process_time() - began, results.model().card
        risk = float(results.runs["population_risk"].iloc[0])
    assert card.privacy
    began = time.process_time()
    pooled = _opacus(model, epsilon, card.privacy.delta)
    return {
        "FedGen's risk": risk,
        "FedGen's CPU seconds": seconds,
        "pooled Opacus's risk": pooled,
        "Opacus's CPU seconds": time.process_time() - began,
    }


def _opacus(model: str, epsilon: float, delta: float) -> float:
    """Train with Poisson sampling, the PRV accountant, and ghost clipping, its fastest mode."""
    from opacus import PrivacyEngine

    data = sources.load(DataSpec("mnist"))
    assert data.scaling
    x, y = torch.tensor(Standardise(data.scaling)(data.x)).flatten(1), torch.tensor(data.targets)
    train = torch.utils.data.TensorDataset(x[: -data.test_rows], y[: -data.test_rows])
    hidden = [nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    network = nn.Sequential(*hidden) if model == "mlp" else nn.Linear(784, 10)
    private, optimizer, loss, batches = PrivacyEngine().make_private_with_epsilon(
        module=network,
        optimizer=torch.optim.SGD(network.parameters(), _STEP_SIZES[model]),
        data_loader=torch.utils.data.DataLoader(train, _BATCH),
        criterion=nn.CrossEntropyLoss(),
        target_epsilon=epsilon,
        target_delta=delta,
        epochs=_EPOCHS,
        max_grad_norm=1.0,
        grad_sample_mode="ghost",
    )
    for _ in range(_EPOCHS):
        for rows, labels in batches:
            optimizer.zero_grad()
            loss(private(rows), labels).backward()
            optimizer.step()
    with torch.no_grad():
        wrong = private.eval()(x[-data.test_rows :]).argmax(1) != y[-data.test_rows :]
    return float(np.mean(wrong.numpy()))
