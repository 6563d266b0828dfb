"""A study from start to end: it feeds the Strategy with stacks, and records what comes of them."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from clients.protocol.arrays import Arrays
from clients.protocol.cells import FEWEST_PEOPLE
from clients.protocol.data import AT_SITES, NAMED_DATASETS, split_names
from clients.protocol.errors import InputError, Note, RunError, listing, warning
from clients.protocol.statistic import Limits
from fedgen_flwr.adapter import algorithm_of
from fedgen_flwr.analysis.meanings import USUAL
from fedgen_flwr.certificates.entry import Entry
from fedgen_flwr.config.idle_keys import check_learner_keys, idle_keys, refuse_idle_keys
from fedgen_flwr.config.resolve import resolved_keys
from fedgen_flwr.config.specs import data_spec
from fedgen_flwr.config.sweeps import Keys, output_directory
from fedgen_flwr.model.saved import LAST_MODEL_FILE, MODEL_FILE, NOT_TRAINED_HERE
from fedgen_flwr.report.description import opening
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results import migrate
from fedgen_flwr.results import summary as summaries
from fedgen_flwr.results.fingerprints import code_fingerprints, edited, require_same_code
from fedgen_flwr.results.folder import Folder, find_folder
from fedgen_flwr.study import in_memory, parties, patients, tuning
from fedgen_flwr.study.notes import opening_notes
from fedgen_flwr.study.observer import StackObserver
from fedgen_flwr.study.planner import Planner
from fedgen_flwr.study.recording import Recording
from fedgen_flwr.study.reporter import reporting
from fedgen_flwr.study.results import Results
from fedgen_flwr.study.resuming import keys_to_resume, keys_to_run_anew, require_same_data
from fedgen_flwr.study.stacking import cut_into_stacks
from fedgen_flwr.study.tables import keys_of_run, labels_of, latest_rounds, to_part
from fedgen_flwr.study.tensorboard import TensorBoardLog
from strategies.data_summary import DataSummary
from strategies.federation import Federation, Timeouts
from strategies.stack import Stack

CHECKPOINT_SECONDS = 10.0
_CHECKPOINT_SHARE = 0.03
"""Large checkpoints are rarer, so that writing them takes at most this share of the time."""
_PUBLISH_SECONDS = 60.0
_SECRET_IS_LOST = (
    "{} no longer has the secret that this study's noise came from, so the rest of the study gets "
    "new noise. The figures will differ from those of an unbroken run. A round that was under way "
    "is trained again, and if its first reply was seen, that spends more than epsilon says."
)
_RUN_ANEW = (
    "{} is from an earlier release of FedGen. Defaults have been corrected since, and runs from "
    "before and after must not be mixed. So that folder stays as it is, and its study runs anew in "
    "this one."
)


class RecordedStudy(Recording):
    """Implements `strategies.strategy.Study` over a results folder.

    Args:
        keys: The configuration; with the key `resume`, the changes to that folder's.
        watcher: Is told what happens.
        keep_refusal: Leave a folder that records bad input, for a user who sees no output.
        label: What a new folder's name starts with.
    """

    observer: StackObserver

    def __init__(
        self, keys: Keys, watcher: Watcher, *, keep_refusal: bool = False, label: str = ""
    ) -> None:
        super().__init__(watcher)
        self._asked, self._replaces = keys, ""
        self._resumed: Folder | None = None
        if keys.first.resume:
            self._resumed = find_folder(keys.first.resume, keys.first.output_dir)
            if "foreign" in self._resumed.summary_to_resume():
                raise InputError(NOT_TRAINED_HERE.format(self._resumed.path))
        if self._resumed and migrate.is_from_an_earlier_release(self._resumed.path):
            keys = keys_to_run_anew(self._resumed, keys)
            label = self._replaces = self._resumed.path.name
            self._resumed = None
        if self._resumed:
            keys, self._stages = keys_to_resume(self._resumed, keys)
        else:
            if keys.first.sites and "dataset" not in keys.given:
                keys = keys.updated({"dataset": AT_SITES})
            self._stages = [keys]
        self._keys, self._config = keys, keys.first
        configs = keys.settings()
        refuse_idle_keys(configs)
        tuning.tuned_keys(keys)
        data_spec(configs)  # refuses now what it can
        self._keep_refusal, self._label = keep_refusal, label
        self.timeouts = Timeouts(
            split_names(self._config.sites), self._config.wait, self._config.timeout
        )
        self.may_drop_sites = self._config.on_missing == "continue"
        self._begun = False
        self._work_done = self._work_total = 0.0
        self._saved_at = self._published_at = time.monotonic()
        self._checkpoint_pause = 0.0
        self._board = TensorBoardLog() if self._config.tensorboard else None

    def adjusted(
        self, first_model: Arrays | None, rounds: int | None, timeout: float | None
    ) -> "RecordedStudy":
        changes: dict[str, Any] = {"R": rounds, "timeout": timeout}
        if first_model is not None:
            folder = output_directory(self._config.output_dir) / ".data"
            changes["init"] = in_memory.store_weights(first_model, folder)
        changes = {key: value for key, value in changes.items() if value is not None}
        for key in changes.keys() & self._asked.given.keys():
            if self._asked.given[key] != (changes[key],):
                raise InputError(f"Both the key {key} and an argument of start set it. Give one.")
        keys = self._asked.updated(changes)
        return RecordedStudy(
            keys, self._watcher, keep_refusal=self._keep_refusal, label=self._label
        )

    @contextmanager
    def recording(self) -> Iterator[None]:
        config = self._config
        label = self._label or (config.dataset if config.dataset in NAMED_DATASETS else "study")
        folder = self._resumed or Folder.create(config.output_dir, config.name, label)
        try:
            with self._writing(folder):
                if self._resumed:
                    self._summary = folder.summary_to_resume()
                else:
                    folder.write_config(self._keys)
                    folder.write_summary(self._summary)
                self._watcher.started(folder.path)
                if self._replaces:
                    self.tell(Note(_RUN_ANEW.format(self._replaces)))
                self.tell(Note(opening(self._keys.settings()), "progress"))
                yield
        except OSError as error:
            raise RunError(
                f"{error.filename or folder.path} could not be written ({error.strerror}). "
                "Finished runs are kept: make room, then "
                f"`fedgen resume {shlex.quote(str(folder.path))}`."
            ) from None
        finally:
            if self._board:
                self._board.close()

    def _fail(self) -> None:
        if self._begun or (self._keep_refusal and not self._resumed):
            self.folder.write_summary(self._summary)
            self.folder.publish()
        elif not self._resumed:
            self.folder.discard()

    def stacks(self, federation: Federation) -> Iterator[Stack]:
        study = f"{self.folder.path.name}, begun {self._summary['started'][:19]}"
        planner = self._planner = Planner(self._keys, federation, self._stages[:-1], study=study)
        require_same_data(self._summary.get("fingerprint"), planner.fingerprints)
        self._check_code()
        self._check_secrets(planner.data)
        finished = self.folder.finished_runs()
        pending = {entry.number: entry for entry in planner.entries if entry.number not in finished}
        self._begin(planner, federation, list(pending.values()))

        dropped: tuple[str, ...] = ()
        saved = self.folder.read_checkpoint()
        if saved and pending.keys() >= set(saved[0]):
            stack = self._stack([pending.pop(number) for number in saved[0]])
            stack.progress = saved[1]
            saved = None  # or its models would stay in memory for the whole study
            self._work_total -= self._work(1, stack.progress.exchanges)
            yield stack
            dropped = stack.progress.dropped
        for entries in cut_into_stacks([*pending.values()], simulated=planner.data.simulated):
            stack = self._stack(entries)
            stack.begin(planner.first_models(entries), dropped)
            yield stack
            dropped = stack.progress.dropped
        self._summary["exchanges"] += federation.exchanges

    def _stack(self, entries: Sequence[Entry]) -> Stack:
        self._entries, layout = entries, entries[0].setting.model.layout
        least = max(self._planner.data.min_count, FEWEST_PEOPLE)
        self.observer = StackObserver(entries, least, self._declare)
        return Stack(self._planner.setup, [entry.plan for entry in entries], layout, algorithm_of)

    def _declare(self, measure: str, limits: Limits) -> None:
        """Record a measure with its limits, unless every study may have it."""
        if measure not in USUAL and measure not in self._summary["limits"]:
            self._summary["limits"][measure] = list(map(str, limits))
            self.folder.write_summary(self._summary, with_copy=True)

    def _check_code(self) -> None:
        """Record the user's code. Trials made before and after an edit must not be mixed."""
        stored = self._summary.get("code", {})
        if not self._config.accept_edits:
            require_same_code(stored, "accept-edits=true")
        elif names := edited(stored):
            self.tell(Note(f"The study went on after an accepted edit of {listing(names)}."))
        self._summary["code"] = code_fingerprints(self._keys.references())

    def _check_secrets(self, data: DataSummary) -> None:
        """Say so if a private study goes on with other noise than it would have had."""
        marks = {d.site or "this machine": d.noise_mark for d in data.descriptions if d.noise_mark}
        before = self._summary.get("noise_marks", {})
        if changed := [name for name in before if marks.get(name) != before[name]]:
            self.tell(warning(_SECRET_IS_LOST.format(listing(changed))))
        if marks:
            self._summary["noise_marks"] = marks

    def _begin(self, planner: Planner, federation: Federation, pending: list[Entry]) -> None:
        """Make the last check. After it the folder is kept, whatever happens."""
        settings, configs = planner.settings, [setting.config for setting in planner.settings]
        doubts = check_learner_keys(settings)
        keys = resolved_keys(self._keys, settings, idle_keys(settings))
        varying = [
            k for k in keys.given if k not in keys.swept and len({c[k] for c in configs}) > 1
        ]
        by_setting = [s.labels | {key: s.config[key] for key in varying} for s in settings]
        self._reported = [entry for entry in planner.entries if entry.stands_for_a_row]
        columns = [key.replace("-", "_") for key in keys.swept]
        self._summary |= {
            "status": "running",
            "error": "",
            "headline": None,
            "device": ", ".join(sorted({s.model.device for s in settings})),
            "trainer": ", ".join(sorted({s.model.trainer for s in settings} - {""})),
            "fingerprint": planner.fingerprints,
            "classes": list(planner.data.schema.classes),
            "swept": [key for key in columns if key not in planner.tuned],
            "problem_keys": [key.replace("-", "_") for key in keys.swept if key in keys.of_faults],
            "metrics": [one.name for one in planner.metrics],
            "limits": self._summary.get("limits", {}),
            "repeats": vars(planner.data.repeats),
            "sites": planner.tasks.described(),
            "patients": patients.described(planner.entries[0].plan, planner.setup, federation),
            "tuned": list(planner.tuned),
            "class_counts": planner.first_clients_classes(),
            "resolved_by_setting": by_setting if varying else [],
            "intervals": configs[0].intervals,
            "unknown_history": any(setting.history.unknown for setting in settings),
            "is_private": planner.setup.data.is_private,
            "may_lack_figures": parties.may_keep_figures_back(planner.setup, planner.data),
            "runs_planned": len(self._reported),
        }
        for measure, limits in planner.measures.items():
            self._declare(measure, limits)
        self.folder.write_stages(self._stages)
        if len(self._stages) > 1:
            self.folder.write_labels(labels_of(planner.in_sweep_order()))
            if planner.tuned:
                tuning.allow_for_new_rivals(self.folder, planner.entries)
        self.folder.write_config(keys)
        self._begun = True
        for note in [*opening_notes(planner, pending), *doubts]:
            self.tell(note)
        self._work_total = sum(e.trained_rows for e in pending)
        self.folder.write_summary(self._summary, with_copy=True)

    def _work(self, first: int, last: int) -> float:
        """Return the rows stepped through in these rounds of the current stack."""
        return sum(
            e.trained_rows * max(min(last, e.plan.run.rounds) - first + 1, 0) / e.plan.run.rounds
            for e in self._entries
        )

    def on_round(self, stack: Stack) -> None:
        round_ = stack.progress.exchanges
        if self._planner.tuned:
            tuning.give_up_poor_candidates(self._entries, stack)
        is_single = self._summary["runs_planned"] == 1 and not self._planner.tuned
        for entry, figures in latest_rounds(self._entries, stack):
            if is_single and _is_milestone(stack.progress.runs[0].history, stack.rounds):
                self._watcher.round(figures, entry.plan.run.task.target.risk)
            if self._board:
                self._board.add(self.folder.path, entry, figures)
            if self._watcher.on_round:
                self._watcher.on_round(keys_of_run(entry) | figures)
        self._work_done += self._work(round_, round_)
        share = min(self._work_done / max(self._work_total, 1), 1)
        self._watcher.progress(share)
        if time.monotonic() - self._saved_at > max(CHECKPOINT_SECONDS, self._checkpoint_pause):
            self.checkpoint(stack)
            self.folder.write_summary(self._summary | {"progress": share})

    def checkpoint(self, stack: Stack) -> None:
        began = time.monotonic()
        if not stack.algorithms[0].is_opaque:  # such runs start over when the study goes on
            numbers = tuple(entry.number for entry in self._entries)
            self.folder.write_checkpoint(numbers, stack.progress)
        self._saved_at = time.monotonic()
        self._checkpoint_pause = (self._saved_at - began) / _CHECKPOINT_SHARE

    def on_finished(self, stack: Stack) -> None:
        self.folder.add_part(to_part(self._entries, stack, self._planner.data, self.observer))
        stored = self.folder.finished_runs()
        self._summary["runs_finished"] = sum(
            stored.issuperset(entry.candidates or (entry.number,)) for entry in self._reported
        )
        self.folder.write_summary(self._summary)
        self._saved_at = time.monotonic()
        if self._saved_at - self._published_at > _PUBLISH_SECONDS:
            self.folder.publish()
            self._published_at = time.monotonic()

    def _finish(self) -> None:
        self._summary["runs_finished"] = self._summary["runs_planned"]
        results = Results(self.folder.path, self._summary)
        if (runs := results.runs)["status"].eq("diverged").all():
            raise RunError(
                f"Every run diverged: {runs['remark'].iloc[0]}. Lower lr, or check the data "
                "and any plug-in."
            )
        self._summary |= {"status": "finished", "headline": results.headline()}
        with reporting(results) if self._config.report else nullcontext():
            self.folder.publish()
            results.model().save(self.folder.path / MODEL_FILE)
            if "checkpoint_round" in runs:
                results.model(last=True).save(self.folder.path / LAST_MODEL_FILE)
            self.folder.write_summary(self._summary)


def _is_milestone(history: Sequence[dict[str, float]], rounds: int) -> bool:
    """Whether the latest evaluation is the first in its tenth of the rounds."""
    *_, before, now = [0, *(10 * row["round"] // rounds for row in history[-2:])]
    return now > before


def record_refusal(raw: dict[str, Any], error: InputError) -> None:
    """Leave a folder that says why a study under `flwr run` never began, if one can be made."""
    with suppress(InputError, OSError):
        folder = Folder.create(str(raw.get("output-dir", "")), "", "refused")
        folder.write_summary(summaries.new() | {"status": "failed", "error": str(error)})
