"""A random Qwen3 that a CPU trains in minutes, with a tokenizer learnt from one task's text."""

from collections.abc import Iterable
from pathlib import Path

from transformers import AutoModelForCausalLM, Qwen2Tokenizer, Qwen3Config, set_seed

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_model(text: Iterable[str], folder: Path, seed: int) -> None:
    end = "<|end|>"
    empty = Qwen2Tokenizer(vocab={end: 0}, merges=[], eos_token=end, pad_token=end, unk_token=end)
    roles = ["<|system|>", "<|user|>", "<|assistant|>"]
    tokenizer = empty.train_new_from_iterator(
        text, vocab_size=1280, new_special_tokens=roles, show_progress=False
    )
    tokenizer.chat_template = _TEMPLATE
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        max_position_embeddings=512,
        initializer_range=0.06,
        eos_token_id=tokenizer.eos_token_id,
    )
    set_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
