"""A random model that a CPU trains in minutes, with a tokenizer learnt from one task's text."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer, set_seed

from agentrl.authoring.env_setup import make_env_setups
from agentrl.authoring.sample_chats import Chat, sample_chats
from agentrl.authoring.single_role import role_setups
from agentrl.config.playing import DEFAULT_CONTEXT
from agentrl.errors import InputError
from agentrl.run.interrupts import run_interruptibly

_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    + _PROMPT
)
_TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|system|>{{ tools | tojson }}<|end|>{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|end|>{% endfor %}" + _PROMPT
)
_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3": {"model_type": "qwen3"},
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


def write_model_for(
    env: object, overrides: Mapping[str, Any], folder: Path, seed: int, family: str = "qwen3"
) -> str:
    """`env` is what `env.id` takes, or a recipe. Returns a line about the model."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is there already. Name a new or an empty folder.")
    chats, window = run_interruptibly(_sample(env, overrides))
    has_tools = any(chat.has_tools for chat in chats)
    text = [message.content for chat in chats for message in chat.messages]
    text += (json.dumps(chat.tools, ensure_ascii=False) for chat in chats if chat.tools)
    config = write_model(text, folder, seed, window, has_tools, family)
    return (
        f"Wrote a random {family.capitalize()} to {folder}, with a window of {window:,} and a "
        f"vocabulary of {config.vocab_size:,} tokens, learnt from {len(chats)} episodes."
    )


def write_model(
    text: Iterable[str],
    folder: Path,
    seed: int,
    window: int = 512,
    has_tools: bool = False,
    family: str = "qwen3",
) -> Any:
    """The text's usual words become a token each, to keep episodes short. Other text is bytes."""
    end = "<|end|>"
    empty = Qwen2Tokenizer(vocab={end: 0}, merges=[], eos_token=end, pad_token=end, unk_token=end)
    roles = ["<|system|>", "<|user|>", "<|assistant|>", *["<|tool|>"] * has_tools]
    tokenizer = empty.train_new_from_iterator(
        text, vocab_size=1280, new_special_tokens=roles, show_progress=False
    )
    tokenizer.chat_template = _TEMPLATE_WITH_TOOLS if has_tools else _TEMPLATE
    config = AutoConfig.for_model(
        **_SHAPES[family],
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        max_position_embeddings=window,
        initializer_range=0.06,
        eos_token_id=tokenizer.eos_token_id,
    )
    set_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return config


async def _sample(env: object, overrides: Mapping[str, Any]) -> tuple[Sequence[Chat], int]:
    """Of every member of a mix, and the window that the longest context needs."""
    with ExitStack() as stack:
        # A recipe may not name a model yet.
        made = await make_env_setups(env, {**overrides, "model.path": "none"})
        setups = [stack.enter_context(closing(setup)) for setup in made]
        roles = [role for setup in setups for role in await role_setups(setup)]
        chats = [chat for role in roles for chat in await sample_chats(role)]
    return chats, max(setup.recipe.rollout.max_context or DEFAULT_CONTEXT for setup in setups)
