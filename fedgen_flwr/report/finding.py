"""What a study found, in a plain sentence or two."""

from fedgen_flwr.analysis.methods import compare_methods, method_key
from fedgen_flwr.analysis.statistics import Estimate, Sweep, label, number


def main_key(sweep: Sweep) -> str | None:
    """Return the swept key that the finding and the figures are about."""
    in_order = ("R", "strategy", "passes", "K", "n", *sweep.keys)
    return next((key for key in in_order if key in sweep.keys), None)


def finding(sweep: Sweep) -> str:
    """Say in a plain sentence or two what was found."""
    key = main_key(sweep)
    if key is None:
        text = _level(sweep)
    elif sweep.keys == (method_key(sweep),) and sweep.runs[key].nunique() > 2:
        text = _ranking(sweep, key)
    else:
        text = _change(sweep, key)
    if sweep.regression:
        text += " Risks are mean squared errors."
    if diverged := sweep.runs["population_risk"].isna().sum():
        text += f" That leaves out {diverged} of {len(sweep.runs)} runs, which diverged."
    return text


def _level(sweep: Sweep) -> str:
    risks = {figure: sweep.estimate(figure) for figure in sweep.figures}
    text = f"The risk is {risks['population_risk']} on new data"
    if "empirical_risk" in risks:
        text += (
            f" and {risks['empirical_risk']} on the training rows, so the generalization error is "
            f"{risks['generalization_error']}"
        )
    text += "."
    if "guess_risk" in sweep.runs:
        guess = "predicting the mean" if sweep.regression else "guessing the commonest class"
        text += f" Always {guess} has a risk of {number(sweep.runs['guess_risk'].mean())}."
    if "unseen_risk" in risks:
        text += f" On clients that never trained, the model's risk is {risks['unseen_risk']}."
    return text


def _ranking(sweep: Sweep, key: str) -> str:
    methods = compare_methods(sweep)
    risks = {m.labels[key]: m.runs.estimate("population_risk") for m in methods}
    best = min((name for name in risks if risks[name].trials), key=lambda name: risks[name].mean)
    text = f"Of {len(methods)} methods, {best} has the lowest population risk ({risks[best]})."
    signs = {m.labels[key]: m.differences["population_risk"] for m in methods[1:]}
    if max(found.trials for found in signs.values()) < 2:
        return f"{text} One trial cannot tell that from chance."
    verdicts = [
        f"{verdict} for {', '.join(names)}"
        for sign, verdict in (
            (-1, "clearly lower"),
            (1, "clearly higher"),
            (0, "not clearly different"),
        )
        if (names := [name for name, found in signs.items() if found.sign == sign and found.trials])
    ]
    return f"{text} Against {methods[0].labels[key]}, that risk is {'; '.join(verdicts)}."


def _change(sweep: Sweep, key: str) -> str:
    changes = []
    for others, group in sweep.on_one_measure(key).holding_all_but(key):
        settings = [
            pair for pair in group.split([key]) if pair[1].runs["population_risk"].notna().any()
        ]
        if len(settings) > 1:
            (first, start), (last, end) = settings[0], settings[-1]
            gap, risk = (end.minus(start, f) for f in ("generalization_error", "population_risk"))
            changes.append((others, first, last, gap, risk))
    if not changes:
        return f"Too few values of {key} have finished to compare them."
    others, first, last, gap, risk = changes[0]
    text = (
        f"From {label(first)} to {label(last)}{f' at {label(others)}' if others else ''}, the "
        f"generalization error {_moves(gap)} and the population risk {_moves(risk)}."
    )
    if not gap.trials:
        return f"No trial has finished at both {label(first)} and {label(last)}."
    if gap.trials < 2:
        return f"{text} One trial cannot tell that from chance."
    if len(changes) > 1:
        signs = [change[3].sign for change in changes]
        text += (
            f" The study makes this comparison {len(signs)} times, under different values of "
            f"{' and '.join(others) or 'the other keys'}. The generalization error rises in "
            f"{signs.count(1)} of them, falls in {signs.count(-1)}, and shows no clear change in "
            f"{signs.count(0)}."
        )
    return text


def _moves(change: Estimate) -> str:
    if change.trials < 2:
        return f"changes by {number(change.mean)}"
    if not change.sign:
        return f"shows no clear change ({change})"
    return f"rises by {change}" if change.sign > 0 else f"falls by {-change}"
