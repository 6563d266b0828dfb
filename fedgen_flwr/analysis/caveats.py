"""What a reader must know before quoting a study's figures."""

from clients.protocol.specs import SYNTHETIC
from fedgen_flwr.analysis.statistics import Sweep, number
from fedgen_flwr.analysis.stored_study import StoredStudy

_USELESS = 0.95
"""A model that keeps this share of a constant guess's risk has learned next to nothing."""


def coverage(results: StoredStudy) -> str:
    """Say what the intervals cover."""
    config, sweep = results.config, results.sweep
    text = "Each ± is a 95% interval."
    if results.foreign:
        source = "each client's rows" if results.risk_kind == "error rate" else "the clients"
        return (
            f"{text} It comes from {source} in this one run, and for the unseen risk from the "
            "unseen clients. It does not show how another training would come out."
        )
    if sweep.corrected:
        text += (
            " It allows for your rows being one sample among many (Nadeau and Bengio's "
            "correction), so more trials narrow it only so far."
        )
    elif config["dataset"] == SYNTHETIC:
        text += " Each trial draws new clients and new rows."
    else:
        text += (
            " It shows how much the result varies when these same rows are split again, and not "
            "what other data would give."
        )
    if "svm" in config["model"].split(",") and config["features"]:
        text += " All trials use the same random features; sweep seed to see what others do."
    fixed = [group for group in ("population", "unseen") if f"{group}_fixed_rows" in sweep.runs]
    if fixed and sweep.corrected:
        limited = "paired differences and advice" if results.summary["classes"] else "intervals"
        text += (
            f" Every trial measures the {fixed[0]} risk on the same rows, so its {limited} hold "
            "for those rows only."
        )
    return text


def warnings(results: StoredStudy, setting: Sweep) -> list[str]:
    """Return what puts the saved model or its figures in doubt. `setting` has its runs."""
    found = []
    if results.summary.get("unknown_history"):
        found.append(
            "Warning: the first model was trained before this study. If it saw any of these rows, "
            "the risks on new data are too low. If it did not, set independent-init=true."
        )
    runs = setting.runs.reindex(columns=["population_risk", "guess_risk"]).dropna()
    risk, guess = runs.mean()
    if results.config.get("target-sensitivity") and "threshold" not in setting.runs:
        found.append(
            "Warning: no threshold was chosen, because the validation rows have none of the second "
            "class. Raise held-out."
        )
    # Balanced classes give up some of the error rate on purpose, so their rates are what counts.
    rates = setting.runs.reindex(columns=["sensitivity", "specificity"]).mean().sum()
    is_balanced = "balanced" in results.config.get("class-weight", "") and rates > 2 - _USELESS
    if risk >= _USELESS * guess and not is_balanced:
        guessing, remedy = "guessing the commonest class", "or another model"
        if results.summary.get("metrics") and guess < 0.25:
            remedy = "class-weight=balanced if the rare class matters, or another model"
        if setting.regression:
            guessing, remedy = "predicting the mean", "or a label that is centred and scaled"
        found.append(
            f"Warning: the model is {'no' if risk >= guess else 'hardly'} better than always "
            f"{guessing}: its risk is {number(risk)}, against {number(guess)}. A small "
            "generalization error then says nothing. Try other step sizes (a sweep such as "
            f"lr=0.01,0.1,1), more training (passes=5), {remedy}, and check that the inputs can "
            "predict the label."
        )
    return found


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
    if "weights" in results.sweep.keys:
        found.append(
            "Each value of weights also averages the risks its own way. Paired differences "
            "between them use the unweighted risks of both."
        )
    if "R" in results.sweep.keys and not results.config["shard-size"]:
        steps = [
            g.runs.groupby("R")["local_steps"].mean() for _, g in results.sweep.holding_all_but("R")
        ]
        if uneven := next((s.tolist() for s in steps if s.nunique() > 1), None):
            found.append(
                f"The number of local steps depends on R ({min(uneven):.0f} to {max(uneven):.0f}), "
                "because a shard's last batch is short. schedule=steps holds it fixed."
            )
    if "left_out" in runs:
        found.append(
            "Each client was left out in turn. The range of their risks as unseen clients is no "
            "guarantee for the next one, and intervals do not cover the choice of clients."
        )
    return found
