"""Commands for writing an environment."""

import typer

app = typer.Typer()
