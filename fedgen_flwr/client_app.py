"""The ClientApp that Flower starts. A stock SuperNode imports it anew for each message."""

from flwr.app import Context

from clients.app import build_app, configured_node
from clients.learners.allocator import claim_process
from clients.node import Node


def _node_in_flowers_process(context: Context) -> Node:
    claim_process()
    return configured_node(context)


app = build_app(_node_in_flowers_process)
