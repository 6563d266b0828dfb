"""Intervals for clients that never trained. Clients differ, so the unit is the distinct client."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.core.groupby import DataFrameGroupBy

from clients.protocol.arrays import Array
from clients.protocol.run import dealt_names
from clients.protocol.statistic import Limits
from fedgen_flwr.analysis.intervals import Estimate, of_trained_models, over_clients


@dataclass(frozen=True)
class NewClients:
    """The unseen clients' rows of clients.csv, with each one's `weight` within its run."""

    table: pd.DataFrame

    def in_runs(self, runs: pd.DataFrame) -> "NewClients":
        """Return the clients of some runs."""
        return NewClients(self.table[self.table["run"].isin(runs["run"])])

    @cached_property
    def _are_dealt(self) -> bool:
        """Whether FedGen made them up, so that they are other clients in every trial."""
        return bool(self.table["client"].isin(dealt_names(1, unseen=True)).any())

    @cached_property
    def _distinct(self) -> "DataFrameGroupBy[Any, Any]":
        return self.table.groupby(["client", "trial"] if self._are_dealt else "client")

    @cached_property
    def weights(self) -> "pd.Series[float]":
        """How much each distinct client counts over all the runs."""
        return self._distinct["weight"].sum()

    def values(self, measure: str) -> "pd.Series[float]":
        """Return each distinct client's mean of a measure; NaN if it is not known by client."""
        return self._distinct[measure].mean() if measure in self.table else self.weights * np.nan

    def level(
        self, by_trial: Array, measure: str, error: float, other_rows: float, limits: Limits
    ) -> Estimate:
        """Return a measure's mean over clients like these.

        A few clients can agree by luck, so it is never narrower than their rows allow.

        Args:
            error: The standard error that the rows of one run's unseen clients give.
            other_rows: How many rows the other clients of a run have.
        """
        values, runs = self.values(measure), self.table["run"].nunique()
        if not runs or values.count() < min(len(values), 2):
            return of_trained_models(by_trial, np.nan, 1, limits)
        floor = 0.0
        if self._are_dealt:
            rows = self.table["held_out_rows"].sum() / runs
            found = of_trained_models(by_trial, error, rows / (rows + other_rows), limits)
        else:
            floor = error * np.sqrt(len(self.table) / runs / len(values))
            found = of_trained_models(by_trial, floor, 1, limits)
        weights = self.weights.to_numpy()
        return over_clients(found, values.to_numpy(float), weights, limits, floor=floor)

    def widen_difference(
        self, found: Estimate, others: "NewClients", measure: str, among: int
    ) -> Estimate:
        """Allow for the choice of clients in a paired difference from other runs' measure."""
        values = self.values(measure) - others.values(measure).reindex(self.weights.index)
        return over_clients(found, values.to_numpy(float), self.weights.to_numpy(), among=among)
