"""The gateway's three APIs, through the real `openai` and `anthropic` clients."""

import json
from dataclasses import dataclass, field

import anthropic
import openai
import pytest
from agentrl_agents.tool_calling import ToolCallingAgent
from support import ScriptedEngine, chat_format, qwen_tokenizer
from test_gateway import ADD, HELLO, TLS, client_at, run

from agentrl.rollout.gateway.api import warn_of_no_effect
from agentrl.rollout.gateway.server import _warn_once

FUNCTION = ADD["function"]
FLAT = {"type": "function", **dict(reversed(FUNCTION.items()))}
ANTHROPICS = {"input_schema": FUNCTION["parameters"], "description": "Add two numbers."} | {
    "name": "add",
    "cache_control": {"type": "ephemeral"},
}
CALLS = [f'<tool_call>\n{{"name": "add", "arguments": {{"a":{a}}}}}\n</tool_call>' for a in (1, 2)]
# No template would spell them so: letter by letter, and without a space in the arguments.
REPLIES = [
    ["<think>", *"\nTwo sums.\n", "</think>", *"\n\nAdding é.\n", "\n".join(CALLS)],
    [CALLS[0]],
    ["<think>", *"\nThat is all.\n", "</think>", *"\n\nDone."],
    list("Welcome."),
]


def openai_at(base_url):
    """It checks each response and event against the client's own types."""
    return client_at(base_url).copy(_extra_kwargs={"_strict_response_validation": True})


def anthropic_at(base_url):
    http = anthropic.DefaultAsyncHttpxClient(verify=TLS, trust_env=False)
    return anthropic.AsyncAnthropic(
        base_url=base_url, api_key="unused", http_client=http, _strict_response_validation=True
    )


async def respond(base_url, input=HELLO, **fields):
    async with openai_at(base_url) as client:
        return await client.responses.create(model="any", input=input, **fields)


async def message(base_url, messages=HELLO, max_tokens=999, **fields):
    async with anthropic_at(base_url) as client:
        return await client.messages.create(
            model="any", messages=messages, max_tokens=max_tokens, **fields
        )


@dataclass
class Speaker:
    """One chat with a system prompt and a tool, as a program keeps it in one API."""

    base_url: str
    stream: bool = False
    system: str = "Be brief."
    history: list = field(default_factory=list)
    counted: list = field(default_factory=list)

    def say(self, text):
        self.history.append({"role": "user", "content": text})


class ByCompletions(Speaker):
    async def reply(self):
        """Its id, reasoning, text, calls and tokens."""
        messages = [{"role": "system", "content": self.system}, *self.history]
        request = {"model": "any", "messages": messages, "tools": [ADD]}
        async with openai_at(self.base_url) as client:
            if self.stream:
                usage = {"stream_options": {"include_usage": True}}
                async with client.chat.completions.stream(**request, **usage) as events:
                    got = await events.get_final_completion()
            else:
                got = await client.chat.completions.create(**request)
        self.history.append((said := got.choices[0].message).model_dump())
        calls = [(c.id, json.loads(c.function.arguments)) for c in said.tool_calls or ()]
        tokens = got.usage.prompt_tokens, got.usage.completion_tokens
        return got.id, getattr(said, "reasoning_content", ""), said.content or "", calls, tokens

    def give(self, results):
        self.history += [{"role": "tool", "tool_call_id": i, "content": r} for i, r in results]


