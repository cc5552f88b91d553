"""`train`, `sft` and `evaluate`, from a recipe to a summary. Torch loads once the checks pass."""

import json
from collections.abc import Mapping
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

from agentrl.config.loading import RecipeSource, load_recipe, recipe_name
from agentrl.episode import Episode
from agentrl.run import atomic
from agentrl.run.display import Display
from agentrl.run.episode_files import episode_file, read_episodes, write_episodes
from agentrl.run.evaluation import endpoint_model, play_evaluation
from agentrl.run.folder import RunFolder
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.plan import Command, Plan, make_plan
from agentrl.run.statistics import Evaluation, evaluation_of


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
    plan, display = await _plan(command, source, overrides), Display()
    folder = RunFolder(plan.directory)
    with closing(plan), folder.locked(), display.live():
        start = folder.resume_point(plan.recipe, command)
        plan, step = plan.resumed(start.step, start.tasks_taken), start.step
        at_end = step == plan.steps or plan.tasks.exhausted
        if at_end and folder.summary.exists() and folder.model.exists():
            display.say(f"{folder.path} is finished. Raise run.steps or run.epochs to go on.")
        else:
            from agentrl.run.training import run_training

            display.say(
                f"Resuming {folder.path} after step {step}" if step else f"In {folder.path}"
            )
            step = await run_training(plan, folder, start, display)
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
    plan, display = await _plan("eval", source, overrides), Display()
    with closing(plan), display.live():
        if (url := plan.recipe.eval.url) is not None:
            episodes = await play_evaluation(plan, endpoint_model(plan, url), display, step=0)
        else:
            from agentrl.run.workbench import open_workbench

            async with open_workbench(plan, display) as bench:
                episodes = await bench.evaluate(step=0)
    result = evaluation_of(episodes)
    display.sample(episodes[0])
    display.evaluations({"eval": result})
    folder = RunFolder(_new_numbered_folder(plan.directory / "evals"))
    folder.begin(plan.recipe, "eval", step=0)
    write_episodes(episode_file(folder.episodes, 0, "eval"), episodes)
    atomic.write_text(folder.summary, json.dumps(result, indent=2) + "\n")
    display.say(f"The episodes are in {folder.path}")
    return result


async def _plan(command: Command, source: RecipeSource, overrides: Mapping[str, Any]) -> Plan:
    return await make_plan(command, load_recipe(source, overrides), recipe_name(source))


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
