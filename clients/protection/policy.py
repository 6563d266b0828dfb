"""A site's policy: one small file that its owner edits, and that no request can loosen."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, field_validator

from clients.data.read.decoding import read_toml
from clients.protocol.accounting import USUAL_DELTA, mu_for
from clients.protocol.data import DataSpec
from clients.protocol.errors import InputError
from clients.protocol.ranges import Epsilon

FEWEST_PARTIES = 2
TWO_SITES = (
    "With only two sites, each can subtract its own sums from a total, and so work out the other's "
    "from the models and results that it sees. The server cannot."
)
DIFFERENCE = "Two studies that differ only by this site give its own sums away."
UNLESS_REVEALING = (
    "Or each site's owner can accept that, with revealing-models = true in the policy."
)
NO_POLICY = (
    "A site answers nothing without a policy. Its owner can write one with `fedgen deploy policy "
    "--folder FOLDER --sites SITE,SITE,... --columns COLUMN,COLUMN,...`."
)

_Count = Annotated[int, Field(ge=1, strict=True)]
_ENTRIES = {
    "columns": 'a list such as ["age", "disease"], or "all"',
    "group-column": 'the name of the column that tells patients apart, or ""',
    "independent-rows": "true or false",
    "plug-ins": 'a list such as ["module:factory"], or []',
    "min-rows": "a whole number from 1",
    "min-count": "a whole number from 1",
    "revealing-models": "true or false",
    "several-splits": "true or false",
    "secure-sums": f"a list of {FEWEST_PARTIES} or more different sites, or []",
    "epsilon": "a number from 0.01 to 1000, or inf",
    "fingerprints": 'a table such as { south = "1a2b 3c4d ..." }',
}


class Policy(BaseModel):
    """docs/protection.md explains each entry. Only those whose absence is safe have a default."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=lambda name: name.replace("_", "-")
    )

    columns: tuple[str, ...] | Literal["all"]
    group_column: str
    plug_ins: tuple[str, ...]
    min_rows: _Count
    min_count: _Count
    secure_sums: tuple[()] | Annotated[tuple[str, ...], Field(min_length=FEWEST_PARTIES)]
    epsilon: Annotated[Epsilon, Field(strict=True)]
    independent_rows: StrictBool = False
    revealing_models: StrictBool = False
    several_splits: StrictBool = False
    fingerprints: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def has_budget(self) -> bool:
        """Whether the site trains only with noise."""
        return self.epsilon < math.inf

    @property
    def most_mu_squared(self) -> float:
        """The site's budget as μ², with room for the rounding of sums."""
        return mu_for(self.epsilon, USUAL_DELTA) ** 2 * (1 + 1e-9) if self.has_budget else math.inf

    @field_validator("secure_sums")
    @classmethod
    def _each_once(cls, sites: tuple[str, ...]) -> tuple[str, ...]:
        if len(set(sites)) < len(sites):
            raise ValueError
        return sites

    def applied_to(self, spec: DataSpec, site: str) -> DataSpec:
        """Return how this site reads its data. A study can raise `min-count`, but not lower it."""
        own = (self.group_column,) if self.group_column else ()
        return replace(
            spec,
            group_column=self.group_column or spec.group_column,
            independent_rows=spec.independent_rows or self.independent_rows,
            seeks_identifier=not self.independent_rows,
            site=site,
            only_columns=None if self.columns == "all" else self.columns + own,
            min_count=max(spec.min_count, self.min_count),
        )


def read_policy(path: Path) -> Policy:
    """Read a policy. A site answers nothing while that fails."""
    remedy = "Write one entry a line, with text in straight quotes."
    try:
        return Policy.model_validate(read_toml(path, remedy))
    except FileNotFoundError:
        raise InputError(f"{path.name} is missing. {NO_POLICY}") from None
    except OSError as error:
        raise InputError(f"{path.name} cannot be read ({error.strerror}). Put it back.") from None
    except ValidationError as error:
        entries = [str(fault["loc"][0]) for fault in error.errors()]
        if unknown := [entry for entry in entries if entry not in _ENTRIES]:
            raise InputError(
                f"{path.name} has the unknown entry {unknown[0]!r}. Its entries are "
                f"{', '.join(_ENTRIES)}."
            ) from None
        raise InputError(f"{path.name}: set {entries[0]} to {_ENTRIES[entries[0]]}.") from None
