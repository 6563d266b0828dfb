"""What a site keeps on disk: a log of its replies, and a ledger of what must never change."""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clients.protocol.errors import InputError


@dataclass(frozen=True)
class Records:
    """A folder for the site's owner alone. Each write is on disk before the reply leaves."""

    folder: Path

    @property
    def log_file(self) -> Path:
        """One line of JSON for each request."""
        return self.folder / "log.jsonl"

    def _private(self, path: Path) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        return path

    def first(self, name: str, value: str) -> str:
        """Enter a value in the ledger unless its name has one, and return the one that it has.

        The private key for secure sums is such an entry. So a site that loses the list of its used
        masks loses their key too, and cannot use one again.
        """
        with closing(sqlite3.connect(self._private(self.folder / "ledger.sqlite"))) as ledger:
            with ledger:
                ledger.execute("CREATE TABLE IF NOT EXISTS entries (name PRIMARY KEY, value)")
                ledger.execute("INSERT OR IGNORE INTO entries VALUES (?, ?)", (name, value))
            found = ledger.execute("SELECT value FROM entries WHERE name = ?", (name,))
            return str(found.fetchone()[0])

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
                except ValueError:
                    yield {}
