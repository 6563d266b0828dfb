"""What a bound is about. `report/claims.py` puts it into words."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

import pandas as pd


@dataclass(frozen=True)
class About:
    """The quantity that a bound limits, and the conditions under which it does.

    Attributes:
        quantity: A risk: of the model, of a noisy copy of it, or averaged over the update noise.
            Or else the expected generalization error, or a new client's mean or quantile.
        rows: Whether the new rows are like the clients' own, or like one split's where they differ.
        tolerance: If set, the risk is a regression's share of errors above it.
        class_mix: The rows whose labels it takes as given, where a split by class fixed them.
        larger_than: If set, it covers only clients with more rows.
        drawn_only: It leaves out clients that were never drawn.
        distinct: Copies of a row count once.
        group_column: If set, it is about new groups, each of which counts the same.
        groups_may_overlap: It needs each group to be at one client, and some names are at two.
        assumes: What FedGen cannot check of a model that it did not train.
        proviso: A further condition, in words.
    """

    quantity: Literal["risk", "noisy", "over noise", "expected gap", "mean", "quantile"] = "risk"
    rows: Literal["own", "test split", "training split"] = "own"
    tolerance: float = 0.0
    class_mix: Literal["", "held-out", "training"] = ""
    larger_than: int = 0
    drawn_only: bool = False
    distinct: bool = False
    group_column: str = ""
    groups_may_overlap: bool = False
    assumes: Literal["", "new rows", "random nodes", "random new clients"] = ""
    proviso: str = ""

    @property
    def guess_column(self) -> str:
        """The figure with a constant guess's risk on the same rows; '' if there is none."""
        if self.tolerance:
            return ""
        return "new_client_guess_risk" if self.quantity in ("mean", "quantile") else "guess_risk"

    def columns(self) -> dict[str, Any]:
        """Return the fields as a part of a row of certificates.csv."""
        return {f"about_{name}": value for name, value in vars(self).items()}

    @classmethod
    def in_row(cls, row: Mapping[str, Any]) -> "About":
        """Read the fields from a row of certificates.csv."""
        values = {field.name: row.get(f"about_{field.name}") for field in fields(cls)}
        return cls(**{name: value for name, value in values.items() if pd.notna(value)})  # type: ignore[arg-type]
