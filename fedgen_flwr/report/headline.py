"""What a study comes to, as summary.json has it: the claims in words, and the tables' records."""

from typing import Any

import pandas as pd

from clients.protocol.errors import InputError
from fedgen_flwr.analysis import breakdowns
from fedgen_flwr.analysis.advice import picked_values
from fedgen_flwr.analysis.claims import (
    ChosenSetting,
    certificates_of,
    chosen_setting,
    is_picked,
    scope_of,
    why_none,
)
from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.model.coefficients import coefficients
from fedgen_flwr.report import advice, caveats, claims, finding, paper
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.description import description, next_step, question, source_of
from fedgen_flwr.report.effects import on_effects
from fedgen_flwr.report.new_site import on_a_new_site
from fedgen_flwr.results.summary import Headline, Records

_CERTIFICATE_FIELDS = ["name", "value", "confidence", "certifies", "vacuous", "if_picked", "mean"]


def headline(results: StoredStudy) -> Headline:
    """Return the headline, as plain data."""
    if results.holds_nothing_out:
        return _of_a_fit(results)
    sweep, chosen = results.sweep, chosen_setting(results)
    labels, setting = chosen.labels, chosen.sweep
    # The first finished run and not the luckiest, whose risk would flatter it.
    row = setting.finished.iloc[0]
    run = int(row["run"])
    say = Amounts(results.risk_kind, "groups" if results.config.get("group-column") else "rows")

    withheld = [found for found in results.withheld.to_dict("records") if found["run"] == run]
    guarantee = claims.guarantees(results, row)
    if not guarantee and (reason := why_none(withheld)):
        guarantee = [f"This model has no certificate, because {reason}."]
    # A sweep of the weights has a caution of its own.
    remarks = [] if "weights" in sweep.keys else claims.on_clients(scope_of(results, row))
    remarks += claims.on_faults(results) + claims.on_rows(results)
    remarks += finding.on_drift(row, setting, say)
    advised = [found.text for found in advice.advise(results)]
    if set(sweep.keys) <= {"K", "n"}:  # otherwise `fedgen advise` has it
        advised += advice.advise_growth(sweep)

    clients = breakdowns.client_table(chosen)
    worst: Records = []
    if len(clients) > breakdowns.MOST_LISTED_CLIENTS:
        risks = clients[["client"]].assign(risk=clients.filter(["risk", "as_unseen"]).mean(axis=1))
        worst = risks.dropna().nlargest(5, "risk").to_dict("records")
        clients = clients.iloc[:0]
    picks = row.filter([*results.tuned, "left_out"]).dropna().to_dict()
    sentences = finding.finding(sweep, labels, say) + remarks
    means: Any = {figure: setting.estimate(figure).mean for figure in sweep.figures}
    conclusions = Headline(
        guarantee=guarantee,
        unit=say.unit,
        risk_kind=results.risk_kind,
        answer=sentences[0],
        finding=" ".join(sentences),
        saved_setting=_saved_setting(chosen, say) if labels else "",
        warnings=caveats.warnings(results, setting, row),
        settings=sweep.means().to_dict("records"),
        differences=_differences(results),
        methods=results.methods().to_dict("records"),
        picked=list(picked_values(results)),
        intervals=caveats.coverage(results) if sweep.has_intervals else "",
        advice=advised,
        model={
            "run": run,
            "setting": labels | picks,
            "among": len(results.runs),
            "is_picked": is_picked(results),
        },
        certificates=_certificates(chosen, run),
        withheld=withheld,
        clients=clients.to_dict("records"),
        gains=finding.on_gains(breakdowns.gains(chosen), say) if len(clients) else "",
        measures_by_client=list(breakdowns.measures_by_client(chosen)) if len(clients) else [],
        worst_served=worst,
        cautions=caveats.cautions(results),
    )
    conclusions |= on_a_new_site(results, setting.runs, say, labels)
    return means | _on_the_model(results, row) | conclusions


def _on_the_model(results: StoredStudy, row: "pd.Series[Any]") -> Headline:
    """Return the sentences that a model has whether or not rows were held out."""
    return Headline(
        description=description(results, row),
        privacy=claims.on_privacy(results, row),
        question=question(results, row),
        next=next_step(results, row),
    )


def _saved_setting(chosen: ChosenSetting, say: Amounts) -> str:
    """Say which of a sweep's settings is saved, and how good that one is."""
    sentences = [f"It has {label(chosen.labels)}.", *finding.level(chosen.sweep, say)[:2]]
    if "population_personal_risk" in chosen.sweep.runs:
        sentences.append("The clients' own models are not saved.")
    return " ".join(sentences)


def _of_a_fit(results: StoredStudy) -> Headline:
    """Return the headline of a study whose one model was fitted on every row."""
    if results.runs.empty:
        raise InputError(f"{results.path} has no finished run; it is {results.status}.")
    row, say = results.runs.iloc[0], Amounts(results.risk_kind)
    run = int(row["run"])
    parameters, card = results.stored_model(run)
    common = Headline(
        risk_kind=results.risk_kind,
        model={"run": run, "setting": {}, "among": 1, "is_picked": False},
        settings=[], differences=[], certificates=[], withheld=[], clients=[], worst_served=[],
        advice=[], warnings=[], cautions=[], intervals="",
    )  # fmt: skip
    if not card.family.makes_predictions:
        return common | on_effects(card, source_of(results, card))
    answer = (
        f"On its own training rows its {say.noun} is {say.plain(row['empirical_risk'])}, which is "
        "too hopeful for new rows."
    )
    common |= _on_the_model(results, row) | on_a_new_site(results, results.runs, say, {})
    if "left_out" in row:
        return common | _of_sites_in_turn(results, say)
    return common | Headline(
        guarantee=["This model has no certificate and no error on new rows, as none was held out."],
        answer=answer,
        finding=f"{answer} To estimate that, run the study without held-out.",
        coefficients=coefficients(parameters, card).to_dict("records"),
        coefficients_legend=paper.weights_legend(card),
    )


def _of_sites_in_turn(results: StoredStudy, say: Amounts) -> Headline:
    """Return the answer of a study that has fitted all rows of all sites but one, in turn."""
    risks = results.clients.query("role == 'unseen'")["risk"]
    answer = (
        f"Left out in turn, the {len(risks)} sites have {say.noun}s from {say.plain(risks.min())} "
        f"to {say.plain(risks.max())}."
    )
    without = results.runs["left_out"].iloc[0]
    return Headline(
        answer=answer,
        finding=answer,
        guarantee=[f"The saved model was trained without {without}, and has no certificate."],
        next="For the model of all sites, run the study without unseen.",
    )


def _differences(results: StoredStudy) -> Records:
    """Return the main key's paired differences from its first value, or from the least privacy."""
    if not (key := finding.main_key(results.sweep)):
        return []
    versus = results.runs[key].max() if key == "epsilon" and results.is_private else None
    return finding.compared(results.sweep).differences(key, versus).to_dict("records")


def _certificates(chosen: ChosenSetting, run: int) -> Records:
    """Return a run's bounds, each with its mean over the runs of its setting."""
    if (bounds := certificates_of(chosen.study, run)).empty:
        return []
    alike = chosen.rows_in(chosen.study.certificates)
    means = bounds["name"].map(alike.groupby("name")["value"].mean())
    return bounds.assign(mean=means)[_CERTIFICATE_FIELDS].to_dict("records")