class ByResponses(Speaker):
    previous = None

    async def reply(self):
        request = {"model": "any", "input": self.history, "instructions": self.system}
        request |= {"tools": [FLAT], "previous_response_id": self.previous}
        async with openai_at(self.base_url) as client:
            self.counted.append((await client.responses.input_tokens.count(**request)).input_tokens)
            request |= {
                "include": ["reasoning.encrypted_content"],
                "reasoning": {"summary": "auto"},
            }
            if self.stream:
                async with client.responses.stream(**request) as stream:
                    events = [event async for event in stream]
                    got = await stream.get_final_response()
                assert [event.sequence_number for event in events] == list(range(len(events)))
                deltas = (e.delta for e in events if e.type == "response.output_text.delta")
                assert "".join(deltas) == got.output_text
            else:
                got = await client.responses.create(**request)
        self.keep(got)
        thought = "".join(i.content[0].text for i in got.output if i.type == "reasoning")
        calls = [(i.call_id, json.loads(i.arguments)) for i in got.output if hasattr(i, "call_id")]
        tokens = got.usage.input_tokens, got.usage.output_tokens
        return got.id, thought, got.output_text, calls, tokens

    def keep(self, response):
        self.history += [item.model_dump() for item in response.output]

    def give(self, results):
        kind = "function_call_output"
        self.history += [{"type": kind, "call_id": i, "output": r} for i, r in results]


class ByPreviousResponse(ByResponses):
    def keep(self, response):
        self.history, self.previous = [], response.id


class ByReferences(ByResponses):
    def keep(self, response):
        self.history += [{"id": item.id} for item in response.output]


class ByMessages(Speaker):
    def opening(self):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={len(self.history)};"},
            {"type": "text", "text": self.system, "cache_control": {"type": "ephemeral"}},
        ]
        return {"system": system, "tools": [ANTHROPICS]}

    def keep(self, message):
        self.history.append({"role": "assistant", "content": message.content})

    async def reply(self):
        request = {"model": "any", "messages": self.history, "thinking": {"type": "adaptive"}}
        request |= self.opening()
        async with anthropic_at(self.base_url) as client:
            self.counted.append((await client.messages.count_tokens(**request)).input_tokens)
            if self.stream:  # at /messages?beta=true
                async with client.beta.messages.stream(**request, max_tokens=999) as stream:
                    got = await stream.get_final_message()
            else:
                got = await client.messages.create(**request, max_tokens=999)
        self.keep(got)
        thought, text = (
            "".join(getattr(block, kind) for block in got.content if block.type == kind)
            for kind in ("thinking", "text")
        )
        calls = [(block.id, block.input) for block in got.content if block.type == "tool_use"]
        assert got.stop_reason == ("tool_use" if calls else "end_turn")
        return got.id, thought, text, calls, (got.usage.input_tokens, got.usage.output_tokens)

    def give(self, results):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": r} for i, r in results]
        self.history.append({"role": "user", "content": blocks})


class ByThread(ByMessages):
    previous = None

    def opening(self):
        if self.previous is None:
            return super().opening() | {"extra_body": {"thread": {"type": "create"}}}
        return {
            "extra_body": {"thread": {"type": "continue", "previous_message_id": self.previous}}
        }

    def keep(self, message):
        self.history, self.previous = [], message.id


SPEAKERS = [ByCompletions, ByResponses, ByPreviousResponse, ByReferences, ByMessages]


@pytest.fixture(scope="module")
def qwen():
    tokenizer = qwen_tokenizer("qwen3")
    return tokenizer, chat_format(tokenizer)


@pytest.fixture(autouse=True)
def warnings_anew():
    """Each is logged once in a process, and other tests look for theirs."""
    warn_of_no_effect.cache_clear()
    yield
    _warn_once.cache_clear()


def played(model, function, *replies, **options):
    episode = run(model, function, *replies, **{"agent": ToolCallingAgent} | options)
    assert episode.error is None
    return episode


def converse(model, speaker, stream=False, handoff=False, **options):
    seen = []

    async def function(task, base_url):
        chat = speaker(base_url, stream)
        chat.say("Add.")
        for turn in range(4):
            chat.system = "Be kind." if handoff and turn == 3 else chat.system
            seen.append(await chat.reply())
            if calls := seen[-1][3]:
                chat.give([(id, str(arguments["a"] + 1)) for id, arguments in calls])
            else:
                chat.say("Thanks.")
        assert chat.counted in ([], [tokens[0] for *_, tokens in seen])
        return {"reward": {reply[0]: number for number, reply in enumerate(seen)}}

    episode = played(model, function, *REPLIES, max_turns=4, **options)
    return episode, [reply[1:] for reply in seen]


