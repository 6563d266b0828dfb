"""The command `fedgen`. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from clients.learners.allocator import claim_process
from clients.protocol import __version__
from clients.protocol.errors import InputError, RunError
from fedgen_flwr.cli import catalogue, deploy, evaluate, models, reading, studies
from fedgen_flwr.cli.options import Command, emit
from fedgen_flwr.report.console import escape_unprintable, printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": studies.run,
    "resume": studies.resume,
    "list": reading.list_studies,
    "show": reading.show,
    "compare": reading.compare,
    "report": reading.report,
    "advise": reading.advise,
    "predict": models.predict,
    "evaluate": evaluate.evaluate,
    "export": models.export,
    "example": models.example,
    "dictionary": models.dictionary,
    "keys": catalogue.keys,
    "recipes": catalogue.recipes,
    "bound": catalogue.bound,
    "bench": catalogue.bench,
}
for name, command in _COMMANDS.items():
    # These two answer an unknown option themselves, since it is most likely a key.
    settings = {"ignore_unknown_options": name in ("run", "resume")}
    app.command(name, cls=Command, context_settings=settings)(command)
app.add_typer(deploy.app, name="deploy")


@app.callback(invoke_without_command=True)
def root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Measure and certify how well federated models generalize.

    Try: fedgen run R=1,5,10 trials=20

    Where a command takes RESULTS, give a study's folder or its name; by default the latest.
    """
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    """Exit 2 on bad input, 1 when a study fails, and 130 when it is interrupted."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    # The imports make half a million objects and no garbage, so the first collection waits for
    # them. A study makes many more, but few cycles.
    gc.set_threshold(1_000_000)
    gc.callbacks.append(lambda *_: gc.set_threshold(100_000))
    atexit.register(gc.freeze)  # or Python would go through them all once more as it exits
    claim_process()
    escape_unprintable()
    try:
        app()
    except (InputError, RunError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        if "--json" in sys.argv:
            emit({"status": "failed", "error": str(error)})
        sys.exit(2 if isinstance(error, InputError) else 1)
