"""The agents of docs/gateway.md, on their real SDKs: they call tools, and they train."""

import importlib
import json
import sys
from functools import partial

import pytest
import torch
from agentrl_agents.tool_calling import ToolCallingAgent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langgraph.graph import MessagesState, StateGraph
from rollout.test_gateway import client_at, run
from support import (
    chat_format,
    load_oracle,
    oracle_logprobs,
    read_metrics,
    real_template,
    write_model,
)
from test_docs import BLOCK, ROOT
from transformers import Qwen2Tokenizer

import agentrl
import agents
from agentrl.trainer.rows import mini_batch

PAGE = (ROOT / "docs/gateway.md").read_text()


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The seed 7 asks for 7 + 0.
SUM = [f"<think>Sum.</think>{call('add', a=7, b=0)}", "7"]
SCRIPTS = {"triage": [call("transfer_to_adder"), *SUM], "graph": SUM, "tool_loop": SUM}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for name, _, code in BLOCK.findall(PAGE):
        (folder / (name or "unnamed")).write_text(code)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield {name: importlib.import_module(name) for name in SCRIPTS}
    for name in SCRIPTS:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def no_traces():
    """In place of the processor that uploads them."""

    class Recorder(agents.TracingProcessor):
        def on_trace_start(self, trace):
            traces.append(trace)

        on_trace_end = on_span_start = on_span_end = on_trace_start
        shutdown = force_flush = lambda self: None

    traces = []
    agents.set_trace_processors([Recorder()])
    yield
    assert not traces


@pytest.fixture(scope="module")
def model():
    """Qwen2.5's template, on a vocabulary that keeps these chats short."""
    end, template = "<|im_end|>", real_template("qwen2_5").read_text()
    empty = Qwen2Tokenizer(vocab={end: 0}, merges=[], eos_token=end, pad_token=end, unk_token=end)
    texts = [template, *SCRIPTS["triage"], *(code for _, _, code in BLOCK.findall(PAGE))]
    tokenizer = empty.train_new_from_iterator(texts, 900, new_special_tokens=["<|im_start|>"])
    tokenizer.chat_template = template
    return tokenizer, chat_format(tokenizer)


def scripted(model, function, replies, **limits):
    limits = {"max_turn_tokens": 200} | limits
    return run(model, function, *replies, agent=ToolCallingAgent, **limits)


def assert_it_used_the_tool(episode, model):
    *_, calling, last = episode.turns
    assert [(each.name, each.arguments) for each in calling.action.tool_calls] == [
        ("add", {"a": 7, "b": 0})
    ]
    assert [(message.role, message.content) for message in last.observation] == [("tool", "7")]
    row = calling.context_ids + calling.sampled_ids
    assert last.context_ids[: len(row)] == row and not last.opens_row
    assert "<tool_response>\n7\n" in model[0].decode(last.context_ids[len(row) :])


def triage_by(triage, streamed=False, use_responses=True, **options):
    async def solve(task, base_url):
        async with client_at(base_url) as client:
            provider = agents.OpenAIProvider(openai_client=client, use_responses=use_responses)
            config = agents.RunConfig(model_provider=provider)
            start = agents.Runner.run_streamed if streamed else agents.Runner.run
            result = start(triage, "What is 7 + 0?", run_config=config, **options)
            if streamed:
                assert [event async for event in result.stream_events()]
            else:
                result = await result
        return float((result.last_agent.name, result.final_output) == ("adder", "7"))

    return solve


def test_the_agents_sdk_hands_off_and_calls_a_tool_in_the_same_tokens_every_way(examples, model):
    triage, replies = examples["triage"], [list(reply) for reply in SCRIPTS["triage"]]
    ways = [{"streamed": True}, {"auto_previous_response_id": True}, {"use_responses": False}]
    functions = [triage.solve, *(triage_by(triage.triage, **way) for way in ways)]
    episodes = [scripted(model, function, replies) for function in functions]
    for episode in episodes:
        assert (episode.error, episode.reward) == (None, 1)
        assert_it_used_the_tool(episode, model)
        assert [t.context_ids for t in episode.turns] == [t.context_ids for t in episodes[0].turns]
    before, after, _ = episodes[0].turns
    assert after.opens_row and "Use the tool." in model[0].decode(after.context_ids)
    assert str(before.sampled_ids)[1:-1] in str(after.context_ids)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_that_is_too_long_for_the_agents_sdk_is_a_cut(examples, model, streamed):
    solve = triage_by(examples["triage"].triage, streamed)
    episode = scripted(model, solve, SCRIPTS["triage"], max_turn_tokens=3)
    assert (episode.ending, episode.unsettled, len(episode.turns)) == ("truncated", True, 1)


