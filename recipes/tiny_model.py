"""Write the small random model that a shipped task's `tiny` recipes start from."""

import argparse
import asyncio
from pathlib import Path

import numpy as np
from agentrl_agents.react import ReactAgent
from agentrl_envs.math import Math
from agentrl_envs.search import Search

from agentrl import InputError, Reply
from agentrl.authoring.tiny_model import write_model, write_model_for

_TASKS = ("errand", "hops", "math", "nim", "search", "wordle")
# Without the secret words, so that the model spells its guesses.
_WORDLE_TEXT = [
    "Wordle",
    "You have 1 guess left.\nYou have 2 guesses left.\nYou have tried that word already.\n",
    "That word is not in the list.\nThat is no guess. Reply as in:",
    " A B C D E F G H I J K L M N O P Q R S T U V W X Y Z",
]


async def _teachers_text(env: Math | Search) -> list[str]:
    texts, rng = [], np.random.default_rng(0)
    for seed in range(300):
        agent, (observation, info), over = ReactAgent(), env.reset(seed=seed), False
        texts += [message.content for message in agent.start(observation, info, None)]
        while not over:
            reply = agent.spell(env.demonstrate(1.0, rng))
            observation, _, over, _, info = await env.step(agent.act(Reply(reply, reply)))
            texts += [reply, *(message.content for message in agent.observe(observation, info))]
    return texts


def write_tiny_model(task: str, folder: Path, seed: int = 0, family: str = "qwen3") -> None:
    """Wordle, math and search keep the chosen text that their published figures rest on."""
    if task not in _TASKS:
        raise InputError(
            f"'{task}' is none of {', '.join(_TASKS)}. For any other environment or recipe, "
            "use `agentrl tiny-model`."
        )
    if task == "wordle":
        write_model(_WORDLE_TEXT, folder, seed, family=family)
    elif task in ("math", "search"):
        env = Math(use_calculator=True) if task == "math" else Search(levels=(1,), people=4)
        write_model(asyncio.run(_teachers_text(env)), folder, seed, family=family)
    else:
        write_model_for(f"{task}/tiny", {}, folder, seed, family)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m agentrl_recipes.tiny_model", description=__doc__)
    parser.add_argument("task", choices=_TASKS, help="for others, see `agentrl tiny-model`")
    parser.add_argument("folder", type=Path, help="where to write the model")
    parser.add_argument("seed", type=int, nargs="?", default=0, help="of the weights (default: 0)")
    parser.add_argument("--family", choices=("qwen3", "qwen3.5"), default="qwen3")
    write_tiny_model(**vars(parser.parse_args()))
