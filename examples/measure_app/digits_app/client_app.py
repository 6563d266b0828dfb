"""The clients."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedgen_flwr

from . import task

app = ClientApp(mods=[fedgen_flwr.measuring_mod])


def _net_and_data(message: Message, context: Context) -> tuple[task.Net, task.Loader, task.Loader]:
    net, config = task.Net(), context.node_config
    net.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    return net, *task.load_data(int(config["partition-id"]), int(config["num-partitions"]))


@app.train()
def train(message: Message, context: Context) -> Message:
    """Train the global model on this node's rows."""
    net, train_loader, _ = _net_and_data(message, context)
    train_loader = fedgen_flwr.rows_to_train(train_loader)
    task.train(net, train_loader, float(context.run_config["lr"]))
    metrics = MetricRecord({"num-examples": sum(len(y) for _, y in train_loader)})
    content = RecordDict({"arrays": ArrayRecord(net.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    """Score the global model on this node's test rows."""
    net, train_loader, test_loader = _net_and_data(message, context)
    test_loader = fedgen_flwr.rows_to_score(train_loader, test_loader)
    metrics = MetricRecord(task.test(net, test_loader))
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
