"""The report below its first screen: for each question, what is shown and what is folded."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from fedgen_flwr.analysis.meanings import PERCENTILES
from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.report import blocks, comparisons, saved_model
from fedgen_flwr.report.blocks import Block
from fedgen_flwr.report.effects import effects_block
from fedgen_flwr.report.images import Shown
from fedgen_flwr.report.methods_section import methods_section
from fedgen_flwr.results.summary import Headline

_MOST_ROWS = 2000
_Part = Block | Shown | None


@dataclass(frozen=True)
class Section:
    """A question, what answers it, and titled details."""

    question: str
    parts: Sequence[Block | Shown]
    details: Sequence[tuple[str, Block | Shown]]


def _section(question: str, parts: Sequence[_Part], details: Sequence[_Part] = ()) -> Section:
    """Leave out what is empty. A folded picture goes by its caption's beginning."""

    def kept(some: Sequence[_Part]) -> list[Block | Shown]:
        full = (one for one in some if isinstance(one, Shown) or (one and (one.rows or one.lines)))
        return [one if isinstance(one, Shown) else _shortened(one) for one in full]

    titled = [
        (one.title if isinstance(one, Block) else re.split("[.,:] ", one.caption)[0], one)
        for one in kept(details)
    ]
    return Section(question, kept(parts), titled)


def sections(
    results: StoredStudy,
    headline: Headline,
    pictures: Mapping[str, Shown],
    paper: Mapping[str, pd.DataFrame],
) -> Iterator[Section]:
    """Yield every section, empty or not."""
    summary, run, picture = results.summary, headline["model"]["run"], pictures.get
    if not results.holds_nothing_out:
        yield from _on_errors(results, headline, pictures, paper["classes"])
    effects = headline.get("effects", ())
    yield _section("What are the effects?", [effects_block(effects)])
    fit = [] if effects else paper["coefficients"].to_dict("records")
    legend = saved_model.weights_legend(results.card(run)) if fit else ""
    yield _section(
        "Which columns does the model go by?",
        [saved_model.importance_block(paper["importance"])],
        [saved_model.weights_block(fit, legend)],
    )

    bounds = blocks.certificates_block(headline, with_vacuous=False)
    bounds = replace(bounds, lines=[*bounds.lines, *_withheld_elsewhere(results, run)])
    yield _section("What else is guaranteed?", [], [bounds, blocks.model_block(headline)])
    notes = Block("", lines=[note for note in summary["notes"] if note not in summary["warnings"]])
    described = [saved_model.sites_block(paper["sites"]), picture("classes")]
    yield _section("What data were read?", [notes], described)
    paragraph = Block("", lines=methods_section(results, headline))
    yield _section(
        "How do I describe and cite it in a paper?", [paragraph], [_how_to_repeat(results)]
    )


def _on_errors(
    results: StoredStudy, headline: Headline, pictures: Mapping[str, Shown], classes: pd.DataFrame
) -> Iterator[Section]:
    swept, say, picture = results.summary["swept"], blocks.amounts_of(headline), pictures.get
    differences = [d for d in headline["differences"] if d["figure"] in results.sweep.main_figures]
    yield _section(
        "How good is the model?",
        [blocks.settings_block(headline, swept), picture("roc"), picture("drift")],
        [
            blocks.measures_block(headline, swept),
            picture("risks"),
            blocks.differences_block(differences, say),
            picture("calibration"),
            saved_model.classes_block(classes),
        ],
    )
    clients = blocks.clients_block(headline, results.summary["classes"])
    gains = Block("", lines=[*filter(None, [headline.get("gains")])])
    by_client = blocks.measures_by_client_block(headline.get("measures_by_client", ()), say)
    if "unseen_risk" in results.sweep.figures:
        new = [picture("left-out") or picture("clients")]
        yield _section("What about a new site?", new, [_percentiles(results)])
    question = "Which sites gain?" if gains.lines else "How does each site fare?"
    yield _section(question, [gains, picture("sites")], [clients, by_client])

    methods = comparisons.methods_block(headline.get("methods", ()), swept, say)
    picks = comparisons.picks_block(headline.get("picked", ()))
    yield _section("Which method is best?", [methods, picture("methods")])
    yield _section("Which values did tuning pick?", [picks])
    advice = Block("", lines=headline["advice"])
    on_privacy, on_rounds = "epsilon" in swept and results.is_private, {"R", "passes"} & set(swept)
    yield _section("How much privacy can I afford?", [advice if on_privacy else None])
    # An exact solver's rounds are flat, and curves of some trials would end beside the answer.
    is_telling = not swept and results.config.get("solver") != "exact" and len(results.runs) <= 3
    has_course = results.config.get("solver") != "exact" or "trees" in results.config["model"]
    course = picture("rounds") if has_course else None
    reached = blocks.records_block("Rounds to the target", headline.get("rounds_to", ()))
    yield _section(
        "How many rounds are enough?",
        [advice if on_rounds and not on_privacy else None, reached, course if is_telling else None],
        [None if is_telling else course, picture("rate"), picture("contraction")],
    )
    growth = [None if on_rounds or on_privacy else advice, picture("slopes-K"), picture("slopes-n")]
    yield _section("Do more clients or more rows help?", growth, [_slopes(results)])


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
    return Block("How to repeat it", lines=[command, provenance])


def _slopes(results: StoredStudy) -> Block:
    legend = (
        "Low and high are a 95% interval. For the two gaps, the predicted slope is an upper "
        "bound's."
    )
    return blocks.records_block("Log-log slopes", results.slopes().to_dict("records"), [legend])


def _shortened(block: Block) -> Block:
    if len(block.rows) <= _MOST_ROWS:
        return block
    remark = f"The first {_MOST_ROWS} of {len(block.rows)} rows; `fedgen_flwr.load` has them all."
    return Block(block.title, block.header, block.rows[:_MOST_ROWS], [remark, *block.lines])


def _percentiles(results: StoredStudy) -> Block:
    forms = ["unweighted", "weighted", *(f"p{level:02d}" for level in PERCENTILES)]
    records = []
    for labels, setting in results.sweep.split(results.sweep.keys):
        for figure in results.sweep.figures:
            if f"{figure}_weighted" in setting.runs:
                columns = setting.runs.reindex(
                    columns=[f"{figure}_{form}" for form in forms]
                ).mean()
                if figure == "unseen_risk" and results.config["unseen"] == "each":
                    columns.iloc[2:] = math.nan  # a run's one unseen client has no spread
                records.append(
                    dict.fromkeys(results.sweep.keys)
                    | labels
                    | {"figure": blocks.words(figure)}
                    | dict(zip(forms, columns, strict=True))
                )
    lines = [
        "The first two columns are means over clients; p05 to p95 are percentiles within a run."
    ]
    return blocks.records_block("Over clients", records, lines, results.sweep.keys)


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
