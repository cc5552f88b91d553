"""AgentRL's side: `agentrl.train` with its defaults. Arguments: workload, model, steps, output."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import agentrl
from agentrl.engines.protocol import Engine, Sampling
from agentrl.metrics.terminal import Display
from agentrl.rollout.policies import ModelPolicy
from benchmarks.against_trl.workloads import LEARNING_RATE, WORKLOADS, Measured
from benchmarks.machine import peak_bytes


def main(name: str, model: str, steps: int, output: Path, **overrides: Any) -> None:
    work, last = WORKLOADS[name], time.perf_counter()

    def record(display: Display, step: int, steps: int, metrics: Any) -> None:
        nonlocal last
        before, last = last, time.perf_counter()
        Measured(
            seconds=last - before,
            sampling_seconds=metrics["time/waiting"] + metrics["time/syncing"],
            prefilled_tokens=metrics["engine/prefilled_tokens"],
            sampled_tokens=metrics["engine/sampled_tokens"],
            forward_tokens=metrics["trainer/forward_tokens"],
            trained_tokens=metrics["trainer/trained_tokens"],
            grad_norm=metrics["grad_norm"],
            peak_bytes=peak_bytes(),
        ).append_to(output)

    def never_stopping(engine: Engine, sampling: Sampling, *wants: bool) -> ModelPolicy:
        return ModelPolicy(engine, replace(sampling, stop_ids=frozenset()), *wants)

    recipe = {
        "model": {"path": model},
        "env": {
            "id": f"{work.env.__module__}:{work.env.__name__}",
            "options": {"turns": work.turns},
        },
        "rollout": {
            "tasks_per_step": work.tasks,
            "group_size": work.group_size,
            "max_turn_tokens": work.reply_tokens,
        },
        "trainer": {"lr": LEARNING_RATE},
        "cluster": {"device": "cpu"},
        "eval": {"tasks": 0},
        "run": {"dir": str(output.with_suffix("")), "steps": steps, "save_every": steps},
    }
    with (
        patch.object(Display, "step", record),
        patch("agentrl.run.runtime.ModelPolicy", never_stopping),
    ):
        agentrl.train(recipe, **overrides)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
