"""The text in a file's bytes."""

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
