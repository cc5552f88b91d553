"""Commands for writing an environment."""

import asyncio
from pathlib import Path
from typing import Annotated, Literal

import typer

from agentrl.authoring.check_env.api import run_checks
from agentrl.authoring.listing import describe_environments
from agentrl.authoring.play import play_by_hand
from agentrl.authoring.scaffold import write_package
from agentrl.config.loading import parse_overrides

app = typer.Typer()

EnvName = Annotated[
    str, typer.Argument(help="A name from `agentrl envs`, file.py:Class, module:Class or a recipe.")
]
EnvOverrides = Annotated[
    list[str] | None, typer.Argument(help="Recipe keys, such as env.options.guesses=3.")
]


@app.command()
def new_env(
    name: Annotated[str, typer.Argument(help="Of the environment and its folder, as in my-game.")],
) -> None:
    """Write a small package to start from: an environment, a recipe and tests."""
    print("Wrote", *write_package(name), sep="\n  ")
    steps = [f"pip install -e ./{name}", f"agentrl check-env {name}", f"agentrl play {name}"]
    print("Next", *steps, f"agentrl train {name}/recipe.yaml", sep="\n  ")


@app.command()
def envs() -> None:
    """List the installed environments, with their options and defaults."""
    print(*describe_environments(), sep="\n\n")


@app.command()
def check_env(
    env: EnvName,
    overrides: EnvOverrides = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A model's folder or hub name, for the checks that count tokens."),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="A check whose findings to ignore.")
    ] = None,
) -> None:
    """Look for faults in an environment, without a model. The status is 1 if a check fails."""
    reports = run_checks(env, parse_overrides(overrides or []), tokenizer, skip or [])
    print(*reports, sep="\n\n")
    raise typer.Exit(int(any(report.failed for report in reports)))


@app.command()
def play(env: EnvName, overrides: EnvOverrides = None) -> None:
    """Play an episode yourself, and see its rewards. run.seed chooses the task."""
    asyncio.run(play_by_hand(env, parse_overrides(overrides or [])))


@app.command()
def tiny_model(
    env: EnvName,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder, for model.path.")],
    overrides: EnvOverrides = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the weights.")] = 0,
    family: Annotated[Literal["qwen3", "qwen3.5"], typer.Option(help="Of the model.")] = "qwen3",
) -> None:
    """Write a very small random model, with a tokenizer learnt from the environment's text."""
    from agentrl.authoring.tiny_model import write_model_for  # transformers is slow to import

    print(write_model_for(env, parse_overrides(overrides or []), folder, seed, family))
