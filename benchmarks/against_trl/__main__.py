"""Seconds per training step, in AgentRL and then in TRL, on the CPU. `make bench`"""

import argparse
import math
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from agentrl.config.training import ModelConfig
from agentrl.model.hf.files import open_model
from benchmarks.against_trl.workloads import WORKLOADS, Measured
from benchmarks.machine import MODEL, describe_machine, matmul_rate, with_spread
from benchmarks.model_shapes import operations_of


def measure(
    python: str, side: str, name: str, model: str, steps: int, *settings: str
) -> list[Measured]:
    """In a process of its own."""
    variables = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "HF_HUB_DISABLE_TELEMETRY": "1"}
    with TemporaryDirectory() as folder:
        output = Path(folder, "steps.jsonl")
        module = f"benchmarks.against_trl.with_{side.lower()}"
        result = subprocess.run(
            [python, "-m", module, name, model, str(steps), output, *settings],
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        if result.returncode:
            sys.exit(f"{side} failed on {name}:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
        measured = Measured.all_in(output)
    wanted = WORKLOADS[name].sampled_tokens
    for step in measured:
        is_whole = step.sampled_tokens == step.trained_tokens == wanted
        if not (is_whole and 0 < step.grad_norm < math.inf):
            sys.exit(f"{side} was to sample and train {wanted} tokens of {name}, but did: {step}")
    return measured


def fastest_micro_batch(trial: Callable[[int], Measured], episodes: int, free_bytes: int) -> int:
    """Of 1, 2, 4 and so on, as far as the memory goes. `trial` trains one step at a size."""
    seconds, size = dict[int, float](), 1
    while episodes % size == 0:
        step = trial(size)
        seconds[size] = step.seconds - step.sampling_seconds
        print(
            f"TRL trains in {seconds[size]:.1f} s and {step.peak_bytes / 2**30:.1f} GiB "
            f"with micro-batches of {size}",
            flush=True,
        )
        if 2 * step.peak_bytes > free_bytes:  # the next could take that much
            break
        size *= 2
    return min(seconds, key=seconds.__getitem__)


def operations(config: Any, side: str, step: Measured) -> float:
    # On a CPU, TRL runs the head on every token, and once more in the backward pass.
    head_passes = 4 * step.forward_tokens if side == "TRL" else 3 * step.trained_tokens
    layer_passes = step.prefilled_tokens + step.sampled_tokens + 3 * step.forward_tokens
    return operations_of(config).with_weights(layer_passes, step.sampled_tokens + head_passes)


def report(sides: dict[str, list[Measured]], config: Any, rate: float) -> None:
    print("         seconds a step (range)  sampling  training  prefilled  sampled  in trainer"
          "  peak GiB  of matmul rate")  # fmt: skip
    for side, steps in sides.items():
        share = median(operations(config, side, step) / step.seconds for step in steps) / rate
        print(
            f"{side:8} {with_spread([step.seconds for step in steps], '.2f'):26}"
            f"{median(step.sampling_seconds for step in steps):6.2f}"
            f"{median(step.seconds - step.sampling_seconds for step in steps):10.2f}"
            f"{fmean(step.prefilled_tokens for step in steps):11,.0f}"
            f"{fmean(step.sampled_tokens for step in steps):9,.0f}"
            f"{fmean(step.forward_tokens for step in steps):12,.0f}"
            f"{steps[-1].peak_bytes / 2**30:10.2f}{share:16.0%}"
        )
    ours, theirs = ([step.seconds for step in steps] for steps in sides.values())
    floor = median(operations(config, "AgentRL", step) for step in sides["AgentRL"]) / rate
    print(
        f"AgentRL is {median(theirs) / median(ours):.2f} times as fast "
        f"({min(theirs) / max(ours):.2f} to {max(theirs) / min(ours):.2f}), in "
        f"{sides['AgentRL'][-1].peak_bytes / sides['TRL'][-1].peak_bytes:.0%} of the memory."
        f"\nIts matmuls with weights would take {floor:.1f} s at the full rate: a limit of "
        f"{median(theirs) / floor:.1f}, were attention and all else free.",
        flush=True,
    )


def compare(name: str, model: str, steps: int, trl_python: str) -> dict[str, list[Measured]]:
    work = WORKLOADS[name]
    print(
        f"\n{name}: {work.tasks} x {work.group_size} episodes, {work.turns} x "
        f"{work.reply_tokens} sampled tokens, {steps} steps after one to warm up",
        flush=True,
    )
    trl = partial(measure, trl_python, "TRL", name, model)
    free = psutil.virtual_memory().available
    size = fastest_micro_batch(lambda size: trl(1, str(size), "trial")[0], work.episodes, free)
    print(f"TRL runs with its fastest, {size}.", flush=True)
    return {
        "AgentRL": measure(sys.executable, "AgentRL", name, model, 1 + steps)[1:],
        "TRL": trl(1 + steps, str(size))[1:],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, choices=range(1, 101), metavar="N", default=3)
    args = parser.parse_args()
    config, rate = open_model(ModelConfig(path=args.model)).config, matmul_rate()
    print(f"{args.model} in fp32 on {describe_machine()}: matmuls reach {rate / 1e9:.0f} GFLOP/s.")
    print(
        "TRL uses its stock generation, which prefills the history again on each turn, and torch's "
        f"own matmuls, which reach {matmul_rate(ways=(torch.mm,)) / 1e9:.0f} GFLOP/s. "
        "Activation checkpointing is off on both sides."
    )
    for name in args.work:
        report(compare(name, args.model, args.steps, args.trl_python), config, rate)


if __name__ == "__main__":
    main()
