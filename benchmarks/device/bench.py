"""What the parts share: the device, the size of the work, and models of random weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from agentrl_recipes.tiny_model import write_tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentrl.config.cluster import DeviceKind
from benchmarks.made_up_episodes import Shape
from benchmarks.model_shapes import config_of

Figures = Iterator[tuple[str, object]]
"""A part yields them, and raises if they are wrong."""


@dataclass(frozen=True)
class Size:
    changes: dict[str, int]
    """To Qwen3-1.7B's config."""
    episodes: Shape
    context: int
    sft_steps: int
    rl_steps: int

    @property
    def config(self) -> Any:
        return config_of("Qwen3-1.7B", **self.changes)


FULL = Size({}, Shape(4, 8, turns=4, prompt=1000, reply=128, feedback=40), 5120, 600, 100)
SMALL = Size(
    {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 2048}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
    Shape(2, 4, turns=2, prompt=60, reply=8, feedback=4),
    context=128,
    sft_steps=40,
    rl_steps=2,
)
REPEATS = 3


@dataclass(frozen=True)
class Bench:
    kind: DeviceKind
    device: torch.device
    size: Size
    scratch: Path

    def tiny_model(self) -> Path:
        write_tiny_model("wordle", folder := self.scratch / "tiny")
        return folder

    def large_model(self) -> str:
        if not (folder := self.scratch / "large").exists():
            unfinished = self.scratch / "unfinished"
            with self.device:  # a CPU takes a minute to draw so many numbers
                model = AutoModelForCausalLM.from_config(self.size.config, dtype=torch.bfloat16)
            model.save_pretrained(unfinished)
            AutoTokenizer.from_pretrained(self.tiny_model()).save_pretrained(unfinished)
            unfinished.rename(folder)
        return str(folder)

    def speed(self, seconds: float, tokens: int, operations: int, rate: float) -> dict[str, float]:
        """Of an update that computed so many `tokens` of the episodes."""
        shape = self.size.episodes
        in_episodes = shape.groups * shape.group_size * (shape.tokens - shape.feedback - 1)
        return {
            "seconds": round(seconds, 3),
            "episode_tokens_per_s": round(in_episodes / seconds),
            "computed_tokens_per_s": round(tokens / seconds),
            "tflops": round(operations / seconds / 1e12, 1),
            "mfu": round(operations / seconds / rate, 3),
        }
