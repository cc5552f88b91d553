"""What a model family supplies: building, weight names, sharding, and its cache for sampling."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
import transformers

from agentrl.config.training import ParallelConfig
from agentrl.errors import InputError, describe

if TYPE_CHECKING:
    from agentrl.model.building import Build
    from agentrl.model.hf.weights import WeightNames


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class StateShape(NamedTuple):
    """What a recurrent layer carries from one token to the next."""

    history: tuple[int, ...]
    """Its convolution's last inputs."""
    state: tuple[int, ...]


class CacheShape(NamedTuple):
    attention_layers: list[int]
    """Each keeps a key and a value for every token."""
    window: int | None = None
    """The most keys that a query sees, in the layers that have a limit."""
    recurrent_layers: Mapping[int, StateShape] = {}


class Parts(NamedTuple):
    """The modules that are checkpointed and sharded, each as a unit."""

    embedding: Any
    body: Any
    """Its `layers` holds the layers."""
    experts: list[Any]
    """Each layer's stack of routed experts, or None."""
    ending: list[Any]
    """The head, after what is gathered with it."""

    @property
    def layers(self) -> list[Any]:
        return list(self.body.layers.children())


class Family(ABC):
    """Builds, shards and exports one kind of model. It refuses an unsupported config."""

    has_fused_layers = False
    """Whether it builds its norms, rotary embedding and SwiGLU on `Build.kernels`."""
    served_in_fp32: tuple[str, ...] = ()
    """The endings of the names of weights that are never exported or synced in less."""

    def __init__(self, source: Any) -> None:
        self.source = source
        """transformers' config, with any vision tower's."""
        self.config = source.get_text_config()
        if getattr(source, "quantization_config", None) is not None:
            self.refuse("config.json has a quantization_config. Use the unquantized weights.")

    def refuse(self, reason: str) -> NoReturn:
        """Stop with an error that says why this model cannot be trained."""
        raise InputError(f"model.path: this {self.source.model_type} cannot be trained: {reason}")

    @property
    def heads(self) -> Heads:
        """The numbers of query heads and key heads, and the size of a head."""
        queries, usual = self.config.num_attention_heads, self.config.hidden_size
        size = self._first("qk_head_dim", "head_dim") or usual // queries
        return Heads(queries, self._first("num_key_value_heads") or queries, size)

    @property
    def experts(self) -> int:
        """The number of routed experts in a layer, or 0."""
        return self._first("num_experts", "num_local_experts", "n_routed_experts")

    @property
    def experts_per_token(self) -> int:
        """The number of routed experts that each token goes through, or 0."""
        return self._first("num_experts_per_tok") if self.experts else 0

    @property
    def inner_size(self) -> int:
        """The width of the feed-forward layers that a token passes through, in one layer."""
        if not self.experts:
            return self._first("intermediate_size") or 4 * int(self.config.hidden_size)
        each = self._first("moe_intermediate_size", "intermediate_size")
        chosen = self.experts_per_token + self._first("n_shared_experts")
        return each * chosen + self._first("shared_expert_intermediate_size")

    @property
    def is_tied(self) -> bool:
        """Whether the output head shares the embedding's weights."""
        return bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def cache(self) -> CacheShape:
        """Which layers keep keys and values during sampling, and which keep a recurrent state."""
        return CacheShape(list(range(self.config.num_hidden_layers)))

    def check_degrees(self, degrees: ParallelConfig) -> None:
        """Refuse parallel degrees that the family does not support."""
        for name in ("tensor", "expert"):
            if getattr(degrees, name) > 1:
                raise InputError(
                    f"trainer.parallel.{name}: {self.source.model_type} has no {name} "
                    "parallelism. Use trainer.parallel.fsdp and trainer.parallel.context."
                )

    def plain_model(self) -> Any:
        """Return transformers' own model with random weights, for the start-up check."""
        try:
            return transformers.AutoModelForCausalLM.from_config(
                copy.deepcopy(self.config), attn_implementation="eager", dtype=torch.float32
            )
        except Exception as error:
            self.refuse(f"transformers cannot build it from config.json. {describe(error)}")

    @abstractmethod
    def skeleton(self, build: Build) -> Any:
        """The module on the meta device, with its adapters. It takes ids and positions of shape
        (1, tokens), a `Mixing` and a `Read`, and its `lm_head` has `project`."""

    @abstractmethod
    def parts(self, module: Any) -> Parts:
        """Return the modules that are checkpointed and sharded, each as a unit."""

    def parallelize(self, module: Any, build: Build) -> None:  # noqa: B027 (most have none)
        """Tensor and expert parallelism, before FSDP."""

    @abstractmethod
    def initialize(self, module: Any, build: Build) -> None:
        """Once it has memory: tie its weights, and compute the buffers that no file holds."""

    @abstractmethod
    def weight_names(self, stored: Collection[str]) -> WeightNames:
        """Map the module's weights to those of the model's files, whose names are `stored`."""

    @abstractmethod
    def write_config(self, source: Path, folder: Path, dtype: str) -> None:
        """Write an export's config.json into `folder`. `source` is the starting model's folder."""

    def vllm_flags(self) -> dict[str, Any]:
        """Return the flags that vLLM needs to serve this model."""
        return {}

    @property
    def vllm_returns_routing(self) -> bool:
        """vLLM keeps the routers' choices beside the keys of a layer without a window."""
        kinds = getattr(self.config, "layer_types", None) or ()
        return self.experts > 0 and (self.cache.window is None or "full_attention" in kinds)

    def _first(self, *names: str) -> int:
        """The first of these that the config sets, or 0."""
        return int(next(filter(None, (getattr(self.config, name, 0) for name in names)), 0))
