"""Commands that run a recipe."""

from pathlib import Path
from typing import Annotated

import typer

from agentrl.cli.arguments import Overrides, RecipeName
from agentrl.config.loading import parse_overrides
from agentrl.run import commands

app = typer.Typer()


@app.command()
def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train by reinforcement learning. The same command resumes."""
    commands.train(recipe, **parse_overrides(overrides or []))


@app.command()
def sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train on the environment's teacher, or on a file of chats. The same command resumes."""
    commands.sft(recipe, **parse_overrides(overrides or []))


@app.command("eval")
def evaluate(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Play the evaluation tasks. For a trained model, add model.path=RUN/model."""
    commands.evaluate(recipe, **parse_overrides(overrides or []))


@app.command()
def tasks(
    recipe: RecipeName,
    overrides: Overrides = None,
    parquet: Annotated[
        Path | None, typer.Option(help="Write this file, and print nothing.")
    ] = None,
) -> None:
    """Print the training tasks as read, a JSON line each."""
    commands.show_tasks(recipe, parse_overrides(overrides or []), parquet)