def test_langgraph_calls_a_tool_in_the_same_tokens_through_each_api(examples, model, monkeypatch):
    clients = [
        ChatOpenAI,
        partial(ChatOpenAI, use_responses_api=True),
        partial(ChatOpenAI, use_responses_api=True, use_previous_response_id=True),
        partial(ChatAnthropic, max_tokens=200),
        partial(ChatAnthropic, max_tokens=200, thinking={"type": "adaptive"}),
    ]
    contexts = []
    for client in clients:
        for streaming in (False, True):
            monkeypatch.setattr("graph.ChatOpenAI", partial(client, streaming=streaming))
            episode = scripted(model, examples["graph"].solve, map(list, SUM))
            assert (episode.error, episode.reward) == (None, 1)
            assert_it_used_the_tool(episode, model)
            contexts.append(episode.turns[-1].context_ids)
    assert contexts == contexts[:1] * 10


@pytest.fixture(scope="module")
def taught(examples, model, tiny_model, tmp_path_factory):
    """It makes each example's calls, and then gives the right sum about half of the time."""
    episodes = [
        scripted(model, examples[name].solve, [*script[:-1], answer])
        for name, script in SCRIPTS.items()
        for answer in "78"
    ]
    rows = [(torch.tensor(r.ids.array()), r.targets) for r in mini_batch([episodes], None).rows]
    sizes = {"vocab_size": 900, "hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    more = {"max_position_embeddings": 1024, "initializer_range": 0.06}
    folder = write_model(tmp_path_factory.mktemp("taught") / "model", tiny_model, **sizes, **more)
    student = load_oracle(folder)
    student.set_attn_implementation("sdpa")
    optimizer = torch.optim.Adam(student.parameters(), lr=6e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, total_iters=100)
    for _ in range(100):
        for ids, targets in rows:
            logits = student(ids[None], logits_to_keep=torch.tensor(targets - 1)).logits[0]
            torch.nn.functional.cross_entropy(logits, ids[targets]).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    student.save_pretrained(folder)
    model[0].save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_trains_on_the_tokens_that_it_sampled(name, examples, model, taught, tmp_path):
    recipe = {
        "model": {"path": taught},
        "env": {"id": f"{name}:solve"},
        "agent": {"id": "tool_calling"},
        "tasks": {"train": [{"seed": 7}], "eval": [{"seed": 70}]},
        "rollout": {"tasks_per_step": 1, "group_size": 16, "max_turns": 4, "max_turn_tokens": 60},
        "trainer": {"lr": 1e-4},
        "run": {"dir": tmp_path / "run", "steps": 1},
    }
    summary = agentrl.train(recipe)
    (step,) = read_metrics(tmp_path / "run")
    assert step["grad_norm"] > 0 and step["logprob_gap_max"] < 1e-4
    episodes = list(agentrl.read_episodes(tmp_path / "run/episodes/000001-train.parquet"))
    assert len(episodes) == 16 and not any(episode.failed for episode in episodes)
    won = [episode for episode in episodes if episode.reward == 1]
    assert 0 < len(won) < 16
    assert_it_used_the_tool(won[0], model)
    assert len(won[0].turns) == len(SCRIPTS[name])

    turns, oracle = [turn for episode in episodes for turn in episode.turns], load_oracle(taught)
    rows = mini_batch([episodes], None).rows
    trained = [id for row in rows for id in row.ids.array()[row.targets]]
    assert trained == [id for turn in turns for id in turn.sampled_ids]
    for turn in won[0].turns:
        expected = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids).tolist()
        assert turn.logprobs == pytest.approx(expected, abs=1e-4)
    last = won[0].turns[-1]
    after = oracle_logprobs(load_oracle(summary["model"]), last.context_ids, last.sampled_ids)
    assert after.sum() > sum(last.logprobs)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (call("no_such_tool"), "ModelBehaviorError"),
        (call("transfer_to_adder"), "MaxTurnsExceeded"),
    ],
)
def test_the_sdks_errors_for_a_models_mistakes_can_forfeit(examples, model, reply, error):
    episode = scripted(model, triage_by(examples["triage"].triage, max_turns=1), [reply])
    assert episode.provoked and error in episode.error


def test_a_graph_that_the_model_never_leaves_can_forfeit(model):
    async def solve(task, base_url):
        chat = ChatOpenAI(base_url=base_url, api_key="unused")
        graph = StateGraph(MessagesState).add_node("ask", lambda _: {"messages": chat.invoke("?")})
        graph.set_entry_point("ask").add_edge("ask", "ask")
        await graph.compile().ainvoke({"messages": []}, {"recursion_limit": 2})

    episode = scripted(model, solve, ["Again."] * 3)
    assert episode.provoked and "GraphRecursionError" in episode.error
