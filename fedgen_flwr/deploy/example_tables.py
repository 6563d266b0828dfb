"""Synthetic patients for the tutorial. The columns and effects are invented, and mean nothing."""

import numpy as np
import pandas as pd
from scipy import special

_SITES = {
    # rows, mean age, what the site adds to the log odds, and the share without a cholesterol
    "synthetic-east": (400, 52, -0.3, 0.02),
    "synthetic-north": (300, 58, 0.0, 0.05),
    "synthetic-south": (150, 63, 0.4, 0.3),
    "synthetic-west": (70, 55, 0.2, 0.1),
    "synthetic-new": (200, 60, 0.2, 0.1),
}
_PAIN = {"none": -0.8, "mild": 0.0, "severe": 1.5}
DICTIONARY = """\
# What the columns of the made-up patients hold. None of it comes from the rows.
public = true

[age]
usual = [40, 80]

[blood_pressure]
usual = [100, 160]

[cholesterol]
usual = [160, 320]
missing = [""]

[smoker]
categories = ["no", "yes"]

[pain]
categories = ["none", "mild", "severe"]

[disease]
categories = ["no", "yes"]
"""


def example_tables() -> dict[str, pd.DataFrame]:
    """Return four hospitals' table and a fifth one's, by the names of their files."""
    rng = np.random.default_rng(0)
    *four, fifth = (_site(rng, name) for name in _SITES)
    return {"patients.csv": pd.concat(four), "new-site.csv": fifth}


def _site(rng: np.random.Generator, name: str) -> pd.DataFrame:
    rows, mean_age, shift, unmeasured = _SITES[name]
    table = pd.DataFrame(
        {
            "site": name,
            "age": rng.normal(mean_age, 10, rows).round().astype(int),
            "blood_pressure": rng.normal(130, 17, rows).round().astype(int),
            "cholesterol": rng.normal(240, 45, rows).round(),
            "smoker": rng.choice(["no", "yes"], rows, p=[0.7, 0.3]),
            "pain": rng.choice(list(_PAIN), rows, p=[0.45, 0.3, 0.25]),
        }
    )
    log_odds = (
        0.09 * (table["age"] - 60)
        + 0.04 * (table["blood_pressure"] - 130)
        + 0.012 * (table["cholesterol"] - 240)
        + 1.1 * (table["smoker"] == "yes")
        + table["pain"].map(_PAIN)
    )
    table["disease"] = np.where(
        rng.random(rows) < special.expit(log_odds + shift - 0.4), "yes", "no"
    )
    table["cholesterol"] = table["cholesterol"].mask(rng.random(rows) < unmeasured).astype("Int64")
    return table
