"""The report: one self-contained page, and its figures as files."""

import base64
import io
import math
import shlex
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
import tomli_w

from fedgen_flwr.analysis.by_class import by_class
from fedgen_flwr.analysis.statistics import PERCENTILES, label
from fedgen_flwr.analysis.stored_study import StoredStudy
from fedgen_flwr.model.coefficients import coefficients
from fedgen_flwr.model.importance import importance
from fedgen_flwr.report import blocks, comparisons, drawing, figures, saved_model, template
from fedgen_flwr.report.blocks import Block
from fedgen_flwr.report.forest_plot import forest_plot
from fedgen_flwr.results.files import to_csv, write_atomically
from fedgen_flwr.results.summary import Headline

_MOST_ROWS = 2000
_templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)


def write_report(results: StoredStudy, headline: Headline, target: float | None) -> Path:
    """Write report.html, figures/ and the table of methods into the results folder."""
    summary = results.summary
    methods = pd.DataFrame() if results.holds_nothing_out else results.methods(target)
    headline = headline | {"methods": methods.to_dict("records")}
    for name, table in _paper_tables(results, headline["model"]["run"]).items():
        if len(table):
            write_atomically(results.path / f"{name}.csv", to_csv(table).encode())
    if len(methods) > 1:
        block = comparisons.methods_block(headline["methods"], summary["swept"])
        write_atomically(results.path / "methods.csv", to_csv(methods).encode())
        write_atomically(results.path / "methods.tex", comparisons.to_latex(block).encode())
    elif target is not None:
        headline["rounds_to"] = results.rounds_to(target).to_dict("records")
    page = _templates.from_string(template.PAGE).render(
        **_content(results, headline, results.path / "figures"),
        name=results.path.name,
        repeat=None if results.foreign else _how_to_repeat(results),
    )
    write_atomically(path := results.path / "report.html", page.encode())
    return path


def _how_to_repeat(results: StoredStudy) -> dict[str, str]:
    summary = results.summary
    versions = ", ".join(f"{name} {version}" for name, version in summary["versions"].items())
    trainer = f" (trainer: {summary['trainer']})" if summary.get("trainer") else ""
    return {
        "command": f"fedgen run {shlex.quote(str(results.path / 'config.toml'))}",
        "configuration": tomli_w.dumps(results.config),
        "provenance": (
            f"The study took {summary['seconds']:.1f} s on {summary['device']}{trainer}, with "
            f"{versions}. Fingerprint of the data: {label(summary['fingerprint'])}."
        ),
    }


def notebook_html(results: StoredStudy, headline: Headline) -> str:
    """Return the report's figures and tables, without writing a file."""
    return _templates.from_string(template.BODY).render(**_content(results, headline, None))


def _content(results: StoredStudy, headline: Headline, folder: Path | None) -> dict[str, Any]:
    summary = results.summary
    notes = [note for note in summary["notes"] if note not in summary["warnings"]]
    warnings = [*headline.get("warnings", ()), *summary["warnings"]]
    if results.status != "finished":
        warnings.append(
            f"This study is {results.status}: {len(results.runs)} of {summary['runs_planned']} "
            "runs are in."
        )
    paper = _paper_tables(results, run := headline["model"]["run"])
    legend = (
        saved_model.coefficients_legend(results.card(run)) if len(paper["coefficients"]) else ""
    )
    has_risks = not results.holds_nothing_out
    tables = [
        Block("Advice", lines=headline["advice"]),
        blocks.settings_block(headline, summary["swept"]),
        blocks.measures_block(headline, summary["swept"]),
        comparisons.methods_block(headline.get("methods", ()), summary["swept"]),
        comparisons.picks_block(headline.get("picked", ())),
        blocks.records_block("Rounds to the target", headline.get("rounds_to", ())),
        blocks.differences_block(
            [d for d in headline["differences"] if d["figure"] in results.sweep.main_figures]
        ),
        blocks.clients_block(headline, summary["classes"]),
        blocks.measures_by_client_block(headline.get("measures_by_client", ())),
        saved_model.classes_block(paper["classes"]),
        saved_model.coefficients_block(paper["coefficients"].to_dict("records"), legend),
        saved_model.importance_block(paper["importance"]),
        saved_model.sites_block(paper["sites"]),
        *((_percentiles(results), _slopes(results)) if has_risks else ()),
        blocks.model_block(headline),
        Block("The data", lines=notes),
    ]
    certificates = blocks.certificates_block(headline, with_vacuous=False)
    elsewhere = _withheld_elsewhere(results, headline["model"]["run"])
    return {
        "description": headline.get("description", ""),
        "guarantee": [*headline.get("guarantee", ()), *headline.get("privacy", ())],
        "certificates": replace(certificates, lines=[*certificates.lines, *elsewhere]),
        "finding": headline["finding"],
        "warnings": warnings,
        "images": _images(results, paper["coefficients"], folder),
        "blocks": [_shortened(block) for block in tables],
    }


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


def _images(results: StoredStudy, fit: pd.DataFrame, folder: Path | None) -> list[dict[str, Any]]:
    images = []
    with matplotlib.rc_context(drawing.STYLE):
        of_risks = () if results.holds_nothing_out else figures.pictures(results)
        for picture in chain(of_risks, forest_plot(fit)):
            files = {}
            for suffix in ("png", "pdf") if folder else ("png",):
                picture.figure.savefig(buffer := io.BytesIO(), format=suffix)
                picture.figure.set_layout_engine("none")  # the layout is settled, and slow to redo
                files[suffix] = buffer.getvalue()
                if folder:
                    write_atomically(folder / f"{picture.name}.{suffix}", files[suffix])
            data, width = (
                base64.b64encode(files["png"]).decode(),
                round(105 * picture.figure.get_figwidth()),
            )
            images.append({"data": data, "caption": picture.caption, "width": width})
    return images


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
