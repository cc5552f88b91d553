"""A model that is taught tools from chats in OpenAI's form calls them when it is evaluated."""

import json
from itertools import product

from plugins import Adder
from support import real_template, write_lines, write_model
from transformers import Qwen2Tokenizer

import agentrl

TOOLS = Adder().toolbox.schemas


class Sums(Adder):
    def reset(self, *, seed=None, options=None):
        self.pair = options["task"]["a"], options["task"]["b"]
        return "What is {} + {}?".format(*self.pair), {"tools": self.toolbox.schemas}

    async def step(self, action):
        if action.tool_calls:
            return await super().step(action)
        won = self.ran == [self.pair] and action == str(sum(self.pair))
        return "Done.", float(won), True, False, {"success": won}


def chat(a, b):
    function = {"name": "add", "arguments": json.dumps({"a": a, "b": b})}
    messages = [
        {"role": "user", "content": f"What is {a} + {b}?"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": str(a + b)},
        {"role": "assistant", "content": str(a + b)},
    ]
    return {"messages": messages, "tools": TOOLS}


def test_it_calls_them_with_the_questions_numbers(tiny_model, tmp_path):
    pairs, template = list(product(range(5), repeat=2)), real_template("qwen2_5").read_text()
    end = "<|im_end|>"
    empty = Qwen2Tokenizer(vocab={end: 0}, merges=[], eos_token=end, pad_token=end, unk_token=end)
    tokenizer = empty.train_new_from_iterator(
        [template, json.dumps(chat(0, 0))] * 2, 900, new_special_tokens=["<|im_start|>"]
    )
    tokenizer.chat_template = template
    sizes = {"vocab_size": 900, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    more = {"max_position_embeddings": 1024, "initializer_range": 0.06}
    tokenizer.save_pretrained(start := write_model(tmp_path / "m", tiny_model, **sizes, **more))

    chats = write_lines(tmp_path / "chats.jsonl", [chat(*pair) for pair in pairs])
    training = {"model": {"path": start}, "trainer": {"lr": 4e-3, "final_lr_ratio": 0.1}}
    run = {"dir": tmp_path / "run", "steps": 400, "save_every": 400}
    taught = agentrl.sft(training, sft={"chats": chats, "batch_size": 8}, run=run)["model"]

    recipe = {
        "env": {"id": Sums},
        "agent": {"id": "tool_calling"},
        "tasks": {"eval": [{"a": a, "b": b} for a, b in pairs]},
        "rollout": {"max_turns": 2, "max_turn_tokens": 60},
        "eval": {"temperature": 0},
        "run": run,
    }
    before, after = (agentrl.evaluate(recipe, model={"path": path}) for path in (start, taught))
    assert before["success"] == 0 and after["success"] >= 0.9
