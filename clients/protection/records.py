"""What a site keeps on disk: a log of its replies, and a ledger of what must never change."""

import json
import os
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.protocol.errors import InputError

_SPENT = """
SELECT total(most) FROM (
    SELECT max(cost) AS most FROM (
        SELECT cut, sum(cost) AS cost FROM charges WHERE study IS NOT ? GROUP BY cut, shard
    ) GROUP BY cut
)"""
"""A row is in one shard of each cut, so of a cut only the dearest shard counts."""


@dataclass(frozen=True)
class Records:
    """A folder for the site's owner alone. Each write is on disk before the reply leaves."""

    folder: Path

    @property
    def log_file(self) -> Path:
        """One line of JSON for each request."""
        return self.folder / "log.jsonl"

    @property
    def ledger_file(self) -> Path:
        """The site's secrets, its used masks, and what it has spent of its privacy budget."""
        return self.folder / "ledger.sqlite"

    def _private(self, path: Path) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        return path

    def first(self, name: str, value: str) -> str:
        """Enter a value in the ledger unless its name has one, and return the one that it has.

        The private key for secure sums is such an entry. So a site that loses the list of its used
        masks loses their key too, and cannot use one again.
        """
        with self._ledger() as ledger:
            ledger.execute("INSERT OR IGNORE INTO entries VALUES (?, ?)", (name, value))
            found = ledger.execute("SELECT value FROM entries WHERE name = ?", (name,))
            return str(found.fetchone()[0])

    def noise_secret(self) -> bytes:
        """Return the secret from which the noise of private training is drawn."""
        return self.first("secret of the noise", secrets.token_hex(32)).encode()

    def alias(self, fingerprint: str) -> str:
        """Return the random name under which the data with this hash are known outside the site."""
        return self.first(f"alias of {fingerprint}", secrets.token_hex(10))

    def charge(self, entry: tuple[str, str, str, int, float], most: float) -> bool:
        """Enter a job with its study, cut, shard and μ², unless the total would pass `most`."""
        with self._ledger() as ledger:
            added = ledger.execute("INSERT OR IGNORE INTO charges VALUES (?, ?, ?, ?, ?)", entry)
            if added.rowcount and ledger.execute(_SPENT, (None,)).fetchone()[0] > most:
                ledger.rollback()
                return False
            return True

    def spent(self, without_study: str | None = None) -> float:
        """Return an upper limit of the μ² that any one row has been charged."""
        with self._ledger() as ledger:
            return float(ledger.execute(_SPENT, (without_study,)).fetchone()[0])

    @contextmanager
    def _ledger(self) -> Iterator[sqlite3.Connection]:
        """Open the ledger for one transaction, which no other process can come between."""
        try:
            path = self._private(self.ledger_file)
            with closing(sqlite3.connect(path, timeout=60)) as ledger, ledger:
                ledger.execute("BEGIN IMMEDIATE")
                ledger.execute("CREATE TABLE IF NOT EXISTS entries (name PRIMARY KEY, value)")
                ledger.execute(
                    "CREATE TABLE IF NOT EXISTS charges (job PRIMARY KEY, study, cut, shard, cost)"
                )
                yield ledger
        except (OSError, sqlite3.OperationalError) as error:
            raise InputError(
                f"{self.ledger_file} cannot be written ({error}). Make room, or make its folder "
                "writable; if it is in the cache, FEDGEN_CACHE_DIR can name another."
            ) from None
        except sqlite3.DatabaseError as error:
            raise InputError(
                f"{self.ledger_file} is damaged ({error}). Put back a copy of it. If you delete it "
                "instead, its secrets are made anew, and any privacy budget that was spent is "
                "forgotten."
            ) from None

    def append(self, entry: Mapping[str, Any]) -> None:
        """Add an entry to the log."""
        with self._private(self.log_file).open("a", encoding="utf-8") as log:
            # The line break comes first, so a line that a full disk cut short spoils no other.
            log.write("\n" + json.dumps(entry, ensure_ascii=False))
            log.flush()
            os.fsync(log.fileno())

    def entries(self) -> Iterator[dict[str, Any]]:
        """Yield the log's entries, the oldest first. A line that is damaged yields an empty one."""
        if not self.folder.is_dir():
            raise InputError(
                f"{self.folder} does not exist. A site with a policy makes it when it starts; name "
                "that folder with --records."
            )
        if not self.log_file.exists():
            return
        with self.log_file.open("rb") as log:
            for line in filter(bytes.strip, log):
                try:
                    yield json.loads(line)
                except (ValueError, RecursionError):
                    yield {}
