"""Results and progress in a terminal. Users' text is never read as markup or as control codes."""

import shlex
import sys
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from clients.protocol.errors import Note
from fedgen_flwr.report import blocks, comparisons, saved_model
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.blocks import Block
from fedgen_flwr.report.effects import effects_block
from fedgen_flwr.report.text import escape_unprintable, printable
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results.summary import Headline, Summary, duration

_MOST_ROWS = 40
_UNWRAPPED_WIDTH = 200
_ROWS = {
    "empirical_risk": "training rows",
    "population_risk": "new rows",
    "unseen_risk": "new clients' rows",
}


def make_console(*, stderr: bool = False) -> Console:
    """Return a console that does not wrap tables when its output is a file or a log."""
    escape_unprintable(sys.stdout)
    console = Console(stderr=stderr, highlight=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = _UNWRAPPED_WIDTH
    return console


def plain(text: str, style: str = "") -> Text:
    """Return text that Rich will not interpret."""
    return Text(printable(text), style)


def say(console: Console, text: str, style: str = "") -> None:
    """Print a line, leaving any wrapping to the terminal so that paths stay whole."""
    console.print(plain(text, style), soft_wrap=True)


def print_block(console: Console, block: Block, most_rows: int = _MOST_ROWS) -> None:
    """Print a block, unless it is empty."""
    if not (block.rows or block.lines):
        return
    console.print()
    say(console, block.title, "bold")
    if block.rows:
        table = Table(
            box=box.SIMPLE_HEAD,
            show_edge=False,
            pad_edge=False,
            padding=(0, 1),
            collapse_padding=True,
        )
        for heading in block.header:
            table.add_column(plain(heading), overflow="fold")
        for row in block.rows[:most_rows]:
            table.add_row(*map(plain, row))
        console.print(table)
        if len(block.rows) > most_rows:
            say(console, f"… and {len(block.rows) - most_rows} more rows, in the report.")
    for line in block.lines:
        say(console, line)


def print_summary(
    console: Console, folder: Path, summary: Summary, *, certificates: bool = False
) -> None:
    """Print the closing tables of a study, finished or not."""
    if headline := summary.get("headline"):
        _print_tables(console, headline, summary, certificates=certificates)
        console.print()
        _print_answer(console, headline)
        console.print()
    if (status := summary["status"]) != "finished":
        counts = f"{summary['runs_finished']} of {summary['runs_planned']} runs are stored"
        share = f", about {summary['progress']:.0%} done" if "progress" in summary else ""
        say(
            console,
            f"Status: {status}{share}; {counts}."
            if summary["runs_planned"]
            else f"Status: {status}.",
        )
        if summary["error"]:
            say(console, f"Error: {summary['error']}", "red")
        if status != "running" and summary["runs_planned"] and "foreign" not in summary:
            resume = f"fedgen resume {shlex.quote(str(folder))}"
            if "data" not in summary.get("fingerprint", ["data"]):  # real sites have one each
                resume = f"fedgen resume {shlex.quote(folder.name)} --engine CONNECTION"
            say(console, f"Go on with: {resume}")
    say(console, f"Results: {folder}")
    if (report := folder / "report.html").exists():
        say(console, f"Report: {report}")
    if headline and status == "finished" and "next" in headline:
        say(console, f"Next: {headline['next']}")


def _print_tables(
    console: Console, headline: Headline, summary: Summary, *, certificates: bool
) -> None:
    swept, amounts = summary["swept"], blocks.amounts_of(headline)
    fit, legend = headline.get("coefficients", ()), headline.get("coefficients_legend", "")
    for block in (
        blocks.settings_block(headline, swept),
        blocks.measures_block(headline, swept),
        comparisons.methods_block(headline.get("methods", ()), swept, amounts),
        comparisons.picks_block(headline.get("picked", ())),
        blocks.clients_block(headline, summary["classes"]),
        effects_block(headline.get("effects", ())),
        saved_model.weights_block(fit, legend),
        Block("Advice", lines=headline["advice"][:_MOST_ROWS]),
        blocks.model_block(headline),
    ):
        print_block(console, block)
    if certificates:
        print_block(console, blocks.certificates_block(headline, with_vacuous=True))
    elif len(headline["certificates"]) + len(headline["withheld"]) > 1:
        console.print()
        say(console, "`fedgen show --certificates` lists the other bounds, and those withheld.")


def _print_answer(console: Console, headline: Headline) -> None:
    """The answer comes last, where a terminal's reader is."""
    if "question" in headline:
        say(console, f"{headline['question']}.")
    say(console, headline["finding"], "bold")
    sentences = (headline.get("description"), *headline.get("guarantee", ()))
    for sentence in filter(None, (*sentences, *headline.get("privacy", ()))):
        say(console, sentence)
    for warning in headline.get("warnings", ()):
        say(console, warning, "yellow")


def print_forecast(console: Console, forecast: dict[str, Any]) -> None:
    """Print what a dry run found."""
    for note in forecast["notes"]:
        say(console, note)
    settings = forecast["settings"]
    count = forecast["extra_runs"]
    extra = f" and {count:,} more for comparison" if count else ""
    lines = [
        f"The study has {forecast['runs']:,} runs{extra}, in {forecast['exchanges']:,} exchanges "
        "of messages. The megabytes are one run's traffic.",
        f"Training and scoring would take about {duration(forecast['training_seconds'])} on one "
        "node, going by a timed sample. Starting, reading the rows and the report come on top.",
        f"It would need about {forecast['stack_gigabytes']:.2g} GB for models and up to "
        f"{forecast['cache_gigabytes']:.2g} GB for features, beside the program and the data.",
    ]
    print_block(console, blocks.records_block("Settings", settings, lines, list(settings[0])))


class TerminalWatcher(Watcher):
    """Shows notes and rounds, and a progress bar with the time left."""

    def __init__(self, console: Console) -> None:
        self._console = console
        columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left")
        self._bar = Progress(*columns, console=console, transient=True, speed_estimate_period=3600)
        self._task = self._bar.add_task("", total=1)
        self._tenths = 0

    def note(self, note: Note) -> None:
        say(self._console, str(note), "yellow" if note.level == "warning" else "")

    def round(self, figures: dict[str, float], risk_kind: str) -> None:
        self._tenths = 10  # the rounds show the progress
        amounts = Amounts(risk_kind)
        shown = (f"{amounts.plain(figures[f])} on {_ROWS[f]}" for f in _ROWS if f in figures)
        say(self._console, f"round {figures['round']:>3}: {amounts.noun} {', '.join(shown)}")

    def progress(self, share: float) -> None:
        self._bar.update(self._task, completed=share)
        if self._console.is_terminal or self._console.is_jupyter:
            self._bar.start()
        elif (tenths := int(10 * share)) > self._tenths and (
            left := self._bar.tasks[0].time_remaining or 0
        ) > 5:
            self._tenths = tenths
            say(self._console, f"{share:.0%} done, about {left:.0f} s left")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
