"""What a certificate is computed from. Kept with it, so that it can be redone at another delta."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from clients.protocol.arrays import Array
from fedgen_flwr.bounds.risk import binomial_limit, invert_kl


@dataclass(frozen=True)
class Evidence:
    """The inputs of one of three kinds of bound, or a value that does not depend on delta.

    kl: kl_inverse(empirical, (complexity + ln(1/delta)) / samples) / divisor.
    root: empirical + sqrt((complexity + ln(1/delta)) / samples).
    binomial: the exact limit for empirical * samples errors, at delta / exp(complexity), / divisor.
    fixed: `empirical` itself.

    `mu` is the length of a linear certificate's posterior mean, which defines its classifier.
    """

    method: Literal["kl", "root", "binomial", "fixed"]
    empirical: float
    samples: float = 1
    complexity: float = 0
    divisor: float = 1
    mu: float = np.nan


def effective_samples(rows: Array, weights: Array) -> int:
    """Return floor(min rows_k / p_k): what a weighted mean over clients is worth in rows."""
    return int((rows * weights.sum() / weights).min() + 1e-9)


def values(evidence: pd.DataFrame, delta: float) -> Array:
    """Return the bound for each row of a table with the columns of `Evidence`."""
    method = evidence["method"]
    columns = ["empirical", "samples", "complexity", "divisor"]
    empirical, samples, complexity, divisor = evidence[columns].to_numpy(float).T
    budget = np.maximum(complexity - np.log(delta), 0) / samples
    shared_delta = np.exp(np.log(delta) - complexity.clip(0, 500))  # which is never 0
    bounds = {
        "kl": invert_kl(empirical, budget) / divisor,
        "root": empirical + np.sqrt(budget),
        "binomial": binomial_limit(np.round(empirical * samples), samples, shared_delta) / divisor,
    }
    chosen = np.select([method == name for name in bounds], list(bounds.values()), empirical)
    return np.minimum(chosen, 1)