def tokens_of(episode):
    return [(t.context_ids, t.sampled_ids, t.opens_row, t.observation) for t in episode.turns]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("speaker", [*SPEAKERS, ByThread])
def test_a_chat_is_one_row_of_the_same_ids_in_every_api(qwen, speaker, stream):
    episode, seen = converse(qwen, speaker, stream)
    assert [reply[:3] for reply in seen] == [
        ("Two sums.", "Adding é.", [("call_0_0", {"a": 1}), ("call_0_1", {"a": 2})]),
        ("", "", [("call_1_0", {"a": 1})]),
        ("That is all.", "Done.", []),
        ("", "Welcome.", []),
    ]
    tokenizer, opening = qwen[0], [{"role": "system", "content": "Be brief."}]
    opening.append({"role": "user", "content": "Add."})
    row = tokenizer.apply_chat_template(opening, [ADD], add_generation_prompt=True)["input_ids"]
    two, three = (f"<tool_response>\n{n}\n</tool_response>" for n in (2, 3))
    for turn, reply, got, then in zip(
        episode.turns, REPLIES, seen, [f"{two}\n{three}", two, "Thanks.", ""], strict=True
    ):
        sampled = [
            *(id for piece in reply for id in tokenizer.encode(piece)),
            tokenizer.eos_token_id,
        ]
        assert (turn.context_ids, turn.sampled_ids) == (row, sampled)
        assert got[3] == (len(row), len(sampled))
        between = f"\n<|im_start|>user\n{then}<|im_end|>\n<|im_start|>assistant\n"
        row = row + sampled + tokenizer.encode(between)
    assert [turn.opens_row for turn in episode.turns] == [True, False, False, False]
    assert [turn.reward for turn in episode.turns] == [0, 1, 2, 3]
    assert episode.tools == [ADD]


@pytest.mark.parametrize("keep_reasoning", [True, False])
def test_under_a_new_system_prompt_the_replies_keep_their_ids(qwen, keep_reasoning):
    def agent():
        return ToolCallingAgent(keep_reasoning=keep_reasoning)

    first, *others = (converse(qwen, each, handoff=True, agent=agent)[0] for each in SPEAKERS)
    assert all(tokens_of(other) == tokens_of(first) for other in others)
    *earlier, last = first.turns
    context = qwen[0].decode(last.context_ids)
    assert last.opens_row and "Be kind." in context and "Be brief." not in context
    assert ("Two sums." in context) == keep_reasoning and context.count('{"a":1}') == 2
    if keep_reasoning:
        assert all(str(turn.sampled_ids)[1:-1] in str(last.context_ids) for turn in earlier)


def test_a_written_history_is_what_the_template_renders_in_every_api(qwen, caplog):
    parts = [{"type": "text", "text": text} for text in ("One.", "Two.")]
    called = {"name": "add", "arguments": {"a": 5}}
    chat = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "One.\nTwo."},
        {"role": "assistant", "content": "Well.", "tool_calls": [{"function": called}]},
        {"role": "tool", "content": "Error: too large"},
        {"role": "user", "content": "Again."},
    ]

    async def function(task, base_url):
        items = [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [part | {"type": "input_text"} for part in parts]},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
            {"role": "assistant", "content": "Well."},
            {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 5}'},
            {"type": "function_call_output", "call_id": "c", "output": "Error: too large"},
            chat[-1],
        ]
        await respond(base_url, items, tools=[FLAT])
        use = {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 5}}
        result = {"type": "tool_result", "tool_use_id": "c", "is_error": True}
        result["content"] = [{"type": "text", "text": "too large"}]
        messages = [
            {"role": "user", "content": parts},
            {"role": "assistant", "content": "Well."},
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result, {"type": "text", "text": "Again."}]},
        ]
        await message(base_url, messages, system="Be brief.", tools=[ANTHROPICS])
        return 0

    tokenizer = qwen_tokenizer("qwen2_5")
    turns = played((tokenizer, chat_format(tokenizer)), function).turns
    rendered = tokenizer.apply_chat_template(chat, [ADD], add_generation_prompt=True)
    assert [turn.context_ids for turn in turns] == [rendered["input_ids"]] * 2
    assert "reasoning with a reply that was edited or written elsewhere" in caplog.text


