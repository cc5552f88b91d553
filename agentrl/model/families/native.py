"""Qwen3, Qwen3-MoE, Qwen2 and Llama, on TorchTitan's model and all of its parallelisms."""

import copy
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from agentrl.config.training import LoraConfig, ParallelConfig
from agentrl.errors import InputError
from agentrl.model import titan
from agentrl.model.building import Build
from agentrl.model.families.architecture import Architecture
from agentrl.model.families.family import Family, Parts
from agentrl.model.hf.json_files import read_fields, write_fields
from agentrl.model.hf.weights import HEAD, Piece, WeightNames, expert_pieces

_MODULE_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention": "self_attn",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "moe": "mlp",
    "inner_experts": "experts",
    "w1_EFD": "gate_proj",
    "w2_EDF": "down_proj",
    "w3_EFD": "up_proj",
}
_ONLY_IN_TITAN = ("qkv_linear", "router", "routed_experts")
_CONFIG_NAMES = {
    "q_proj": "wq",
    "k_proj": "wkv",
    "v_proj": "wkv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
_STATIC_ROPE_TYPES = ("default", "linear", "yarn", "llama3")


def hugging_face_name(name: str) -> str:
    parts = [
        _MODULE_NAMES.get(part, part) for part in name.split(".") if part not in _ONLY_IN_TITAN
    ]
    return name if name == HEAD else ".".join(["model", *parts])


class _Names(WeightNames):
    def stored_name(self, name: str) -> str:
        return hugging_face_name(name)

    def pieces(self, name: str, shape: Sequence[int]) -> list[Piece]:
        if len(shape) < 3:
            return super().pieces(name, shape)
        experts, _, projection = self.stored_name(name).rpartition(".")
        return expert_pieces(experts, shape[0], {projection: range(shape[1])})


class TorchTitanFamily(Family):
    has_fused_layers = True

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        rope = source.rope_parameters
        fields = {
            "hidden_act": (source.hidden_act, ("silu", "swish")),
            "attention_dropout": (source.attention_dropout, (0, None)),
            "rope_type": (rope["rope_type"], _STATIC_ROPE_TYPES),
            "partial_rotary_factor": (rope.get("partial_rotary_factor"), (1, None)),
            "rope_interleaved": (getattr(source, "rope_interleaved", None), (False, None)),
            "sliding_window": (getattr(source, "sliding_window", None), (None,)),
            "is_causal": (getattr(source, "is_causal", None), (True, None)),
        }
        for name, (value, allowed) in fields.items():
            if value not in allowed:
                self.refuse(f"config.json sets {name} to {value!r}.")
        if rope["rope_type"] == "yarn":
            _spell_out_yarn_scale(source)

    @property
    def experts(self) -> int:
        return super().experts if self.source.model_type == "qwen3_moe" else 0

    def check_degrees(self, degrees: ParallelConfig) -> None:
        heads, experts = self.heads.keys, self.experts
        if heads % degrees.tensor:
            raise InputError(
                f"trainer.parallel.tensor: {degrees.tensor} does not divide the model's {heads} "
                "key-value heads. trainer.parallel.context has no such limit."
            )
        if experts and degrees.tensor > 1 and degrees.expert == 1:
            # TorchTitan can split each expert instead, but then its gradients are wrong.
            raise InputError(
                "trainer.parallel.tensor needs trainer.parallel.expert for this model."
            )
        if degrees.expert > 1 and (not experts or experts % degrees.expert):
            raise InputError(
                f"trainer.parallel.expert: {degrees.expert} ranks cannot divide {experts} experts."
            )

    def skeleton(self, build: Build) -> Any:
        degrees = build.mesh.degrees
        config = Architecture(self, build.max_context, build.kernels).model(build.value_head)
        if degrees.tensor > 1 or degrees.expert > 1:
            titan.set_qwen3_sharding_config(config, enable_sp=True, enable_ep=degrees.expert > 1)
            if build.value_head:  # one output cannot be split, so it is replicated as a norm is
                config.lm_head.sharding_config.state_shardings = (
                    config.norm.sharding_config.state_shardings
                )
        return (config if build.lora is None else _with_adapters(config, build.lora)).build()

    def parts(self, module: Any) -> Parts:
        experts = [
            layer.moe.routed_experts.inner_experts if layer.moe_enabled else None
            for layer in module.layers.values()
        ]
        return Parts(module.tok_embeddings, module, experts, [module.norm, module.lm_head])

    def parallelize(self, module: Any, build: Build) -> None:
        module.parallelize(build.mesh.dims)
        if module.enable_weight_tying:
            module.tok_embeddings.weight = module.lm_head.weight

    def initialize(self, module: Any, build: Build) -> None:
        module.init_states(buffer_device=build.device)
        first, *others = (layer.attention.rope for layer in module.layers.values())
        for rope in others:  # a long context's table would take gigabytes, were each to keep one
            rope.cache = first.cache
        _freeze_padding(module.tok_embeddings, self.config.pad_token_id)

    def weight_names(self, stored: Collection[str]) -> WeightNames:
        return _Names()

    def write_config(self, source: Path, folder: Path, dtype: str) -> None:
        """So that transformers 4 and 5 and vLLM agree."""
        config = copy.deepcopy(self.config)
        config.dtype = dtype
        config.save_pretrained(folder)
        fields, rope = read_fields(folder / "config.json"), dict(config.rope_parameters)
        fields |= {"torch_dtype": dtype, "rope_theta": rope.pop("rope_theta")}
        if rope["rope_type"] != "default":
            fields["rope_scaling"] = rope
        if self.experts:
            fields["num_experts"] = self.experts
        write_fields(folder / "config.json", fields)

    def vllm_flags(self) -> dict[str, Any]:
        rope = dict(self.config.rope_parameters)
        # From the model's own file, vLLM might read another scale.
        return {"hf_overrides": {"rope_parameters": rope}} if rope["rope_type"] == "yarn" else {}


def _spell_out_yarn_scale(config: Any) -> None:
    """transformers reads `attention_factor`, and vLLM `attn_factor`, a multiple of the usual."""
    rope = config.rope_parameters
    stretch = config.max_position_embeddings / rope["original_max_position_embeddings"]
    rope["factor"] = rope.get("factor") or stretch
    usual = 1 + 0.1 * math.log(max(rope["factor"], 1))
    vllms = rope.get("attn_factor", 1) * (usual if rope.pop("apply_yarn_scaling", True) else 1)
    if rope.get("attention_factor") is None and vllms != usual:
        rope["attention_factor"] = vllms
    scale = float(ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")[1])
    rope |= {"attention_factor": scale, "attn_factor": scale / usual}


def _with_adapters(config: Any, lora: LoraConfig) -> Any:
    present = {name.rpartition(".")[2] for name, *_ in config.traverse(titan.Linear.Config)}
    if not (targets := present.intersection(_CONFIG_NAMES[name] for name in lora.targets)):
        raise InputError("trainer.lora.targets: this model has those only in its experts.")
    converter = titan.LoRAConverter.Config(
        rank=lora.rank, alpha=lora.scale * lora.rank, target_modules=sorted(targets)
    )
    return converter.build().convert(config)


def _freeze_padding(embedding: Any, pad_id: int | None) -> None:
    """As in transformers, looking up the padding token gives its embedding no gradient."""
    rows, start = embedding.num_embeddings, 0
    if (group := embedding.tp_group) is not None:  # it looks up in its own rows
        share = -(-rows // group.size())
        start = share * group.rank()
        rows = min(share, rows - start)
    if pad_id is not None and start <= pad_id < start + rows:
        embedding.padding_idx = pad_id - start
