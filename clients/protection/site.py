"""What a node's owner has decided, and the server cannot change."""

from dataclasses import dataclass
from pathlib import Path

from clients.data.caches import cache_directory
from clients.learners.registry import Factory
from clients.protection.policy import Policy
from clients.protection.records import Records
from clients.protocol.errors import InputError


@dataclass(frozen=True)
class Site:
    """A node's own settings. One without a name belongs to a simulation."""

    name: str = ""
    nodes: int = 0
    unseen: bool = False
    min_rows: int = 0
    learner: Factory | None = None
    policy: Policy | None = None
    records_folder: Path | None = None

    @property
    def records(self) -> Records:
        """The site's log and ledger. A simulated node needs them only for their secrets."""
        return Records(
            self.records_folder or cache_directory() / "sites" / self.name.encode().hex()
        )

    def check_shard(self, rows: int) -> None:
        """Refuse to compute on so few rows that the result would give them away."""
        if rows < self.min_rows:
            raise InputError(
                f"A shard of {rows} rows is below this site's min-rows={self.min_rows}. "
                "Lower R, or raise n."
            )

    def check_slice(self, rows: int) -> None:
        """Refuse to sum a slice for scaling that has fewer than `min_rows` rows."""
        if rows < self.min_rows:
            raise InputError(
                f"The slice reserved for scaling has {rows} rows, below this site's min-rows="
                f"{self.min_rows}. With the key dictionary, only trees and class-weight need "
                "such a slice."
            )

    def check_scored(self, rows: int) -> None:
        """Under a policy, refuse to score a set that has fewer than `min_rows` rows."""
        if self.policy and 0 < rows < self.min_rows:
            raise InputError(
                f"A set of {rows} rows to be scored is below this site's min-rows={self.min_rows}. "
                "Raise held-out."
            )
