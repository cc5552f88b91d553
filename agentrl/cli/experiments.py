"""Commands that compare and show runs."""

import typer

app = typer.Typer()
