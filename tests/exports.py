"""A run on a base model with each trait that exports have got wrong, and what it sampled."""

import json
from types import SimpleNamespace

from support import qwen_tokenizer, write_model

import agentrl

TEXT = "What is 2 + 2?\n\n<think>"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def trained_export(recipe, tiny_model, tmp_path, kind="qwen3", rope=None, **fields):
    tokenizer = qwen_tokenizer("qwen3")
    stop, tokenizer.eos_token = tokenizer.convert_tokens_to_ids("<|im_end|>"), "<|endoftext|>"
    fields |= {
        "rope_parameters": YARN | {"rope_theta": 1e6} | (rope or {"attn_factor": 0.87825}),
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
    }
    tokenizer.save_pretrained(start := write_model(tmp_path / "start", tiny_model, kind, **fields))
    assert json.loads((start / "generation_config.json").read_text())["eos_token_id"] != stop
    summary = agentrl.train(recipe, model={"path": start}, run={"steps": 1}, eval={"tasks": 1})
    turn = agentrl.read_episodes(tmp_path / "run")[-1].turns[-1]
    return SimpleNamespace(
        folder=summary["model"],
        ids=turn.context_ids + turn.sampled_ids,
        logprobs=turn.logprobs,
        stop=stop,
        text_ids=tokenizer.encode(TEXT),
    )
