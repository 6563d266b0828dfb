"""Write the reference pages, and Flower's table of keys, from the code: `make reference`."""

import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import tomli_w
import typer

import fedgen_flwr
from clients.protocol.plugins import load_factory
from fedgen_flwr import bounds, cli  # noqa: F401 (bounds registers the formulas)
from fedgen_flwr.bounds.base import FORMULAS
from fedgen_flwr.config.catalogue import BUILT_IN, DOCUMENTED, keys_of
from fedgen_flwr.config.reference import meaning
from fedgen_flwr.config.sweeps import spell
from fedgen_flwr.model.estimator import Estimator

_NOTICE = "<!-- `make reference` writes this page from the code. -->"
_IS_INTERNAL = re.compile(r"(Not|Nor is this) (part of the |a )?public")
_INTERNAL_NAMES = {
    "Estimator": ("gives_probabilities", "outputs", "decide"),
    "Learner": (
        "joins_runs", "survives_fork", "scores_stacks", "fetch_cost", "scores_margins",
        "wants_gram", "sums_size", "batch_bytes", "gradient_rows", "take_notes",
    ),
    "Results": ("foreign", "risk_kind", "tuned"),
    "Sample": (
        "host", "people", "first_rows", "row_weights", "weight_sums", "pooled", "take", "clients",
        "client_means", "weighted_sum", "moments",
    ),
}  # fmt: skip
"""What serves the built-in plug-ins. To show a name here is to promise that it stays."""


def _prose(thing: Any) -> str:
    """Return a docstring as Markdown, in which each described name is an item of a list."""
    text = inspect.getdoc(thing) or ""
    text = re.sub(r"(?m)^(Args|Attributes|Raises):\n", r"\1:\n\n", text)
    text = re.sub(r"(?m)^    (\w[\w, ]*): ", lambda found: f"- `{found[1]}`: ", text)
    text = re.sub(r"(?m)^        (?=\S)", "  ", text) if "\n- `" in text else text
    return re.sub(r"(?ms)^(>>> .*?)(?=\n\n|\Z)", r"```python\n\1\n```", text)


def _call(name: str, function: Any) -> str:
    """Write a signature without its annotations, which name internal modules."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def keys() -> Iterator[str]:
    """Yield a table of keys for each group."""
    yield "# Reference: keys"
    yield (
        "One set of keys serves `fedgen run R=1,5`, [recipes](clients.md#recipes), "
        "[`flwr run`](uses.md) and `fedgen_flwr.run(R=[1, 5], batch_size=4)`."
    )
    for group, own in groupby(DOCUMENTED.items(), lambda item: item[1].group):
        rows = ["| key | default | sweeps | meaning |", "|---|---|---|---|"]
        for name, key in own:
            default = f"`{spell(key.default)}`" if key.default != "" else ""
            sweeps = "yes" if key.sweeps else ""
            rows.append(f"| `{name}` | {default} | {sweeps} | {meaning(name)} |")
        yield from (f"## {group}", "\n".join(rows))


def commands(command: Any = None, name: str = "fedgen") -> Iterator[str]:
    """Yield each command's help."""
    if command is None:
        yield "# Reference: commands"
        command = typer.main.get_command(cli.app)
    for own, one in getattr(command, "commands", {}).items():
        if hasattr(one, "commands"):
            yield from commands(one, f"{name} {own}")
        elif not one.hidden:
            yield from (f"## {name} {own}", inspect.cleandoc(one.help))
            yield "\n".join(map(_parameter, one.params))


def _parameter(parameter: Any) -> str:
    is_option = parameter.param_type_name == "option"
    name = parameter.opts[0] if is_option else parameter.metavar or parameter.name.upper()
    default = f" Default: `{parameter.default}`." if is_option and parameter.default else ""
    return f"- `{name}`: {parameter.help or ''}{default}".removesuffix(": ")


def python() -> Iterator[str]:
    """Yield each public name, with the public members of a class."""
    yield "# Reference: Python"
    yield "Import these names from `fedgen_flwr`. `Results.estimator` returns an `Estimator`."
    public = {name: getattr(fedgen_flwr, name) for name in fedgen_flwr.__all__}
    for name, thing in (public | {"Estimator": Estimator}).items():
        if inspect.isfunction(thing):
            yield from (f"## {name}", _call(name, thing), _prose(thing))
        elif inspect.isclass(thing) and _is_ours(thing):
            yield from (f"## {name}", _without_internals(thing), *_members(thing))


def _without_internals(kind: type) -> str:
    introduction, *items = re.split(r"(?m)^(?=- `)", _prose(kind))
    hidden = tuple(f"- `{name}`" for name in _INTERNAL_NAMES.get(kind.__name__, ()))
    shown = (item for item in items if not (item.startswith(hidden) or _IS_INTERNAL.search(item)))
    return (introduction + "".join(shown)).strip()


def _is_ours(kind: type) -> bool:
    return kind.__module__.split(".")[0] in ("clients", "strategies", "fedgen_flwr")


def _members(kind: type) -> Iterator[str]:
    members: dict[str, Any] = {}
    for base in filter(_is_ours, reversed(kind.__mro__)):
        members |= vars(base)
    for name, member in members.items():
        is_hidden = name.startswith("_") or name in _INTERNAL_NAMES.get(kind.__name__, ())
        if is_hidden or not (text := _prose(member)) or _IS_INTERNAL.search(text):
            continue
        if inspect.isfunction(member):
            yield f"### {_call(f'{kind.__name__}.{name}', member)}\n\n{text}"
        elif isinstance(member, property | cached_property):
            yield f"### `{kind.__name__}.{name}`\n\n{text}"


def built_ins() -> Iterator[str]:
    """Yield the built-in plug-ins and the bounds' formulas."""
    yield "# Reference: methods, metrics and bounds"
    for heading, key in (("Algorithms", "strategy"), ("Faults", "fault"), ("Metrics", "metrics")):
        yield f"## {heading}"
        for name, reference in BUILT_IN[key].items():
            if name != "none":
                yield from (f"### {key}={name}", _prose(load_factory(key, reference)))
                if own := keys_of(key, name):
                    yield f"Its keys: {', '.join(f'`{one}`' for one in own)}."
    yield "## Bounds"
    yield (
        "Each is `fedgen bound NAME`, and a function of `fedgen_flwr.bounds`. It returns its "
        "`value`, `terms`, `kind` and what it `bounds`. The kind *rate* has unknown constants, so "
        "only its shape means anything. Theorems with a dot in their number are from Sefidgaran et "
        "al. (2024), and the other results from Hu et al. (2023)."
    )
    for name, function in FORMULAS.items():
        yield from (f"### {name}", _call(function.__name__, function), _prose(function))


def generated_files(root: Path) -> dict[Path, str]:
    """Return what the reference pages and pyproject.toml should hold."""
    pages = {
        "configuration": keys(),
        "commands": commands(),
        "python-reference": python(),
        "built-ins": built_ins(),
    }
    files = {
        root / f"docs/{name}.md": "\n\n".join([_NOTICE, *filter(None, parts)]) + "\n"
        for name, parts in pages.items()
    }
    project, table = root / "pyproject.toml", "[tool.flwr.app.config]\n"
    defaults = tomli_w.dumps({name: key.default for name, key in DOCUMENTED.items()})
    return files | {project: project.read_text("utf-8").split(table)[0] + table + defaults}


if __name__ == "__main__":
    for file, content in generated_files(Path.cwd()).items():
        file.write_text(content, "utf-8")
