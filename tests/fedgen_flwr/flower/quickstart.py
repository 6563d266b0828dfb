"""An app in the shape of Flower's PyTorch quickstart. Each line for FedGen names `fedgen_flwr`."""

import datasets
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader

import fedgen_flwr

TRAINED = []
"""For each visit: the round, the partition, and the numbers of the rows that trained."""
MODELS = []


def net():
    return torch.nn.Linear(64, 10)


def load_data(partition, partitions):
    x, y = load_digits(return_X_y=True)
    whole = datasets.Dataset.from_dict({"img": x[:300], "label": y[:300], "row": range(300)})
    split = whole.shard(partitions, partition).train_test_split(test_size=0.2, seed=42)
    split = split.with_transform(lambda batch: batch | {"img": torch.tensor(batch["img"]) / 16})
    return DataLoader(split["train"], batch_size=16, shuffle=True), DataLoader(split["test"], 32)


def _set_up(message, context):
    model = net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    config = context.node_config
    return model, *load_data(config["partition-id"], config["num-partitions"])


client = ClientApp(mods=[fedgen_flwr.measuring_mod])


@client.train()
def train(message, context):
    model, loader, _ = _set_up(message, context)
    loader = fedgen_flwr.rows_to_train(loader)
    config, rows = message.content["config"], []
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    for batch in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["img"]), batch["label"]).backward()
        optimizer.step()
        rows += batch["row"].tolist()
    TRAINED.append((config["server-round"], context.node_config["partition-id"], rows))
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@client.evaluate()
def evaluate(message, context):
    model, training, loader = _set_up(message, context)
    loader = fedgen_flwr.rows_to_score(training, loader)
    right = sum(int((model(batch["img"]).argmax(1) == batch["label"]).sum()) for batch in loader)
    count = len(loader.dataset)
    metrics = MetricRecord({"eval_acc": right / count, "num-examples": count})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


server = ServerApp()


@server.main()
def main(grid, context):
    strategy = FedAvg(fraction_train=context.run_config["fraction-train"], fraction_evaluate=0)
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(net().state_dict()),
        train_config=ConfigRecord({"lr": 0.5}),
        num_rounds=context.run_config["num-server-rounds"],
    )
    MODELS.append(result.arrays.to_torch_state_dict())


server = fedgen_flwr.measured(server, shards=True)
