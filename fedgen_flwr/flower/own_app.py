"""FedGen inside another Flower app, which brings its own learner and rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import Context
from flwr.clientapp import ClientApp
from numpy.typing import ArrayLike

from clients.app import build_app
from clients.data.dataset import Dataset, Labels
from clients.data.read.copies import counted_once, find_copies
from clients.learners.registry import Factory
from clients.node import Node
from clients.protection.site import Site
from clients.protocol.data import REGRESSION, DataSpec, Scaling
from clients.protocol.errors import InputError
from clients.protocol.model import NODES_LEARNER

if TYPE_CHECKING:
    from strategies.strategy import ShardStrategy

OwnRows = Callable[[Context], Mapping[str, tuple[ArrayLike, ArrayLike]]]


def make_client_app(learner: Factory, rows: OwnRows, *, min_rows: int = 0) -> ClientApp:
    """Return a ClientApp that answers the Strategy of `make_strategy`.

    Args:
        learner: Takes nothing, a `Task`, or a `Task` and a `Training`, and returns a `Learner`
            or a `torch.nn.Module`.
        rows: Takes a node's context, and returns its clients by name, each as inputs [rows, ...]
            and labels [rows]. Inputs reach the learner as float32, without any scaling.
        min_rows: The smallest shard that a node will train on.
    """

    def make_node(context: Context) -> Node:
        own = {name: (np.asarray(x), np.asarray(y)) for name, (x, y) in rows(context).items()}
        if not own or any(len(x) != len(y) for x, y in own.values()):
            raise InputError(
                "`rows` must return at least one client, each with a label for every row."
            )

        def read(spec: DataSpec) -> Dataset:
            x, y = (np.concatenate(part) for part in zip(*own.values(), strict=True))
            owners = Labels.of(np.repeat(list(own), [len(labels) for _, labels in own.values()]))
            labels = y.astype(np.float64) if spec.classes == REGRESSION else Labels.of(y)
            dataset = Dataset(x.astype(np.float32), labels, owners, scaling=Scaling())
            dataset = counted_once(dataset, find_copies(dataset, spec), spec)
            return replace(dataset, fingerprint=dataset.digest())

        nodes = int(context.node_config.get("num-partitions", 0))
        return Node(Site(min(own), nodes, min_rows=min_rows, learner=learner), read)

    return build_app(make_node)


def make_strategy(**keys: Any) -> "ShardStrategy":
    """Return FedGen's Flower Strategy for the nodes of `make_client_app`; call `start(grid)` on it.

    `keys` are configuration keys, with underscores. It logs each round and writes a results
    folder, as every study does. Set `classes='none'` for a regression.
    """
    from fedgen_flwr.config.sweeps import Keys
    from fedgen_flwr.flower.server import LogWatcher
    from fedgen_flwr.study.recorder import RecordedStudy
    from strategies.strategy import ShardStrategy

    given = Keys.parse({"dataset": "nodes", "model": NODES_LEARNER, **keys})
    return ShardStrategy(RecordedStudy(given, LogWatcher(), keep_refusal=True))
