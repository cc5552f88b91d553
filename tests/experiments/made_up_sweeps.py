"""Run folders with chosen curves, written without training."""

import json

from support import write_lines

from agentrl import Episode
from agentrl.config.loading import load_recipe
from agentrl.config.stored import recipe_text
from agentrl.experiments.sweep.arms import folder_name, record_arms
from agentrl.store.episode_files import episode_file, write_episodes


def write_run(root, arm, seed, wins, sampled=100, scored=0, finished=True, **overrides):
    """`wins` is how many of 10 tasks it solves, before training and after each step."""
    folder = root / folder_name({"arm": arm}) / f"seed-{seed}"
    folder.mkdir(parents=True)
    record_arms(root, [{"arm": arm}])
    recipe = {"model": {"path": "m"}, "env": {"id": "e"}, "run": {"seed": seed, "steps": 99}}
    (folder / "recipe.yaml").write_text(recipe_text(load_recipe(recipe, overrides)))
    (folder / "run.json").write_text(json.dumps({"format": 1, "command": "train"}))
    tokens = {"engine/sampled_tokens": sampled, "scorer/tokens": scored}
    lines = [{"step": step, "success": won / 10, **tokens} for step, won in enumerate(wins)]
    write_lines(folder / "metrics.jsonl", lines[1:])
    for step, won in enumerate(wins):
        episodes = [
            Episode(env_id="e", seed=n, split="eval", step=step, group=n, success=n < won)
            for n in range(10)
        ]
        write_episodes(episode_file(folder / "episodes", step, "eval"), episodes)
    if finished:
        (folder / "summary.json").write_text(json.dumps({"steps": len(wins) - 1}))
    return folder
