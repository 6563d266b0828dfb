"""The tables of a results folder, and the statistics over them."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from clients.protocol.data import MADE_CLIENTS
from clients.protocol.errors import InputError
from clients.protocol.model import CLASSES, NUMBER, Target
from clients.protocol.run import is_split
from fedgen_flwr.analysis import methods, rates
from fedgen_flwr.analysis.meanings import UNLIMITED, Meaning, meanings_of
from fedgen_flwr.analysis.new_clients import NewClients
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.config.catalogue import DEFAULTS, shapes
from fedgen_flwr.results import migrate
from fedgen_flwr.results.cards import ModelCard
from fedgen_flwr.results.folder import Folder
from fedgen_flwr.results.summary import Summary


def _table(name: str, meaning: str) -> cached_property[pd.DataFrame]:
    """Return a property that reads a table of the study's folder on first use."""

    def read(study: "StoredStudy") -> pd.DataFrame:
        if not study.path.is_dir():
            raise InputError(f"{study.path} is not on this machine. Copy it here and `load` it.")
        return study._folder.read_table(name)

    read.__doc__ = meaning
    return cached_property(read)


class StoredStudy:
    """What the headline and the report read. Users get it as `Results`, which adds those two."""

    runs = _table("runs", "A row for each finished run.")
    rounds = _table("rounds", "A row for each run and evaluated round.")
    certificates = _table("certificates", "A row for each run and bound.")
    withheld = _table(
        "withheld", "A row for each run and bound whose conditions fail, with the reason."
    )
    clients = _table("clients", "A row for each run and client.")
    baselines = _table(
        "baselines", "Each client's risk when it trains alone, and when all rows are pooled."
    )
    curves = _table(
        "curves", "The points of the ROC and calibration curves. Not part of the public interface."
    )
    contraction = _table("contraction", "The estimates of q, under the key `contraction`.")
    candidates = _table(
        "candidates", "A row for each candidate of `tune`, with its validation risk and the picks."
    )

    def __init__(self, path: Path, summary: Summary | None = None) -> None:
        self.path, self._folder = path, Folder(path)
        self._models: dict[int, tuple[Array, ModelCard]] = {}
        self.summary = summary or self._folder.read_summary()
        if summary is None and self.status == "running" and not self._folder.is_being_written():
            self.summary = self._folder.read_summary()  # it may have finished just now
            if self.status == "running":
                self.summary["status"] = "interrupted"

    @property
    def status(self) -> str:
        """'running', 'finished', 'interrupted' or 'failed'."""
        return str(self.summary["status"])

    @cached_property
    def config(self) -> dict[str, Any]:
        """The resolved configuration. Of a model that was trained elsewhere, it has few keys."""
        return self._folder.read_original_config().flat()

    def given_keys(self) -> dict[str, Any]:
        """Return the keys that shape the study and are no default. Not public."""
        stages = self._folder.read_stages()
        keys = stages[-1].flat() if stages else self.config
        return {k: value for k, value in keys.items() if shapes(k) and value != DEFAULTS.get(k)}

    def value_in(self, row: "pd.Series[Any]", key: str) -> Any:
        """Return what a key was for a row of a table. Not part of the public interface."""
        if (column := key.replace("-", "_")) in self.summary["swept"] + self.tuned:
            return row[column]
        for setting in self.summary.get("resolved_by_setting", ()):
            swept = [name for name in self.summary["swept"] if setting[name] is not None]
            is_the_rows = all(setting[name] in (row[name], str(row[name])) for name in swept)
            if is_the_rows and key in setting:
                return setting[key]
        return self.config.get(key)

    @property
    def foreign(self) -> dict[str, str]:
        """If FedGen did not train the model: its 'source', and what its 'risk' is."""
        return dict(self.summary.get("foreign", {}))

    @property
    def risk_kind(self) -> str:
        """'error rate' or 'squared error'; for another app also 'loss', or named after a metric."""
        return self.foreign.get("risk", self.target.risk)

    @property
    def target(self) -> Target:
        """Whether classes or a number are predicted. Not part of the public interface."""
        return CLASSES if self.summary["classes"] or self.foreign else NUMBER

    @property
    def holds_nothing_out(self) -> bool:
        """Whether its models fit all their clients' rows. Not part of the public interface."""
        return bool(self.config.get("held-out") == 0)

    @property
    def is_private(self) -> bool:
        """Whether some of its runs have `epsilon`. Not part of the public interface."""
        return self.summary.get("is_private", False)

    @property
    def sites(self) -> pd.DataFrame:
        """Each named client's rows, outcome, means and shares; NaN under the cell rule."""
        return pd.DataFrame(self.summary.get("sites", ()))

    @property
    def patients(self) -> pd.DataFrame:
        """Under secure sums: all sites' people, their means and shares, and those by outcome."""
        return pd.DataFrame(self.summary.get("patients", ()))

    @property
    def tuned(self) -> list[str]:
        """The columns whose values `tune` picked."""
        return list(self.summary.get("tuned", ()))

    @cached_property
    def sweep(self) -> Sweep:
        """The runs with their swept keys. Not part of the public interface."""
        if self.holds_nothing_out:
            raise InputError(
                f"{self.path} fits every row, as held-out=0 and model=effects do. So it has no "
                "risk on new rows to compare."
            )
        if self.runs.empty or self.runs["population_risk"].isna().all():
            raise InputError(
                f"{self.path} has no finished run; it is {self.status}. See `fedgen show`."
            )
        # Runs that lost different clients measure different risks; those that lost least count.
        ended = self.runs["status"] != "diverged"
        counted = ~ended | (self.runs["lost_clients"] == self.runs["lost_clients"][ended].min())
        corrected = self.summary["intervals"] != "pool"
        return Sweep(
            self._in_the_order_given(self._with_whole_figures(self.runs[counted])),
            tuple(self.summary["swept"]),
            corrected=corrected,
            target=self.target,
            built_in_losses=":" not in self.config.get("model", "") and not self.foreign,
            meanings=self._meanings(),
            unseen=self._new_clients() if corrected else None,
        )

    def learning_curves(self) -> Sweep | None:
        """Return the rounds of the trials that were evaluated throughout. Not public."""
        rounds = self.rounds.merge(self.sweep.finished.filter(regex="^run$|_rows$"))
        counts = rounds.groupby("run")["round"].transform("size")
        # Where tuning picked R, the trials' rounds are not the same stages of a training.
        if counts.max() < 2 or {"R", "passes"} & set(self.tuned):
            return None
        by_setting = [rounds[key] for key in self.sweep.keys or ("K",)]
        traced = rounds[counts > 1]
        runs_at = traced.groupby([*by_setting, "round"], dropna=False)["run"].transform("size")
        most = runs_at.groupby(by_setting, dropna=False).transform("max")
        return replace(self.sweep, runs=traced[runs_at == most])

    def _new_clients(self) -> NewClients | None:
        if "unseen_risk" not in self.runs:
            return None
        table = self.clients[self.clients["role"] == "unseen"]
        return NewClients(table.assign(weight=self._shares(table, "held_out_rows", ["run"])))

    def _shares(self, clients: pd.DataFrame, size: str, within: list[str]) -> "pd.Series[float]":
        """Return each client's share of a mean over clients that agree in the columns `within`."""
        runs = clients.drop_duplicates("run").iterrows()
        by_size = [row["run"] for _, row in runs if self.value_in(row, "weights") == "size"]
        weights = clients[size].where(clients["run"].isin(by_size), 1).astype(float)
        totals = weights.groupby([clients[name] for name in within], dropna=False).transform("sum")
        return weights / totals

    def _with_whole_figures(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Blank a figure that a site kept back in some runs, since the others' mean is biased."""
        if not self.summary.get("may_lack_figures"):
            return runs
        figures = runs.select_dtypes(float).drop(columns=self.summary["swept"], errors="ignore")
        is_lacking = figures.isna().mul(runs["status"] != "diverged", axis=0)
        settings = [runs[key] for key in self.summary["swept"] or ["K"]]
        figures = figures.mask(is_lacking.groupby(settings, dropna=False).transform("any"))
        empty = figures.columns[figures.isna().all()]
        return runs.assign(**dict(figures.items())).drop(columns=empty)

    def _in_the_order_given(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Undo the order that `tune`'s picks leave, since the first setting is the reference."""
        if not self.tuned:
            return runs
        keys = ["trial", *self.summary["swept"]]
        places = self.candidates.set_index("run").groupby(keys, sort=False, dropna=False).ngroup()
        return runs.sort_values("run", key=lambda numbers: numbers.map(places), kind="stable")

    def _meanings(self) -> dict[str, Meaning]:
        stored = migrate.limits(self.summary, self.runs.columns)
        recorded = {name: (float(low), float(high)) for name, (low, high) in stored.items()}
        is_any_loss = self.foreign and not self.risk_kind.startswith(("error rate", "1 − "))
        return meanings_of(recorded, UNLIMITED if is_any_loss else (0, self.target.highest_risk))

    def means(self, *figures: str) -> pd.DataFrame:
        """Return each setting's means with 95% intervals, of its figures or of these columns."""
        return self.sweep.means(figures)

    def differences(self, key: str, *figures: str, versus: object = None) -> pd.DataFrame:
        """Return paired differences between a swept key's values and `versus`, or its first."""
        return self.sweep.differences(key, versus, figures)

    def methods(self, target: float | None = None) -> pd.DataFrame:
        """Return a row for each swept strategy or model, with its differences from the first.

        The intervals of all differences hold together. `target` is the population risk whose
        rounds are counted; by default the final one of the worst method that has not failed. A
        personalised method has the risks of its clients' own models.
        """
        return methods.methods_table(self.sweep, self.rounds, self._baselines_by_trial(), target)

    def _baselines_by_trial(self) -> pd.DataFrame:
        """Return each kind of baseline's risk, averaged over clients as the population risk is."""
        if (table := self.baselines).empty:
            return table
        keys = [*self.sweep.keys, "baseline", "trial"]
        shares = self._shares(table, "train_rows", keys)
        variances = (shares * table.get("risk_se", np.nan)) ** 2
        parts = table.assign(risk=shares * table["risk"], risk_se=variances)
        sums = parts.groupby(keys, dropna=False)[["risk", "risk_se"]].sum(min_count=1)
        return sums.assign(risk_se=sums["risk_se"] ** 0.5).reset_index()

    def rounds_to(self, target: float) -> pd.DataFrame:
        """Return each setting's median rounds and traffic until it reaches a population risk."""
        return methods.rounds_to(self.sweep, self.rounds, target)

    def stored_model(self, run: int) -> tuple[Array, ModelCard]:
        """Return a run's model and its card. Not part of the public interface."""
        if run not in self._models:  # reading one card decodes those of its whole stack
            self._models[run] = self._folder.read_model(run)
        return self._models[run]

    def card(self, run: int) -> ModelCard:
        """Return the card alone. Not part of the public interface."""
        return self.stored_model(run)[1]

    def slopes(self) -> pd.DataFrame:
        """Return log-log slopes in K and in n, beside those that the theorems predict."""
        slopes = rates.slopes(self.sweep)
        made = self.config.get("client-column") == MADE_CLIENTS
        if len(slopes) and (made or any(map(is_split, self.config["partition"].split(",")))):
            slopes["predicted"] = np.nan  # the theorems are about independently drawn clients
        return slopes
