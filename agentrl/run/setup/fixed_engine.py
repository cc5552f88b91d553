"""An embedded engine for a model that is not the policy, with its own tokenizer and template."""

from agentrl.config.playing import DEFAULT_CONTEXT
from agentrl.config.schema import Recipe
from agentrl.config.training import ModelConfig
from agentrl.engines.batcher import default_cache_tokens
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.model.building import Build
from agentrl.model.decoder import Decoder
from agentrl.model.devices.backend import claim_device, find_device
from agentrl.model.devices.compute import ComputeThread
from agentrl.model.families.check import open_checked_family
from agentrl.model.hf.files import open_model, window
from agentrl.model.hf.hub import refuse_adapters
from agentrl.model.kernels.selection import kernels_for
from agentrl.rollout.formats.chat_format import ChatFormat


def fixed_engine(
    config: ModelConfig, recipe: Recipe, compute: ComputeThread
) -> tuple[EmbeddedEngine, ChatFormat, int]:
    """With its chat format, and the tokens that a context may have."""
    open_checked_family(config, None)
    refuse_adapters((files := open_model(config)).folder)
    context = min(window(files.config), max(DEFAULT_CONTEXT, recipe.rollout.max_context or 0))
    chat = ChatFormat(files.tokenizer, files.eos_ids, config.template_options, context)
    # vLLM has laid claim to the devices' memory.
    kind = find_device(recipe.cluster.device) if recipe.engine.kind == "embedded" else "cpu"
    bf16 = recipe.trainer.uses_bf16(kind)
    kernels = kernels_for(kind, bf16, recipe.trainer.kernels)
    model = Decoder(files, Build(context, bf16, device=claim_device(kind), kernels=kernels))
    cache = default_cache_tokens(model, context)
    return EmbeddedEngine(model, chat.decode, compute, context, cache), chat, context
