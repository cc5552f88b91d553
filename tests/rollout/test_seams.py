"""What features plug into: a way to play a group, messages with calls, other reasoning tags."""

import asyncio
from copy import deepcopy
from functools import partial

import pytest
from agentrl_agents.react import ReactAgent
from agentrl_agents.tool_calling import ToolCallingAgent
from plugins import Vowels
from support import ScriptedEngine, agent_loop, chat_format, play, qwen_tokenizer
from transformers import AutoTokenizer

import agentrl
from agentrl.env.tasks.source import Task
from agentrl.episode import Parent
from agentrl.rollout.scheduler import Scheduler
from agentrl.store.episode_files import write_episodes

CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": {"x": "<think>"}}}
HISTORY = [
    {"role": "user", "content": "Add."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "5", "tool_call_id": "a"},
]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]


class Begun(agentrl.Env):
    def __init__(self, tools=TOOLS):
        self.tools = tools

    def reset(self, *, seed=None, options=None):
        return HISTORY, {"tools": self.tools}

    def step(self, action):
        return "Over.", 0, True, False, {}


@pytest.fixture(scope="module")
def tiny(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def saying(chat, text, *rest):
    return agent_loop(chat, ScriptedEngine([chat.written_reply(text)]), *rest, max_turns=2)


def test_a_groups_episodes_can_depend_on_each_other_and_are_stored_so(tiny, tmp_path):
    async def in_turn(task, play):
        first = await play(0)
        second = await play(1)
        second.role, second.parent = "defender", Parent(first.index, len(first.turns))
        return [first, second]

    scheduler = Scheduler(saying(chat_format(tiny), "a", Vowels).play, in_turn, concurrency=1)
    (group,) = asyncio.run(scheduler.play([Task("train", 0, 7, None)], step=1))
    write_episodes(tmp_path / "e.parquet", group)
    stored = agentrl.read_episodes(tmp_path / "e.parquet")
    assert stored == group and (stored[1].role, stored[1].parent) == ("defender", (0, 2))


def test_calls_in_an_observation_are_written_as_the_template_writes_them(tmp_path):
    tokenizer = qwen_tokenizer("qwen2_5")
    episode = play(saying(chat_format(tokenizer), "5", Begun, ToolCallingAgent))
    ids = episode.turns[0].context_ids
    expected = tokenizer.apply_chat_template(
        HISTORY, tools=TOOLS, tokenize=False, add_generation_prompt=True
    )
    assert tokenizer.decode(ids) == expected
    assert tokenizer.convert_tokens_to_ids("<think>") not in ids  # an argument stays text
    write_episodes(tmp_path / "e.parquet", [episode])
    assert agentrl.read_episodes(tmp_path / "e.parquet") == [episode]


def test_react_spells_them_and_a_template_that_would_drop_them_is_refused(tiny):
    chat = chat_format(tiny)
    shown = tiny.decode(play(saying(chat, "5", Begun, ReactAgent)).turns[0].context_ids)
    assert '<|assistant|>Action: add\nAction Input: {"x": "<think>"}<|end|><|user|>Obs' in shown
    assert "ignores tool calls" in play(saying(chat, "5", partial(Begun, []))).error


def test_reasoning_has_the_tags_of_the_template(tiny):
    tokenizer = deepcopy(tiny)
    tokenizer.chat_template += "{# [THINK] [/THINK] #}"
    turn = play(saying(chat_format(tokenizer), "<think>Hmm.</think>ok", Vowels)).turns[0]
    assert (turn.reply, turn.action) == ("[THINK]Hmm.[/THINK]ok", "ok")
