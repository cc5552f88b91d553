"""The gateway, always through the real `openai` client."""

import asyncio
import json
import threading
from functools import partial
from urllib.parse import urlsplit

import openai
import pytest
from agentrl_agents.chat import ChatAgent
from agentrl_agents.react import ReactAgent
from agentrl_agents.tool_calling import ToolCallingAgent
from support import (
    ScriptedEngine,
    chat_format,
    load_oracle,
    oracle_logprobs,
    play,
    qwen_tokenizer,
    read_metrics,
)
from transformers import AutoTokenizer

import agentrl
from agentrl.config.playing import EnvConfig, RolloutConfig
from agentrl.engines.protocol import Sampling
from agentrl.rollout.conversations import TokenConversation, TokenSetup
from agentrl.rollout.gateway.loop import GatewayLoop
from agentrl.rollout.policies import ModelPolicy

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Add two numbers.",
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    },
}
HELLO = [{"role": "user", "content": "Hello."}]
TLS = openai.DefaultHttpxClient()._transport._pool._ssl_context  # slow to build for each client


def client_at(base_url):
    http = openai.DefaultAsyncHttpxClient(verify=TLS, trust_env=False)
    return openai.AsyncOpenAI(base_url=base_url, api_key="unused", http_client=http)


async def ask(base_url, messages=HELLO, **fields):
    async with client_at(base_url) as client:
        return await client.chat.completions.create(model="any", messages=messages, **fields)


async def chatter(task, base_url, scale=1):
    """Two calls in one chat, and then another chat."""
    messages = [{"role": "user", "content": f"Say {task['seed'] % 10}."}]
    first = (await ask(base_url, messages)).choices[0].message
    second = await ask(base_url, [*messages, first, {"role": "user", "content": "More."}])
    third = await ask(base_url, [{"role": "user", "content": "Sum it up."}])
    texts = [first.content, *(reply.choices[0].message.content for reply in (second, third))]
    return {"reward": [scale * len(set(text)) for text in texts], "success": True}


def blocking(task, base_url):
    pass


async def lacks_the_url(task):
    pass


@pytest.fixture(scope="module")
def tiny(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    return tokenizer, chat_format(tokenizer)


@pytest.fixture(scope="module")
def qwen():
    tokenizer = qwen_tokenizer("qwen2_5")
    return tokenizer, chat_format(tokenizer)


def run(model, function, *replies, agent=ChatAgent, size=1, engine=None, env=None, **limits):
    """A reply given as a list of texts is spelled with the tokens of each."""
    tokenizer, chat = model
    spelled = [
        [*(id for piece in ([r] if isinstance(r, str) else r) for id in tokenizer.encode(piece))]
        for r in replies or ["Hi."]
    ]
    engine = engine or ScriptedEngine([[*ids, tokenizer.eos_token_id] for ids in spelled])
    rollout, config = RolloutConfig(**limits), EnvConfig(id="my_agent", **env or {})
    policy = ModelPolicy(engine, Sampling(stop_ids=chat.stop_ids))
    setup = TokenSetup(chat, policy, rollout, rollout.max_context or 4096)
    loop = GatewayLoop(config, function, agent, partial(TokenConversation, setup), rollout)
    return play(loop, size)


def test_an_openai_agent_trains_on_the_logprobs_that_were_sampled(recipe, tiny_model):
    recipe["env"] = {"id": "test_gateway:chatter", "options": {"scale": 2}}
    summary = agentrl.train(recipe, run={"steps": 3})
    metrics = read_metrics(recipe["run"]["dir"])
    assert len(metrics) == 3 and summary["after"]["success"] == 1
    assert all(line["grad_norm"] > 0 and line["logprob_gap_max"] < 1e-4 for line in metrics)
    oracle = load_oracle(tiny_model)
    episodes = [ep for ep in agentrl.read_episodes(recipe["run"]["dir"]) if ep.step <= 1]
    assert len(episodes) == 12
    for episode in episodes:
        assert [turn.opens_row for turn in episode.turns] == [True, False, True]
        for turn in episode.turns:
            expected = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids).tolist()
            assert turn.logprobs == pytest.approx(expected, abs=1e-4)
            assert turn.reward == 2 * len(set(turn.action))


