"""The keys' documentation, and the files that repeat it: `make reference` rewrites them."""

from itertools import groupby
from pathlib import Path

import tomli_w

from clients.learners.registry import FAMILIES
from fedgen_flwr.config import defaults
from fedgen_flwr.config.catalogue import DOCUMENTED
from fedgen_flwr.config.sweeps import spell


def meaning(name: str) -> str:
    """Return what a key does, and what the table of defaults makes of it."""
    key = DOCUMENTED[name]
    if name not in defaults.TABLE:
        return key.meaning
    words = defaults.TABLE[name].words.format(_by_family(name))
    return f"{key.meaning} `{key.default}` is {words}."


def _by_family(name: str) -> str:
    models: dict[object, list[str]] = {}
    for model, family in FAMILIES.items():
        if name in family.defaults:
            models.setdefault(family.defaults[name], []).append(f"`{model}`")
    listed = "".join(f"{spell(value)} for {', '.join(names)}; " for value, names in models.items())
    last = "the model's own start" if name == "init" else spell(defaults.FALLBACKS.get(name))
    return f"{listed}otherwise {last}" if listed else last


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
        path: path.read_text("utf-8").split(marker)[0] + marker + ending
        for path, (marker, ending) in endings.items()
    }


if __name__ == "__main__":
    for file, text in generated_files(Path.cwd()).items():
        file.write_text(text, "utf-8")
