"""What a reader must know before quoting a study's figures."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from clients.learners.registry import FAMILIES
from clients.protocol.data import SYNTHETIC
from fedgen_flwr.analysis.claims import scope_of
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report.amounts import Amounts

_USELESS = 0.95
"""A model that keeps this share of a constant guess's risk has learned next to nothing."""
_FAIR_AUC, _GOOD_AUC = 0.6, 0.7
_FEWEST_OF_A_CLASS = 4.5
_LARGEST_LAST_STEP = 1e-3


def coverage(results: StoredStudy) -> str:
    """Say what the intervals cover."""
    config, sweep = results.config, results.sweep
    text = "Each ± or range is a 95% interval."
    if results.foreign:
        source = "each client's rows" if results.risk_kind == "error rate" else "the clients"
        return (
            f"{text} It comes from {source} in this one run, and for new clients from the "
            "unseen clients. It does not show how another training would come out."
        )
    if sweep.corrected:
        text += (
            " It is about the models that were trained, and another training could come out "
            "otherwise. Your rows are one sample among many, so more trials narrow it only so far."
        )
    elif config["dataset"] == SYNTHETIC:
        text += " Each trial draws new clients and new rows."
    else:
        text += (
            " It shows how much the result varies when these same rows are split again, and not "
            "what other data would give."
        )
    families = [FAMILIES[model] for model in config["model"].split(",") if model in FAMILIES]
    if any("features" in family.input_keys for family in families) and config["features"]:
        text += " All trials use the same random features; sweep seed to see what others do."
    fixed = [group for group in ("population", "unseen") if f"{group}_fixed_rows" in sweep.runs]
    if fixed and sweep.corrected:
        text += (
            f" Every trial measures the {fixed[0]} risk on the same rows, so its paired "
            "differences and advice hold for those rows only."
        )
    return text


def warnings(results: StoredStudy, setting: Sweep, row: "pd.Series[Any]") -> list[str]:
    """Return what puts the saved model in doubt. `row` is its run's, and `setting` has its like."""
    if results.foreign:
        return []
    card, say, found = results.card(row["run"]), Amounts(results.risk_kind), []
    if results.summary.get("unknown_history"):
        found.append(
            "Warning: the first model brings weights from outside this study. If it saw any of "
            "these rows, the errors on new data are too low. If not, set independent-init=true."
        )
    if results.config.get("target-sensitivity") and "threshold" not in setting.runs:
        found.append(
            "Warning: no threshold was chosen, because the validation rows have none of the "
            f"positive class {results.summary['classes'][1]!r}. Keep more rows out of the training."
        )
    rare_rows = row.get("guess_risk", np.nan) * row["held_out_rows"]
    has_two_classes = len(results.summary["classes"]) == 2
    if (
        has_two_classes
        and "auc" in results.summary.get("metrics", ())
        and rare_rows < _FEWEST_OF_A_CLASS
    ):
        unit = "groups" if card.data.group_column else "rows"
        found.append(
            f"Warning: about {rare_rows:.0f} of the held-out {unit} have the rarer class. That is "
            "too few to judge an AUC, a sensitivity or a threshold by, and some may be missing."
        )
    if max(card.findings.get("last_step", [0])) > _LARGEST_LAST_STEP:
        found.append(
            "Warning: the exact solver was still moving in its last round, so the weights are not "
            "yet those of the pooled fit. If an input separates the classes, raise weight-decay. "
            f"Otherwise set R={2 * row['rounds']}."
        )
    for labels, runs in results.sweep.settings:
        if verdict := _beside_guessing(runs, "population_personal_risk", "their", say):
            where = f"at {label(labels)}, " if labels else ""
            found.append(f"Warning: {where}the clients' own models are {verdict}")
    if card.lacks_own_layers:
        return [
            *found,
            "Warning: each client keeps some layers, which the saved model has untrained. The "
            "guarantee is about that model. To use it, train it further on one client's rows with "
            "init.",
        ]
    return found + _if_useless(results, setting, row, say)


def _beside_guessing(setting: Sweep, figure: str, whose: str, say: Amounts) -> str:
    """End a sentence on models that have learned next to nothing; '' if they have learned more."""
    risk, guess = setting.runs.reindex(columns=[figure, "guess_risk"]).dropna().mean()
    if not risk >= _USELESS * guess:
        return ""
    return (
        f"{'no' if risk >= guess - 1e-9 else 'hardly'} better than always {setting.target.guess}: "
        f"{whose} {say.noun} is {say.plain(risk)}, against {say.plain(guess)}."
    )


