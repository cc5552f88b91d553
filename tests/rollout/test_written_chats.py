"""SFT files as people have them give the ids that a rollout of the same chat would."""

import csv
import json
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from agentrl_agents.chat import ChatAgent
from agentrl_agents.react import ReactAgent
from agentrl_agents.tool_calling import ToolCallingAgent
from plugins import Adder
from saved_runs import add_step, start_run, written_episode
from support import (
    ScriptedEngine,
    agent_loop,
    chat_format,
    command,
    play,
    qwen_tokenizer,
    write_lines,
    write_model,
)
from test_call_formats import model

import agentrl
from agentrl import Action, InputError, ToolCall
from agentrl.config.training import ModelConfig, SftConfig
from agentrl.rollout.sft.chat_files import read_chats
from agentrl.rollout.sft.written_chats import WrittenChats, written_turns

TOOLS = Adder().toolbox.schemas
CALL = {
    "id": "x7",
    "type": "function",
    "function": {"name": "add", "arguments": '{"a": 2, "b": 3}'},
}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


WITH_A_CALL = [
    user("What is 2 + 3?"),
    reply(None, tool_calls=[CALL]),
    {"role": "tool", "tool_call_id": "x7", "name": "add", "content": "5"},
    reply("5"),
]


@pytest.fixture(scope="module")
def tokenizer():
    return qwen_tokenizer("qwen3")


@pytest.fixture(scope="module")
def chat(tokenizer):
    return chat_format(tokenizer)


def read(path, **options):
    found = read_chats(SftConfig(chats=str(path), **options), ModelConfig(path="m"), is_new=True)
    return list(found.by_place.values())


@pytest.fixture
def turns_of(chat, tmp_path):
    def turns(row, agent=ChatAgent):
        return written_turns(*read(write_lines(tmp_path / "c.jsonl", [row])), chat, agent)

    return turns


def ids(turns):
    return [(turn.context_ids, turn.sampled_ids) for turn in turns]


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [
                {"from": "human", "value": "Add.\n2, 2"},
                {"from": "gpt", "value": "4"},
            ]
        },
        {"instruction": "Add.", "input": "2, 2", "output": "4", "text": "unused"},
        {"instruction": "Add.\n2, 2", "input": "", "output": 4},
        {"instruction": "Add.", "context": "2, 2", "response": "4", "category": "math"},
        {"prompt": [user("Add.\n2, 2")], "completion": [reply("4")]},
        {"prompt": "Add.\n2, 2", "completion": "4", "weight": ""},
        {"problem": "Add.\n2, 2", "solution": "4", "answer": "four"},
        {"messages": repr([user("Add.\n2, 2"), reply("", refusal="4")])},
        {"messages": [user([{"type": "text", "text": t} for t in ("Add.", "2, 2")]), reply("4")]},
        {"messages": json.dumps([user("Add.\n2, 2"), reply("4", refusal=None, tool_calls=[])])},
    ],
)
def test_each_form_gives_the_templates_own_ids(row, turns_of, tokenizer):
    (turn,) = turns_of(row)
    whole = tokenizer.apply_chat_template([user("Add.\n2, 2"), reply("4")], tokenize=False)
    assert turn.context_ids + turn.sampled_ids == tokenizer.encode(whole.rstrip("\n"))


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_trained(field, turns_of, chat):
    (turn,) = turns_of({"messages": [user("2+2?"), reply("4", **{field: "two and two"})]})
    assert chat.decode(turn.sampled_ids) == "<think>\ntwo and two\n</think>\n\n4<|im_end|>"


@pytest.mark.parametrize(
    "mark", [{"loss": False}, {"train": False}, {"step_loss_mask": 0}, {"weight": 0}]
)
def test_a_reply_can_be_context_alone(mark, turns_of):
    wrong, right = turns_of(
        {"messages": [user("2+2?"), reply("5", **mark), user("Again."), reply("4")]}
    )
    assert set(wrong.columns["weight"]) == {0} and not right.columns


def test_only_the_completion_is_trained(turns_of):
    row = {"prompt": [user("2+2?"), reply("5"), user("Again.")], "completion": [reply("4")]}
    assert [set(turn.columns.get("weight", [1])) for turn in turns_of(row)] == [{0}, {1}]


def test_a_system_prompt_is_in_the_context_once_wherever_it_is_given(turns_of):
    messages, text = [user("2+2?"), reply("4")], "Reply in French."
    expected = ids(
        turns_of(whole := {"messages": [{"role": "system", "content": text}, *messages]})
    )
    prompted = partial(ChatAgent, system_prompt=text)
    assert ids(turns_of({"system": text, "messages": messages})) == expected
    assert (
        ids(turns_of({"messages": messages}, prompted))
        == expected
        == ids(turns_of(whole, prompted))
    )


@pytest.mark.parametrize(
    "agent", [ToolCallingAgent, ReactAgent, partial(ReactAgent, keep_reasoning=False)]
)
def test_a_chat_with_tools_gives_a_rollouts_ids_and_so_does_that_rollout_written_out(
    agent, turns_of, chat, tmp_path
):
    actions = [Action("", [ToolCall("", "add", {"a": 2, "b": 3})]), Action("5")]
    engine = ScriptedEngine([chat.written_reply(agent().spell(action)) for action in actions])
    episode = play(agent_loop(chat, engine, Adder, agent))
    assert episode.success
    sharegpt = {
        "conversations": [
            {"from": "human", "value": "What is 2 + 3?"},
            {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2, "b": 3}}'},
            {"from": "observation", "value": "5"},
            {"from": "gpt", "value": "5"},
        ],
        "tools": json.dumps([tool["function"] for tool in TOOLS]),
    }
    hermes = [
        WITH_A_CALL[0],
        reply('<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'),
        {"role": "tool", "content": "<tool_response>\n5\n</tool_response>"},
        reply("5"),
    ]
    for row in (*({"messages": m, "tools": TOOLS} for m in (WITH_A_CALL, hermes)), sharegpt):
        assert ids(turns_of(row, agent)) == ids(episode.turns)

    lost = play(agent_loop(chat, ScriptedEngine([chat.written_reply("6")]), Adder, agent))
    add_step(run := start_run(tmp_path / "run"), [episode, lost, episode])
    said = command("chats", run, "--to", tmp_path / "best.jsonl", "--best", 1)
    assert "Wrote 1 chats" in said and "1 were no success" in said and "1 were repeats" in said
    assert ids(written_turns(*read(tmp_path / "best.jsonl"), chat, agent)) == ids(episode.turns)