def test_reasoning_that_a_client_cannot_read_still_picks_its_reply(qwen):
    async def by_encrypted_content(task, base_url):
        first, _ = [await respond(base_url, store=False) for _ in range(2)]
        thought, said = first.output
        assert first.usage.output_tokens_details.reasoning_tokens == 4
        hidden = {"type": "reasoning", "encrypted_content": thought.encrypted_content}
        await respond(base_url, [*HELLO, hidden, said.model_dump(), *HELLO])
        return 0

    async def by_signature(task, base_url):
        thinking = {"type": "adaptive", "display": "omitted"}
        first, second = await message(base_url, thinking=thinking), await message(base_url)
        assert first.content[0].thinking == "" and second.content[0].text == "Yes"
        await message(base_url, [*HELLO, {"role": "assistant", "content": first.content}, *HELLO])
        return 0

    replies = [["<think>", letter, letter, "</think>", "Yes"] for letter in "AB"]
    for function in (by_encrypted_content, by_signature):
        first, _, third = played(qwen, function, *replies).turns
        row = first.context_ids + first.sampled_ids
        assert third.context_ids[: len(row)] == row


def test_half_of_an_emoji_in_a_tool_or_a_call_is_no_failure(qwen):
    async def function(task, base_url):  # as JavaScript leaves it where it shortens a string
        call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": '["\\ud83d"]'}
        items = [*HELLO, call, {"type": "function_call_output", "call_id": "c", "output": "1"}]
        body = json.dumps({"input": items, "tools": [FLAT | {"description": "\ud83d"}]})
        async with openai_at(base_url) as client:
            await client.post("/responses", cast_to=object, content=body.encode())
        return 0

    (turn,) = played(qwen, function).turns
    assert qwen[0].decode(turn.context_ids).count('"?"') == 2


def test_limits_and_choices_of_tools_are_honoured(qwen):
    async def function(task, base_url):
        cut = await respond(base_url, "Hello.", max_output_tokens=3)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert cut.output_text == "abc"
        cut = await message(base_url, max_tokens=3)
        assert (cut.stop_reason, cut.content[0].text) == ("max_tokens", "abc")
        stopped = await message(base_url, stop_sequences=["x", "ef"])
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "ef")
        assert stopped.content[0].text == "abcd"
        for fields, kind in [
            ({"parallel_tool_calls": False}, "function_call"),
            ({"tool_choice": "none"}, "message"),
        ]:
            got = await respond(base_url, tools=[FLAT], **fields)
            assert [item.type for item in got.output] == [kind]
        for choice, kind in [
            ({"type": "auto", "disable_parallel_tool_use": True}, "tool_use"),
            ({"type": "none"}, "text"),
        ]:
            got = await message(base_url, tools=[ANTHROPICS], tool_choice=choice)
            assert [block.type for block in got.content] == [kind]
        return 1

    assert played(qwen, function, *[list("abcdef")] * 3, "\n".join(CALLS)).reward == 1


