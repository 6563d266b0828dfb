"""Several studies side by side."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from clients.protocol.errors import InputError, listing
from fedgen_flwr.analysis.intervals import Estimate, as_columns
from fedgen_flwr.analysis.methods import COMPARED
from fedgen_flwr.analysis.statistics import Labelled, Labels, Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.results.migrate import recognising

_SEED = re.compile(r"(?<![a-z])seed$", re.IGNORECASE)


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
    groups, records = list(_pooled(studies)), []
    has_shards = any(study.foreign.get("shards") for study in studies)
    first, _, first_keys, first_sweep = groups[0]
    figures = [f for f in COMPARED if all(f in study.sweep.figures for study in studies)]
    on_test_splits = [s.sweep.runs for s in studies if s.config.get("population") == "test"]
    if len({"reweighted_risk" in runs for runs in on_test_splits}) > 1:
        # Their gaps are taken at different mixes of classes.
        figures = [f for f in figures if f != "generalization_error"]
    for study, name, keys, sweep in groups:
        for labels, setting in sweep.settings:
            estimates = {figure: setting.estimate(figure) for figure in figures}
            versus = paired = None
            if study is not first:
                its_labels, base = _counterpart(first_sweep, labels)
                versus = label(its_labels | first_keys)
                paired = _have_same_rows(study, setting, first, base)
                is_an_app = bool(study.foreign or first.foreign)
                for figure in figures:
                    if paired:
                        found = setting.minus(base, figure)
                    else:
                        found = _welch(setting, base, figure, is_an_app=is_an_app)
                    estimates[f"{figure}_difference"] = setting.as_difference(found, figure)
            records.append(
                {
                    "study": name,
                    "setting": label(labels | keys),
                    **({"R": setting.value_of("R")} if has_shards else {}),
                    "versus": versus,
                    "paired": paired,
                    **as_columns(estimates),
                    "trials": estimates["population_risk"].trials,
                }
            )
    return pd.DataFrame(records, columns=list(records[-1]))


def _pooled(
    studies: Sequence[StoredStudy],
) -> Iterator[tuple[StoredStudy, str, Labels, Sweep]]:
    """Yield each study with its name, the keys of an app's run config that vary, and its runs.

    The runs of an app that differ only in their seed are the trials of one study, their first.
    """
    alike: dict[object, list[StoredStudy]] = defaultdict(list)
    for study in studies:
        config = study.summary.get("run_config", {})
        others = {key: value for key, value in config.items() if not _SEED.search(key)}
        key: tuple[object, ...] = (tuple(sorted(others.items())), study.config.get("unseen"))
        if study.foreign.get("shards"):
            key += (study.sweep.value_of("R"),)
        is_new_seed = all(other.summary["run_config"] != config for other in alike[key])
        alike[key if others != config and is_new_seed else id(study)].append(study)
    groups = sorted(filter(None, alike.values()), key=lambda own: studies.index(own[0]))
    configs = [study.summary["run_config"] for study in studies if "run_config" in study.summary]
    for first, *more in groups:
        keys = {
            key: value
            for key, value in first.summary.get("run_config", {}).items()
            if any(config.get(key) != value for config in configs)
            and not (more and _SEED.search(key))
        }
        sweep = first.sweep
        if more:  # their spread takes the place of each run's own interval
            runs = pd.concat(s.runs.assign(trial=at) for at, s in enumerate([first, *more]))
            sweep = replace(sweep, runs=runs, corrected=False, unseen=None)
        yield first, listing(s.path.name for s in (first, *more)), keys, sweep


def _counterpart(sweep: Sweep, labels: Labels) -> Labelled:
    """Return the first setting among those that share the most of these swept values."""
    return max(sweep.settings, key=lambda pair: len(pair[0].items() & labels.items()))


def _have_same_rows(study: StoredStudy, runs: Sweep, other: StoredStudy, its_runs: Sweep) -> bool:
    """Compare how one trial's rows were dealt. The same keys deal every other trial's."""
    shared = runs.finished.merge(its_runs.finished, on="trial")
    if shared.empty or study.foreign or other.foreign:
        return False
    cards = study.card(shared["run_x"].iloc[0]), other.card(shared["run_y"].iloc[0])
    first, second = (recognising(card, card.data) for card in cards)
    return first.trained_on == second.trained_on


def _welch(runs: Sweep, other: Sweep, figure: str, *, is_an_app: bool) -> Estimate:
    """Return the difference of two means whose trials have nothing to do with each other."""
    samples = [s.by_trial(figure).dropna() for s in (runs, other)]
    ours, theirs = runs.estimate(figure), other.estimate(figure)
    mean, counts = ours.mean - theirs.mean, np.array([len(values) for values in samples])
    if counts.min() < 2:
        # Another app's single run has an interval all the same.
        return ours.less(theirs) if is_an_app else Estimate(mean)
    variances = 1e-300 + np.array(
        [
            np.fmax(values.var(), s.least_variance(figure)) * (1 / len(values) + s.overlap)
            for s, values in zip((runs, other), samples, strict=True)
        ]
    )
    freedom = 1 / ((variances / variances.sum()) ** 2 / (counts - 1)).sum()
    half = float(special.stdtrit(freedom, 0.975)) * math.sqrt(variances.sum())
    return Estimate(mean, mean - half, mean + half)
