"""The bytes that an update takes on a device, and the micro-batch that fits into them."""

from dataclasses import dataclass

import torch

from agentrl.config.cluster import DeviceKind
from agentrl.config.training import TrainerConfig
from agentrl.model.families import Family
from agentrl.model.kernels.sdpa import SdpaAttention
from agentrl.model.kernels.selection import Kernels, kernels_for
from agentrl.model.parameters import Parameters
from agentrl.trainer.head import logits_per_chunk
from agentrl.trainer.packing import max_keys

RESERVE = 0.15
"""The share of a device left for fragmentation, workspaces, collectives and uneven routing."""
_LEAST_TOKENS_ON_CPUS = 2048
# On each rank that shares a micro-batch. A longer one would hardly run faster.
_AMPLE_TOKENS = 16384
_TOKEN_STEP = 1024
# What the plain kernel and its layer save for each of a token's values.
_DELTA_RULE_BYTES = 100


def free_bytes(device: torch.device) -> float | None:
    """What this process may still take, short of the reserve. None on a CPU, which shares it."""
    if device.type == "cpu":
        return None
    module = torch.get_device_module(device.type)
    free, total = module.mem_get_info(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return float(free + cached - RESERVE * total)


@dataclass(frozen=True)
class Footprint:
    """Of an update on one rank, beyond the weights and AdamW's state."""

    family: Family
    parameters: Parameters
    trainer: TrainerConfig
    device: DeviceKind

    def micro_batch_tokens(self, longest_row: int, free: float | None) -> int:
        """The recipe's own choice, or else the most that fit into `free` bytes."""
        two_rows = 2 * longest_row  # so that the longest still shares its prefix with its group
        if self.trainer.micro_batch_tokens or free is None:
            return self.trainer.micro_batch_tokens or max(_LEAST_TOKENS_ON_CPUS, two_rows)
        least = max(longest_row, _TOKEN_STEP)
        sizes = range(max(_AMPLE_TOKENS * self._token_ranks, two_rows), least, -_TOKEN_STEP)
        return next((n for n in sizes if sum(self.peak(n, longest_row).values()) <= free), least)

    def peak(self, tokens: int, longest_row: int) -> dict[str, float]:
        """The parts at the worst moment of a backward pass, or of the optimizer's step."""
        trainer, model, degrees = self.trainer, self.family.config, self.trainer.parallel
        size, shards = self._size, degrees.ranks // degrees.replicas
        own_tokens = tokens / self._token_ranks
        saved, working = self._layer(tokens, longest_row)
        is_sharded = self.trainer.is_sharded
        inputs = (size if is_sharded else 4) * own_tokens * model.hidden_size
        kept = model.num_hidden_layers * (inputs if trainer.activation_checkpointing else saved)
        recomputed = saved if trainer.activation_checkpointing else 0
        logits = 4 * min(logits_per_chunk(self.device), tokens * model.vocab_size)

        # FSDP gathers a unit and the next one, and sums the gradients of the one before in fp32.
        head = model.vocab_size * model.hidden_size / degrees.tensor
        layer = self.parameters.layer / degrees.tensor + self.parameters.experts / degrees.expert
        trains = trainer.lora is None
        summing = trains * 4 * (1 + is_sharded / shards)
        if self.family.is_tied:  # whole until the end of the pass
            before = (1 + trains) * size * head + summing * layer
        else:
            before = is_sharded * summing * max(head, layer)
        # Without FSDP, autocast keeps a copy of each weight: for the backward pass, if that does
        # not compute the layer again.
        copies = size * layer * model.num_hidden_layers if size == 2 and not is_sharded else 0
        moments = [
            {
                "activations": kept + 16 * own_tokens * model.hidden_size,
                "logits": 6.5 * logits,
                "whole weights": size * ((1 + trains) * head + layer) + copies,
            },
            {
                "activations": kept + recomputed + working,
                "whole weights": before + (2 + trains) * size * layer + (not recomputed) * copies,
            },
            {
                "activations": kept,
                "whole weights": (size + summing) * max(head, layer) + 3 * size * layer,
            },
            {"AdamW's step": trains * 16 * head * degrees.tensor / shards},
        ]
        gradients = 0 if trainer.offload.parameters else 4 * self.parameters.trained / shards
        return {"gradients": gradients} | max(moments, key=lambda parts: sum(parts.values()))

    def _layer(self, tokens: int, longest_row: int) -> tuple[float, float]:
        """What a layer saves for its backward pass, and what more that takes while it runs."""
        family, heads = self.family, self.family.heads
        width, inner = family.config.hidden_size, family.inner_size
        queries, keys = heads.queries * heads.size, heads.keys * heads.size
        routed = width * family.experts_per_token
        kernels = kernels_for(self.device, self._size == 2, self.trainer.kernels)
        if not family.has_fused_layers:
            kernels = Kernels(kernels.attention)
        gathered = 2 * keys * (max_keys(tokens) if self.trainer.share_prefixes else tokens)
        if kernels.attention is SdpaAttention and self.device != "cpu":
            gathered *= 1 + queries // keys  # it repeats the key heads, and has masks
            gathered += 2 * self.trainer.share_prefixes * tokens * longest_row * self._token_ranks
        # Counted in traces. Without their kernels, norms keep fp32 copies.
        per_token = (4 if kernels.rms_norm else 10) * width + (3 if kernels.swiglu else 4) * inner
        if (
            self._size == 2 and not self.trainer.is_sharded
        ):  # autocast copies an fp32 input for each use
            per_token += (5 if kernels.rms_norm else 3) * width
        per_token += 3 * width * (self.trainer.parallel.tensor - 1)  # inputs, gathered whole
        mixing: float = tokens * (6 * queries + 4 * keys) + gathered
        for count, _, size in {shape.state for shape in family.cache.recurrent_layers.values()}:
            mixing = max(mixing, tokens * count * size * _DELTA_RULE_BYTES / self._size)
        saved = tokens * (per_token + 3 * routed) + mixing
        working = max(tokens * (2 * width + 2 * inner + 3 * routed), gathered)
        return self._size * saved / self._token_ranks, self._size * working / self._token_ranks

    @property
    def _size(self) -> int:
        return 2 if self.trainer.uses_bf16(self.device) else 4

    @property
    def _token_ranks(self) -> int:
        return self.trainer.parallel.context * self.trainer.parallel.tensor