def test_a_reply_keeps_its_ids_in_every_branch_until_it_is_edited(tiny):
    async def branches(task, base_url):
        said = (await ask(base_url)).choices[0].message.content
        for text, question in [(said, "One?"), (f" {said}\n", "Two?"), ("Edited", "Three?")]:
            reply = {"role": "assistant", "content": text}
            await ask(base_url, [*HELLO, reply, {"role": "user", "content": question}])
        return 1

    tokenizer = tiny[0]
    first, one, two, three = run(tiny, branches, list("Wordle"), "Ok").turns
    assert first.sampled_ids[:-1] != tokenizer.encode("Wordle")
    row = first.context_ids + first.sampled_ids
    assert one.context_ids[: len(row)] == row == two.context_ids[: len(row)]
    assert [turn.opens_row for turn in (one, two, three)] == [False, True, True]
    edited = [
        *HELLO,
        {"role": "assistant", "content": "Edited"},
        {"role": "user", "content": "Three?"},
    ]
    rendered = tokenizer.apply_chat_template(edited, add_generation_prompt=True)
    assert three.context_ids == rendered["input_ids"]
    assert [turn.reward for turn in (first, one, two, three)] == [0, 0, 0, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_make_one_row_that_equals_the_templates_own_render(qwen, stream):
    messages, seen = [{"role": "system", "content": "Be brief."}, *HELLO], []

    async def adder(task, base_url):
        async with client_at(base_url) as client:
            request = {"model": "any", "messages": messages, "tools": [ADD]}
            while not seen or seen[-1].choices[0].message.tool_calls:
                if stream:
                    usage = {"stream_options": {"include_usage": True}}
                    async with client.chat.completions.stream(**request, **usage) as events:
                        seen.append(await events.get_final_completion())
                else:
                    seen.append(await client.chat.completions.create(**request))
                messages.append((reply := seen[-1].choices[0].message).model_dump())
                for call in reply.tool_calls or ():
                    result = str(json.loads(call.function.arguments)["a"] + 1)
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return float(reply.content == "Done.")

    calls = (
        f'<tool_call>\n{{"name": "add", "arguments": {{"a": {a}}}}}\n</tool_call>' for a in (1, 2)
    )
    episode = run(qwen, adder, "\n".join(calls), "Done.", agent=ToolCallingAgent)
    assert (episode.error, episode.reward, episode.turns[1].opens_row) == (None, 1, False)
    assert [answer.choices[0].finish_reason for answer in seen] == ["tool_calls", "stop"]
    assert [message["content"] for message in messages[2:]] == [None, "2", "3", "Done."]
    for call in messages[2]["tool_calls"]:
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    rendered = qwen[0].apply_chat_template(messages[:-1], [ADD], add_generation_prompt=True)
    assert episode.turns[1].context_ids == rendered["input_ids"]
    assert seen[1].usage.prompt_tokens == len(rendered["input_ids"])


def test_any_template_can_call_tools_through_react_and_a_broken_call_is_text(tiny):
    replies = []

    async def twice(task, base_url):
        for _ in range(2):
            replies.append((await ask(base_url, tools=[ADD])).choices[0].message)
        return 0

    broken = 'Action: add\nAction Input: {"a": '
    turns = run(tiny, twice, broken + "1}", broken, agent=ReactAgent).turns
    assert [any(call.error for call in t.action.tool_calls) for t in turns] == [False, True]
    assert json.loads(replies[0].tool_calls[0].function.arguments) == {"a": 1}
    assert (replies[1].tool_calls, replies[1].content) == (None, broken)


def test_a_request_can_limit_the_calls_but_not_change_the_sampling(tiny, caplog):
    counts = []

    async def choosy(task, base_url):
        for fields in (
            {"temperature": 0.25},
            {"parallel_tool_calls": False},
            {"tool_choice": "none"},
        ):
            reply = (await ask(base_url, tools=[ADD], **fields)).choices[0].message
            counts.append(len(reply.tool_calls or ()))
        return 0

    engine = ScriptedEngine([tiny[0].encode("Action: add\nAction Input: {}\n" * 2)])
    run(tiny, choosy, agent=ReactAgent, engine=engine)
    assert counts == [2, 1, 0] and engine.requests[0].sampling.temperature == 1
    assert "asks for temperature 0.25, but rollout.temperature (1) applies" in caplog.text


def test_a_request_narrows_the_limits_and_gets_the_reasoning_apart(tiny):
    choices = []

    async def limited(task, base_url):
        for fields in ({}, {"max_tokens": 3}, {"stop": "!"}):
            choices.append((await ask(base_url, **fields)).choices[0])
        return 0

    run(tiny, limited, "<think>Hm.</think>Yes.", list("abcdef"), "No!")
    assert choices[0].message.reasoning_content == "Hm."
    assert [(choice.message.content, choice.finish_reason) for choice in choices] == [
        ("Yes.", "stop"),
        ("abc", "length"),
        ("No", "stop"),
    ]


def test_unsupported_fields_get_a_400_that_names_them_and_are_no_turn(tiny, caplog):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    calls = [{"id": "1", "type": "function", "function": {"name": "add"}}]
    refused = [
        ({"messages": [*HELLO, {"role": "assistant", "content": "I"}]}, "cannot be continued"),
        (
            {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls}, *HELLO]},
            "has tool calls",
        ),
        ({"n": 2}, "n: only 1 is supported"),
        ({"logit_bias": {"1": 1}}, "logit_bias: this field is not supported"),
        ({"logprobs": True}, "logprobs: only False"),
        ({"tool_choice": "required"}, "tool_choice: only 'auto' or 'none'"),
        ({"response_format": {"type": "json_object"}}, "response_format.type: only 'text'"),
        ({"presence_penalty": 0.5}, "presence_penalty: only 0"),
        ({"messages": picture}, "messages.0.content: only text parts"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"tools": [ADD]}, "Set agent.id to tool_calling or react"),
    ]
    messages = []

    async def demanding(task, base_url):
        for fields, _ in refused:
            try:
                await ask(base_url, **fields)
            except openai.BadRequestError as error:
                messages.append(error.body["message"])
        await ask(base_url, n=1, presence_penalty=0.0, user="me", stop=None)
        return 0

    assert len(run(tiny, demanding).turns) == 1
    for message, (_, expected) in zip(messages, refused, strict=True):
        assert expected in message and expected in caplog.text


