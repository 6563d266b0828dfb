"""`measured`: FedGen's results for a Flower app that trains by itself."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from flwr.app import Context
from flwr.compat.common.recorddict_compat import parameters_to_arrayrecord
from flwr.server import Server
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import Strategy

from clients.protocol.data import split_names
from clients.protocol.errors import InputError, warning
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.measured.grid import MeasuringGrid
from fedgen_flwr.flower.measured.record import Record
from fedgen_flwr.flower.measured.scoring import Scorer
from fedgen_flwr.flower.measured.shards import Shards
from fedgen_flwr.flower.server import LogWatcher


def measured(
    app: ServerApp,
    unseen: int | float = 0,
    *,
    shards: bool | int = False,
    accuracy: str = "",
    metrics: Sequence[str] = (),
    model: str = "",
    timeout: float = 600,
    name: str = "",
    output_dir: str = "",
    delta: float = 0.05,
) -> ServerApp:
    """Return a ServerApp that runs `app` as it is, and writes a results folder.

    Args:
        unseen: How many nodes, or what share of them, to keep out of the training.
        shards: Whether each client trains on its shard r alone in round r. It then calls
            `rows_to_train`. If the app has a loop of its own, give its number of rounds.
        accuracy: The metric of the app's `evaluate` that is its accuracy. By default the one with
            'acc' in its name; if there is none, the risk is the app's loss.
        metrics: Further metrics of that `evaluate`, which are reported under their own names. If
            it has neither an accuracy nor a loss, the first of them is the risk.
        model: The key of the ArrayRecord that is the model, if the app sends several.
        timeout: Seconds to wait for the clients' scores.
        name, output_dir, delta: As the keys of those names.
    """
    if not isinstance(app, ServerApp):
        raise InputError(f"measured takes a ServerApp, and got a {type(app).__name__}.")
    keys = Keys.parse({"unseen": unseen, "name": name, "output-dir": output_dir, "delta": delta})
    if isinstance(keys.first.unseen, str):
        raise InputError(f"unseen={unseen!r} is not allowed here. Give a count or a share.")
    if not isinstance(shards, int) or shards < 0:
        raise InputError(f"shards={shards!r} is not allowed. Give True, or the number of rounds.")
    wrapper = ServerApp()

    @wrapper.main()
    def main(grid: Grid, context: Context) -> None:
        record = Record(keys, LogWatcher(), "app")
        record.describe_app(context.run_config, has_shards=bool(shards))
        limit = Shards(0 if shards is True else shards) if shards else None
        named = split_names(metrics) if isinstance(metrics, str) else tuple(metrics)
        scorer = Scorer(grid, accuracy, named, timeout, record.tell, limit)
        measuring = MeasuringGrid(scorer, record, model)
        with record.recording():
            measuring.draw_unseen(unseen)
            with _last_model_shown_to(measuring):
                app(measuring, context)
            if limit:
                limit.require_kept()
            if measuring.scored < measuring.round:
                record.tell(warning(_LAST_MODEL_MISSED))

    return wrapper


_LAST_MODEL_MISSED = (
    "the app never sent its last model to a client, so the figures are for the one before. Let it "
    "evaluate that model on one client."
)


def _count_shards(
    grid: MeasuringGrid, loop: Callable[..., Any], /, *args: Any, **named: Any
) -> None:
    """Have as many shards as one of Flower's loops is called with rounds."""
    if grid.shards and not grid.shards.count:
        call = inspect.signature(loop).bind(*args, **named)
        call.apply_defaults()
        grid.shards.count = call.arguments["num_rounds"]


@contextmanager
def _last_model_shown_to(grid: MeasuringGrid) -> Iterator[None]:
    """Catch the model that Flower's loops end with. Unless it is evaluated, no message has it."""
    start, fit = Strategy.start, Server.fit

    def start_and_score(strategy: Strategy, *arguments: Any, **options: Any) -> Any:
        grid.model_key = grid.model_key or getattr(strategy, "arrayrecord_key", "")
        _count_shards(grid, start, strategy, *arguments, **options)
        result = start(strategy, *arguments, **options)
        grid.score_model(result.arrays)
        return result

    def fit_and_score(server: Server, *arguments: Any, **options: Any) -> Any:
        _count_shards(grid, fit, server, *arguments, **options)
        history = fit(server, *arguments, **options)
        grid.score_model(parameters_to_arrayrecord(server.parameters, keep_input=True))
        return history

    with (
        mock.patch.object(Strategy, "start", start_and_score),
        mock.patch.object(Server, "fit", fit_and_score),
    ):
        yield
