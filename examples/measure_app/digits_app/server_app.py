"""The server, with one of Flower's own strategies."""

import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAdam, FedAvg

import fedgen_flwr

from .task import Net

server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    """Train, and save the model if the configuration names a file."""
    config = context.run_config
    strategy = FedAdam(eta=0.05) if config["strategy"] == "FedAdam" else FedAvg()
    torch.manual_seed(0)
    result = strategy.start(grid, ArrayRecord(Net().state_dict()), int(config["rounds"]))
    if config["model-file"]:
        torch.save(result.arrays.to_torch_state_dict(), str(config["model-file"]))


app = fedgen_flwr.measured(server)
