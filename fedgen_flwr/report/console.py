"""Text and tables, printed so that users' text is never read as markup or as control codes.

The commands import this module at once, so it loads Rich only when that is used.
"""

import io
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_UNWRAPPED_WIDTH = 300


@dataclass(frozen=True)
class Block:
    """A titled table, sentences, or a table with sentences below. An empty one is not shown."""

    title: str = ""
    lines: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()

    def __bool__(self) -> bool:
        return bool(self.rows or self.lines)

    def cut(self, most: int, where: str) -> "Block":
        """Keep so many rows, and say `where` the others are."""
        if len(self.rows) <= most:
            return self
        remark = f"… and {len(self.rows) - most} more rows, in {where}."
        return replace(self, rows=self.rows[:most], lines=[remark, *self.lines])


def words(name: str) -> str:
    """Write a column's name as a heading."""
    return name.replace("_", " ")


def table(
    title: str,
    records: Sequence[Mapping[str, object]],
    *legend: str,
    heading: Callable[[str], str] = words,
) -> Block:
    """Return a table of records that have the same columns. Without any, it has no legend."""
    if not records:
        return Block(title)
    rows = [list(map(str, record.values())) for record in records]
    return Block(title, list(filter(None, legend)), list(map(heading, records[0])), rows)


def printable(text: str) -> str:
    """Return text with its control characters, other than the newline, made visible."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def echo(*lines: object) -> None:
    """Print lines on standard output, at once."""
    for line in lines:
        print(printable(str(line)), flush=True)


def escape_unprintable() -> None:
    """Let standard output show a character that its encoding lacks as an escape, and not fail."""
    stream = sys.stdout
    if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
        stream.reconfigure(errors="backslashreplace")


def make_console(*, stderr: bool = False) -> "Console":
    """Return a console that does not wrap tables when its output is a file or a log."""
    from rich.console import Console

    escape_unprintable()
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal and not console.is_jupyter:
        console.width = _UNWRAPPED_WIDTH
    return console


def say(console: "Console", text: str, style: str = "") -> None:
    """Print a line, leaving any wrapping to the terminal so that paths stay whole."""
    console.print(printable(text), style=style, soft_wrap=True)


def print_blocks(*blocks: Block) -> None:
    """Print the blocks that are not empty on standard output."""
    from rich import box
    from rich.table import Table

    console = make_console()
    for block in filter(None, blocks):
        console.print()
        say(console, block.title, "bold")
        if block.rows:
            grid = Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
            )
            for heading in block.header:
                grid.add_column(printable(heading), overflow="fold")
            for row in block.rows:
                grid.add_row(*map(printable, row))
            console.print(grid)
        for line in block.lines:
            say(console, line)
