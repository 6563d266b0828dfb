"""What the reading commands make of a stored folder, as figures that can be compared."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.support import command

FIGURES = ["empirical_risk", "population_risk", "generalization_error"]


def readings(name, table):
    """Return each command's figures, or its exit status if it refuses."""

    def answer(*words, pick):
        outcome = command(*words, "--json")
        return outcome.code or pick(outcome.json)

    def means(records):
        return [record.get(figure) for record in records for figure in FIGURES]

    def scores(records):
        rows = pd.DataFrame(records)
        return rows.get("score", rows["prediction"]).to_numpy(float)[::7].round(6).tolist()

    def advice(found):
        return [np.prod(list(one["choice"].values())).item() for one in found["rounds"]]

    def settings(summary):
        return means((summary.get("headline") or {}).get("settings", ()))

    return {
        "show": answer("show", name, pick=settings),
        "report": answer("report", name, pick=lambda found: [Path(found["report"]).is_file()]),
        "compare": answer("compare", name, name, pick=means),
        "advise": answer("advise", name, pick=advice),
        "predict": answer("predict", name, table, pick=scores),
        "evaluate": answer(
            "evaluate", name, table, pick=lambda found: [found[k] for k in ("rows", "risk", "high")]
        ),
    }
