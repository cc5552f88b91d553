"""Any decoder that transformers implements: its own module, with our attention plugged in."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from agentrl.model.building import Build
from agentrl.model.families.family import CacheShape, Family, Parts
from agentrl.model.families.general_layers import Network, adapt, has_experts
from agentrl.model.hf.json_files import read_fields, write_fields
from agentrl.model.hf.weights import HEAD, Piece, WeightNames, expert_pieces, projections_in

# Where checkpoints keep the decoder, and its head. The first two have a vision tower beside it.
_PREFIXES = {
    "model.language_model.": "lm_head.",
    "language_model.model.": "language_model.lm_head.",
    "model.": "lm_head.",
}
# Earlier ones may take a token's place in the batch for its position, which only long rows show.
_LEAST_VERSION = "5.27"
_MIXTRALS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class TransformersFamily(Family):
    """Builds a model from transformers' own decoder. Subclass it to add or change a family."""

    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    """The `layer_types` of a config that this family can run on a prefix tree."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        config = self.config
        if Version(transformers.__version__) < Version(_LEAST_VERSION):
            self.refuse(f"it needs transformers {_LEAST_VERSION} or newer.")
        if source.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            self.refuse("transformers has no causal language model for it.")
        if others := set(getattr(config, "layer_types", None) or ()) - set(self.layer_types):
            self.refuse(f"it has layers of the type {min(others)}.")
        if not getattr(config, "num_attention_heads", None):
            self.refuse("it has no attention.")

    @property
    def cache(self) -> CacheShape:
        kinds = getattr(self.config, "layer_types", None) or ["sliding_attention"]
        window = self._first("sliding_window") if "sliding_attention" in kinds else 0
        return super().cache._replace(window=window or None)

    def skeleton(self, build: Build) -> Network:
        plain = self.plain_model()
        if not (hasattr(plain, "lm_head") and hasattr(getattr(plain, "model", None), "layers")):
            self.refuse("its module is not made of model.layers and lm_head.")
        network = Network(plain, self.is_tied, build.value_head, build.kernels.experts)
        self.replace_layers(network.model)
        if build.lora is not None:
            adapt(network, build.lora)
        return network

    def replace_layers(self, body: Any) -> None:
        """Override this to put in layers that mix tokens in their own way."""

    def parts(self, module: Any) -> Parts:
        body = module.model
        experts = [next(filter(has_experts, layer.modules()), None) for layer in body.layers]
        return Parts(body.get_input_embeddings(), body, experts, [module.lm_head])

    def initialize(self, module: Any, build: Build) -> None:
        module.initialize(build.device)

    def weight_names(self, stored: Collection[str]) -> WeightNames:
        return _AsStored(self.config, stored)

    def write_config(self, source: Path, folder: Path, dtype: str) -> None:
        """As it came, so that whatever read the model reads its export."""
        fields = read_fields(source / "config.json")
        for part in [fields, *(fields[name] for name in self.source.sub_configs if name in fields)]:
            if isinstance(part, dict):
                part |= {"dtype": dtype, "torch_dtype": dtype}
        write_fields(folder / "config.json", fields)

    def vllm_flags(self) -> dict[str, Any]:
        kind = self.config.model_type
        flags: dict[str, Any] = {} if self.source is self.config else {"language_model_only": True}
        if kind in ("mistral", "ministral", "ministral3", "mixtral"):
            # Their folders also hold the model in Mistral's own format, which vLLM would prefer.
            flags |= {"config_format": "hf", "load_format": "safetensors", "tokenizer_mode": "hf"}
        if kind == "deepseek_v3":  # transformers routes so, whatever config.json says
            flags["hf_overrides"] = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        return flags


class _AsStored(WeightNames):
    """The layout that the model's own files have."""

    def __init__(self, config: Any, stored: Collection[str]) -> None:
        self._config, self._stored = config, set(stored)
        found = (p for p in _PREFIXES if any(name.startswith(f"{p}layers.") for name in stored))
        self._body = next(found, "model.")
        self._is_mixtral = any(".block_sparse_moe.experts." in name for name in stored)
        self.embedding, self.head = map(self.stored_name, (self.embedding, HEAD))

    def stored_name(self, name: str) -> str:
        part, _, rest = name.partition(".")
        if self._is_mixtral:
            rest = rest.replace(".mlp.", ".block_sparse_moe.")
        return (self._body if part == "model" else _PREFIXES[self._body]) + rest

    def adapter_name(self, name: str) -> str:
        return name if self._body == "model." else name.replace(".", ".language_model.", 1)

    def pieces(self, name: str, shape: Sequence[int]) -> list[Piece]:
        experts, _, stack = (own := self.stored_name(name)).rpartition(".")
        if stack not in ("gate_up_proj", "down_proj") or own in self._stored:
            return [Piece(own)]
        rows = projections_in(stack, shape[1])
        if self._is_mixtral:
            rows = {_MIXTRALS[projection]: part for projection, part in rows.items()}
        return expert_pieces(experts, shape[0], rows)

    def is_carried(self, name: str) -> bool:
        """A vision tower, and the layers that predict further tokens."""
        if layer := re.match(rf"{re.escape(self._body)}layers\.(\d+)\.", name):
            extra = int(layer[1]) - int(self._config.num_hidden_layers)
            return 0 <= extra < int(getattr(self._config, "num_nextn_predict_layers", 0) or 0)
        is_text = name.startswith((self._body, _PREFIXES[self._body]))
        return name.startswith("mtp.") or (self._body != "model." and not is_text)
