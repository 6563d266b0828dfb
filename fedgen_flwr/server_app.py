"""The ServerApp that `flwr run` starts."""

import sys

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from clients.protocol.errors import InputError, RunError
from fedgen_flwr.config.catalogue import DOCUMENTED
from fedgen_flwr.config.sweeps import Keys
from fedgen_flwr.flower.connection import shorten_back_off
from fedgen_flwr.flower.server import LogWatcher, study_app
from fedgen_flwr.report.console import make_console, say
from fedgen_flwr.study.recorder import record_refusal

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the study that `flwr run` configures."""
    # Flower passes every key, so those that differ from their defaults are the ones given.
    defaults = {name: repr(key.default) for name, key in DOCUMENTED.items()}
    raw = {k: v for k, v in context.run_config.items() if repr(v) != defaults.get(k)}
    watcher = LogWatcher()
    shorten_back_off()
    try:
        study_app(Keys.parse(raw), watcher, keep_refusal=True)(grid, context)
    except (InputError, RunError) as error:
        if isinstance(error, InputError) and watcher.folder is None:
            record_refusal(raw, error)
        say(make_console(), f"Error: {error}")
        # Only an exception makes `flwr ls` show a failure. Flower logs it, but needs no stack.
        sys.tracebacklimit = 0
        raise RunError("The study stopped; the reason is printed above.") from None