def test_a_huge_request_is_refused(tiny):
    async def huge(task, base_url):
        with pytest.raises(openai.APIStatusError, match="at most 67,108,864 bytes"):
            await ask(base_url, [{"role": "user", "content": "x" * 2**26}])
        await ask(base_url)
        return 1

    assert run(tiny, huge).reward == 1


def test_each_episode_has_its_own_url_for_as_long_as_it_lasts(tiny):
    urls, statuses = [], []

    async def keeps_its_url(task, base_url):
        urls.append(base_url)
        await ask(base_url)
        while base_url == urls[0] and not statuses:  # outlives the other episode
            try:
                async with client_at(urls[1]) as client:
                    await client.models.list()
            except openai.NotFoundError as error:
                statuses.append(error.status_code)
        return 0

    assert [len(episode.turns) for episode in run(tiny, keeps_its_url, size=2)] == [1, 1]
    first, second = map(urlsplit, urls)
    assert first.hostname == "127.0.0.1" and first.path != second.path and len(first.path) > 32
    assert statuses == [404]


def test_calls_made_at_once_are_all_turns(tiny):
    async def fans_out(task, base_url):
        await asyncio.gather(*(ask(base_url, [{"role": "user", "content": c}]) for c in "abc"))
        return 1

    contexts = {tiny[0].decode(turn.context_ids) for turn in run(tiny, fans_out).turns}
    assert contexts == {f"<|user|>{c}<|end|><|assistant|>" for c in "abc"}


