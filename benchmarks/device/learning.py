"""`wordle/tiny` in bf16, with six words and two guesses, so that blind play wins a third."""

import json
from typing import Any

import agentrl
from benchmarks.device.bench import FULL, Bench, Figures


def measure(bench: Bench) -> Figures:
    game: dict[str, Any] = {"env.options.words": 6, "env.options.guesses": 2}
    game |= {"trainer.precision": "bf16", "eval.tasks": 4 * bench.size.rl_steps}
    run = {"dir": bench.scratch / "sft", "steps": bench.size.sft_steps}
    imitator = agentrl.sft("wordle/tiny-sft", **game, model={"path": bench.tiny_model()}, run=run)
    run = {"dir": bench.scratch / "rl", "steps": bench.size.rl_steps}
    game |= {"model.path": imitator["model"], "trainer.lr": 1e-3}
    summary = agentrl.train("wordle/tiny", **game, run=run)  # it stops if the gap is too wide

    lines = list(map(json.loads, (bench.scratch / "rl/metrics.jsonl").read_text().splitlines()))
    yield "steps", summary["steps"]
    yield "updates", (updates := sum(line["trainer/updates"] for line in lines))
    yield "logprob_gap_of_the_worst_step", max(line["logprob_gap"] for line in lines)
    yield "logprob_gap_of_the_worst_token", max(line["logprob_gap_max"] for line in lines)
    assert summary["before"] and summary["after"]
    yield "success_before", (before := summary["before"]["success"] or 0)
    yield "success_after", (after := summary["after"]["success"] or 0)
    assert updates, "No step changed the weights."
    yield "learning_is_checked", bench.size is FULL  # the small run is too short for it
    if bench.size is FULL:
        assert after >= max(0.9, before + 0.2), "It did not learn to read the feedback."