def test_evaluation_episodes_never_become_chats(tmp_path):
    add_step(run := start_run(tmp_path / "run"), [written_episode([1], split="eval", step=0)])
    with pytest.raises(InputError, match="only evaluation episodes"):
        command("chats", run, "--to", tmp_path / "best.jsonl")


def test_json_parquet_and_csv_give_the_same_chats(tmp_path):
    other = CALL | {"function": {"name": "add", "arguments": {"a": 1}}}
    calls = [CALL | {"function": {"name": "add", "arguments": {"a": 2, "b": 3}}}, other]
    rows = [
        {"messages": [user("Add."), reply(None, tool_calls=[c])], "tools": TOOLS} for c in calls
    ]
    (tmp_path / "c.json").write_text(json.dumps(rows, indent=2))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "c.parquet")
    with (tmp_path / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    found = [
        [(c.messages, c.tools) for c in read(tmp_path / f"c.{end}")]
        for end in ("json", "parquet", "csv")
    ]
    assert found[0] == found[1] == found[2] and len(found[0]) == 2


@pytest.mark.parametrize(
    ("fields", "of_the_reply", "name"),
    [
        ({"label": False}, {}, "label"),
        ({"rejected": "5"}, {}, "rejected"),
        ({"images": ["a.png"]}, {}, "images"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {}, "chat_template_kwargs"),
        ({}, {"train_detail": [{"begin_offset": 0}]}, "train_detail"),
        ({"loss": 0.53}, {}, "loss"),
        ({"messages": None, "prompt": "?", "output": "4", "reasoning": "off"}, {}, "reasoning"),
        ({"messages": None, "question": "?", "answer": 1, "choices": ["a", "b"]}, {}, "choices"),
        ({}, {"ignore": True}, "ignore"),
        ({}, {"channel": "analysis"}, "channel"),
    ],
)
def test_a_field_that_would_change_training_is_refused_by_name(
    fields, of_the_reply, name, tmp_path
):
    file = write_lines(
        tmp_path / "c.jsonl", [{"messages": [user("?"), reply("4", **of_the_reply)], **fields}]
    )
    with pytest.raises(InputError, match=rf"c\.jsonl, line 1: the field '{name}'"):
        read(file)
    assert len(read(file, ignore=[name])) == 1


def test_tools_need_no_choice_of_agent(recipe, tokenizer, tiny_model, tmp_path):
    model = write_model(tmp_path / "m", tiny_model, max_position_embeddings=2048)
    (model / "chat_template.jinja").write_text(tokenizer.chat_template)
    sft = {"chats": [{"messages": WITH_A_CALL, "tools": TOOLS}], "batch_size": 1}
    agentrl.sft(recipe, model={"path": model}, env=None, sft=sft, run={"steps": 1})
    assert "<tool_call>" in agentrl.read_episodes(tmp_path / "run")[0].turns[0].reply


def test_results_follow_their_calls_by_id(tmp_path):
    calls = [CALL | {"id": name} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    row = {"messages": [user("?"), reply(None, tool_calls=calls), *results, reply("4")]}
    (found,) = read(write_lines(tmp_path / "c.jsonl", [row]))
    assert [message.content for message in found.messages[2:4]] == ["a", "b"]


def test_unusable_chats_are_counted_and_may_be_left_out(recipe, tmp_path, caplog):
    rows = [{"ask": text, "more": {"gold": "4"}} for text in ("?", "#" * 600, "!", None)]
    sft = {"chats": rows, "columns": {"prompt": "ask", "completion": "more.gold"}, "batch_size": 2}
    recipe |= {"env": None, "sft": sft}
    with pytest.raises(InputError, match="1 of the chats cannot be used"):
        agentrl.sft(recipe)
    agentrl.sft(recipe, sft={"skip_unusable": True})
    assert caplog.text.count("1 chats are left out") == 2
    assert {ep.task["line"] for ep in agentrl.read_episodes(tmp_path / "run") if ep.turns} == {1, 3}


@pytest.mark.parametrize(
    ("template", "agent", "is_lost"),
    [
        ("llama3_1", ToolCallingAgent, True),
        ("llama3_1", ReactAgent, False),
        ("qwen3_instruct_2507", ToolCallingAgent, False),
    ],
)
def test_text_that_a_template_drops_beside_a_call_is_reported(
    template, agent, is_lost, tmp_path, caplog
):
    talking = [WITH_A_CALL[0], reply("Let me add them.", tool_calls=[CALL]), *WITH_A_CALL[2:]]
    rows = [{"messages": messages, "tools": TOOLS} for messages in (WITH_A_CALL, talking)]
    config = SftConfig(chats=str(write_lines(tmp_path / "c.jsonl", rows)))
    chats = read_chats(config, ModelConfig(path="m"), is_new=True)
    WrittenChats(chats, model(template)[1], agent, 4096, may_skip=False)
    assert ("1 chats, such as" in caplog.text and "line 2" in caplog.text) == is_lost
