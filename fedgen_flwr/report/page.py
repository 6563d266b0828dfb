"""The report: one self-contained page that begins with the answer, and its tables as files."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fedgen_flwr.analysis.breakdowns import by_class, decision_curve
from fedgen_flwr.analysis.claims import chosen_setting
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.model.coefficients import coefficients, importance
from fedgen_flwr.report import by_name, evaluation, figures, template
from fedgen_flwr.report.console import Block
from fedgen_flwr.report.curves import curves
from fedgen_flwr.report.picture import STYLE, Picture
from fedgen_flwr.report.sections import Section, sections
from fedgen_flwr.results.files import to_csv, write_atomically
from fedgen_flwr.results.summary import Headline

_templates = jinja2.Environment(
    loader=jinja2.DictLoader({"page": template.PAGE, "body": template.BODY}),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def write_report(results: StoredStudy, headline: Headline, target: float | None) -> Path:
    """Write report.html, figures/ and the report's tables into the results folder."""
    folder, tables = results.path, _tables(results, headline, target)
    for name, frame in tables.items():
        if len(frame):
            write_atomically(folder / f"{name}.csv", to_csv(frame).encode())
    if target is not None and tables["methods"].empty:
        tables["rounds_to"] = results.rounds_to(target)
    content = _content(results, headline, tables, folder / "figures")
    page = _templates.get_template("page").render(content, name=folder.name)
    write_atomically(folder / "report.html", page.encode())
    return folder / "report.html"


def write_evaluation(path: Path, title: str, found: dict[str, Any], points: pd.DataFrame) -> None:
    """Write the page of `fedgen evaluate`, with the curves of these `points`."""
    with matplotlib.rc_context(STYLE):
        drawn = curves(points, "", classes=2) if len(points) else ()
        pictures = {picture.name: picture.show(None) for picture in drawn}
    answer, *context = evaluation.sentences(found)
    questions = [
        Section("How good is the model here?", [evaluation.metrics_block(found)]),
        Section("Can its probabilities be believed?", [pictures.get("calibration")]),
        Section("Is it worth acting on?", [pictures.get("decision-curve")]),
        Section("What data were read?", [Block(lines=found["notes"])]),
    ]
    page = _templates.get_template("page").render(
        name=path.stem,
        question=title,
        answer=answer,
        context=" ".join(context),
        lead=pictures.get("roc"),
        points=[],
        sections=[section for section in questions if section.parts],
    )
    write_atomically(path, page.encode())


def warm_up() -> None:
    """Load what a first report would: the template, the fonts, and the code that writes PDF."""
    _templates.get_template("page")
    with matplotlib.rc_context(STYLE):
        Figure().savefig(io.BytesIO(), format="pdf")


def notebook_html(results: StoredStudy, headline: Headline) -> str:
    """Return the report's figures and tables, without writing a file."""
    content = _content(results, headline, _tables(results, headline, None), None)
    return _templates.get_template("body").render(content)


def _tables(
    results: StoredStudy, headline: Headline, target: float | None
) -> dict[str, pd.DataFrame]:
    """Return the tables that get a file of their own. One that does not apply is empty."""
    tables: dict[str, pd.DataFrame] = defaultdict(pd.DataFrame)
    if not results.foreign:
        model = results.stored_model(headline["model"]["run"])
        tables["coefficients"], tables["importance"] = coefficients(*model), importance(*model)
        tables["classes"], tables["sites"] = by_class(results), results.sites
        tables["patients"], tables["decision_curve"] = results.patients, decision_curve(results)
    if not results.holds_nothing_out and len(methods := results.methods(target)) > 1:
        tables["methods"] = methods
    return tables


def _content(
    results: StoredStudy, headline: Headline, tables: dict[str, pd.DataFrame], folder: Path | None
) -> dict[str, Any]:
    with matplotlib.rc_context(STYLE):
        pictures = {picture.name: picture.show(folder) for picture in _drawn(results, headline)}
    answer = headline.get("answer", headline["finding"])
    lead = pictures.get("coefficients")
    if risks := pictures.get("risks"):
        lead = replace(risks, panels=risks.panels[:1])
    return {
        "question": headline.get("question", results.path.name),
        "answer": answer,
        "context": headline["finding"].removeprefix(answer).strip(),
        "lead": lead,
        "points": _points(results, headline),
        "sections": [
            s for s in sections(results, headline, pictures, tables) if s.parts or s.details
        ],
    }


def _drawn(results: StoredStudy, headline: Headline) -> Iterator[Picture]:
    yield from by_name.sites_plot(headline)
    if "effects" in headline:
        yield from by_name.forest_plot(results.card(headline["model"]["run"]))
    elif not results.holds_nothing_out:
        chosen = chosen_setting(results)
        yield from figures.against_keys(results)
        yield from figures.learning_curves(chosen)
        yield from by_name.pictures(chosen)


def _points(results: StoredStudy, headline: Headline) -> list[tuple[str, list[str]]]:
    """Return the rest of the first screen."""
    warnings = [*headline.get("warnings", ()), *results.summary["warnings"]]
    warnings = [text.removeprefix("Warning: ") for text in warnings]
    if results.status != "finished":
        planned = results.summary["runs_planned"]
        warnings.append(
            f"This study is {results.status}: {len(results.runs)} of {planned} runs are in."
        )
    saved = filter(None, (headline.get("description"), headline.get("saved_setting")))
    return [
        ("At a new site", headline.get("new_site_finding", [])),
        ("The fit" if "effects" in headline else "The saved model", [*saved]),
        ("Its guarantee", [*headline.get("guarantee", ()), *headline.get("privacy", ())]),
        ("Needs attention", [text[0].upper() + text[1:] for text in warnings]),
        ("What to do next", [*headline["advice"][:1], *filter(None, [headline.get("next")])]),
    ]
