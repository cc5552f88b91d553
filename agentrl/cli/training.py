"""Commands that run a recipe."""

import json
import os
import re
from pathlib import Path
from typing import Annotated

import typer

from agentrl.cli.arguments import Overrides, RecipeName
from agentrl.config.loading import parse_overrides
from agentrl.config.run import ExportDtype
from agentrl.errors import InputError
from agentrl.preflight.doctor.api import doctor
from agentrl.preflight.dry_run import dry_run
from agentrl.preflight.tasks import show_tasks
from agentrl.run import api
from agentrl.store import atomic

app = typer.Typer()


@app.command()
def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    is_dry: Annotated[
        bool,
        typer.Option("--dry-run", help="Only print the recipe, placement, tokens and memory."),
    ] = False,
) -> None:
    """Train by reinforcement learning. The same command resumes."""
    if is_dry:
        dry_run(recipe, parse_overrides(overrides or []))
    else:
        api.train(recipe, **parse_overrides(overrides or []))


@app.command()
def sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train on the environment's teacher, or on a file of chats. The same command resumes."""
    api.sft(recipe, **parse_overrides(overrides or []))


@app.command("eval")
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    to: Annotated[Path | None, typer.Option(help="A new JSON file for the results.")] = None,
) -> None:
    """Play the evaluation tasks. For a trained model, add model.path=RUN/model or a checkpoint."""
    if to is not None and os.path.lexists(to := to.expanduser()):
        raise InputError(f"--to: {to} exists already. Delete it, or name another file.")
    if to is not None and to.suffix != ".json":
        raise InputError(f"--to: the results are written as JSON. Name a .json file, not {to}.")
    result = api.evaluate(recipe, **parse_overrides(overrides or []))
    if to is not None:
        atomic.write_text(to, json.dumps(result, indent=2) + "\n")


@app.command()
def tasks(
    recipe: RecipeName,
    overrides: Overrides = None,
    parquet: Annotated[
        Path | None, typer.Option(help="Write this file, and print nothing.")
    ] = None,
) -> None:
    """Print the training tasks as read, a JSON line each."""
    show_tasks(recipe, parse_overrides(overrides or []), parquet)


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder, or a checkpoint in it.")],
    to: Annotated[Path | None, typer.Option(help="A new folder. By default in the run's.")] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's PEFT adapter, not a merged model.")
    ] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="Half the size of fp32.")] = False,
    own_dtype: Annotated[
        bool, typer.Option("--own-dtype", help="That of the model which the run began with.")
    ] = False,
    step: Annotated[
        str | None,
        typer.Option(help="A kept one, or `best` under run.keep_best. By default the last."),
    ] = None,
) -> None:
    """Write a run's checkpoint as a Hugging Face model, even if the run is unfinished."""
    if bf16 and own_dtype:
        raise InputError("Give --bf16 or --own-dtype, not both.")
    if step is not None and not re.fullmatch(r"[0-9]{1,18}|best", step):
        raise InputError(f"--step: '{step}' is neither a step's number nor best.")
    from agentrl.run.exporting import export_checkpoint

    dtype: ExportDtype = "bf16" if bf16 else "own" if own_dtype else "fp32"
    number = int(step) if step and step != "best" else None
    print(export_checkpoint(run, to, adapter, dtype, "best" if step == "best" else number))


@app.command("doctor")
def doctor_command(
    recipe: Annotated[
        str | None, typer.Argument(help="With one, also a rollout, an update and a sync.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Check this machine's versions, kernels and collectives. For those it starts a local Ray."""
    doctor(recipe, parse_overrides(overrides or []))
