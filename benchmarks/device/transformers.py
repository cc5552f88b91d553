"""The same update with transformers: rows packed without padding, and logits only at targets."""

from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from agentrl.config.loss import LossConfig
from agentrl.config.training import KernelsConfig
from agentrl.errors import describe
from agentrl.model.attention import Layout
from agentrl.model.kernels.selection import Kernels, kernels_for
from agentrl.trainer.packing import Branch, expand
from agentrl.trainer.rows import Row, mini_batch
from benchmarks.device.bench import REPEATS, Bench, Figures
from benchmarks.machine import matmul_rate, seconds_of
from benchmarks.made_up_episodes import made_up_groups
from benchmarks.model_shapes import operations_of

# With the rows in a pass. `varlen` is the kernel that AgentRL has on this device, so that a machine
# without flash-attn does not hold transformers to SDPA, which has to mask a pack of several rows.
_SETTINGS = [("sdpa", 1), ("varlen", 2), ("varlen", 4), ("varlen", 8)]


def varlen(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **given: Any) -> tuple[Tensor, None]:
    q_TNH, k_TNH, v_TNH = (each[0].transpose(0, 1).to(v.dtype) for each in (q, k, v))
    return given["attend"](q_TNH, k_TNH, v_TNH, given["scaling"])[None], None


AttentionInterface.register("varlen", varlen)


def backward(model: Any, rows: list[Row], kernels: Kernels) -> None:
    on_device = partial(torch.as_tensor, device=model.device)
    inputs = [row.ids.array()[:-1] for row in rows]
    starts = np.cumsum([0, *map(len, inputs)])
    nodes = [start + row.targets - 1 for start, row in zip(starts, rows, strict=False)]
    labels = np.concatenate([row.ids.array()[row.targets] for row in rows])
    layout = Layout(starts.tolist(), starts.tolist(), np.arange(starts[-1]))
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = model(
            on_device(np.concatenate(inputs)[None]),
            position_ids=on_device(layout.positions()[None]),
            logits_to_keep=on_device(np.concatenate(nodes)),
            use_cache=False,
            attend=kernels.attention(layout, model.device),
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
    unshared = expand([Branch(row, 0) for row in rows])
    work = len(unshared.tokens), operations_of(model.config).in_pass(unshared, backward=True)

    def update(pack: int) -> None:
        optimizer.zero_grad()
        for start in range(0, len(rows), pack):
            backward(
                model, rows[start : start + pack], kernels_for(bench.kind, True, KernelsConfig())
            )
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()

    for attention, pack in _SETTINGS:
        title = f"{attention}, {pack} in a pass"
        try:
            model.set_attn_implementation(attention)
            times = [seconds_of(partial(update, pack), bench.device) for _ in range(1 + REPEATS)]
        except RuntimeError as error:  # no memory, or the kernel failed
            yield title, describe(error)[:160]
            continue
        speeds.append(bench.speed(median(times[1:]), *work, rate))
        yield title, speeds[-1]
    assert speeds, "No setting ran."
    yield "fastest", min(speeds, key=lambda speed: speed["seconds"])
