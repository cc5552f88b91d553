import asyncio
import copy
import json
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from agentrl_agents.chat import ChatAgent
from agentrl_agents.react import ReactAgent
from agentrl_agents.tool_calling import ToolCallingAgent
from hypothesis import example, given
from hypothesis import strategies as st
from plugins import Adder
from support import (
    PLUGINS,
    SMOLLM,
    ScriptedEngine,
    agent_loop,
    chat_format,
    play,
    qwen_tokenizer,
    read_metrics,
)
from transformers import AutoTokenizer

import agentrl
from agentrl import Action, Ending, Reply, ToolCall
from agentrl.env.outcomes import reset_outcome
from agentrl.trainer.rows import mini_batch

AGENTS = [ToolCallingAgent, ReactAgent]
ADD = ToolCall("", "add", {"a": 2, "b": 3})


@pytest.fixture(scope="module", params=["qwen3", "qwen2_5"])
def qwen(request):
    tokenizer = qwen_tokenizer(request.param)
    return tokenizer, chat_format(tokenizer)


@pytest.fixture(scope="module")
def smollm():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    return tokenizer, chat_format(tokenizer)


def run(model, make_agent, *replies, env=None, row=None, **limits):
    tokenizer, chat = model
    engine = ScriptedEngine([[*tokenizer.encode(text), tokenizer.eos_token_id] for text in replies])
    loop = agent_loop(chat, engine, lambda: env or Adder(), make_agent, **limits)
    return play(loop, row=row), engine


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def test_three_turns_with_two_results_equal_the_templates_own_render(qwen):
    turns = [Action("Let me see.", [ADD, ToolCall("", "add", {"a": 7})]), Action("", [ADD])]
    episode, _ = run(qwen, ToolCallingAgent, *map(ToolCallingAgent().spell, turns), "5")
    messages = [{"role": "user", "content": "What is 2 + 3?"}]
    for action, results in zip(turns, (["5", "7"], ["5"]), strict=True):
        calls = [{"name": call.name, "arguments": call.arguments} for call in action.tool_calls]
        messages.append({"role": "assistant", "content": str(action), "tool_calls": calls})
        messages += [{"role": "tool", "content": result} for result in results]
    tokenizer, tools = qwen[0], Adder().toolbox.schemas
    expected = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)[
        "input_ids"
    ]
    actual = episode.turns[2].context_ids
    assert tokenizer.decode(actual) == tokenizer.decode(expected)
    # The one difference: the end marker that the tool's docstring quotes is text in ours.
    assert actual.count(tokenizer.eos_token_id) == expected.count(tokenizer.eos_token_id) - 1
    quoted = expected.index(tokenizer.eos_token_id)
    assert actual[: quoted - 1] == expected[: quoted - 1]
    assert actual[quoted + 2 - len(expected) :] == expected[quoted + 2 :]
    assert (episode.reward, len(mini_batch([[episode]], None).rows)) == (1, 1)
    ids = [call.id for call in episode.turns[0].action.tool_calls]
    assert [result.tool_call_id for result in episode.turns[1].observation] == ids
    assert len(set(ids)) == 2


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>\n{"name": "add", "arguments": {"a": 2',
        tagged('{"name": "add", "arguments": {"a": 2'),
        tagged('{"name": "add", "arguments": null}'),
        tagged('{"name": "add", "arguments": [2, 3]}'),
        tagged('{"name": "add", "arguments": {"a": "two"}}'),
        tagged('{"name": "add", "arguments": {"a": NaN}}'),
        tagged('{"name": "subtract", "arguments": {"a": 2}}'),
        tagged('{"name": "\\ud800", "arguments": {}}'),
        tagged('{"name": "add", "arguments": {"a": "\\ud800"}}'),
        tagged("null"),
    ],
)
def test_a_bad_call_gets_a_short_error_runs_nothing_and_still_trains(qwen, reply):
    episode, _ = run(qwen, ToolCallingAgent, reply, "5", env=(env := Adder()))
    (result,) = episode.turns[1].observation
    assert result.content.startswith("Error: ") and len(result.content) < 200
    assert (env.ran, episode.failed, episode.reward) == ([], False, 0.9)
    assert len(mini_batch([[episode]], None).rows) == 1


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("reply", ["<think>\n{}\n</think>5", "<think>\n{}"])
def test_a_call_inside_reasoning_is_not_run(qwen, agent, reply):
    episode, _ = run(
        qwen, agent, reply.format(agent().spell(Action("", [ADD]))), env=(env := Adder())
    )
    assert (env.ran, len(episode.turns), episode.failed) == ([], 1, False)


