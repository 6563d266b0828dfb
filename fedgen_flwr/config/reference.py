"""The keys' documentation, and the files that repeat it: `make reference` rewrites them."""

import re
from itertools import groupby
from pathlib import Path

import tomli_w

from fedgen_flwr.config import defaults
from fedgen_flwr.config.catalogue import DOCUMENTED
from fedgen_flwr.config.sweeps import spell


def meaning(name: str) -> str:
    """Return what a key does, and what the table of defaults makes of it."""
    key, words = DOCUMENTED[name], [row.words for row in defaults.TABLE if row.key == name]
    return f"{key.meaning} `{key.default}` is {words[0]}." if words else key.meaning


def markdown() -> str:
    """Return a table of keys for each group."""
    lines = []
    for group, keys in groupby(DOCUMENTED.items(), lambda item: item[1].group):
        lines += [f"## {group}", "", "| key | default | sweeps | meaning |", "|---|---|---|---|"]
        for name, key in keys:
            default = f"`{spell(key.default)}`" if key.default != "" else ""
            lines.append(
                f"| `{name}` | {default} | {'yes' if key.sweeps else ''} | {meaning(name)} |"
            )
        lines.append("")
    return "\n".join(lines)


def generated_files(root: Path) -> dict[Path, str]:
    """Return what pyproject.toml and the reference page should hold. Each ends with the keys."""
    values = {name: key.default for name, key in DOCUMENTED.items()}
    endings = {
        root / "pyproject.toml": ("[tool.flwr.app.config]\n", tomli_w.dumps(values)),
        root / "docs/configuration.md": (
            "<!-- `make reference` writes the rest. -->\n\n",
            markdown(),
        ),
    }
    return {
        path: re.split(re.escape(marker), path.read_text("utf-8"))[0] + marker + ending
        for path, (marker, ending) in endings.items()
    }


if __name__ == "__main__":
    for file, text in generated_files(Path.cwd()).items():
        file.write_text(text, "utf-8")
