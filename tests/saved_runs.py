"""Run folders with just the episodes that a test spells out."""

import json

from agentrl.config.loading import load_recipe
from agentrl.episode import Action, Episode, Turn
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.lineage import Lineage


def written_episode(rewards, states=None, reply="ok", observation="Go.", **fields):
    episode = Episode(
        **{"env_id": "x", "seed": 0, "split": "train", "step": 1, "group": 0} | fields
    )
    for number, reward in enumerate(rewards):
        turn = Turn(
            observation=observation,
            state=states[number] if states else f"turn {number}",
            kept=5 * number,
            added_ids=[40, 41, 42],
            sampled_ids=[50, 51],
            logprobs=[-0.1, -3.0],
            versions=[],
            finish_reason="stop",
            reply=reply,
            action=Action(reply),
            reward=reward,
            previous=episode.turns[-1] if number else None,
        )
        episode.turns.append(turn)
    return episode


def written_group(rewards, **fields):
    return [written_episode(each, index=index, **fields) for index, each in enumerate(rewards)]


def start_run(path, **overrides):
    recipe = load_recipe({"model": {"path": "/no/model"}, "env": {"id": "x"}}, overrides)
    RunFolder(path).begin(recipe, Lineage(command="train"), 0)
    return path


def add_step(run, episodes, /, **metrics):
    step, split = episodes[0].step, episodes[0].split
    write_episodes(episode_file(run / "episodes", step, split), episodes)
    if split == "train":
        reward = sum(episode.reward for episode in episodes) / len(episodes)
        with (run / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, "seconds": 1, "reward": reward} | metrics), file=file)
