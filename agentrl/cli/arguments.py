"""Arguments that several commands take."""

from typing import Annotated

import typer

RecipeName = Annotated[
    str, typer.Argument(help="A YAML file, or a shipped name such as wordle/quickstart.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="key=value pairs, such as run.steps=5.")
]
