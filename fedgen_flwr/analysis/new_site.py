"""The range in which one new site's figures will lie, if it is like the sites of the study.

Each site is scored by a model that was trained without it. On a scale without limits, the sites'
figures have a mean m and a deviation s, and the range is m ± t(K - 1) s √(1 + 1/K).
"""

import math
from typing import Any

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
from fedgen_flwr.statistics.left_out import FEWEST_SITES, MEASURES, METRICS, Scale

REFIT, ONE_STEP = "refit", "one step"
"""The methods: a model was trained without the site, or the site left itself out."""
FEW_SITES, NOT_LEFT_OUT, TOO_FAR = "few sites", "not left out", "step too long"
"""Why a range is withheld."""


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
    """Return a record for each measure over one setting's runs; none if no sites are named."""
    clients, method = _sites_and_method(results, runs)
    if not method:
        return []
    runs, has_classes, found = runs[runs["status"] != "diverged"], results.summary["classes"], []
    # A step near the limit passes it in some trials, and the others are then hardly shorter.
    is_too_far = method == ONE_STEP and (runs["left_out_too_far"] > 0).mean() > 0.5
    for measure in MEASURES:
        scale = Scale.of(measure, has_classes=bool(has_classes))
        if method == ONE_STEP:
            names = [f"left_out_{measure}_{part}" for part in ("sites", "mean", "variance")]
            by_run = runs.reindex(columns=names)
            sites, (mean, variance) = by_run[names[0]].min(), by_run[names[1:]].mean()
        else:
            values = _on_scale(clients, measure, scale)
            sites, mean, variance = len(values), values.mean(), values.var()
        record = {"measure": measure, "typical": np.nan, "low": np.nan, "high": np.nan}
        record |= {"sites": int(np.nan_to_num(sites)), "method": method, "withheld": ""}
        if is_too_far:
            record["withheld"] = TOO_FAR
        elif not sites >= FEWEST_SITES:
            is_possible = method == REFIT and results.clients["client"].nunique() >= FEWEST_SITES
            record["withheld"] = NOT_LEFT_OUT if is_possible else FEW_SITES
        else:
            half = t_quantile(int(sites), 0.025) * math.sqrt(variance * (1 + 1 / sites))
            typical, low, high = scale.back(mean + np.array([0, -half, half])).tolist()
            record |= {"typical": typical, "low": low, "high": high}
        if measure == "risk" or not record["withheld"]:
            found.append(record)
    return found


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


def _on_scale(unseen: pd.DataFrame, measure: str, scale: Scale) -> "pd.Series[float]":
    """Return each unseen client's figure on a scale, as its mean over the trials."""
    values, units = unseen.reindex(columns=[measure, "held_out_rows"]).to_numpy(float).T
    return pd.Series(scale.onto(values, units), unseen["client"]).dropna().groupby(level=0).mean()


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
