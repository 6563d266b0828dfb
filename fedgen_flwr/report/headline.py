"""What a study comes to, as summary.json has it: the claims in words, and the tables' records."""

from typing import Any

from clients.protocol.errors import InputError
from fedgen_flwr.analysis import breakdowns
from fedgen_flwr.analysis.advice import fewest_rounds, picked_values, smallest_epsilon
from fedgen_flwr.analysis.claims import (
    certificates_of,
    chosen_run,
    chosen_setting,
    is_picked,
    leading_claims,
    scope_of,
    why_none,
)
from fedgen_flwr.analysis.statistics import Sweep, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.model.coefficients import coefficients
from fedgen_flwr.report import advice, caveats, claims, finding, saved_model
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.description import description, next_step, question, source_of
from fedgen_flwr.report.effects import on_effects
from fedgen_flwr.report.privacy import on_privacy
from fedgen_flwr.results.summary import Headline, Records

_CERTIFICATE_FIELDS = ["name", "value", "confidence", "certifies", "vacuous", "if_picked", "mean"]


def headline(results: StoredStudy) -> Headline:
    """Return the headline, as plain data."""
    if results.holds_nothing_out:
        return _of_a_fit(results)
    sweep, runs = results.sweep, results.runs
    labels, setting = chosen_setting(results)
    row, key = chosen_run(setting), finding.main_key(sweep)
    versus = runs["epsilon"].max() if key == "epsilon" and results.is_private else None
    say, compared = Amounts(results.risk_kind), finding.compared(sweep)
    run, scope = int(row["run"]), scope_of(results, row)

    guarantee = [claims.guarantee(claim) for claim in leading_claims(results, row, scope)]
    if not guarantee and (reason := why_none(results, run)):
        guarantee = [f"This model has no certificate, because {reason}."]
    # A sweep of the weights has a caution of its own.
    remarks = [] if "weights" in sweep.keys else claims.on_clients(scope)
    remarks += claims.on_rows(scope) + finding.on_drift(row, setting, say)
    advised = [advice.on_rounds(found, results.path, say).text for found in fewest_rounds(sweep)]
    if results.is_private:
        advised += [
            advice.on_epsilon(one, results.path, say).text for one in smallest_epsilon(sweep)
        ]
    if set(sweep.keys) <= {"K", "n"}:  # otherwise `fedgen advise` has it
        advised += advice.advise_growth(sweep)

    clients = breakdowns.client_table(results, labels)
    worst: Records = []
    if len(clients) > breakdowns.MOST_LISTED_CLIENTS:
        risks = clients[["client"]].assign(risk=clients.filter(["risk", "as_unseen"]).mean(axis=1))
        worst = risks.dropna().nlargest(5, "risk").to_dict("records")
        clients = clients.iloc[:0]
    picks = runs.loc[runs["run"] == run].filter([*results.tuned, "left_out"]).dropna(axis=1)
    unit = "groups" if scope.group_column else "rows"
    sentences = finding.finding(sweep, labels, say, unit) + remarks
    means: Any = {figure: setting.estimate(figure).mean for figure in sweep.figures}
    return means | Headline(
        description=description(results, row, scope),
        guarantee=guarantee,
        privacy=on_privacy(results, row),
        question=question(results, row),
        next=next_step(results, row),
        unit=unit,
        risk_kind=results.risk_kind,
        answer=sentences[0],
        finding=" ".join(sentences),
        saved_setting=_saved_setting(labels, finding.level(setting, say, unit)[:2], sweep),
        warnings=caveats.warnings(results, setting, row),
        settings=sweep.means().to_dict("records"),
        differences=compared.differences(key, versus).to_dict("records") if key else [],
        methods=results.methods().to_dict("records"),
        picked=picked_values(results),
        intervals=caveats.coverage(results) if results.sweep.has_intervals else "",
        advice=advised,
        model={
            "run": run,
            "setting": labels | next(iter(picks.to_dict("records")), {}),
            "among": len(runs),
            "is_picked": is_picked(results),
        },
        certificates=_certificates(results, run, setting),
        withheld=[found for found in results.withheld.to_dict("records") if found["run"] == run],
        clients=clients.to_dict("records"),
        gains=finding.on_gains(breakdowns.gains(results, labels), say) if len(clients) else "",
        measures_by_client=breakdowns.measures_by_client(results, labels) if len(clients) else [],
        worst_served=worst,
        cautions=caveats.cautions(results),
    )


def _saved_setting(labels: dict[str, Any], level: list[str], sweep: Sweep) -> str:
    """Say which of a sweep's settings is saved, and how good that one is."""
    if not labels:
        return ""
    lost = (
        ["The clients' own models are not saved."]
        if "population_personal_risk" in sweep.runs
        else []
    )
    return " ".join([f"It has {label(labels)}.", *level, *lost])


def _of_a_fit(results: StoredStudy) -> Headline:
    """Return the headline of a study whose one model was fitted on every row."""
    if results.runs.empty:
        raise InputError(f"{results.path} has no finished run; it is {results.status}.")
    row, say = results.runs.iloc[0], Amounts(results.risk_kind)
    run, model = int(row["run"]), results.stored_model(int(row["run"]))
    common = Headline(
        risk_kind=results.risk_kind,
        model={"run": run, "setting": {}, "among": 1, "is_picked": False},
        settings=[], differences=[], certificates=[], withheld=[], clients=[], worst_served=[],
        advice=[], warnings=[], cautions=[], intervals="",
    )  # fmt: skip
    if not model[1].family.makes_predictions:
        return common | on_effects(model[1], source_of(results, model[1]))
    answer = (
        f"On its own training rows its {say.noun} is {say.plain(row['empirical_risk'])}, which is "
        "too hopeful for new rows."
    )
    return common | Headline(
        description=description(results, row, scope_of(results, row)),
        guarantee=["This model has no certificate and no error on new rows, as none was held out."],
        privacy=on_privacy(results, row),
        question=question(results, row),
        next=next_step(results, row),
        answer=answer,
        finding=f"{answer} To estimate that, run the study without held-out.",
        coefficients=coefficients(*model).to_dict("records"),
        coefficients_legend=saved_model.weights_legend(model[1]),
    )


def _certificates(results: StoredStudy, run: int, setting: Sweep) -> Records:
    """Return a run's bounds, each with its mean over the runs of its setting."""
    if (bounds := certificates_of(results, run)).empty:
        return []
    alike = results.certificates[results.certificates["run"].isin(setting.runs["run"])]
    means = bounds["name"].map(alike.groupby("name")["value"].mean())
    return bounds.assign(mean=means)[_CERTIFICATE_FIELDS].to_dict("records")
