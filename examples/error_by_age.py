"""The error rate within each decade of age: a statistic that reads the inputs.

In this folder: fedgen run dataset=TABLE label-column=COLUMN metrics=error_by_age:ErrorByAge
"""

import numpy as np

from fedgen_flwr import Arrays, Reveals, Sample, Statistic

DECADES = ("under_50", "in_50s", "in_60s", "from_70")


class ErrorByAge(Statistic):
    """The share of wrong predictions among the rows of each decade."""

    reveals = Reveals.INPUTS
    limits = (0, 1)

    def sums(self, rows: Sample) -> Arrays:
        age = rows.column("age")
        is_known = ~np.isnan(age)
        decade = np.digitize(age[is_known], [50, 60, 70])
        return {
            "rows": np.bincount(decade, minlength=len(DECADES)),
            "errors": np.bincount(decade, rows.risk[is_known], minlength=len(DECADES)),
        }

    def result(self, means: Arrays, units: float) -> dict[str, float]:
        figures = {}
        for name, share, errors in zip(DECADES, means["rows"], means["errors"], strict=True):
            rows = share * units
            if rows >= 10:  # a rate over fewer people says little, and would be about them
                rate = errors / share
                figures[f"error_{name}"] = rate
                figures[f"error_{name}_se"] = np.sqrt((rate * (1 - rate) + 1 / rows) / rows)
        return figures
