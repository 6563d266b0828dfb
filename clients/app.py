"""A node as a Flower ClientApp."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from threadpoolctl import ThreadpoolController

from clients.data.dataset import Dataset
from clients.data.read import sources
from clients.data.split.pool import owned_by
from clients.node import Node
from clients.protection.policy import read_policy
from clients.protection.requests import check_request
from clients.protection.site import Site
from clients.protocol import wire
from clients.protocol.errors import ColumnError, InputError, ReadingError
from clients.protocol.specs import DataSpec
from clients.release import failure, release_reply

DEFAULT_MIN_ROWS = 10


_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep products from depending on the number of cores. Nodes are what runs in parallel."""
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


def build_app(make_node: Callable[[Context], Node]) -> ClientApp:
    """Return a ClientApp that hands all four kinds of message to a node."""

    def handle(message: Message, context: Context) -> Message:
        site, request = Site(site_name(context)), None
        try:
            site = (node := make_node(context)).site
            check_request(request := wire.request_from(message.content), site)
            with one_blas_thread():
                reply = node.answer(request)
        except Exception as error:
            reply = failure(error)
        content = wire.reply_content(release_reply(reply, request, site), site_name(context))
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
    if "policy" in config:  # it is read for every message, so that an edit holds at once
        policy = read_policy(file := Path(str(config["policy"])))
        site = replace(
            site,
            min_rows=max(policy.min_rows, min_rows if "min-rows" in config else 0),
            policy=policy,
            records_folder=Path(str(config.get("records", file.parent / "records"))),
        )
    return Node(site, partial(read_at_site, site, path))


def read_at_site(site: Site, path: Path, spec: DataSpec) -> Dataset:
    """Read a site's own file, wherever the server says that the data are."""
    spec = replace(spec, dataset=str(path), data_dir="")
    if site.policy:
        spec = site.policy.applied_to(spec, site.name)
    try:
        return owned_by(sources.load(spec), site.name)
    except ColumnError as error:
        if site.policy and spec.only_columns is None:  # its "header" might be a patient's row
            raise InputError(f"{error.fault} Ask the site which columns it has.") from None
        rest = " The site's policy lets no column be read that it does not list."
        raise ColumnError(f"{error}{rest * (spec.only_columns is not None)}") from None
    except InputError as error:
        raise ReadingError(str(error)) from None
