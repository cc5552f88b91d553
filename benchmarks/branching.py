"""What a leaf of a branched group costs, beside an independent episode.

python -m benchmarks.branching [--model NAME] [--steps N]
"""

import argparse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.against_trl import with_agentrl
from benchmarks.against_trl.workloads import WORKLOADS, Measured
from benchmarks.machine import MODEL, describe_machine

_BRANCHED = {"rollout.branching.roots": 2, "advantage.estimator": "tree"}
ARMS: dict[str, dict[str, Any]] = {
    "independent": {},
    "branched": _BRANCHED,
    "branched, each leaf trained whole": _BRANCHED | {"trainer.share_prefixes": False},
}
_COLUMNS = "sampled_tokens", "prefilled_tokens", "forward_tokens", "sampling_seconds", "seconds"


def cost_of_a_leaf(model: str, steps: int, overrides: dict[str, Any]) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        output = Path(folder, "steps.jsonl")
        own = overrides | {"rollout.tasks_per_step": 1}
        with_agentrl.main("wordle", model, 1 + steps, output, **own)
        _warm_up, *measured = Measured.all_in(output)
    leaves = WORKLOADS["wordle"].group_size
    return {name: fmean(getattr(step, name) for step in measured) / leaves for name in _COLUMNS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, choices=range(1, 101), metavar="N", default=3)
    args = parser.parse_args()
    costs = {arm: cost_of_a_leaf(args.model, args.steps, own) for arm, own in ARMS.items()}
    print(f"For each leaf, with {args.model} on {describe_machine()}:")
    for arm, cost in costs.items():
        print(f"{arm}: " + ", ".join(f"{name} {value:.2f}" for name, value in cost.items()))


if __name__ == "__main__":
    main()
