"""`train`, `sft` and `evaluate`, from a recipe to a summary. Torch loads once the checks pass."""

import json
from collections.abc import Mapping
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

from agentrl.config.loading import RecipeSource, load_recipe, recipe_name
from agentrl.episode import Episode
from agentrl.metrics.statistics import Evaluation, evaluation_of
from agentrl.metrics.terminal import Display
from agentrl.run.evaluation import endpoint_model, play_evaluation
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.setup import Command, RunSetup, make_setup
from agentrl.store import atomic
from agentrl.store.episode_files import episode_file, read_episodes, write_episodes
from agentrl.store.folder import RunFolder


class Summary(TypedDict):
    """What `summary.json` holds."""

    steps: int
    before: Evaluation | None
    after: Evaluation | None
    model: str


def train(recipe: RecipeSource, /, **overrides: Any) -> Summary:
    """Train by RL, or resume. Override as in `run={"steps": 5}` or `**{"run.steps": 5}`."""
    return run_interruptibly(_train("train", recipe, overrides))


def sft(recipe: RecipeSource, /, **overrides: Any) -> Summary:
    """Train on the environment's teacher or on `sft.chats`, or resume."""
    return run_interruptibly(_train("sft", recipe, overrides))


def evaluate(recipe: RecipeSource, /, **overrides: Any) -> Evaluation:
    """Play the evaluation tasks with `model.path`."""
    return run_interruptibly(_evaluate(recipe, overrides))


async def _train(command: Command, source: RecipeSource, overrides: Mapping[str, Any]) -> Summary:
    setup, display = await _setup(command, source, overrides), Display()
    folder = RunFolder(setup.directory)
    with closing(setup), folder.locked(), display.live():
        start = folder.resume_point(setup.recipe, command)
        setup, step = setup.resumed(start.step, start.tasks_taken), start.step
        at_end = step == setup.steps or setup.tasks.exhausted
        if at_end and folder.summary.exists() and folder.model.exists():
            display.say(f"{folder.path} is finished. Raise run.steps or run.epochs to go on.")
        else:
            from agentrl.run.session import run_training

            display.say(
                f"Resuming {folder.path} after step {step}" if step else f"In {folder.path}"
            )
            step = await run_training(setup, folder, start, display)
        before, after = _evaluated(folder, 0), _evaluated(folder, step)
        summary = Summary(
            steps=step,
            before=evaluation_of(before) if before else None,
            after=evaluation_of(after) if after else None,
            model=str(folder.model),
        )
        atomic.write_text(folder.summary, json.dumps(summary, indent=2) + "\n")
    if after:
        display.sample(after[0])
    display.evaluations({"before": summary["before"], "after": summary["after"]})
    display.say(f"The trained model is in {folder.model}")
    return summary


async def _evaluate(source: RecipeSource, overrides: Mapping[str, Any]) -> Evaluation:
    setup, display = await _setup("eval", source, overrides), Display()
    with closing(setup), display.live():
        if (url := setup.recipe.eval.url) is not None:
            episodes = await play_evaluation(setup, endpoint_model(setup, url), display, step=0)
        else:
            from agentrl.run.runtime import open_runtime

            async with open_runtime(setup, display) as runtime:
                episodes = await runtime.evaluate(step=0)
    result = evaluation_of(episodes)
    display.sample(episodes[0])
    display.evaluations({"eval": result})
    folder = RunFolder(_new_numbered_folder(setup.directory / "evals"))
    folder.begin(setup.recipe, "eval", step=0)
    write_episodes(episode_file(folder.episodes, 0, "eval"), episodes)
    atomic.write_text(folder.summary, json.dumps(result, indent=2) + "\n")
    display.say(f"The episodes are in {folder.path}")
    return result


async def _setup(command: Command, source: RecipeSource, overrides: Mapping[str, Any]) -> RunSetup:
    return await make_setup(command, load_recipe(source, overrides), recipe_name(source))


def _evaluated(folder: RunFolder, step: int) -> list[Episode]:
    file = episode_file(folder.episodes, step, "eval")
    return read_episodes(file) if file.exists() else []


def _new_numbered_folder(parent: Path) -> Path:
    for number in count(1):
        try:
            (parent / str(number)).mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return parent / str(number)
