"""Write a small random Qwen3, with a tokenizer for one task."""

import argparse
import asyncio
from pathlib import Path

import numpy as np
from agentrl_agents.react import ReactAgent
from agentrl_envs.math import Math
from agentrl_envs.search import Search
from transformers import AutoModelForCausalLM, Qwen2Tokenizer, Qwen3Config, set_seed

from agentrl import Reply

_TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Without the secret words, so that the model spells its guesses.
_WORDLE_TEXT = [
    "Wordle",
    "You have 1 guess left.\nYou have 2 guesses left.\nYou have tried that word already.\n",
    "That word is not in the list.\nThat is no guess. Reply as in:",
    " A B C D E F G H I J K L M N O P Q R S T U V W X Y Z",
]


async def _teachers_text(env: Math | Search) -> list[str]:
    texts, rng = [], np.random.default_rng(0)
    for seed in range(300):
        agent, (observation, info), over = ReactAgent(), env.reset(seed=seed), False
        texts += [message.content for message in agent.start(observation, info, None)]
        while not over:
            reply = agent.spell(env.demonstrate(1.0, rng))
            observation, _, over, _, info = await env.step(agent.act(Reply(reply, reply)))
            texts += [reply, *(message.content for message in agent.observe(observation, info))]
    return texts


def write_tiny_model(task: str, folder: Path, seed: int = 0) -> None:
    """The task's usual words become a token each, to keep episodes short. Other text is bytes."""
    text = _WORDLE_TEXT
    if task != "wordle":
        env = Math(use_calculator=True) if task == "math" else Search(levels=(1,), people=4)
        text = asyncio.run(_teachers_text(env))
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m agentrl_recipes.tiny_model", description=__doc__)
    parser.add_argument("task", choices=["wordle", "math", "search"])
    parser.add_argument("folder", type=Path, help="where to write the model")
    parser.add_argument("seed", type=int, nargs="?", default=0, help="of the weights (default: 0)")
    write_tiny_model(**vars(parser.parse_args()))
