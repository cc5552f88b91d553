"""The same update with transformers: rows packed without padding, and logits only at targets."""

from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from agentrl.config.loss import LossConfig
from agentrl.errors import describe
from agentrl.trainer.rows import Row, mini_batch
from benchmarks.device.bench import REPEATS, Bench, Figures
from benchmarks.machine import matmul_rate, seconds_of
from benchmarks.made_up_episodes import made_up_groups

# With the rows in a pass. SDPA has to mask a pack of several, so it is tried on a lone row too.
_SETTINGS = [("sdpa", 1), ("sdpa", 4), ("flash_attention_2", 4), ("flash_attention_2", 8)]


def backward(model: Any, rows: list[Row]) -> None:
    on_device = partial(torch.as_tensor, device=model.device)
    inputs = [row.ids.array()[:-1] for row in rows]
    starts = np.cumsum([0, *map(len, inputs)])
    nodes = [start + row.targets - 1 for start, row in zip(starts, rows, strict=False)]
    labels = np.concatenate([row.ids.array()[row.targets] for row in rows])
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = model(
            on_device(np.concatenate(inputs)[None]),
            position_ids=on_device(np.concatenate([np.arange(len(ids)) for ids in inputs])[None]),
            logits_to_keep=on_device(np.concatenate(nodes)),
            use_cache=False,
        ).logits[0]
    losses = torch.nn.functional.cross_entropy(logits.float(), on_device(labels), reduction="none")
    weights = np.concatenate([row.advantages * row.weights for row in rows])
    (losses * on_device(weights, dtype=torch.float32)).sum().backward()


def measure(bench: Bench) -> Figures:
    rate, speeds = matmul_rate(bench.device, torch.bfloat16), []
    model: Any = AutoModelForCausalLM.from_pretrained(bench.large_model(), dtype=torch.float32)
    model.to(bench.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=bench.kind != "npu")
    groups = made_up_groups(bench.size.episodes, model.config.vocab_size)
    rows = mini_batch(groups, LossConfig()).rows
    tokens, targets = sum(len(row.ids) - 1 for row in rows), sum(len(row.targets) for row in rows)

    def update(pack: int) -> None:
        optimizer.zero_grad()
        for start in range(0, len(rows), pack):
            backward(model, rows[start : start + pack])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()

    for attention, pack in _SETTINGS:
        title = f"{attention}, {pack} in a pass"
        try:
            model.set_attn_implementation(attention)
            times = [seconds_of(partial(update, pack), bench.device) for _ in range(1 + REPEATS)]
        except (ImportError, ValueError, RuntimeError) as error:  # no such kernel, or no memory
            yield title, describe(error)[:160]
            continue
        speeds.append(bench.speed(median(times[1:]), tokens, targets, rate))
        yield title, speeds[-1]
    assert speeds, "No setting ran."
    yield "fastest", min(speeds, key=lambda speed: speed["seconds"])
