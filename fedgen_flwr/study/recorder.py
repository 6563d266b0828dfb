"""A study from start to end: it feeds the Strategy with stacks, and records what comes of them."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from clients.protocol.errors import InputError, RunError, listing
from clients.protocol.terms import NAMED_DATASETS, split_names
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.gpus import idle_gpu_warning
from fedgen_flwr.results import summary as summaries
from fedgen_flwr.results.fingerprints import code_fingerprints, edited, require_same_code
from fedgen_flwr.results.folder import Folder, find_folder
from fedgen_flwr.results.models import MODEL_FILE
from fedgen_flwr.results.results import Results
from fedgen_flwr.study import first_model
from fedgen_flwr.study.planner import Entry, Planner, trained_rows
from fedgen_flwr.study.resuming import keys_to_resume, require_same_data
from fedgen_flwr.study.settings import data_spec, refuse_idle_keys, resolved_keys, value_of
from fedgen_flwr.study.tables import to_part
from fedgen_flwr.study.tensorboard import TensorBoardLog
from fedgen_flwr.study.watcher import Watcher
from strategies.federation import Federation, Patience
from strategies.stack import Stack

CHECKPOINT_SECONDS = 10.0
_PUBLISH_SECONDS = 60.0


class RecordedStudy:
    """Implements `strategies.strategy.Study` over a results folder.

    Args:
        keys: The configuration; with the key `resume`, the changes to that folder's.
        watcher: Is told what happens.
        keep_refusal: Leave a folder that records bad input, for a user who sees no output.
        label: What a new folder's name starts with.
    """

    folder: Folder

    def __init__(
        self, keys: Keys, watcher: Watcher, *, keep_refusal: bool = False, label: str = ""
    ) -> None:
        self._resumed = None
        if keys.first.resume:
            self._resumed = find_folder(keys.first.resume, keys.first.output_dir)
            keys = keys_to_resume(self._resumed, keys)
        elif keys.first.sites and "dataset" not in keys.given:
            keys = keys.updated({"dataset": "sites"})
        self._keys, self._config = keys, keys.first
        refuse_idle_keys(configs := keys.settings())
        data_spec(configs)  # refuses now what it can
        self._watcher, self._keep_refusal, self._label = watcher, keep_refusal, label
        self.patience = Patience(
            split_names(self._config.sites), self._config.wait, self._config.timeout
        )
        self.may_drop_sites = self._config.on_missing == "continue"
        self._summary: dict[str, Any] = {}
        self._entries: Sequence[Entry] = ()
        self._begun = False
        self._work_done = self._work_total = 0.0
        self._saved_at = self._published_at = time.monotonic()
        self._board = TensorBoardLog() if self._config.tensorboard else None

    @contextmanager
    def recording(self) -> Iterator[None]:
        config, began = self._config, time.monotonic()
        with ExitStack() as held:
            label = self._label or (config.dataset if config.dataset in NAMED_DATASETS else "study")
            self.folder = self._resumed or Folder.create(config.output_dir, config.name, label)
            held.enter_context(self.folder.locked())
            self._summary = self.folder.summary_to_resume() if self._resumed else summaries.new()
            try:
                if not self._resumed:
                    self.folder.write_config(self._keys)
                    self.folder.write_summary(self._summary)
                self._watcher.started(self.folder.path)
                try:
                    yield
                finally:
                    self._summary["seconds"] += time.monotonic() - began
                self._finish()
            except BaseException as error:
                self._record_failure(error)
                if isinstance(error, OSError):
                    raise RunError(
                        f"{error.filename or self.folder.path} could not be written "
                        f"({error.strerror}). Finished runs are kept: make room, then `fedgen "
                        f"resume {shlex.quote(str(self.folder.path))}`."
                    ) from None
                raise
            finally:
                if self._board:
                    self._board.close()
        self._watcher.finished(self.folder.path, self._summary)

    def _record_failure(self, error: BaseException) -> None:
        if not self._begun and (self._resumed or not self._keep_refusal):
            if not self._resumed:
                self.folder.discard()
            return
        stopped = isinstance(error, KeyboardInterrupt | SystemExit)
        self._summary |= {
            "status": "interrupted" if stopped else "failed",
            "error": "" if stopped else str(error),
        }
        with suppress(OSError):  # the disk may be what failed
            self.folder.write_summary(self._summary)
            self.folder.publish()

    def stacks(self, federation: Federation) -> Iterator[Stack]:
        planner = self._planner = Planner(self._keys, federation)
        fingerprint = planner.census.fingerprints
        if (data := self._summary.pop("data", None)) and data != list(fingerprint.values()):
            require_same_data({"data": ""}, {})
        if planner.first_model:
            fingerprint["first model"] = first_model.digest(planner.first_model)
        require_same_data(self._summary.get("fingerprint"), fingerprint)
        self._check_code()
        finished = self.folder.finished_runs()
        pending = {entry.number: entry for entry in planner.entries if entry.number not in finished}
        self._begin(planner, fingerprint, list(pending.values()))

        dropped: tuple[str, ...] = ()
        saved = self.folder.read_checkpoint()
        restored = (
            [pending.pop(n) for n in saved[0]] if saved and set(saved[0]) <= pending.keys() else []
        )
        for entries in [restored] * bool(restored) + list(planner.cut(list(pending.values()))):
            self._entries, stack = entries, planner.stack(entries)
            if saved and entries is restored:
                stack.state, saved = saved[1], None
                self._work_total -= self._work(stack, 1, stack.state.exchanges)
            else:
                stack.begin(planner.first_models(stack))
                stack.state = replace(stack.state, dropped=dropped)
            yield stack
            dropped = stack.state.dropped
        self._summary["exchanges"] += federation.exchanges

    def _check_code(self) -> None:
        """Record the user's code. Trials made before and after an edit must not be mixed."""
        stored = self._summary.get("code", {})
        if not self._config.accept_edits:
            require_same_code(stored, "accept-edits=true")
        elif names := edited(stored):
            self.tell(f"The study went on after an edit of {listing(names)} that was accepted.")
        self._summary["code"] = code_fingerprints(self._keys.references())

    def _begin(self, planner: Planner, fingerprint: dict[str, str], pending: list[Entry]) -> None:
        """Everything has been checked: from here on the folder is kept, whatever happens."""
        keys, census = resolved_keys(self._keys, planner.settings), planner.census
        configs = [setting.config for setting in planner.settings]
        varying = [
            k
            for k in keys.given
            if k not in keys.swept and len({value_of(c, k) for c in configs}) > 1
        ]
        self._summary |= {
            "format_version": summaries.FORMAT_VERSION,
            "status": "running",
            "error": "",
            "headline": None,
            "device": ", ".join(sorted({info.device for info in planner.infos.values()})),
            "fingerprint": fingerprint,
            "classes": list(census.schema.classes),
            "swept": [key.replace("-", "_") for key in keys.swept],
            "resolved_by_setting": [
                s.labels | {k: value_of(s.config, k) for k in varying} for s in planner.settings
            ]
            if varying
            else [],
            "intervals": configs[0].intervals,
            "unknown_history": any(map(planner.has_unknown_history, planner.entries)),
            "runs_planned": sum(not entry.baseline for entry in planner.entries),
        }
        self.folder.write_config(keys)
        self._begun = True
        notes = [
            f"{d.site}: {note}" if d.site else note for d in census.descriptions for note in d.notes
        ]
        if any(config.partition == "natural" for config in configs):
            notes += planner.membership.notes()
        if census.descriptions[0].scaling is None:
            notes.append(
                "A tenth of each client's rows (10 to 1,000) is reserved for scaling, and "
                "counts in no risk."
            )
        if census.simulated and self._config.device == "auto" and self._summary["device"] == "cpu":
            notes += idle_gpu_warning(configs)
        for note in [*notes, *(note for info in planner.infos.values() for note in info.notes)]:
            self.tell(note)
        if seconds := planner.estimated_seconds(pending):
            self._watcher.note(
                f"Training will take about {summaries.duration(seconds)} on one node, and "
                "evaluation up to a quarter more."
            )
        self._work_total = sum(trained_rows(e.setting.config, e.plan.rows) for e in pending)
        self.folder.write_summary(self._summary, with_copy=True)

    def _work(self, stack: Stack, first: int, last: int) -> float:
        """Return the rows stepped through in these rounds of the current stack."""
        return sum(
            trained_rows(entry.setting.config, plan.rows)
            * max(min(last, plan.rounds) - first + 1, 0)
            / plan.rounds
            for entry, plan in zip(self._entries, stack.plans, strict=True)
        )

    def on_round(self, stack: Stack, rows: list[dict[str, float]]) -> None:
        round_ = stack.state.exchanges
        if self._summary["runs_planned"] == 1 and not self._entries[0].baseline:
            history = stack.state.runs[0].history
            if history and history[-1]["round"] == round_ - 1:
                self._watcher.round(history[-1])
        if self._board:
            self._board.add_round(self.folder.path, self._entries, stack)
        self._work_done += self._work(stack, round_, round_)
        self._watcher.progress(share := min(self._work_done / max(self._work_total, 1), 1))
        if time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self.checkpoint(stack)
            self.folder.write_summary(self._summary | {"progress": share})

    def checkpoint(self, stack: Stack) -> None:
        self.folder.write_checkpoint(tuple(entry.number for entry in self._entries), stack.state)
        self._saved_at = time.monotonic()

    def on_finished(self, stack: Stack) -> None:
        self.folder.add_part(to_part(self._entries, stack, self._planner))
        self._summary["runs_finished"] = sum(number >= 0 for number in self.folder.finished_runs())
        self.folder.write_summary(self._summary)
        self._saved_at = time.monotonic()
        if self._saved_at - self._published_at > _PUBLISH_SECONDS:
            self.folder.publish()
            self._published_at = time.monotonic()

    def tell(self, note: str) -> None:
        if note not in self._summary["notes"]:
            self._watcher.note(note)
            if not note.startswith(("Waiting", "Sending")):
                self._summary["notes"].append(note)

    def _finish(self) -> None:
        self._summary["runs_finished"] = self._summary["runs_planned"]
        self.folder.publish()
        results = Results(self.folder.path, self._summary)
        if (runs := results.runs)["status"].eq("diverged").all():
            raise RunError(
                f"Every run diverged: {runs['remark'].iloc[0]}. Lower lr, or check the data."
            )
        self._summary |= {"status": "finished", "headline": results.headline()}
        results.model().save(self.folder.path / MODEL_FILE)
        self.folder.write_summary(self._summary)
        if self._config.report:
            results.report()


def record_refusal(raw: dict[str, Any], error: InputError) -> None:
    """Leave a folder that says why a study under `flwr run` never began, if one can be made."""
    with suppress(InputError, OSError):
        folder = Folder.create(str(raw.get("output-dir", "")), "", "refused")
        folder.write_summary(summaries.new() | {"status": "failed", "error": str(error)})
