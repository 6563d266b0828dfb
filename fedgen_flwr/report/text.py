"""Making users' text safe to print."""

import io
import re
from typing import TextIO


def printable(text: str) -> str:
    """Return text with its control characters, other than the newline, made visible."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def escape_unprintable(stream: TextIO) -> None:
    """Let a stream show a character that its encoding lacks as an escape, in place of failing."""
    if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
        stream.reconfigure(errors="backslashreplace")
