"""The report: one self-contained page that begins with the answer, and its tables as files."""

import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
import tomli_w

from fedgen_flwr.analysis.breakdowns import by_class
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.model.coefficients import coefficients, importance
from fedgen_flwr.report import blocks, comparisons, drawing, figures, template
from fedgen_flwr.report.forest_plot import forest_plot
from fedgen_flwr.report.images import shown
from fedgen_flwr.report.sections import sections
from fedgen_flwr.results.files import to_csv, write_atomically
from fedgen_flwr.results.summary import Headline

_templates = jinja2.Environment(
    loader=jinja2.DictLoader({"page": template.PAGE, "body": template.BODY}),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def write_report(results: StoredStudy, headline: Headline, target: float | None) -> Path:
    """Write report.html, figures/ and the table of methods into the results folder."""
    summary = results.summary
    methods = pd.DataFrame() if results.holds_nothing_out else results.methods(target)
    headline = headline | {"methods": methods.to_dict("records")}
    for name, table in _paper_tables(results, headline["model"]["run"]).items():
        if len(table):
            write_atomically(results.path / f"{name}.csv", to_csv(table).encode())
    if len(methods) > 1:
        say = blocks.amounts_of(headline)
        block = comparisons.methods_block(headline["methods"], summary["swept"], say)
        write_atomically(results.path / "methods.csv", to_csv(methods).encode())
        write_atomically(results.path / "methods.tex", comparisons.to_latex(block).encode())
    elif target is not None:
        headline["rounds_to"] = results.rounds_to(target).to_dict("records")
    content = _content(results, headline, results.path / "figures")
    page = _templates.get_template("page").render(**content, name=results.path.name)
    path = results.path / "report.html"
    write_atomically(path, page.encode())
    return path


def warm_up() -> None:
    """Load what a first report would: the template, the fonts, and the code that writes PDF."""
    _templates.get_template("page")
    with matplotlib.rc_context(drawing.STYLE):
        drawing.make_panels(1)[0].savefig(io.BytesIO(), format="pdf")


def notebook_html(results: StoredStudy, headline: Headline) -> str:
    """Return the report's figures and tables, without writing a file."""
    return _templates.get_template("body").render(**_content(results, headline, None))


def _content(results: StoredStudy, headline: Headline, folder: Path | None) -> dict[str, Any]:
    paper = _paper_tables(results, headline["model"]["run"])
    with matplotlib.rc_context(drawing.STYLE):
        pictures = {picture.name: shown(picture, folder) for picture in _drawn(results, headline)}
    answer = headline.get("answer", headline["finding"])
    lead = pictures.get("coefficients")
    if risks := pictures.get("risks"):
        lead = replace(risks, panels=risks.panels[1:2])
    return {
        "question": headline.get("question", results.path.name),
        "answer": answer,
        "context": headline["finding"].removeprefix(answer).strip(),
        "lead": lead,
        "points": _points(results, headline),
        "sections": [
            s for s in sections(results, headline, pictures, paper) if s.parts or s.details
        ],
        "configuration": "" if results.foreign else tomli_w.dumps(results.config),
    }


def _drawn(results: StoredStudy, headline: Headline) -> Iterable[drawing.Picture]:
    if "effects" in headline:
        return forest_plot(results.card(headline["model"]["run"]))
    return () if results.holds_nothing_out else figures.pictures(results)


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
        ("The fit" if "effects" in headline else "The saved model", [*saved]),
        ("Its guarantee", [*headline.get("guarantee", ()), *headline.get("privacy", ())]),
        ("Needs attention", [text[0].upper() + text[1:] for text in warnings]),
        ("What to do next", [*headline["advice"][:1], *filter(None, [headline.get("next")])]),
    ]


def _paper_tables(results: StoredStudy, run: int) -> dict[str, pd.DataFrame]:
    """Return the tables that get a file of their own; an empty one where it does not apply."""
    if results.foreign:
        return dict.fromkeys(("coefficients", "importance", "classes", "sites"), pd.DataFrame())
    model = results.stored_model(run)
    return {
        "coefficients": coefficients(*model),
        "importance": importance(*model),
        "classes": by_class(results),
        "sites": results.sites,
    }