def test_overlapping_calls_are_paid_by_id_and_never_by_order(tiny):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            arrived.append(request)
            while len(arrived) % 3:
                await asyncio.sleep(0.01)
            return await super().generate(request)

    async def fans_out(task, base_url, by_id):
        answers = await asyncio.gather(
            *(ask(base_url, [{"role": "user", "content": c}]) for c in "abc")
        )
        return {"reward": {answers[0].id: 1, answers[2].id: 3}} if by_id else [1, 0, 3]

    arrived, engine = [], Slow([[tiny[0].eos_token_id]])
    paid, refused = (
        run(tiny, fans_out, engine=engine, env={"options": {"by_id": by_id}})
        for by_id in (True, False)
    )
    rewards = {
        tiny[0].decode(turn.context_ids)[len("<|user|>")]: turn.reward for turn in paid.turns
    }
    assert rewards == {"a": 1, "b": 0, "c": 3}
    assert refused.ending == "agent_error" and "calls overlapped" in refused.error


def test_replies_that_differ_only_in_their_reasoning_keep_their_own_ids(tiny):
    async def votes(task, base_url):
        first = (await ask(base_url)).choices[0].message
        await ask(base_url)
        await ask(base_url, [*HELLO, first, *HELLO])
        return 0

    turns = run(tiny, votes, "<think>AAA</think>Yes", "<think>BBB</think>Yes", "Ok").turns
    assert "AAA" in tiny[0].decode(turns[2].context_ids)


@pytest.mark.parametrize(
    ("then", "ending", "reward"),
    [("returns", "terminated", 1), ("crashes", "agent_error", 0), ("wraps", "max_turns", 0)],
)
def test_after_a_refusal_it_is_what_the_function_does_that_counts(tiny, then, ending, reward):
    async def persistent(task, base_url):
        await ask(base_url)
        try:
            await ask(base_url)
        except openai.BadRequestError as error:
            if then == "wraps":
                raise RuntimeError("the agent gave up") from error
            return {"returns": 1}[then]

    episode = run(tiny, persistent, max_turns=1)
    assert (episode.ending, episode.reward) == (ending, reward)


def test_a_blocking_client_works(tiny):
    async def blocks(task, base_url):
        http = openai.DefaultHttpxClient(verify=TLS, trust_env=False)
        with openai.OpenAI(base_url=base_url, api_key="unused", http_client=http) as client:
            return client.chat.completions.create(model="any", messages=HELLO).usage.total_tokens

    for runs_in in ("loop", "thread"):
        for episode in run(tiny, blocks, size=2, env={"runs_in": runs_in}):
            (turn,) = episode.turns
            assert episode.reward == turn.context_length + len(turn.sampled_ids)


@pytest.mark.parametrize(
    ("limits", "ending", "turns"),
    [
        ({"max_turns": 3}, "max_turns", 3),
        ({"max_context": 25}, "context_full", 2),
        ({"max_context": 4}, "prompt_too_long", 0),
    ],
)
def test_an_agent_that_never_stops_meets_the_recipes_limits(tiny, limits, ending, turns):
    async def endless(task, base_url):
        messages = list(HELLO)
        while True:
            messages += [(await ask(base_url, messages)).choices[0].message, *HELLO]

    episode = run(tiny, endless, **limits)
    assert (episode.ending, len(episode.turns), episode.reward) == (ending, turns, 0)


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (None, "the reward must be a finite number, got None"),
        (float("nan"), "got nan"),
        ([1, 2], "1 calls were answered, and each needs a reward"),
        ({"score": 1}, "a dict must hold reward"),
        (KeyError("answer"), "raised KeyError: 'answer' (test_gateway.py, line"),
        (SystemExit(3), "raised SystemExit: 3"),
    ],
)
def test_a_bad_result_is_a_failure_and_not_a_reward(tiny, result, error):
    async def faulty(task, base_url):
        await ask(base_url)
        if isinstance(result, BaseException):
            raise result
        return result

    episode = run(tiny, faulty)
    assert episode.ending == "agent_error" and error in episode.error


