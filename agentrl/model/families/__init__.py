"""Which family builds a model. A family is imported when it is asked for, since that takes long."""

from typing import Any

from agentrl.errors import InputError
from agentrl.model.families.family import Family
from agentrl.plugins import installed_plugins, load_plugin

__all__ = ["Family", "family_class", "family_of"]

_GROUP = "agentrl.families"
_ON_TORCHTITAN, _QWEN3_5 = "native:TorchTitanFamily", "qwen3_5:Qwen35Family"
_BUILT_IN = {
    **dict.fromkeys(["qwen3", "qwen3_moe", "qwen2", "llama"], _ON_TORCHTITAN),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], _QWEN3_5),
}


def family_class(model_type: str) -> type[Family]:
    """An installed entry point of that name comes first."""
    is_installed = model_type in installed_plugins(_GROUP).names
    built_in = f"{__name__}.{_BUILT_IN.get(model_type, 'general:TransformersFamily')}"
    found = load_plugin(f"{_GROUP}.{model_type}", model_type if is_installed else built_in, _GROUP)
    if not (isinstance(found, type) and issubclass(found, Family)):
        raise InputError(f"{_GROUP}.{model_type}: that entry point is no subclass of Family.")
    return found


def family_of(source: Any) -> Family:
    """`source` is transformers' config, as config.json has it."""
    return family_class(source.model_type)(source)
