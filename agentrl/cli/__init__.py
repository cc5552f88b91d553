"""The `agentrl` command."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from agentrl.config.loading import parse_overrides
from agentrl.errors import InputError, RunError
from agentrl.run import commands

app = typer.Typer(
    help="Multi-turn reinforcement learning for language-model agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipeName = Annotated[
    str, typer.Argument(help="A YAML file, or a shipped name such as wordle/quickstart.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="key=value pairs, such as run.steps=5.")
]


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


def main() -> None:
    # A run catches the first Ctrl-C to save. The second must not wait for the update under way.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):  # whatever the locale, model text is not ASCII
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        app()
    except InputError as error:
        _fail(str(error), 2)
    except (RunError, OSError) as error:
        _fail(str(error), 1)
    except SystemExit as exit_:
        if exit_.code == 130:  # typer's answer to KeyboardInterrupt
            _fail("Interrupted. The same command resumes from the last checkpoint.", 1)
        raise


def _fail(message: str, status: int) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)
