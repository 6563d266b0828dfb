"""What a study comes to: its headline figures, the model to use, and what is certified of it."""

from typing import Any

import numpy as np
import pandas as pd

from fedgen_flwr.analysis.by_client import (
    MOST_LISTED_CLIENTS,
    client_table,
    gains,
    measures_by_client,
)
from fedgen_flwr.analysis.picked_values import picked_values
from fedgen_flwr.analysis.rates import advise_growth
from fedgen_flwr.analysis.statistics import Sweep
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.certificates.evidence import values
from fedgen_flwr.report import guarantee
from fedgen_flwr.report.caveats import cautions, coverage, warnings
from fedgen_flwr.report.finding import finding, main_key

_PROBLEM_KEYS = (
    "seed", "dimension", "spread", "label_noise", "tail", "partition", "alpha", "population",
    "weights", "noisy_clients", "input_noise", "classes_per_client", "drift",
)  # fmt: skip
"""These change the data or the measure, so a lower risk under one value is no better model."""


def chosen_setting(results: StoredStudy) -> tuple[dict[str, Any], Sweep]:
    """Return the advised rounds, under the other keys' values with the lowest population risk."""
    sweep = results.sweep
    settings = [s for s in sweep.split(sweep.keys) if s[1].runs["population_risk"].notna().any()]
    problem = {key: settings[0][0][key] for key in sweep.keys if key in _PROBLEM_KEYS}
    settings = [setting for setting in settings if problem.items() <= setting[0].items()]
    advised = [advice.setting | advice.choice for advice in results.advise()]
    candidates = [setting for setting in settings if setting[0] in advised] or settings

    def merit(setting: tuple[dict[str, Any], Sweep]) -> tuple[int, float]:
        risks = setting[1].runs["population_risk"]
        return risks.isna().sum(), risks.mean()  # those that survive a divergence look too good

    return min(candidates, key=merit)


def chosen_run(setting: Sweep) -> int:
    """Return a setting's first finished run: not its luckiest, whose risk would flatter it."""
    return int(setting.runs.dropna(subset="population_risk")["run"].iloc[0])


def certificates_of(results: StoredStudy, run: int) -> pd.DataFrame:
    """Return a run's certificates, with `if_picked`: the bound at delta / the number of runs."""
    table = results.certificates
    table = table[table["run"] == run]
    if table.empty:
        return pd.DataFrame()
    corrected = values(table, results.config["delta"] / len(results.runs))
    shown = table[["name", "value", "confidence", "certifies", "vacuous"]]
    return shown.assign(if_picked=np.where(table["method"] == "fixed", np.nan, corrected))


def headline(results: StoredStudy) -> dict[str, Any]:
    """Return the headline figures, as plain data."""
    sweep, runs = results.sweep, results.runs
    labels, setting = chosen_setting(results)
    run = chosen_run(setting)
    own = runs.loc[runs["run"] == run].filter([*results.tuned, "left_out"]).dropna(axis=1)
    clients = client_table(results, labels)
    worst: list[dict[Any, Any]] = []
    if len(clients) > MOST_LISTED_CLIENTS:
        risk = clients.filter(["risk", "as_unseen"]).mean(axis=1)
        worst = clients.assign(risk=risk).nlargest(5, "risk")[["client", "risk"]].to_dict("records")
        clients = clients.iloc[:0]
    withheld = [row for row in results.withheld.to_dict("records") if row["run"] == run]
    row, bounds = runs[runs["run"] == run].iloc[0], certificates_of(results, run)
    if len(bounds):
        alike = results.certificates[results.certificates["run"].isin(setting.runs["run"])]
        bounds["mean"] = bounds["name"].map(alike.groupby("name")["value"].mean())
    key, scope = main_key(sweep), guarantee.scope_of(results, row)
    # A sweep of the weights has a caution of its own.
    remarks = [] if "weights" in sweep.keys else guarantee.weighting(scope)
    remarks += guarantee.repeats(results) + guarantee.drift(row, setting)
    growth = advise_growth(sweep) if set(sweep.keys) <= {"K", "n"} else []  # else `fedgen advise`
    return {
        "description": guarantee.description(results, row, scope),
        "guarantee": guarantee.guarantee(results, row, scope, bounds, withheld),
        "finding": " ".join([finding(sweep), *remarks]),
        "warnings": warnings(results, setting, row),
        **{figure: setting.estimate(figure).mean for figure in sweep.figures},
        "settings": sweep.means().to_dict("records"),
        "differences": sweep.differences(key).to_dict("records") if key else [],
        "methods": results.methods().to_dict("records"),
        "picked": picked_values(results),
        "intervals": coverage(results) if runs["trial"].nunique() > 1 or results.foreign else "",
        "advice": [advice.text for advice in results.advise()] + growth,
        "model": {
            "run": run,
            "setting": labels | next(iter(own.to_dict("records")), {}),
            "among": len(runs),
        },
        "certificates": bounds.to_dict("records"),
        "withheld": withheld,
        "clients": clients.to_dict("records"),
        "gains": gains(results, labels) if len(clients) else "",
        "measures_by_client": measures_by_client(results, labels) if len(clients) else [],
        "worst_served": worst,
        "cautions": cautions(results),
    }
