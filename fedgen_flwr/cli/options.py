"""What the commands have in common."""

from typing import Annotated, Any, TypeAlias, get_type_hints

import typer
from pydantic_core import to_json
from typer.core import TyperArgument, TyperCommand

from fedgen_flwr.results.summary import spelling_inf

Json: TypeAlias = Annotated[
    bool, typer.Option("--json", help="Print one JSON document, and nothing else.")
]
Pairs: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE ...]", help="Keys and their values, as described above."),
]
Which: TypeAlias = Annotated[
    str,
    typer.Argument(
        metavar="[RESULTS]", help="A results folder or its name; by default the latest."
    ),
]
OutputDir: TypeAlias = Annotated[
    str,
    typer.Option(help="Where results are looked up, if not in ~/fedgen-results."),
]


class Command(TyperCommand):
    """Puts back the help of positional arguments, which Click 8.5 erases under Typer 0.20."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        hints = get_type_hints(self.callback, include_extras=True)
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                parameter.help = hints[str(parameter.name)].__metadata__[0].help


def emit(document: object) -> None:
    """Print JSON, with null for what is not a number."""
    print(
        to_json(
            spelling_inf(document),
            indent=2,
            ensure_ascii=True,
            inf_nan_mode="null",
            fallback=lambda value: value.item(),
        ).decode()
    )
