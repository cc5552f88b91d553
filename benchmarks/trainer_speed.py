"""The trainer alone, on made-up episodes, with prefixes shared and not.

python -m benchmarks.trainer_speed [--model NAME | --qwen3.5] [--work NAME] [trainer.KEY=VALUE ...]

It runs on one NPU, else one GPU, else the CPU, with that device's default precision and kernels.
"""

import argparse
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from agentrl_recipes.tiny_model import write_tiny_model
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM

from agentrl.config.loss import LossConfig
from agentrl.config.training import ModelConfig, TrainerConfig
from agentrl.model.devices.backend import find_device
from agentrl.trainer.rank import Rank, RankSetup
from agentrl.trainer.report import TrainerCounters
from benchmarks.machine import (
    MODEL,
    describe_machine,
    matmul_rate,
    peak_bytes,
    seconds_of,
    with_spread,
)
from benchmarks.made_up_episodes import Shape, made_up_groups
from benchmarks.model_shapes import config_of

SHAPES = {
    "tools": Shape(1, 8, turns=4, prompt=2000, reply=32, feedback=55),
    "row-per-turn": Shape(1, 8, turns=6, prompt=174, reply=16, feedback=39, dropped=8),
    "nothing-shared": Shape(8, 1, turns=6, prompt=174, reply=16, feedback=39),
}


def time_updates(
    rank: Rank, config: TrainerConfig, shape: Shape, repeats: int
) -> dict[bool, tuple[list[float], TrainerCounters]]:
    """By whether prefixes are shared: each update's seconds, and what one computed."""
    model, groups = rank.model, made_up_groups(shape, rank.model.config.vocab_size)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    counted: dict[bool, TrainerCounters] = {}

    def update(share: bool) -> None:
        rank.trainer._config = config.model_copy(update={"share_prefixes": share})
        counted[share] = rank.update(groups, schedule=1).counters
        assert counted[share].updates, "the gradient was not finite"

    update(True)
    for _ in range(repeats):  # in turns, so that a drift of the machine falls on both
        for share, times in seconds.items():
            times.append(seconds_of(lambda: update(share), model.device))  # noqa: B023
    return {share: (times, counted[share]) for share, times in seconds.items()}


def compare(rank: Rank, config: TrainerConfig, shape: Shape, repeats: int, rate: float) -> None:
    timed = time_updates(rank, config, shape, repeats)
    for share, (times, counted) in timed.items():
        tokens, used = counted.forward_tokens, counted.operations / median(times) / rate
        print(
            f"  sharing {'on ' if share else 'off'}  {with_spread(times, '.2f')} s  {tokens:7,} "
            f"tokens  {tokens / median(times):,.0f} tokens/s  {used:.0%} of the matmul rate"
        )
    predicted = timed[False][1].forward_tokens / timed[True][1].forward_tokens
    gains = [off / on for on, off in zip(timed[True][0], timed[False][0], strict=True)]
    print(
        f"  sharing is {with_spread(gains, '.2f')} times as fast: "
        f"{median(gains) / predicted:.0%} of the {predicted:.2f} that the tokens predict",
        flush=True,
    )


def write_hybrid(folder: Path) -> str:
    """A random sixth of Qwen3.5-0.8B: four of its layers, and that share of its vocabulary."""
    write_tiny_model("wordle", folder)  # for a tokenizer
    config = config_of("Qwen3.5-0.8B", num_hidden_layers=4, vocab_size=248320 // 6)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="trainer.KEY=VALUE")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--model", default=MODEL)
    which.add_argument("--qwen3.5", dest="hybrid", action="store_true", help=write_hybrid.__doc__)
    parser.add_argument("--work", action="append", choices=SHAPES)
    parser.add_argument("--repeats", type=int, choices=range(1, 101), metavar="N", default=3)
    args = parser.parse_args()
    keys = OmegaConf.from_dotlist([each.removeprefix("trainer.") for each in args.overrides])
    config = TrainerConfig.model_validate(OmegaConf.to_container(keys))
    if config.parallel.ranks > 1:
        parser.error("this benchmark runs on one device")
    shapes = {name: SHAPES[name] for name in args.work or SHAPES}
    context = max(shape.tokens for shape in shapes.values())
    with TemporaryDirectory() as folder:
        model = ModelConfig(
            path=write_hybrid(Path(folder, "qwen3.5")) if args.hybrid else args.model
        )
        rank = Rank(RankSetup(model, config, LossConfig(), context, find_device(None)))
    device, dtype = rank.model.device, rank.model.build.compute_dtype
    rate = matmul_rate(device, dtype)
    print(f"{model.path} in {dtype} on {describe_machine(device)}: {rate / 1e9:,.0f} GFLOP/s")
    for name, shape in shapes.items():
        print(f"{name}: {shape}", flush=True)
        compare(rank, config, shape, args.repeats, rate)
    print(f"Peak memory: {peak_bytes(device) / 2**30:.1f} GiB")
    rank.close()


if __name__ == "__main__":
    main()