def test_tool_schemas_count_towards_the_window(qwen):
    length = run(qwen, ToolCallingAgent, "5")[0].turns[0].context_length
    assert length > 128
    assert run(qwen, ToolCallingAgent, "5", context=length + 1)[0].success
    episode, engine = run(qwen, ToolCallingAgent, "5", context=length)
    assert (episode.ending, engine.requests) == (Ending.PROMPT_TOO_LONG, [])


def test_react_works_on_a_template_without_tools(smollm):
    first = 'Thought: easy.\nAction: add\nAction Input: {"a": 2,\n "b": 3}\nAction: add\n'
    first += 'Action Input: {"a": 1}\nObservation: 99'
    episode, engine = run(smollm, ReactAgent, first, "Action: add", "Thought: so.\nFinal Answer: 5")
    context = smollm[0].decode(episode.turns[2].context_ids)
    assert '"name": "add"' in context and context.count("<|im_start|>system") == 1
    assert "<|im_start|>user\nObservation: 5\nObservation: 1<|im_end|>" in context
    assert "Observation: Error: Action Input: is missing." in context
    assert episode.success and engine.requests[0].sampling.stop_strings == ("\nObservation:",)


@pytest.mark.parametrize(
    ("agent", "advice"), [(ChatAgent, "tool_calling"), (ToolCallingAgent, "react")]
)
def test_tools_that_the_model_would_never_see_are_an_error(smollm, agent, advice):
    episode, _ = run(smollm, agent, "5")
    assert episode.failed and f"Set agent.id to {advice}" in episode.error


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(("keep", "rows"), [(None, 1), (2, 3), (1, 4)])
def test_old_observations_can_be_dropped(qwen, agent, keep, rows):
    calls = [Action("", [ToolCall("", "add", {"a": n, "b": 7000})]) for n in range(4)]
    episode, _ = run(qwen, partial(agent, keep_observations=keep), *map(agent().spell, calls), "5")
    context = qwen[0].decode(episode.turns[4].context_ids)
    shown = [f"700{n}" for n in range(4)][-(keep or 4) :]
    assert re.findall(r"(?:response>\n|Observation: )(700\d)", context) == shown
    assert "What is 2 + 3?" in context and context.count('"b": 7000') == 4
    assert len(mini_batch([[episode]], None).rows) == rows


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "\nAction:",
    "Action Input:",
    "\nFinal Answer:",
    "{",
    "}",
]
FRAGMENTS += ['{"name": "add", "arguments": ', "[" * 5000, "[" * 99 + "]" * 99, "9" * 5000, "1e999"]


@pytest.mark.parametrize("agent", AGENTS)
@given(st.lists(st.one_of(st.sampled_from(FRAGMENTS), st.text(max_size=5))).map("".join))
def test_no_reply_makes_a_parser_raise(agent, text):
    for call in agent().act(Reply(text, text)).tool_calls:
        assert json.loads(json.dumps(call.arguments, allow_nan=False)) == call.arguments


@pytest.mark.parametrize("agent", AGENTS)
@given(st.lists(st.dictionaries(st.text(), st.one_of(st.text(), st.integers(), st.none()))))
@example([{"text": "<tool_call> and </tool_call>\nAction: add"}])
def test_what_an_agent_spells_it_parses(agent, arguments):
    text = agent().spell(Action("Sure.", [ToolCall("", "add", each) for each in arguments]))
    action = agent().act(Reply(text, text))
    assert action == "Sure."
    assert [(c.name, c.arguments, c.error) for c in action.tool_calls] == [
        ("add", each, None) for each in arguments
    ]


@pytest.mark.slow
def test_a_model_learns_to_call_a_tool_from_the_teacher_and_then_by_rl(recipe, tmp_path):
    recipe |= {
        "env": {"id": f"{PLUGINS}:Adder"},
        "agent": {"id": "react"},
        "eval": {"tasks": 64},
    }
    recipe["rollout"] |= {"max_turn_tokens": 60, "group_size": 16, "tasks_per_step": 1}
    config = shutil.copytree(recipe["model"]["path"], tmp_path / "model") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1024})
    )
    recipe["model"]["path"] = config.parent
    taught = agentrl.sft(
        recipe, sft={"skill": 0.5, "batch_size": 8}, trainer={"lr": 4e-3}, run={"steps": 300}
    )
    rl = {"dir": tmp_path / "rl", "steps": 40}
    summary = agentrl.train(recipe, model={"path": taught["model"]}, trainer={"lr": 1e-3}, run=rl)
    assert summary["after"]["success"] > summary["before"]["success"] + 0.2
    assert max(line["logprob_gap_max"] for line in read_metrics(tmp_path / "rl")) < 1e-3
    calls = [t.action.tool_calls for ep in agentrl.read_episodes(tmp_path / "rl") for t in ep.turns]
    assert (ToolCall("call00001", "add", {"a": 2, "b": 3}),) in calls