def test_silence_a_hang_and_a_failed_engine_are_failures(tiny):
    async def silent(task, base_url):
        return 1

    async def hangs(task, base_url):
        await asyncio.Event().wait()

    async def shrugs(task, base_url):
        with pytest.raises(openai.InternalServerError):
            await ask(base_url)
        return 0

    assert "made no call to its base URL" in run(tiny, silent).error
    assert run(tiny, hangs, env={"timeout": 0.05}).ending == "env_timeout"
    assert run(tiny, shrugs, engine=ScriptedEngine([])).ending == "engine_error"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env.id": "test_gateway:blocking"}, "with `async def`"),
        ({"env.id": "test_gateway:lacks_the_url"}, r"is called with \(task, base_url"),
        ({"env.options.scael": 1}, "Did you mean 'scale'"),
        ({"env.runs_in": "ray"}, "cannot run on Ray"),
        ({"agent.id": "test_gateway:chatter"}, "goes in env.id"),
    ],
)
def test_a_function_that_cannot_be_used_is_refused_before_a_model_loads(overrides, message):
    recipe = {"model": {"path": "./absent"}, "env": {"id": "test_gateway:chatter"}}
    with pytest.raises(agentrl.InputError, match=message):
        agentrl.train(recipe, **overrides)


async def greedy(task, base_url):
    await ask(base_url, temperature=0)
    return 0


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_evaluation_honours_the_agents_temperature_unless_it_has_its_own(recipe, temperature):
    recipe["env"] = {"id": f"{__file__}:greedy"}
    agentrl.evaluate(recipe, eval={"temperature": temperature})
    episodes = agentrl.read_episodes(f"{recipe['run']['dir']}/evals/1")
    assert len({ep.turns[0].reply for ep in episodes}) == (1 if temperature is None else 4)


def test_idle_fields_pass_parts_are_lines_and_a_cut_call_says_so(tiny):
    idle = {"prompt_cache_key": "k", "safety_identifier": "s", "service_tier": "auto"}
    parts = [{"type": "text", "text": text} for text in ("Be brief.", "Use French.")]

    async def function(task, base_url):
        messages = [{"role": "user", "content": parts}]
        (choice,) = (await ask(base_url, messages, tools=[ADD], logit_bias={}, **idle)).choices
        return float(choice.finish_reason == "length" and len(choice.message.tool_calls) == 1)

    rambling = 'Action: add\nAction Input: {"a": 1}\nThought:' + " so" * 99
    episode = run(tiny, function, rambling, agent=ReactAgent)
    assert episode.reward == 1
    assert episode.turns[0].observation[0].content == "Be brief.\nUse French."


def test_a_function_that_blocks_the_shared_loop_fails_alone(tiny):
    stuck, release = [], threading.Event()

    async def function(task, base_url):
        if len(stuck) < 2 and threading.current_thread() not in stuck:  # and again when replayed
            stuck.append(threading.current_thread())
            release.wait()
        await ask(base_url)
        return 1

    episodes = run(tiny, function, "Hi.", size=3, env={"timeout": 2})
    release.set()
    (failed,) = [episode for episode in episodes if episode.failed]
    assert failed.ending == "env_timeout" and "(test_gateway.py, line" in failed.error