def _if_useless(
    results: StoredStudy, setting: Sweep, row: "pd.Series[Any]", say: Amounts
) -> list[str]:
    """Warn of a global model whose risk is that of a constant guess, and say what may help."""
    columns = ["population_risk", "guess_risk", "population_auc", "sensitivity", "specificity"]
    risk, guess, auc, *rates = setting.runs.reindex(columns=columns).mean()
    # Balanced classes give up some of the error rate on purpose, so their rates are what counts.
    is_balanced = results.value_in(row, "class-weight") == "balanced"
    verdict = _beside_guessing(setting, "population_risk", "its", say)
    if not verdict or (is_balanced and sum(rates) > 2 - _USELESS):
        return []
    ranks = auc >= _FAIR_AUC and auc - 0.5 > 2 * _error_of_a_useless_auc(
        guess, row["held_out_rows"]
    )
    if ranks and len(results.summary["classes"]) == 2:  # only two have a threshold
        remedy = "Choose a threshold with target-sensitivity=0.9, and judge the model by its rates."
        if "threshold" in setting.runs:
            remedy = "Judge it by its rates at the chosen threshold, and use the column `flagged`."
        return [
            f"Warning: the model ranks the rows {'well' if auc >= _GOOD_AUC else 'above chance'} "
            f"(AUC {auc:.2f}), but its error rate does not show that. At the default threshold it "
            f"is {say.plain(risk)}, against {say.plain(guess)} for always guessing the commonest "
            f"class. {remedy}"
        ]
    return [
        f"Warning: the model is {verdict} A small generalization error then says nothing. Try "
        f"{', '.join(_remedies(results, row, guess))}, and check that the inputs can predict the "
        "label."
    ]


def _error_of_a_useless_auc(rare_share: float, rows: float) -> float:
    """Return the standard error of the Mann-Whitney statistic where scores say nothing."""
    return math.sqrt(1 / max(12 * rows * rare_share * (1 - rare_share), 1e-9))


def _remedies(results: StoredStudy, row: "pd.Series[Any]", guess: float) -> Iterator[str]:
    """Yield what may help, of the keys that this setting would take."""
    card, schedule = results.card(row["run"]), results.value_in(row, "schedule")
    if scope_of(results, row).faulty:
        yield "a strategy that withstands the faulty clients (such as median)"
    if card.training.solver != "exact":
        if ":" not in card.training.model:
            yield "other step sizes (a sweep such as lr=0.01,0.1,1)"
        if schedule == "shards" and results.value_in(row, "held-out") != "checkpoint":
            yield f"more training (passes={5 * int(results.value_in(row, 'passes'))})"
        else:
            yield f"more training (a larger {'steps' if schedule == 'steps' else 'epochs'})"
        if not card.schema.classes:
            yield "a label that is centred and scaled"
    if card.schema.classes and card.schema.columns and guess < 0.25 and not results.is_private:
        # Balanced classes would spoil probabilities, and only the hinge loss gives none.
        if pd.notna(row.get("population_margin_loss")) and not card.task.class_weights:
            yield "class-weight=balanced if the rare class matters"
        elif len(card.schema.classes) == 2 and card.threshold is None:
            yield "target-sensitivity=0.9 if the rare class matters"
    yield "another model"


def cautions(results: StoredStudy) -> list[str]:
    """Return what went wrong, and where settings are not as alike as they look."""
    runs, found = results.runs, []
    incomplete = runs["status"] == "incomplete"
    counted = runs["run"].isin(results.sweep.runs["run"])
    for marked, fate in (
        (runs["status"] == "diverged", "diverged and are in no mean, which flatters the rest"),
        (incomplete & counted, "lost clients, so they are not the federation asked for"),
        (incomplete & ~counted, "lost clients that other runs had, and are in no mean"),
    ):
        if marked.any():
            first = runs[marked].iloc[0]
            found.append(
                f"{marked.sum()} of {len(runs)} runs {fate}. Run {first['run']}: {first['remark']}."
            )
    if "reweighted_risk" in runs:
        found.append(
            "The test split can have another mix of classes than the training rows. So the gap "
            "weights each class's test error as in the training rows, and is not just the "
            "difference of the two errors."
        )
    if "weights" in results.sweep.keys:
        found.append(
            "Each value of weights also averages the risks its own way. Paired differences "
            "between them use the unweighted risks of both."
        )
    if "R" in results.sweep.keys and not results.config["shard-size"]:
        steps = [
            g.runs.query("status == 'finished'").groupby("R")["local_steps"].mean()
            for _, g in results.sweep.holding_all_but("R")
        ]
        if uneven := next((s.tolist() for s in steps if s.nunique() > 1), None):
            found.append(
                f"The number of local steps depends on R ({min(uneven):.0f} to {max(uneven):.0f}), "
                "because a shard's last batch is short. schedule=steps holds it fixed."
            )
    if "left_out" in runs:
        found.append(
            "Each client was left out in turn. The range of their risks as unseen clients is no "
            "guarantee for the next one."
        )
    return found
