"""What a curriculum saves against uniform drawing, on a task of mixed difficulty.

python -m benchmarks.curriculum [--seeds N ...] [--tokens N] [--rows N]

A tiny model learns by SFT to copy up to 5 digits, and then by RL on rows of 1 to 10 digits. The
arms of a seed have the same start, rows, evaluation and budget of sampled tokens.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import agentrl
from agentrl.authoring.tiny_model import write_model
from agentrl.experiments.intervals import paired_difference
from benchmarks.machine import describe_machine

ARMS: dict[str, dict[str, Any] | None] = {"uniform": None, "curriculum": {}}
_TAUGHT, _LONGEST = 5, 10


class Copy(agentrl.Env):
    def reset(self, *, options: Any = None, **_: Any) -> tuple[str, dict[str, Any]]:
        self._digits: str = options["task"]["prompt"]
        return self._digits, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        right = action == self._digits
        return "", float(right), True, False, {"success": right}

    def demonstrate(self, skill: float, rng: Any) -> str:
        return self._digits


def _rows(count: int, longest: int, seed: str) -> list[dict[str, str]]:
    rng = Random(seed)
    lengths = (1 + number % longest for number in range(count))
    return [{"prompt": "".join(rng.choices("0123456789", k=length))} for length in lengths]


def _recipe(model: Path, rows: list[dict[str, str]]) -> dict[str, Any]:
    return {
        "model": {"path": str(model)},
        "env": {"id": Copy},
        "tasks": {"train": rows},
        "rollout": {"tasks_per_step": 8, "max_turns": 1, "max_turn_tokens": _LONGEST + 2},
        "eval": {"tasks": 0},
    }


def taught_model(folder: Path, steps: int) -> Path:
    write_model(["0123456789"], folder / "random", seed=0)
    recipe = _recipe(folder / "random", _rows(5000, _TAUGHT, "sft"))
    run = {"dir": folder / "sft", "steps": steps, "save_every": steps}
    agentrl.sft(recipe, sft={"batch_size": 32}, trainer={"lr": 3e-3}, run=run)
    return folder / "sft" / "model"


def measure(model: Path, arm: str, seed: int, tokens: int, rows: int) -> dict[str, float]:
    held_out = [row for row in _rows(3 * rows, _LONGEST, "eval") if len(row["prompt"]) > 3]
    recipe = _recipe(model, _rows(rows, _LONGEST, f"train {seed}"))
    recipe["tasks"] |= {"eval": held_out, "curriculum": ARMS[arm]}
    with TemporaryDirectory() as folder:
        run = {"dir": folder, "seed": seed, "steps": tokens, "save_every": tokens}
        run["sampled_tokens"] = tokens
        agentrl.train(recipe, trainer={"lr": 3e-4}, eval={"tasks": len(held_out)}, run=run)
        steps = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
        evaluated = defaultdict(list)
        for episode in agentrl.read_episodes(folder):
            if episode.split == "eval":
                evaluated[episode.step].append(bool(episode.success))
    groups, usable, sampled = (
        sum(step[name] for step in steps)
        for name in ("groups", "groups_with_signal", "engine/sampled_tokens")
    )
    return {
        "steps": len(steps),
        "share of flat groups": 1 - usable / groups,
        "sampled tokens for a group that is not flat": sampled / max(usable, 1),
        "held-out success before": fmean(evaluated[0]),
        "held-out success after": fmean(evaluated[len(steps)]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--tokens", type=int, default=24_000)
    parser.add_argument("--rows", type=int, default=100)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        model = taught_model(Path(folder), steps=150)
        found = {
            arm: {seed: measure(model, arm, seed, args.tokens, args.rows) for seed in args.seeds}
            for arm in ARMS
        }
    print(f"Means of seeds {args.seeds}, on {describe_machine()}:")
    for name in found["uniform"][args.seeds[0]]:
        uniform, own = ({seed: of[name] for seed, of in found[arm].items()} for arm in ARMS)
        gain = paired_difference(own, uniform)
        assert gain is not None
        interval = "" if gain.low is None else f" (95%: {gain.low:+.3f} to {gain.high:+.3f})"
        print(
            f"{name}: uniform {fmean(uniform.values()):.3f}, curriculum {fmean(own.values()):.3f}, "
            f"difference {gain.mean:+.3f}{interval}"
        )


if __name__ == "__main__":
    main()
