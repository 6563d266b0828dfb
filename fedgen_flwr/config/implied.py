"""Keys that follow from what the nodes have found in their tables. They then hold at every site."""

from typing import NamedTuple

from clients.protocol.errors import InputError, Note, as_typed, listing
from fedgen_flwr.config.keys import Config
from strategies.data_summary import DataSummary

_INDEPENDENT = "If every row is a separate case, set independent-rows=true."


class Implied(NamedTuple):
    """The keys to set, and what to tell the user of them."""

    keys: dict[str, str]
    notes: list[Note]


def implied_keys(config: Config, data: DataSummary, *, is_private: bool) -> Implied:
    """Make a repeated identifier the group, and the usual codes missing; or refuse to guess."""
    implied = Implied({}, [])
    if not config.group_column and (column := _identifier(data)):
        if is_private:
            raise InputError(
                f"Column {column!r} looks like an identifier that several rows share. Under "
                "epsilon the rows must not decide that, so set "
                f"{as_typed('group-column', column)}. {_INDEPENDENT}"
            )
        implied.keys["group-column"] = column
        text = (
            f"Column {column!r} identifies someone or something with several rows, so this study "
            f"has {as_typed('group-column', column)}. {_INDEPENDENT}"
        )
        implied.notes.append(Note(text))
    if codes := sorted({code for site in data.descriptions for code in site.missing_codes}):
        kept = as_typed("missing", "!=".join(codes[0].rsplit("=", 1)))
        if config.dictionary:
            raise InputError(
                f"These look like codes for a missing value: {listing(codes, 30)}. Add each to its "
                f"column's missing in the dictionary, or keep it as it is, as in {kept}."
            )
        implied.keys["missing"] = ",".join(filter(None, [config.missing, *codes]))
        text = (
            f"These are usual codes for a missing value, and are read as missing: "
            f"{listing(codes, 30)}. To keep one as it is, write it with != in the key missing, as "
            f"in {kept}."
        )
        implied.notes.append(Note(text))
    return implied


def _identifier(data: DataSummary) -> str:
    found = [(site.repeats.identifier, site.repeats.rival) for site in data.descriptions]
    names = list(dict.fromkeys(name for pair in found for name in pair if name))
    if len(names) > 1:
        raise InputError(
            f"The columns {names[0]!r} and {names[1]!r} each look like an identifier that several "
            "rows share, and neither's groups lie within the other's. Name the one whose values "
            f"will be new when the model is used: {as_typed('group-column', names[0])} or "
            f"{as_typed('group-column', names[1])}. {_INDEPENDENT}"
        )
    return names[0] if names else ""
