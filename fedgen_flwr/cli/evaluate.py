"""The command that scores a model on a new site's rows."""

import math
import time
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

import fedgen_flwr
from clients.protocol.errors import InputError
from fedgen_flwr.cli.models import AcceptEdits, File, Model, opened, require_new
from fedgen_flwr.cli.options import Json, OutputDir, Pairs, emit
from fedgen_flwr.cli.studies import print_results
from fedgen_flwr.report.console import echo, make_console, print_blocks

_RECALIBRATED = (
    "Wrote {}, whose intercept is {:.3g} {}. That changes its predictions, and the figures here "
    "are from before. The copy has no certificate and no ε, and only further rows can show how "
    "good it is."
)


def evaluate(
    results: Model,
    file: File,
    pairs: Pairs = None,
    width: Annotated[
        float | None,
        typer.Option(
            help="Ask how many rows an interval this wide needs; by default half this one."
        ),
    ] = None,
    recalibrate: Annotated[
        Path | None,
        typer.Option(help="A new file for a copy of the model, with its intercept refitted here."),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(help="A new file for the report, in place of one in the output folder."),
    ] = None,
    accept_edits: AcceptEdits = False,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Score the study's model on a new site's rows, with intervals and a report.

    Plain weights that were trained elsewhere are scored by client. They need model=module:factory
    and the keys that read the data: fedgen evaluate weights.pt rows.csv model=net:Net
    client-column=site
    """
    if pairs and (recalibrate or report):
        raise InputError("--recalibrate and --report are for a model that FedGen saved.")
    if pairs:
        _evaluate_weights(Path(results), file, pairs, output_dir, as_json)
        return
    from fedgen_flwr.model import evaluating
    from fedgen_flwr.model.scored_rows import score_file
    from fedgen_flwr.report.evaluation import metrics_block, sentences

    if width is not None and not 1e-5 <= width < math.inf:
        raise InputError(f"A width of {width} is not allowed. Give a number from 0.00001.")
    for path in filter(None, (recalibrate, report)):
        require_new(path)
    if recalibrate and (recalibrate.suffix != ".safetensors" or recalibrate == report):
        raise InputError(
            f"--recalibrate {recalibrate}: give the copy a name of its own that ends in "
            ".safetensors. `fedgen export` can then convert it."
        )
    model = opened(results, output_dir, accept_edits)
    scored = score_file(model, file)
    found, written = evaluating.evaluate(model, scored, width), []
    if recalibrate:
        from fedgen_flwr.model.recalibrating import recalibrated

        if found["metrics"].get("auc_high", 1) < 0.5:
            raise InputError(
                f"The model ranks the rows of {file.name} worse than chance, which no intercept "
                "mends. Check how the labels and the columns are coded."
            )
        copy, shift = recalibrated(model, scored)
        copy.save(recalibrate)
        found["intercept_shift"] = shift
        written = [
            _RECALIBRATED.format(recalibrate, abs(shift), "higher" if shift > 0 else "lower")
        ]
    if as_json:
        emit(found)
    else:
        echo(*found["notes"], *sentences(found))
        print_blocks(metrics_block(found))
        echo("", *written)
    if report or not as_json:
        from fedgen_flwr.report.page import write_evaluation

        report = report or _new_report(file, output_dir)
        title = f"The model {Path(results).name} on {file.name}"
        found["notes"] += written
        write_evaluation(report, title, found, evaluating.curve_points(model, scored.rows))
        if not as_json:
            echo(f"Report: {report}")


def _new_report(file: Path, output_dir: str) -> Path:
    from fedgen_flwr.config.sweeps import output_directory

    folder = output_directory(output_dir) / "evaluations"
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{file.stem[:100]}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (folder / f"{stem}-{number}.html" for number in count(1))
    return next(path for path in paths if not path.exists())


def _evaluate_weights(
    weights: Path, file: Path, pairs: list[str], output_dir: str, as_json: bool
) -> None:
    from fedgen_flwr.config.recipes import split_pairs
    from fedgen_flwr.config.sweeps import Keys
    from fedgen_flwr.flower.measured.weights import evaluate_weights
    from fedgen_flwr.model.saved import has_card
    from fedgen_flwr.report.terminal import TerminalWatcher

    if not weights.is_file() or has_card(weights):
        raise InputError(
            f"Keys are for a file of plain weights, which {weights} is not. Check the path; a "
            "model that FedGen saved needs no keys."
        )
    keys = Keys.parse({"output-dir": output_dir}).updated(split_pairs(pairs))
    watcher = TerminalWatcher(make_console(stderr=True))
    evaluate_weights(weights, file, keys, watcher)
    print_results(fedgen_flwr.Results(*watcher.outcome), as_json)
