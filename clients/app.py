"""A node as a Flower ClientApp."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from threadpoolctl import ThreadpoolController

from clients.data.dataset import Dataset
from clients.data.read import sources
from clients.data.split.pool import owned_by
from clients.node import Node
from clients.protocol import wire
from clients.protocol.errors import InputError
from clients.protocol.messages import Failure
from clients.protocol.specs import DataSpec
from clients.release import release_reply
from clients.workspace import Site

DEFAULT_MIN_ROWS = 10
_log = logging.getLogger("fedgen")


_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep products from depending on the number of cores. Nodes are what runs in parallel."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


def build_app(make_node: Callable[[Context], Node]) -> ClientApp:
    """Return a ClientApp that hands all four kinds of message to a node."""

    def handle(message: Message, context: Context) -> Message:
        site = Site(site_name(context))
        try:
            site = (node := make_node(context)).site
            with one_blas_thread():
                reply = node.answer(wire.from_content(message.content))
        except InputError as error:
            reply = Failure(str(error), is_bad_input=True)
        except Exception as error:
            _log.exception("A node failed to answer")
            reply = Failure(f"{type(error).__name__}: {error}", is_bad_input=False)
        content = wire.reply_content(release_reply(reply, site), site_name(context))
        return Message(content, reply_to=message)

    app = ClientApp()
    for register in (app.query("describe"), app.query("statistics"), app.train(), app.evaluate()):
        register(handle)
    return app


def site_name(context: Context) -> str:
    """Return the name that a node's configuration gives it, or else its file's, or ''."""
    return str(
        context.node_config.get("name") or Path(str(context.node_config.get("data", ""))).stem
    )


def configured_node(context: Context) -> Node:
    """Return a site if the node's own configuration names its data, or a simulated node."""
    config = context.node_config
    nodes = int(config.get("num-partitions", 0))
    if "data" not in config:
        if "partition-id" not in config:
            raise InputError(
                "A SuperNode has no data. Start it with "
                "--node-config \"name='SITE' data='/path/to/rows.csv'\"."
            )
        return Node(Site(nodes=nodes), sources.load)

    path = Path(str(config["data"])).expanduser().absolute()
    role, min_rows = config.get("role", "train"), config.get("min-rows", DEFAULT_MIN_ROWS)
    if role not in ("train", "unseen") or not isinstance(min_rows, int):
        raise InputError(
            f"The node configuration has role={role!r} and min-rows={min_rows!r}. Set role to "
            "'train' or 'unseen', and min-rows to a whole number."
        )
    site = Site(site_name(context), 0, role == "unseen", min_rows)

    def read(spec: DataSpec) -> Dataset:
        # Where the server says that the data are is ignored.
        return owned_by(sources.load(replace(spec, dataset=str(path), data_dir="")), site.name)

    return Node(site, read)
