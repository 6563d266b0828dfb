"""The built-in statistics, one to a file. `study/measurements.py` says which a run measures."""

from functools import cache
from typing import Literal

from clients.protocol.model import Task, Training
from clients.protocol.run import Measurement, Partition, Plugin, RowSet, Run
from clients.protocol.statistic import Statistic


@cache  # a message carries a shared object only once
def measuring(
    statistic: type[Statistic],
    *rows: RowSet,
    by_client: tuple[RowSet, ...] = (),
    model: Literal["none", "global", "personal"] = "global",
    last_only: bool = False,
    **fields: bool | int | float | str,
) -> Measurement:
    """Return the measurement of a built-in statistic, which is named like its file.

    The name has a space, which no class's has, so a user's metric cannot share it.
    """
    module = statistic.__module__
    plugin = Plugin("statistic", f"{module}:{statistic.__name__}", tuple(fields.items()))
    name = str(fields.get("name", module.rpartition(".")[2].replace("_", " ")))
    return Measurement(name, plugin, rows, by_client, model, last_only)


def without_model(deal: Partition, trial: int = 0) -> Run:
    """Return a run that only names the rows to measure."""
    return Run(Task((), 0), Training(model=""), deal, trial)
