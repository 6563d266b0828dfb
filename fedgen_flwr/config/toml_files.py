"""TOML files as editors save them."""

import re
import tomllib
from pathlib import Path
from typing import Any

from clients.data.read.decoding import decode
from clients.protocol.errors import InputError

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
