"""The text in a file's bytes, and TOML files as editors save them."""

import re
import tomllib
from pathlib import Path
from typing import Any

from clients.protocol.errors import InputError

_ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-16le": "UTF-16",
    "utf-16be": "UTF-16",
    "windows-1252": "Windows-1252",
}


def decode(raw: bytes, name: str) -> tuple[str, str]:
    """Return the text of the file called `name`, and the name of its encoding."""
    from bs4 import UnicodeDammit  # slow to import, and most studies read no text

    # It goes by a byte-order mark first, and then tries these two in order.
    found = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    if found.unicode_markup is None or found.original_encoding not in _ENCODINGS:
        raise InputError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return found.unicode_markup, _ENCODINGS[found.original_encoding]


_FOR_KEYS = "Write one `key = value` a line, with text and sweeps in straight quotes: R = '1,2,5'."


def read_toml(path: Path, remedy: str = _FOR_KEYS) -> dict[str, Any]:
    """Read TOML in any encoding and with any line ends that an editor may have saved it in."""
    text, _ = decode(path.read_bytes(), path.name)
    try:
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except RecursionError:
        raise InputError(f"{path.name} is nested too deeply. {remedy}") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path.name} is not valid TOML: {error}. {remedy}") from None
