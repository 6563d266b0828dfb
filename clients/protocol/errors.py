"""What FedGen has to tell its user: the two ways in which it stops, and notes."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Literal


class InputError(ValueError):
    """The user's input cannot work. The message names the cause and the remedy."""


class ColumnError(InputError):
    """A key names a column that is not there. `choices` names the columns that are."""

    def __init__(self, fault: str, choices: str = "") -> None:
        super().__init__(fault + choices)
        self.fault = fault


class ReadingError(InputError):
    """A site's file cannot be read as asked. The message may quote a cell."""


class OwnersError(InputError):
    """Only a site's owner can mend it. The server gets the message, and the owner the `remedy`."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy


class RunError(RuntimeError):
    """A study that was under way could not go on."""


@dataclass(frozen=True)
class Note:
    """Something to tell the user. A note on `progress` is shown, but not kept in the results.

    Under a site's policy, a note on its data leaves only if it `quotes_no_cell`.
    """

    text: str
    level: Literal["progress", "info", "warning"] = "info"
    quotes_no_cell: bool = False

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.level == "warning" else self.text


def warning(text: str, *, quotes_no_cell: bool = False) -> Note:
    """Return a note that puts a result in doubt."""
    return Note(text, "warning", quotes_no_cell)


def as_typed(key: str, value: object) -> str:
    """Return a key and its value as a shell takes them."""
    return f"{key}={shlex.quote(str(value))}"


def suggest(word: str, known: Iterable[str]) -> str:
    """Return ' Did you mean ...?' with the nearest known word, or '' if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    words = [str(name) for name in names]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
