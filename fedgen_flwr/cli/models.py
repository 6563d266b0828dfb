"""Commands that apply a study's model to new rows."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from clients.protocol.errors import InputError, RunError
from fedgen_flwr.cli.options import Json, OutputDir, Pairs, emit
from fedgen_flwr.report.console import echo, printable

if TYPE_CHECKING:
    from fedgen_flwr.model.saved import SavedModel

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


def opened(results: str, output_dir: str, accept_edits: bool) -> "SavedModel":
    """Open the model that a command names."""
    from fedgen_flwr.model.saved import open_model
    from fedgen_flwr.results.fingerprints import require_same_code

    model = open_model(results, output_dir)
    if not accept_edits:
        require_same_code(model.card.code, "--accept-edits")
    return model


def require_new(path: Path) -> None:
    """Refuse a file that a command cannot write without loss."""
    if path.exists():
        raise InputError(f"{path} exists, and is not overwritten. Choose another name.")
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}. Make it first.")


def export(
    results: Model,
    file: Annotated[Path, typer.Argument(help="A new .onnx, .safetensors or .pt file.")],
    accept_edits: AcceptEdits = False,
    output_dir: OutputDir = "",
) -> None:
    """Write the study's model as ONNX with its preprocessing, or a network's state_dict."""
    from fedgen_flwr.results.files import write_atomically

    require_new(file)
    model = opened(results, output_dir, accept_edits)
    as_weights = file.suffix.lower() in (".pt", ".pth", ".safetensors")
    try:
        if as_weights:
            from fedgen_flwr.model.export.state_dict import to_state_dict

            content, use = to_state_dict(model, file.suffix.lower())
        else:
            from fedgen_flwr.model.export.model import to_onnx

            exported = to_onnx(model)
            content, use = exported.SerializeToString(), exported.doc_string
    except ModuleNotFoundError as error:
        raise InputError(
            f"Exporting needs {error.name}. In FedGen's folder, run: pip install "
            f"'.[{'torch' if as_weights else 'onnx'}]'"
        ) from None
    write_atomically(file, content)
    echo(f"Wrote {file}. {use}")


def example(folder: Annotated[Path, typer.Argument(help="Where to write them.")] = Path()) -> None:
    """Write the tutorial's made-up patients: patients.csv, new-site.csv and dictionary.toml."""
    from fedgen_flwr.deploy.example_tables import DICTIONARY, example_tables
    from fedgen_flwr.results.files import to_csv, write_atomically

    tables, declared = example_tables(), folder / "dictionary.toml"
    for name in (*tables, declared.name):
        require_new(folder / name)
    for name, rows in tables.items():
        write_atomically(folder / name, to_csv(rows).encode())
        echo(f"Wrote {folder / name}, with {len(rows)} synthetic patients. None of them is real.")
    write_atomically(declared, DICTIONARY.encode())
    echo(f"Wrote {declared}, which declares their columns.")


def dictionary(
    table: Annotated[str, typer.Argument(help="A table, as the key dataset takes it.")],
    pairs: Pairs = None,
) -> None:
    """Print a draft of a table's data dictionary: fedgen dictionary TABLE > dictionary.toml

    The keys say how to read the table, such as label-column, client-column and missing.
    """
    from fedgen_flwr.config.recipes import split_pairs
    from fedgen_flwr.config.specs import data_spec
    from fedgen_flwr.config.sweeps import Keys
    from fedgen_flwr.study.draft import draft

    keys = Keys.parse(split_pairs(pairs or ()) | {"dataset": table})
    print(draft(data_spec(keys.settings())), end="")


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

    The column `row` is the line in a text file or workbook, and otherwise counts from 1. The
    file's columns that are no inputs, such as an identifier, follow the predictions.
    """
    from fedgen_flwr.model.predicting import predict_file
    from fedgen_flwr.results.files import to_csv, write_atomically

    if output:
        require_new(output)
    table, notes = predict_file(opened(results, output_dir, accept_edits), file)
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
