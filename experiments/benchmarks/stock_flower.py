"""A federated SVM from Flower's stock parts: `FedAvg`, and a node for each client.

Run as a module with DATASET, K and R, it prints the seconds that the rounds took.
"""

import sys
import time

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from experiments.benchmarks import baselines

client = ClientApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    """Train one client on the round's shard."""
    config, k = message.content.config_records["config"], int(context.node_config["partition-id"])
    K, R, round_ = (int(str(config[key])) for key in ("K", "R", "server-round"))
    x, y = baselines.shard(*baselines.features(str(config["dataset"]), 100 * K), k, round_ - 1, R)
    (weights,) = message.content.array_records["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([baselines.fit_by_epoch(weights, x, y)])
    metrics = MetricRecord({"num-examples": len(y)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def main(dataset: str, K: int, R: int) -> None:
    """Time one run, after another that starts the workers and computes the features."""
    server = ServerApp()

    @server.main()
    def run(grid: Grid, context: Context) -> None:
        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=K, min_available_nodes=K)
        config = ConfigRecord({"dataset": dataset, "K": K, "R": R})
        strategy.start(grid, ArrayRecord([np.zeros(4000)]), 1, train_config=config)
        began = time.perf_counter()
        result = strategy.start(grid, ArrayRecord([np.zeros(4000)]), R, train_config=config)
        if result.arrays:  # FedAvg skips replies that failed
            print(f"seconds {time.perf_counter() - began}", flush=True)

    run_simulation(
        server, client, K, backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}}
    )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