def test_the_docs_tool_environment_works(qwen):
    page = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], defined := {})
    call = ToolCallingAgent().spell(Action("", [ToolCall("", "search", {"word": "KEY"})]))
    task = {"prompt": "Where?", "answer": "shed", "notes": ["Buy tea.", "A key is in the shed."]}
    episode, _ = run(qwen, ToolCallingAgent, call, "Shed", env=defined["Notes"](), row=task)
    assert episode.turns[1].observation[0].content == '["A key is in the shed."]'
    assert episode.success


@pytest.mark.parametrize(
    "text", ["a </tool_call> b", "a </think> b", "<think> <tool_call> <tool_response>"]
)
def test_a_tag_in_an_argument_is_text(qwen, text):
    call = tagged(json.dumps({"name": "add", "arguments": {"a": text}}))
    episode, _ = run(qwen, ToolCallingAgent, f"<think>Hm.</think>{call}", "5")
    (parsed,) = episode.turns[0].action.tool_calls
    assert (parsed.arguments, parsed.error) == ({"a": text}, None)


def test_a_reply_stops_where_it_would_make_up_a_result(qwen):
    call = tagged('{"name": "add", "arguments": {"a": 5}}')
    episode, engine = run(qwen, ToolCallingAgent, f"{call}\n<tool_response>\nmade up", "5")
    assert "\n<tool_response>" in engine.requests[0].sampling.stop_strings
    assert episode.turns[0].action == "" and len(episode.turns[0].action.tool_calls) == 1


def test_a_reward_sees_the_reasoning_that_the_prompt_opened(qwen):
    tokenizer = copy.deepcopy(qwen[0])
    tokenizer.chat_template += "{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}"
    episode, _ = run((tokenizer, chat_format(tokenizer)), ReactAgent, "2 and 3\n</think>\n\n5")
    assert episode.turns[0].action.reply == "<think>\n2 and 3\n</think>\n\n5" and episode.success


def test_numpy_results_are_json_and_parquets_nulls_are_no_parameters():
    @agentrl.tool
    def count() -> dict:
        """Counts."""
        return {"n": np.int64(3), "all": np.arange(1001)}

    assert json.loads(asyncio.run(count.run({}))) == {"n": 3, "all": list(range(1001))}
    tools = [
        {"name": name, "parameters": {"properties": {name: {"type": "string"}}}} for name in "ab"
    ]
    as_stored = pa.array(tools).to_pylist()
    assert as_stored != tools == reset_outcome(("", {"tools": as_stored})).info["tools"]


@pytest.mark.parametrize(
    "form",
    [
        'Reply {"name": ..., "parameters": ...}',
        "{% for m in messages if m.tool_calls %}<tool_call>"
        "<key>{{ m.tool_calls[0].function.arguments.key }}</key></tool_call>{% endfor %}",
    ],
)
def test_a_template_with_calls_in_another_form_is_refused(recipe, tiny_model, tmp_path, form):
    template = (tiny_model / "chat_template.jinja").read_text()
    asking = "{% if tools %}{{ tools }}" + form + "{% endif %}"
    (tmp_path / "llama.jinja").write_text(asking + template)
    recipe |= {"env": {"id": f"{PLUGINS}:Adder"}, "agent": {"id": "tool_calling"}}
    with pytest.raises(agentrl.InputError, match=r"another form\. Set agent\.id to react"):
        agentrl.train(recipe, model={"chat_template": tmp_path / "llama.jinja"})


def test_a_default_that_parquet_copied_from_another_tool_is_not_shown():
    fields = {"days": {"type": "integer", "default": None}, "at": {"anyOf": [], "default": None}}
    (tool,) = reset_outcome(("", {"tools": [{"properties": fields}]})).info["tools"]
    assert tool["properties"] == fields | {"days": {"type": "integer"}}
