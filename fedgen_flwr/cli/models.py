"""Commands that apply a study's model to new rows."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from clients.protocol.errors import InputError, RunError
from fedgen_flwr.cli.options import Json, OutputDir, emit
from fedgen_flwr.report.text import printable

if TYPE_CHECKING:
    from fedgen_flwr.results.models import SavedModel

Model: TypeAlias = Annotated[
    str, typer.Argument(metavar="RESULTS", help="A results folder, its name, or a model file.")
]
File: TypeAlias = Annotated[
    Path, typer.Argument(help="Rows in the form that the model was trained on.")
]
AcceptEdits: TypeAlias = Annotated[
    bool,
    typer.Option(
        "--accept-edits", help="Go on although the model's code was edited after training."
    ),
]


def _open(results: str, output_dir: str, accept_edits: bool) -> "SavedModel":
    from fedgen_flwr.results.fingerprints import require_same_code
    from fedgen_flwr.results.models import open_model

    model = open_model(results, output_dir)
    if not accept_edits:
        require_same_code(model.card.code, "--accept-edits")
    return model


def predict(
    results: Model,
    file: File,
    output: Annotated[
        Path | None, typer.Option(help="A new file for the CSV, in place of standard output.")
    ] = None,
    accept_edits: AcceptEdits = False,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Apply the study's model to a file's rows, and print CSV.

    The column `row` is the line in a text file or workbook, and otherwise counts from 1.
    """
    from fedgen_flwr.estimator import predict_file
    from fedgen_flwr.results.files import to_csv, write_atomically

    if output and output.exists():
        raise InputError(f"--output {output} exists, and is not overwritten. Choose another name.")
    if output and not output.parent.is_dir():
        raise InputError(f"--output {output}: there is no folder {output.parent}. Make it first.")
    table, notes = predict_file(_open(results, output_dir, accept_edits), file)
    for note in notes:
        print(printable(note), file=sys.stderr)
    if output:
        try:
            write_atomically(output, to_csv(table).encode())
        except OSError as error:
            raise RunError(
                f"{output} could not be written ({error.strerror}), and nothing of it was kept. "
                "Make room or choose another place, and run the command again."
            ) from None
    if as_json:
        emit(table.to_dict("records"))
    elif not output:
        if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
            sys.stdout.reconfigure(encoding="utf-8")  # a file or a pipe gets what --output writes
        print(printable(to_csv(table)), end="")


def evaluate(
    results: Model,
    file: File,
    width: Annotated[
        float | None,
        typer.Option(
            help="Ask how many rows an interval this wide needs; by default half this one."
        ),
    ] = None,
    accept_edits: AcceptEdits = False,
    output_dir: OutputDir = "",
    as_json: Json = False,
) -> None:
    """Score the study's model on a new site's rows, with an exact interval."""
    from fedgen_flwr.analysis.statistics import number
    from fedgen_flwr.estimator import evaluate_file

    found = evaluate_file(_open(results, output_dir, accept_edits), file, width)
    if as_json:
        emit(found)
        return
    for note in found["notes"]:
        print(printable(note))
    kind = "exact" if found["exact"] else "approximate"
    print(
        f"Risk on {found['rows']:,} rows: {number(found['risk'])} ({kind} 95% interval "
        f"{number(found['low'])} to {number(found['high'])}, if they are new to the model)."
    )
    if "commonest_class_risk" in found:
        print(f"Always guessing their commonest class: {number(found['commonest_class_risk'])}.")
    if "sensitivity" in found:
        print(
            f"Sensitivity {number(found['sensitivity'])}, specificity "
            f"{number(found['specificity'])}."
        )
    print(f"An interval {found['width']:.3g} wide needs about {found['rows_needed']:,} rows.")
