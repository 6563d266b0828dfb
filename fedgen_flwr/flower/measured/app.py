"""`measured`: FedGen's results for a Flower app that trains by itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

from flwr.app import Context, RecordDict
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
from fedgen_flwr.flower.server import LogWatcher


def measured(
    app: ServerApp,
    unseen: int | float = 0,
    *,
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
    wrapper = ServerApp()

    @wrapper.main()
    def main(grid: Grid, context: Context) -> None:
        record = Record(keys, LogWatcher(), "app")
        record.describe_app(context.run_config)
        named = split_names(metrics) if isinstance(metrics, str) else tuple(metrics)
        scorer = Scorer(grid, accuracy, named, timeout, record.tell)
        measurement = _Measurement(grid, unseen, model, scorer, record)
        with record.recording():
            measurement.grid.draw_unseen()
            with _last_model_shown_to(measurement.grid):
                app(measurement.grid, context)
            if measurement.grid.scored < measurement.grid.round:
                record.tell(warning(_LAST_MODEL_MISSED))

    return wrapper


_LAST_MODEL_MISSED = (
    "the app never sent its last model to a client, so the figures are for the one before. Let it "
    "evaluate that model on one client."
)


class _Measurement:
    """Scores each model that the grid notices. Whatever goes wrong in that, the app goes on."""

    def __init__(
        self, grid: Grid, unseen: int | float, model_key: str, scorer: Scorer, record: Record
    ) -> None:
        self.grid = MeasuringGrid(grid, unseen, model_key, self)
        self._scorer, self._record, self._has_global_model = scorer, record, True

    def on_no_model(self, reason: str) -> None:
        self._has_global_model = False
        self._record.tell(warning(reason))

    def on_model(self, evaluation: RecordDict, kind: str) -> None:
        if not self._has_global_model:
            return
        grid, round_ = self.grid, self.grid.round
        if not grid.trained_now:
            self._record.tell(warning(f"every client's training failed in round {round_}."))
        try:
            scores = self._scorer.score(evaluation, kind, sorted(grid.trained), sorted(grid.unseen))
            asked = len(grid.trained) + len(grid.unseen)
            self._record.add_round(round_, scores, grid.bytes_sent, lost=asked - len(scores))
        except Exception as error:
            self._record.skip_round(round_, repr(error))


@contextmanager
def _last_model_shown_to(grid: MeasuringGrid) -> Iterator[None]:
    """Catch the model that Flower's loops end with. Unless it is evaluated, no message has it."""
    start, fit = Strategy.start, Server.fit

    def start_and_score(strategy: Strategy, *arguments: Any, **options: Any) -> Any:
        grid.model_key = grid.model_key or getattr(strategy, "arrayrecord_key", "")
        result = start(strategy, *arguments, **options)
        grid.score_model(result.arrays)
        return result

    def fit_and_score(server: Server, *arguments: Any, **options: Any) -> Any:
        history = fit(server, *arguments, **options)
        grid.score_model(parameters_to_arrayrecord(server.parameters, keep_input=True))
        return history

    with (
        mock.patch.object(Strategy, "start", start_and_score),
        mock.patch.object(Server, "fit", fit_and_score),
    ):
        yield
