"""The report below its first screen: for each question, what is shown and what is folded."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from fedgen_flwr.analysis.meanings import PERCENTILES
from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report import blocks, paper
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.console import Block, table, words
from fedgen_flwr.report.effects import effects_block
from fedgen_flwr.report.methods_section import methods_section
from fedgen_flwr.report.new_site import new_site_block, sites_left_out_block
from fedgen_flwr.results.summary import Headline

_MOST_ROWS = 2000


class Section:
    """A question, what answers it, and details that are folded. Empty ones are left out."""

    def __init__(
        self, question: str, parts: Sequence[Block | None], details: Sequence[Block | None] = ()
    ) -> None:
        self.question = question
        self.parts, self.details = (
            [block.cut(_MOST_ROWS, "`fedgen_flwr.load`") for block in some if block]
            for some in (parts, details)
        )


def sections(
    results: StoredStudy,
    headline: Headline,
    pictures: Mapping[str, Block],
    tables: Mapping[str, pd.DataFrame],
) -> Iterator[Section]:
    """Yield every section, empty or not."""
    summary, run, picture = results.summary, headline["model"]["run"], pictures.get
    if results.holds_nothing_out:
        yield _on_a_new_site(results, headline, pictures)
    else:
        yield from _on_errors(results, headline, pictures, tables)
    effects = headline.get("effects", ())
    yield Section("What are the effects?", [effects_block(effects)])
    fit = [] if effects else tables["coefficients"].to_dict("records")
    legend = paper.weights_legend(results.card(run)) if fit else ""
    yield Section(
        "Which columns does the model go by?",
        [paper.importance_block(tables["importance"])],
        [paper.weights_block(fit, legend)],
    )

    bounds = blocks.certificates_block(headline, with_vacuous=False)
    bounds = replace(bounds, lines=[*bounds.lines, *_withheld_elsewhere(results, run)])
    yield Section("What else is guaranteed?", [], [bounds, blocks.model_block(headline)])
    notes = Block(lines=[note for note in summary["notes"] if note not in summary["warnings"]])
    described = [paper.sites_block(tables["sites"]), picture("classes")]
    yield Section(
        "What data were read?", [paper.patients_block(tables["patients"]), notes], described
    )
    paragraph = Block(lines=methods_section(results, headline))
    yield Section(
        "How do I describe and cite it in a paper?", [paragraph], [_how_to_repeat(results)]
    )


def _on_errors(
    results: StoredStudy,
    headline: Headline,
    pictures: Mapping[str, Block],
    tables: Mapping[str, pd.DataFrame],
) -> Iterator[Section]:
    swept, say, picture = results.summary["swept"], Amounts(results.risk_kind), pictures.get
    yield Section(
        "How good is the model?",
        [blocks.settings_block(headline, swept, say), picture("roc"), picture("drift")],
        [
            blocks.measures_block(headline["settings"], results.summary, say),
            picture("risks"),
            blocks.differences_block(headline["differences"], results.sweep, say),
            picture("calibration"),
            paper.classes_block(tables["classes"]),
        ],
    )
    yield Section("Is it worth acting on?", [picture("decision-curve")])
    clients = blocks.clients_block(headline, results.summary, say)
    by_client = blocks.measures_by_client_block(headline.get("measures_by_client", ()), say)
    yield _on_a_new_site(results, headline, pictures)
    question, parts = "How does each site fare?", [picture("sites")]
    if gains := headline.get("gains"):
        question, parts = "Which sites gain?", [Block(lines=[gains]), *parts]
    yield Section(question, parts, [clients, by_client])

    methods = paper.methods_block(tables["methods"].to_dict("records"), swept, say)
    picks = paper.picks_block(headline.get("picked", ()))
    yield Section("Which method is best?", [methods, picture("methods")])
    yield Section("Which values did tuning pick?", [picks])
    yield from _on_advice(results, Block(lines=headline["advice"]), pictures, tables["rounds_to"])


def _on_a_new_site(
    results: StoredStudy, headline: Headline, pictures: Mapping[str, Block]
) -> Section:
    say, sentences = Amounts(results.risk_kind), headline.get("new_site_finding", ())
    answer = Block(lines=[" ".join(sentences)] if sentences else [])
    parts = [answer, new_site_block(headline, say), pictures.get("new-site")]
    details: list[Block | None] = [sites_left_out_block(headline, say)]
    if results.holds_nothing_out:  # those figures are the study's result
        parts.append(details.pop())
    elif "unseen_risk" in results.sweep.figures:
        of_clients = pictures.get("left-out") or pictures.get("clients")
        (details if "new-site" in pictures else parts).append(of_clients)
        details.append(_percentiles(results))
    return Section("What about a new site?", parts, details)


def _on_advice(
    results: StoredStudy, advice: Block, pictures: Mapping[str, Block], reached: pd.DataFrame
) -> Iterator[Section]:
    """All the advice stands under the first of the three questions that the sweep is about."""
    swept, picture, left = results.summary["swept"], pictures.get, [advice]
    if "epsilon" in swept and results.is_private:
        yield Section("How much privacy can I afford?", left)
        left = []
    parts: list[Block | None] = [blocks.records_block("Rounds to the target", reached)]
    if {"R", "passes"} & set(swept):
        parts, left = [*left, *parts], []
    details = [picture("rate"), picture("contraction")]
    # An exact solver's rounds are flat, and curves of some trials would end beside the answer.
    is_exact = results.config.get("solver") == "exact"
    if not (swept or is_exact or len(results.runs) > 3):
        parts.append(picture("rounds"))
    elif not is_exact or "trees" in results.config["model"]:
        details.insert(0, picture("rounds"))
    yield Section("How many rounds are enough?", parts, details)
    legend = (
        "Low and high are a 95% interval. For the two gaps, the predicted slope is an upper "
        "bound's."
    )
    yield Section(
        "Do more clients or more rows help?",
        [*left, picture("slopes-K"), picture("slopes-n")],
        [blocks.records_block("Log-log slopes", results.slopes(), legend)],
    )


def _how_to_repeat(results: StoredStudy) -> Block | None:
    if results.foreign:
        return None
    summary = results.summary
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    trainer = f" (trainer: {summary['trainer']})" if summary.get("trainer") else ""
    provenance = (
        f"The study took {summary['seconds']:.1f} s on {summary['device']}{trainer}, with "
        f"{versions}. Fingerprint of the data: {label(summary['fingerprint'])}."
    )
    command = f"`fedgen run {shlex.quote(str(results.path / 'config.toml'))}`"
    return Block("How to repeat it", [command, provenance])


def _percentiles(results: StoredStudy) -> Block:
    sweep, rows = results.sweep, []
    levels = [f"p{level:02d}" for level in PERCENTILES]
    figures = [figure for figure in sweep.figures if f"{figure}_weighted" in sweep.runs]
    for labels, setting in sweep.settings:
        for figure in figures:
            means = setting.runs.filter(like=figure).mean().to_dict()
            row = {key: blocks.key_cell(labels.get(key)) for key in sweep.keys}
            row["figure"] = words(figure)
            for form in ("unweighted", "weighted", *levels):
                row[form] = blocks.cell(means.get(f"{figure}_{form}"))
            if figure == "unseen_risk" and results.config["unseen"] == "each":
                row |= dict.fromkeys(levels, "–")  # a run's one unseen client has no spread
            rows.append(row)
    legend = (
        "The first two columns are means over clients; p05 to p95 are percentiles within a run."
    )
    return table("Over clients", rows, legend)


def _withheld_elsewhere(results: StoredStudy, shown: int) -> list[str]:
    counts = Counter(
        (row["name"], row["reason"])
        for row in results.withheld.to_dict("records")
        if row["run"] != shown
    )
    return [
        f"Withheld from {count} other run{'s' * (count > 1)}: {name}, because {reason}."
        for (name, reason), count in counts.items()
    ]