def test_what_cannot_be_honoured_is_named_in_the_apis_own_error(qwen):
    def user(**part):
        return [{"role": "user", "content": [part]}]

    prefilled = [*HELLO, {"role": "assistant", "content": "I"}]
    schema = {"type": "json_schema", "schema": {}}
    by_responses = [
        ({"input": prefilled}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"id": "msg_1"}]}, "input"),
        ({"input": [{"type": "function_call_output", "call_id": "c"}]}, "input.0"),
        ({"input": [{"type": "web_search_call", "id": "1"}]}, "input.0.type"),
        ({"input": user(type="input_image", image_url="data:,")}, "input.0.content"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [FLAT | {"defer_loading": True}]}, "tools.0.defer_loading"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"text": {"format": schema}}, "text.format.type"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
    ]
    clearing = {"edits": [{"type": "clear_tool_uses_20250919"}]}
    lost = {"type": "continue", "previous_message_id": "msg_1"}
    by_messages = [
        ({"messages": prefilled}, "messages"),
        ({"messages": user(type="image", source={})}, "messages.0.content.0.type"),
        ({"messages": user(type="tool_use", id="c", name="add")}, "messages.0"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0.type"),
        ({"tool_choice": {"type": "any"}}, "tool_choice.type"),
        ({"output_config": {"format": schema}}, "output_config.format"),
        ({"extra_body": {"thread": lost}}, "thread.previous_message_id"),
        ({"extra_body": {"top_k": 5}}, "top_k"),
        ({"extra_body": {"context_management": clearing}}, "context_management.edits.0.type"),
    ]

    async def function(task, base_url):
        unstored = await respond(base_url, store=False)
        by_responses.append(({"previous_response_id": unstored.id}, "previous_response_id"))
        for fields, name in by_responses:
            with pytest.raises(openai.BadRequestError) as caught:
                await respond(base_url, **fields)
            assert (caught.value.param, caught.value.type) == (name, "invalid_request_error")
            assert caught.value.body["message"].startswith(f"{name}: ")
        for fields, name in by_messages:
            with pytest.raises(anthropic.BadRequestError) as caught:
                await message(base_url, **fields)
            body = caught.value.body
            assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
            assert body["error"]["message"].startswith(f"{name}: ")
        return 1

    episode = played(qwen, function)
    assert (episode.reward, len(episode.turns)) == (1, 1)


def test_what_only_a_hosted_model_heeds_gets_one_warning(qwen, caplog):
    async def function(task, base_url):
        for _ in range(2):
            wishes = {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}}
            await respond(base_url, tools=[FLAT | {"strict": True}], **wishes)
            thinking = {"type": "enabled", "budget_tokens": 1024}
            keeping = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
            await message(base_url, thinking=thinking, extra_body={"context_management": keeping})
        return 0

    played(qwen, function)
    named = [record.args[0] for record in caplog.records if "no effect" in record.msg]
    assert named == [
        "reasoning.effort",
        "text.verbosity",
        "a tool's strict",
        "thinking.budget_tokens",
    ]


@pytest.mark.parametrize("ask", [respond, message])
@pytest.mark.parametrize(
    ("limits", "ending"), [({"max_turns": 2}, "max_turns"), ({"max_context": 40}, "context_full")]
)
def test_the_recipes_limits_end_an_episode_in_every_api(qwen, ask, limits, ending):
    async def endless(task, base_url):
        for length in range(1, 99):
            await ask(base_url, [{"role": "user", "content": "Hello. " * 5 * length}])

    assert played(qwen, endless, **limits).ending == ending


def test_each_client_finds_the_gateway_with_or_without_v1(qwen):
    async def function(task, base_url):
        for url in (base_url, f"{base_url}/", base_url.removesuffix("/v1")):
            await respond(url), await message(url)
            async with openai_at(url) as one, anthropic_at(url) as other:
                for client in (one, other):
                    assert [model.id async for model in client.models.list()] == ["policy"]
                    assert (await client.models.retrieve("any")).id == "any"
                with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
                    await other.messages.batches.list()
        return 0

    assert len(played(qwen, function).turns) == 6


def test_anthropics_client_learns_of_a_long_prompt_and_a_failed_engine(qwen):
    bodies = []

    async def function(task, base_url):
        for text in ("Hello. " * 30, "Hello."):
            with pytest.raises(anthropic.APIStatusError) as caught:
                await message(base_url, [{"role": "user", "content": text}])
            bodies.append(caught.value.body["error"])
        return 0

    assert run(qwen, function, engine=ScriptedEngine([]), max_context=40).ending == "engine_error"
    assert (
        bodies[0]["message"].startswith("prompt is too long") and bodies[1]["type"] == "api_error"
    )
