"""`train`, `sft` and `evaluate`, from a recipe to a summary. Torch loads once the checks pass."""

import json
from collections.abc import Mapping
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from agentrl.config.loading import RecipeSource, load_recipe, recipe_name
from agentrl.metrics.statistics import Evaluation, evaluation_of
from agentrl.metrics.terminal import Display
from agentrl.run.evaluation import endpoint_model, play_evaluation
from agentrl.run.interrupts import run_interruptibly
from agentrl.run.record import Summary
from agentrl.run.session import Session
from agentrl.run.setup.fixed_players import loaded
from agentrl.run.setup.run_setup import make_setup
from agentrl.store import atomic
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.lineage import HistoryEntry, Lineage


def train(recipe: RecipeSource, /, **overrides: Any) -> Summary:
    """Train by RL, or resume the run. Return its summary.

    `recipe` is a path, a shipped name or a dict. Override its keys as in `run={"steps": 5}` or
    `**{"run.steps": 5}`.
    """
    return _to_the_end(Session(recipe, **overrides))


def sft(recipe: RecipeSource, /, **overrides: Any) -> Summary:
    """Like `train`, but fine-tune on `sft.chats` or on the environment's scripted teacher."""
    return _to_the_end(Session(recipe, "sft", **overrides))


def evaluate(recipe: RecipeSource, /, **overrides: Any) -> Evaluation:
    """Play the evaluation tasks with `model.path`. Return a dict with `success` and more."""
    return run_interruptibly(_evaluate(recipe, overrides))


def _to_the_end(session: Session) -> Summary:
    with session:
        while not session.finished:
            groups = session.rollout()
            session.score(groups)
            session.credit(groups)
            session.update(groups)
        return session.finish()


async def _evaluate(source: RecipeSource, overrides: Mapping[str, Any]) -> Evaluation:
    setup = await make_setup("eval", load_recipe(source, overrides), recipe_name(source))
    display = Display()
    with closing(setup), display.live():
        if (url := setup.recipe.eval.url) is not None:
            async with loaded(setup.local_models):
                episodes = await play_evaluation(setup, endpoint_model(setup, url), display, step=0)
        else:
            from agentrl.run.runtime import open_runtime

            async with open_runtime(setup, display) as runtime:
                episodes = await runtime.evaluate(step=0)
    result = evaluation_of(episodes)
    display.sample(episodes[0])
    display.evaluations({"eval": result})
    display.by_k(result)
    folder = RunFolder(_new_numbered_folder(RunFolder(setup.directory).evals))
    folder.begin(setup.recipe, Lineage(command="eval", history=[HistoryEntry(step=0)]), step=0)
    write_episodes(episode_file(folder.episodes, 0, "eval"), episodes)
    atomic.write_text(folder.summary, json.dumps(result, indent=2) + "\n")
    display.say(f"The episodes are in {folder}, with the results in summary.json")
    return result


def _new_numbered_folder(parent: Path) -> Path:
    for number in count(1):
        try:
            (parent / str(number)).mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return parent / str(number)
