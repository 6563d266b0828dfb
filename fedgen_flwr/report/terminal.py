"""Results and progress in a terminal."""

import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from clients.protocol.errors import Note
from fedgen_flwr.analysis.statistics import label
from fedgen_flwr.report import blocks, paper
from fedgen_flwr.report.amounts import Amounts
from fedgen_flwr.report.console import Block, echo, print_blocks, say, table
from fedgen_flwr.report.effects import effects_block
from fedgen_flwr.report.new_site import new_site_block, sites_left_out_block
from fedgen_flwr.report.watcher import Watcher
from fedgen_flwr.results.summary import Headline, Summary, duration

_MOST_ROWS = 40
_ROWS = {
    "empirical_risk": "training rows",
    "population_risk": "new rows",
    "unseen_risk": "new clients' rows",
}


def print_summary(
    console: Console,
    folder: Path,
    summary: Summary,
    *,
    certificates: bool = False,
    with_model: bool = False,
) -> None:
    """Print the closing tables of a study, finished or not."""
    # A comparison of algorithms is not made for its model, which the report describes.
    with_model = with_model or not {"strategy", "local"} & set(summary.get("swept", ()))
    if headline := summary.get("headline"):
        print_blocks(*(one.cut(_MOST_ROWS, "the report") for one in _tables(headline, summary)))
        if certificates:
            print_blocks(blocks.certificates_block(headline, with_vacuous=True))
        _print_answer(console, headline, with_model=with_model)
    if (status := summary["status"]) != "finished":
        counts = f"{summary['runs_finished']} of {summary['runs_planned']} runs are stored"
        share = f", about {summary['progress']:.0%} done" if "progress" in summary else ""
        progress = f"{share}; {counts}" if summary["runs_planned"] else ""
        say(console, f"Status: {status}{progress}.")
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
    if headline and status == "finished" and "next" in headline and with_model:
        say(console, f"Next: {headline['next']}")


def _tables(headline: Headline, summary: Summary) -> list[Block]:
    swept, amounts = summary["swept"], Amounts(headline["risk_kind"])
    fit, legend = headline.get("coefficients", ()), headline.get("coefficients_legend", "")
    methods = paper.methods_block(headline.get("methods", ()), swept, amounts)
    errors = blocks.settings_block(headline, swept, amounts)
    if methods and not blocks.are_uneven(headline["settings"]):  # one table then says it all
        lines = [*filter(None, blocks.on_trials(headline)), *methods.lines]
        errors, methods = Block(), replace(methods, lines=lines)
    return [
        errors,
        methods,
        blocks.measures_block(headline["settings"], summary, amounts),
        paper.picks_block(headline.get("picked", ())),
        blocks.clients_block(headline, summary, amounts) or sites_left_out_block(headline, amounts),
        new_site_block(headline, amounts),
        effects_block(headline.get("effects", ())),
        paper.weights_block(fit, legend),
        Block("Advice", headline["advice"][:_MOST_ROWS]),
    ]


def _print_answer(console: Console, headline: Headline, *, with_model: bool) -> None:
    """The answer comes last, where a terminal's reader is."""
    console.print()
    if "question" in headline:
        say(console, f"{headline['question']}.")
    say(console, headline["finding"], "bold")
    if on_a_site := headline.get("new_site_finding"):
        say(console, " ".join(on_a_site))
    on_the_model = [headline.get("description"), *headline.get("guarantee", ())]
    if (setting := headline["model"]["setting"]) and on_the_model[0]:
        on_the_model[0] += f" It has {label(setting)}."
    if not with_model:
        on_the_model = []
    for sentence in filter(None, (*on_the_model, *headline.get("privacy", ()))):
        say(console, sentence)
    for warning in headline.get("warnings", ()):
        say(console, warning, "yellow")
    console.print()


def print_forecast(forecast: dict[str, Any]) -> None:
    """Print what a dry run found."""
    echo(*forecast["notes"])
    count = forecast["extra_runs"]
    extra = f" and {count:,} more for comparison" if count else ""
    runs = "1 run" if forecast["runs"] == 1 else f"{forecast['runs']:,} runs"
    lines = [
        f"The study has {runs}{extra}, in {forecast['exchanges']:,} exchanges "
        "of messages. The megabytes are one run's traffic.",
        f"Training and scoring would take about {duration(forecast['training_seconds'])} on one "
        "node, going by a timed sample. Starting, reading the rows and the report come on top.",
        f"It would need about {forecast['stack_gigabytes']:.2g} GB for models and up to "
        f"{forecast['cache_gigabytes']:.2g} GB for features, beside the program and the data.",
    ]
    rows = [blocks.key_cells(setting, setting) for setting in forecast["settings"]]
    print_blocks(table("Settings", rows, *lines))


class TerminalWatcher(Watcher):
    """Shows notes, a progress bar with the time left, and now and then a round of a long run."""

    seconds_between_rounds: float = 10

    def __init__(self, console: Console) -> None:
        self._console = console
        columns = (BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "left")
        self._bar = Progress(*columns, console=console, transient=True, speed_estimate_period=3600)
        self._task = self._bar.add_task("", total=1)
        self._tenths, self._last_round = 0, time.monotonic()

    def note(self, note: Note) -> None:
        say(self._console, str(note), "yellow" if note.level == "warning" else "")

    def round(self, figures: dict[str, float], risk_kind: str) -> None:
        if time.monotonic() - self._last_round < self.seconds_between_rounds:
            return
        self._tenths, self._last_round = 10, time.monotonic()  # the rounds show the progress
        amounts = Amounts(risk_kind)
        shown = (f"{amounts.plain(figures[f])} on {_ROWS[f]}" for f in _ROWS if f in figures)
        say(self._console, f"round {figures['round']:>3}: {amounts.noun} {', '.join(shown)}")

    def progress(self, share: float) -> None:
        self._bar.update(self._task, completed=share)
        if self._console.is_terminal or self._console.is_jupyter:
            self._bar.start()
            return
        tenths, left = int(10 * share), self._bar.tasks[0].time_remaining or 0
        if tenths > self._tenths and left > 5:
            self._tenths = tenths
            say(self._console, f"{share:.0%} done, about {left:.0f} s left")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
