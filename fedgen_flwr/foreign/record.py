"""A results folder for a model that FedGen did not train. It has one run, and no model."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.errors import Note, warning
from fedgen_flwr.certificates.base import Verdicts, Withheld
from fedgen_flwr.certificates.judging import as_tables
from fedgen_flwr.config.catalogue import DEFAULTS
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.foreign import figures
from fedgen_flwr.foreign.figures import ClientScores
from fedgen_flwr.results import summary as summaries
from fedgen_flwr.results.folder import Folder, Part, labelled
from fedgen_flwr.study_results import Results
from fedgen_flwr.watcher import Watcher

_NEW_IF = {
    "app": ", if these nodes are a random sample of such clients",
    "weights": ", if these clients are a random sample and none took part in its training",
}


class Record:
    """Collects the rounds' scores, and stores them however the measurement ends.

    Args:
        source: 'app' or 'weights'.
    """

    def __init__(self, keys: Keys, watcher: Watcher, source: str) -> None:
        self._keys, self._watcher, self._source = keys, watcher, source
        self._summary: dict[str, Any] = summaries.new() | {
            "runs_planned": 1,
            "foreign": {"source": source},
            "swept": [],
            "classes": [],
            "intervals": "run",
        }
        self._rounds: list[dict[str, float]] = []
        self._clients: Sequence[ClientScores] = ()
        self._lost = 0

    def tell(self, note: Note) -> None:
        """Pass a note on, once."""
        summaries.tell(self._summary, note, self._watcher.note)

    def add_round(
        self, round_: int, clients: Sequence[ClientScores], bytes_sent: int, lost: int = 0
    ) -> None:
        """Take the scores of a round's model, which `lost` further clients failed to give."""
        if all(client.unseen for client in clients):
            return
        if len({client.held.is_error_rate for client in clients}) > 1:
            self.tell(warning("only some clients report an accuracy. Let all report the same."))
            return
        self._clients, self._lost = clients, lost
        self._rounds.append({"round": round_, **figures.risks(clients), "bytes_sent": bytes_sent})
        if round_:
            self._watcher.round(self._rounds[-1])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Span the measurement."""
        config, began = self._keys.first, time.monotonic()
        folder = Folder.create(config.output_dir, config.name, self._source)
        with folder.locked():
            folder.write_config(Keys.parse(DEFAULTS).updated(self._keys.given))
            folder.write_summary(self._summary)
            ending = {"status": "failed", "error": "No round was measured; the notes say why."}
            try:
                yield
                ending = {"status": "finished"} if self._rounds else ending
            except BaseException as error:
                ending["error"] = str(error) or type(error).__name__
                raise
            finally:
                self._summary |= ending | {"seconds": time.monotonic() - began}
                self._store(folder)
        self._watcher.finished(folder.path, self._summary)

    def _store(self, folder: Folder) -> None:
        if self._rounds:
            is_error_rate = self._clients[0].held.is_error_rate
            self._summary["foreign"]["risk"] = "error rate" if is_error_rate else "loss"
            folder.add_part(Part((0,), self._tables(), (), np.zeros((0, 0), np.float32), ()))
            folder.publish()
            results = Results(folder.path, self._summary)
            self._summary |= {"runs_finished": 1, "headline": results.headline()}
        folder.write_summary(self._summary, with_copy=True)
        if self._rounds:
            Results(folder.path, self._summary).report()

    def _tables(self) -> dict[str, pd.DataFrame]:
        last, clients = dict(self._rounds[-1]), self._clients
        rounds, K = int(last.pop("round")), sum(not client.unseen for client in clients)
        state = {
            "rounds": rounds,
            "status": "incomplete" if self._lost else "finished",
            "remark": f"{self._lost} gave no score in the last round" if self._lost else "",
            "lost_clients": self._lost,
        }
        certificates, withheld = as_tables({0: self._verdicts()}, self._keys.first.delta, 1.0)
        tables = {
            "runs": pd.DataFrame([last | figures.spread(clients) | state]).assign(run=0),
            "rounds": pd.DataFrame(self._rounds).assign(run=0),
            "clients": pd.DataFrame(map(_client_row, clients)).assign(run=0),
            "certificates": certificates,
            "withheld": withheld,
        }
        keys = pd.DataFrame([{"K": K, "n": 0, "R": rounds, "trial": 0, "run": 0}])
        return {name: labelled(keys, table) for name, table in tables.items() if len(table)}

    def _verdicts(self) -> Verdicts:
        if self._lost:
            return iter([Withheld("all", "some clients gave no score of the last model")])
        own = [client.held for client in self._clients if not client.unseen]
        new = [client.held for client in self._clients if client.unseen]
        if self._source == "weights" and len(own) > 1:
            new = own
        return figures.certificates(own, new, self._keys.first.delta, _NEW_IF[self._source])


def _client_row(client: ClientScores) -> dict[str, Any]:
    return {
        "client": client.name,
        "role": "unseen" if client.unseen else "participant",
        "train_rows": client.training.rows if client.training else np.nan,
        "held_out_rows": client.held.rows,
        "empirical_risk": client.training.risk if client.training else np.nan,
        "risk": client.held.risk,
        "guess_risk": np.nan,
    }
