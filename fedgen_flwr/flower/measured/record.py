"""A results folder for a model that FedGen did not train. It has one run, and no model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.data import Repeats
from clients.protocol.errors import warning
from fedgen_flwr.analysis.meanings import UNLIMITED, USUAL
from fedgen_flwr.certificates.about import About
from fedgen_flwr.certificates.base import Granted, Verdicts, Withheld
from fedgen_flwr.certificates.holdout import held_out_evidence
from fedgen_flwr.certificates.judging import as_tables, shared_identifier, with_repeats
from fedgen_flwr.certificates.new_client import new_client_bounds
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.measured import figures
from fedgen_flwr.flower.measured.replies import ClientAnswer
from fedgen_flwr.report.claims import what_it_bounds
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results.folder import Folder, Part, labelled
from fedgen_flwr.study.recording import Recording
from fedgen_flwr.study.results import Results

_NEW_IF = {"app": About(assumes="random nodes"), "weights": About(assumes="random new clients")}
_NO_ROUND = "No round was measured. Unless a note says why, no client was sent a model to train."
_PERSONAL = (
    "the clients score models with parts that they keep, such as a local head. So the risks are "
    "those of their own models. Unseen clients have no such parts, and are left out."
)


class Record(Recording):
    """Collects the rounds' scores, and stores them however the measurement ends.

    Args:
        source: 'app' or 'weights'.
        repeats, guess_risk: What is known of the rows, where FedGen has read them itself.
    """

    def __init__(
        self,
        keys: Keys,
        watcher: Watcher,
        source: str,
        repeats: Repeats | None = None,
        guess_risk: float = np.nan,
    ) -> None:
        super().__init__(watcher)
        self._keys, self._source = keys, source
        self._repeats, self._guess_risk = repeats or Repeats(), guess_risk
        self._summary |= {
            "runs_planned": 1,
            "foreign": {"source": source},
            "swept": [],
            "classes": [],
            "intervals": "corrected",
            "repeats": vars(self._repeats),
        }
        self._rounds: list[dict[str, float]] = []
        self._clients: Sequence[ClientAnswer] = ()
        self._lost = 0

    def describe_app(self, run_config: Mapping[str, Any], *, has_shards: bool) -> None:
        """Keep the app's own keys, by which `compare` tells runs apart."""
        self._summary["run_config"] = dict(run_config)
        if has_shards:
            self._summary["foreign"]["shards"] = "audited"

    def add_round(
        self, round_: int, clients: Sequence[ClientAnswer], bytes_sent: int, lost: int = 0
    ) -> None:
        """Take the scores of a round's model, which `lost` further clients failed to give."""
        if all(client.unseen for client in clients):
            self.skip_round(round_, "no client that has trained gave a score")
            return
        if len({client.held.kind for client in clients}) > 1:
            self.skip_round(round_, "the clients report different metrics; let all report the same")
            return
        if any(client.personal for client in clients):
            self._summary["foreign"]["personal"] = "yes"
            self.tell(warning(_PERSONAL))
            clients = [client for client in clients if not client.unseen]
        self._clients, self._lost = clients, lost
        further = (name for name in clients[0].held.further if name not in USUAL)
        self._summary["limits"] = {name: list(map(str, UNLIMITED)) for name in further}
        self._rounds.append({"round": round_, **figures.risks(clients), "bytes_sent": bytes_sent})
        if round_:
            self._watcher.round(self._rounds[-1], clients[0].held.kind)

    def skip_round(self, round_: int, reason: str) -> None:
        """Say that a round's model has no figures."""
        self.tell(warning(f"round {round_} has no figures ({reason})."))

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Span the measurement."""
        config = self._keys.first
        with self._writing(Folder.create(config.output_dir, config.name, self._source)):
            self.folder.write_config(self._keys)
            self.folder.write_summary(self._summary)
            yield

    def _finish(self) -> None:
        if self._rounds:
            self._summary["status"] = "finished"
        else:
            self._summary |= {"status": "failed", "error": _NO_ROUND}
        self._store()

    def _fail(self) -> None:
        if not self.folder.finished_runs():
            self._store()

    def _store(self) -> None:
        results = Results(self.folder.path, self._summary)
        if self._rounds:
            self._summary["foreign"]["risk"] = self._clients[0].held.kind
            self.folder.add_part(Part((0,), self._tables(), (), np.zeros((0, 0), np.float32), ()))
            self.folder.publish()
            self._summary |= {"runs_finished": 1, "headline": results.headline()}
        self.folder.write_summary(self._summary, with_copy=True)
        if self._rounds:
            results.report()

    def _tables(self) -> dict[str, pd.DataFrame]:
        last, clients = dict(self._rounds[-1]), self._clients
        rounds, K = int(last.pop("round")), sum(not client.unseen for client in clients)
        state: dict[str, Any] = {
            "rounds": rounds,
            "status": "incomplete" if self._lost else "finished",
            "remark": f"{self._lost} gave no score in the last round" if self._lost else "",
            "lost_clients": self._lost,
        }
        state |= {} if np.isnan(self._guess_risk) else {"guess_risk": self._guess_risk}
        guessing = {0: {"guess_risk": np.nan_to_num(self._guess_risk, nan=1.0)}}
        verdicts = (with_repeats(verdict, self._repeats) for verdict in self._verdicts())
        certificates, withheld = as_tables(
            {0: verdicts}, self._keys.first.delta, guessing, what_it_bounds
        )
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
        """Yield the bounds for these clients, and for a new one."""
        own = [client.held for client in self._clients if not client.unseen]
        new = [client.held for client in self._clients if client.unseen]
        reason = shared_identifier(self._repeats) or figures.obstacle_to_bounds(own + new)
        if self._lost:
            reason = "some clients gave no score of the last model"
        if reason:
            yield Withheld("all", reason)
            return
        delta, risk = self._keys.first.delta, float(np.mean([score.risk for score in own]))
        rows = np.array([score.rows for score in own])
        evidence = held_out_evidence(risk, rows, np.ones(len(own)), delta)
        yield Granted("holdout", evidence, About(assumes="new rows"))
        if self._source == "weights" and len(own) > 1:
            new = own
        if new:
            risks = np.array([score.risk for score in new])
            yield from new_client_bounds(risks, delta, _NEW_IF[self._source])


def _client_row(client: ClientAnswer) -> dict[str, Any]:
    return {
        "client": client.name,
        "role": "unseen" if client.unseen else "participant",
        "train_rows": client.training.rows if client.training else np.nan,
        "held_out_rows": client.held.rows,
        "empirical_risk": client.training.risk if client.training else np.nan,
        "risk": client.held.risk,
        "guess_risk": np.nan,
    }
