"""Write a small random Qwen3, with a tokenizer for Wordle: `tiny_model.py FOLDER [SEED]`."""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, Qwen2Tokenizer, Qwen3Config, set_seed

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# The game's fixed words become one token each, to keep episodes short. Any other text is bytes.
_FIXED_TEXT = [
    "Wordle",
    "You have 1 guess left.\nYou have 2 guesses left.\nYou have tried that word already.\n",
    "That word is not in the list.\nThat is no guess. Reply as in:",
    " A B C D E F G H I J K L M N O P Q R S T U V W X Y Z",
]


def write_tiny_model(folder: Path, seed: int = 0) -> None:
    end = "<|end|>"
    empty = Qwen2Tokenizer(vocab={end: 0}, merges=[], eos_token=end, pad_token=end, unk_token=end)
    roles = ["<|system|>", "<|user|>", "<|assistant|>"]
    tokenizer = empty.train_new_from_iterator(
        _FIXED_TEXT, vocab_size=512, new_special_tokens=roles, show_progress=False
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


if __name__ == "__main__":
    write_tiny_model(Path(sys.argv[1]), *map(int, sys.argv[2:3]))
