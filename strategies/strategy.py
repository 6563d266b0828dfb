"""The Flower Strategy that every study runs through."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from clients.protocol.arrays import Arrays
from clients.protocol.errors import InputError, Note, warning
from strategies.delivery import Delivery
from strategies.federation import Federation, SitesAwayError, Timeouts
from strategies.round import Observer, ask_before_round, make_request, settle
from strategies.stack import Stack


class Study(Protocol):
    """Where the Strategy's stacks come from, and where their results go."""

    timeouts: Timeouts
    may_drop_sites: bool

    @property
    def observer(self) -> Observer:
        """The observer of the stack that was yielded last."""

    def adjusted(
        self, first_model: Arrays | None, rounds: int | None, timeout: float | None
    ) -> "Study":
        """Return this study with the keys init, R and timeout set, where an argument is given."""

    def recording(self) -> AbstractContextManager[None]:
        """Span the whole study, and record how it ends."""

    def stacks(self, federation: Federation) -> Iterator[Stack]:
        """Yield the stacks that are still to run, each begun or restored from its checkpoint."""

    def on_round(self, stack: Stack) -> None:
        """Take note of a finished exchange."""

    def checkpoint(self, stack: Stack) -> None:
        """Store a stack's state."""

    def on_finished(self, stack: Stack) -> None:
        """Store a stack's results."""

    def tell(self, note: Note) -> None:
        """Pass a note on to the user."""


class ShardStrategy(Strategy):
    """Trains stacks of federations on disjoint shards, audits them, and measures their gaps.

    The arrays are the current stack's models, [runs, parameters], under the key 'models'. A
    metric is a list over the runs that were scored. The message of round r also asks for the
    risks of the model of round r - 1, so only the last round needs an evaluation of its own.
    """

    _federation: Federation
    _stack: Stack
    _delivery: Delivery

    def __init__(self, study: Study) -> None:
        self.study = study

    def summary(self) -> None:
        """Say nothing: the study tells what it runs once the nodes have described their data."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Name to each node its clients, their shards, and the models to start from."""
        request = make_request(self._stack, server_round, arrays["models"].numpy())
        self._delivery = Delivery(
            request, self._federation, self._stack.dropped(request.assignments)
        )
        return self._delivery.messages()

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord | None]:
        """Audit the replies, and return the next models and the metrics of the round before."""
        metrics = self._settle(replies)
        return _arrays(self._stack), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for the risks of the last models: a further round, in which no shard is left."""
        return self.configure_train(server_round + 1, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Audit the replies, and return the metrics of the last models."""
        return self._settle(replies)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int | None = None,
        timeout: float | None = None,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run the whole study, and return its last stack's models and metrics.

        `evaluate_fn` gets the stack's models [runs, parameters] after each round, under the key
        'models'. `initial_arrays`, `num_rounds` and `timeout` set the keys init, R and timeout.
        """
        if train_config is not None or evaluate_config is not None:
            raise InputError(
                "This Strategy sends no train_config or evaluate_config. Give make_strategy the "
                "settings as keys, such as lr=0.1."
            )
        if (initial_arrays, num_rounds, timeout) != (None, None, None):
            first = {name: array.numpy() for name, array in (initial_arrays or {}).items()}
            self.study = self.study.adjusted(first or None, num_rounds, timeout)
        result = Result()
        with self.study.recording():
            self._federation = Federation(grid, self.study.timeouts, self.study.tell)
            for stack in self.study.stacks(self._federation):
                self._stack, result = stack, Result()
                while (round_ := stack.progress.exchanges + 1) <= stack.rounds + 1:
                    try:
                        metrics = self._play(round_, grid)
                    except SitesAwayError as error:
                        self._go_on_without(error)
                        continue
                    if metrics:
                        result.evaluate_metrics_clientapp[round_ - 1] = metrics
                    trained = round_ <= stack.rounds
                    if trained and evaluate_fn and (own := evaluate_fn(round_, _arrays(stack))):
                        result.evaluate_metrics_serverapp[round_] = own
                self.study.on_finished(stack)
                result.arrays = _arrays(stack)
        return result

    def _play(self, round_: int, grid: Grid) -> MetricRecord | None:
        """Play a round, or after the last one the evaluation. Return the round before's metrics."""
        stack = self._stack
        ask = partial(ask_before_round, stack, self._federation, self._exchange)
        self.study.observer.before_round(stack, ask)
        if round_ <= stack.rounds:
            messages = self.configure_train(round_, _arrays(stack), ConfigRecord(), grid)
            _, metrics = self.aggregate_train(round_, self._exchange(list(messages)))
        else:
            messages = self.configure_evaluate(stack.rounds, _arrays(stack), ConfigRecord(), grid)
            metrics = self.aggregate_evaluate(stack.rounds, self._exchange(list(messages)))
        stack.progress.exchanges = round_
        self.study.on_round(stack)
        return metrics

    def _exchange(self, messages: Sequence[Message]) -> list[Message]:
        try:
            return self._federation.exchange(messages) if messages else []
        except BaseException:
            # Only here is the state sure to be whole; an aggregation may be cut off half-way.
            self.study.checkpoint(self._stack)
            raise

    def _settle(self, replies: Iterable[Message]) -> MetricRecord | None:
        reply = self._delivery.collect(replies, self._exchange)
        for note in reply.notes:
            self.study.tell(note)
        rows = settle(self._stack, self._delivery.request, reply, self.study.observer)
        shared = [name for name in rows[0] if all(name in row for row in rows)] if rows else []
        return MetricRecord({name: [float(row[name]) for row in rows] for name in shared}) or None

    def _go_on_without(self, error: SitesAwayError) -> None:
        """Drop the sites that stay away, if the study allows it and every run keeps a client."""
        progress, site_of = self._stack.progress, self._federation.data_summary.site_of
        gone = {*progress.dropped, *(name for name in site_of if site_of[name].site in error.sites)}
        if not self.study.may_drop_sites or any(gone >= set(p.clients) for p in self._stack.plans):
            raise error
        progress.dropped = tuple(sorted(gone))
        sites = ", ".join(error.sites)
        self.study.tell(warning(f"going on without {sites} from round {progress.exchanges + 1}."))


def _arrays(stack: Stack) -> ArrayRecord:
    return ArrayRecord({"models": Array(stack.progress.models)})
