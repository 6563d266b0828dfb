"""The range in which one new site's figures will lie, if it is like the sites of the study.

Each site is scored by a model that was trained without it. On a scale without limits, the sites'
figures have a mean m and a deviation s, and the range is m ± t(K - 1) s √(1 + 1/K).
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from clients.protocol.data import MADE_CLIENTS
from fedgen_flwr.analysis.breakdowns import MOST_LISTED_CLIENTS
from fedgen_flwr.analysis.intervals import (
    Estimate,
    as_columns,
    of_trained_models,
    t_quantile,
    typical_error,
)
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.statistics.derivatives import FEWEST_SITES
from fedgen_flwr.statistics.left_out import MEASURES, METRICS, Scale

REFIT, ONE_STEP = "refit", "one step"
"""The methods: a model was trained without the site, or the site left itself out."""
FEW_SITES, NOT_LEFT_OUT, TOO_FAR = "few sites", "not left out", "step too long"
"""Why a range is withheld."""
_SHARE_WITH_RATIO = 0.9


class _Spread(NamedTuple):
    """How many sites have a figure, and its mean and variance on its scale."""

    sites: int
    mean: float
    variance: float

    def range(self, scale: Scale) -> dict[str, float]:
        """Return the typical site's figure, and the ends of the range."""
        half = t_quantile(self.sites, 0.025) * math.sqrt(self.variance * (1 + 1 / self.sites))
        typical, low, high = scale.back(self.mean + np.array([0, -half, half])).tolist()
        return {"typical": typical, "low": low, "high": high, "sites": self.sites}


def new_site(results: StoredStudy) -> pd.DataFrame:
    """Return the `ranges` of each setting."""
    keys, runs = results.summary["swept"], results.runs
    settings = runs.groupby(keys, sort=False, dropna=False) if keys and len(runs) else [((), runs)]
    rows = [
        dict(zip(keys, values, strict=False)) | found
        for values, own in settings
        for found in ranges(results, own)
    ]
    return pd.DataFrame(rows)


def ranges(results: StoredStudy, runs: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a record for each measure that has a range over one setting's runs.

    If the risk has none, its record says why. Without named sites there is no record.
    """
    clients, method = _sites_and_method(results, runs)
    if not method:
        return []
    scales = {
        name: Scale.of(name, has_classes=bool(results.summary["classes"])) for name in MEASURES
    }
    spreads = {
        name: _from_totals(runs, name) if method == ONE_STEP else _by_site(clients, name, scale)
        for name, scale in scales.items()
    }
    sites = spreads["risk"].sites
    if withheld := _why_none(results, runs, method, sites):
        nothing = dict.fromkeys(("typical", "low", "high"), np.nan)
        return [
            {"measure": "risk", **nothing, "sites": sites, "method": method, "withheld": withheld}
        ]

    # A site lacks this ratio for having few events, so the others' ratios would be too high.
    if spreads["observed_over_expected"].sites < _SHARE_WITH_RATIO * sites:
        del spreads["observed_over_expected"]
    return [
        {"measure": name, **spread.range(scales[name]), "method": method, "withheld": ""}
        for name, spread in spreads.items()
        if spread.sites >= FEWEST_SITES
    ]


def _why_none(results: StoredStudy, runs: pd.DataFrame, method: str, sites: int) -> str:
    # A step near the limit passes it in some trials, and the others are then hardly shorter.
    if method == ONE_STEP and runs["left_out_too_far"].dropna().gt(0).mean() > 0.5:
        return TOO_FAR
    if sites >= FEWEST_SITES:
        return ""
    is_possible = method == REFIT and results.clients["client"].nunique() >= FEWEST_SITES
    return NOT_LEFT_OUT if is_possible else FEW_SITES


def _sites_and_method(results: StoredStudy, runs: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return the rows of clients.csv of the sites that were left out, and the method or ''."""
    clients, is_made = results.clients, results.config.get("client-column") == MADE_CLIENTS
    if results.foreign or is_made or "guess_risk" not in clients:
        return clients, ""
    clients = clients[clients["run"].isin(runs["run"])]
    unseen = clients[clients["role"] == "unseen"]
    has_steps = "left_out_too_far" in runs and runs["left_out_too_far"].count()
    if has_steps and unseen["client"].nunique() < FEWEST_SITES:
        return clients, ONE_STEP
    return unseen, REFIT


def _by_site(unseen: pd.DataFrame, measure: str, scale: Scale) -> _Spread:
    """Return the spread of the unseen clients' figures, each as its mean over the trials."""
    figures, units = unseen.reindex(columns=[measure, "held_out_rows"]).to_numpy(float).T
    values = (
        pd.Series(scale.onto(figures, units), unseen["client"]).dropna().groupby(level=0).mean()
    )
    return _Spread(len(values), values.mean(), values.var())


def _from_totals(runs: pd.DataFrame, measure: str) -> _Spread:
    """Return the spread that the sites have added up, as a mean over the trials."""
    names = [f"left_out_{measure}_{part}" for part in _Spread._fields]
    if not len(by_run := runs.reindex(columns=names).dropna().to_numpy(float)):
        return _Spread(0, np.nan, np.nan)
    return _Spread(int(by_run[:, 0].min()), *by_run[:, 1:].mean(axis=0))


def sites_left_out(results: StoredStudy, runs: pd.DataFrame) -> list[dict[str, Any]]:
    """Return a record for each site that a range rests on, unless they are many or masked."""
    clients, method = _sites_and_method(results, runs)
    prefix = "left_out_" if method == ONE_STEP else ""
    if not method or f"{prefix}risk" not in clients:
        return []
    sites = clients.dropna(subset=f"{prefix}risk").groupby("client")
    limits = {name: metric.limits for name, metric in METRICS.items() if prefix + name in clients}
    limits = {"risk": (0, results.target.highest_risk)} | limits

    def estimate(own: pd.DataFrame, measure: str) -> Estimate:
        values, error = own[prefix + measure].to_numpy(float), typical_error(own, prefix + measure)
        return of_trained_models(values, error, 1, limits[measure])

    if len(sites) > MOST_LISTED_CLIENTS:
        return []
    return [
        {"site": site} | as_columns({measure: estimate(own, measure) for measure in limits})
        for site, own in sites
    ]
