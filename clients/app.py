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
from clients.protection.policy import NO_POLICY, read_policy
from clients.protection.requests import check_request
from clients.protection.site import Site
from clients.protocol import wire
from clients.protocol.data import DataSpec
from clients.protocol.errors import ColumnError, InputError, OwnersError, ReadingError
from clients.release import failure, release_reply

_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep products from depending on the number of cores. Nodes are what runs in parallel."""
    return _thread_pools().limit(limits=1, user_api="blas")


def build_app(make_node: Callable[[Context], Node]) -> ClientApp:
    """Return a ClientApp that hands all four kinds of message to a node."""

    def handle(message: Message, context: Context) -> Message:
        site, request = Site(site_name(context)), None
        try:
            node = make_node(context)
            site = node.site
            request = wire.request_from(message.content)
            check_request(request, site)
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
            raise InputError("A node has no data. Start a site with `fedgen deploy site`.")
        return Node(Site(nodes=nodes), sources.load)

    path = Path(str(config["data"])).expanduser().absolute()
    if (role := config.get("role", "train")) not in ("train", "unseen"):
        raise InputError(f"The node configuration has role={role!r}. Set 'train' or 'unseen'.")
    if "policy" not in config:
        raise InputError(NO_POLICY)
    policy_file = Path(str(config["policy"]))
    policy = read_policy(policy_file)  # for every message, so that an edit holds at once
    site = Site(
        site_name(context),
        unseen=role == "unseen",
        min_rows=policy.min_rows,
        policy=policy,
        records_folder=Path(str(config.get("records", policy_file.parent / "records"))),
    )
    return Node(site, partial(read_at_site, site, path))


def read_at_site(site: Site, path: Path, spec: DataSpec) -> Dataset:
    """Read a site's own file, wherever the server says that the data are."""
    assert site.policy
    spec = site.policy.applied_to(replace(spec, dataset=str(path), data_dir=""), site.name)
    try:
        dataset = sources.load(spec)
    except ColumnError as error:
        if spec.only_columns is None:  # its "header" might be a patient's row
            raise InputError(f"{error.fault} Ask the site which columns it has.") from None
        raise ColumnError(
            f"{error} The site's policy lets no column be read that it does not list."
        ) from None
    except InputError as error:
        raise ReadingError(str(error)) from None
    if not (site.policy.group_column or site.policy.independent_rows):
        _refuse_several_rows_a_person(dataset, spec)
    if spec.client_column and dataset.owners and len(dataset.owners.names) > 1:
        raise InputError(
            f"A real site is one client, and client-column={spec.client_column!r} names several. "
            "Leave that key out. Unless the column is to be an input, add it to drop-columns."
        )
    return owned_by(dataset, site.name)


def _refuse_several_rows_a_person(dataset: Dataset, spec: DataSpec) -> None:
    """The policy's limits would count rows, unless a study chose to group them."""
    has_repeats = dataset.groups and len(dataset.groups.names) < len(dataset.x)
    if dataset.identifier or has_repeats:
        column = dataset.identifier or spec.group_column
        raise OwnersError(
            "Its file seems to have several rows for one person, and its policy does not say so. "
            "Ask the site's owner to run `fedgen deploy log`, which says what to do.",
            f"Column {column!r} looks like an identifier that several rows share. In policy.toml, "
            f'set group-column = "{column}". If every row is a separate person, set '
            "independent-rows = true there.",
        )
