"""Several studies side by side."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from clients.protocol.errors import InputError, listing
from fedgen_flwr.analysis.methods import COMPARED
from fedgen_flwr.analysis.statistics import Estimate, Sweep, label, standard_error
from fedgen_flwr.analysis.stored_study import StoredStudy


def side_by_side(studies: Sequence[StoredStudy]) -> pd.DataFrame:
    """Return each study's settings, and their differences from the first study.

    A setting is compared with the first study's that has the same swept values, or else with its
    first. `paired` says whether the two had the same rows in every trial that they share.
    """
    if len(studies) < 2:
        raise InputError("There must be two studies or more to compare. `fedgen list` shows them.")
    if len(kinds := {study.risk_kind for study in studies}) > 1:
        raise InputError(
            f"These studies' risks are of different kinds ({listing(sorted(kinds))}). Name studies "
            "of one kind."
        )
    first, records = studies[0], []
    figures = [f for f in COMPARED if all(f in study.sweep.figures for study in studies)]
    for study in studies:
        for labels, setting in study.sweep.split(study.sweep.keys):
            record: dict[str, Any] = {"study": study.path.name, "setting": label(labels)}
            estimates = {figure: setting.estimate(figure) for figure in figures}
            if study is not first:
                versus, base = _counterpart(first.sweep, labels)
                paired = _have_same_rows(study, setting, first, base)
                record |= {"versus": label(versus), "paired": paired}
                for figure in figures:
                    found = setting.minus(base, figure) if paired else _welch(setting, base, figure)
                    estimates[f"{figure}_difference"] = setting.as_difference(found, figure)
            for name, found in estimates.items():
                record |= {name: found.mean, f"{name}_low": found.low, f"{name}_high": found.high}
            records.append(record | {"trials": estimates["population_risk"].trials})
    return pd.DataFrame(records, columns=list(records[-1]))


def _counterpart(sweep: Sweep, labels: dict[str, Any]) -> tuple[dict[str, Any], Sweep]:
    return max(sweep.split(sweep.keys), key=lambda pair: len(pair[0].items() & labels.items()))


def _have_same_rows(study: StoredStudy, runs: Sweep, other: StoredStudy, its_runs: Sweep) -> bool:
    """Compare how one trial's rows were dealt. The same keys deal every other trial's."""
    ours, theirs = (s.runs.dropna(subset="population_risk") for s in (runs, its_runs))
    shared = ours.merge(theirs, on="trial")
    if shared.empty or study.foreign or other.foreign:
        return False
    cards = study.card(shared["run_x"].iloc[0]), other.card(shared["run_y"].iloc[0])
    return cards[0].trained_on == cards[1].trained_on


def _welch(runs: Sweep, other: Sweep, figure: str) -> Estimate:
    """Return the difference of two means whose trials have nothing to do with each other."""
    samples = [(s.by_trial(figure).dropna().to_numpy(float), s.overlap) for s in (runs, other)]
    ours, theirs = runs.estimate(figure), other.estimate(figure)
    mean = ours.mean - theirs.mean
    counts = np.array([len(values) for values, _ in samples])
    if counts.min() < 2:  # another app's single run has an interval all the same
        half = math.hypot(ours.reach, theirs.reach)
        return Estimate(mean, mean - half, mean + half, int(counts.min()))
    variances = np.array([standard_error(*sample) ** 2 for sample in samples]) + 1e-300
    freedom = 1 / ((variances / variances.sum()) ** 2 / (counts - 1)).sum()
    half = float(special.stdtrit(freedom, 0.975)) * math.sqrt(variances.sum())
    return Estimate(mean, mean - half, mean + half, int(counts.min()))
