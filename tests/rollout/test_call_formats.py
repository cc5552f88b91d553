"""Each family's tool calls, against its real chat template, over bytes and its own tokens."""

import json
import re
import shutil
import time
from functools import cache, partial

import pytest
from agentrl_agents.chat import ChatAgent
from agentrl_agents.react import ReactAgent
from agentrl_agents.tool_calling import ToolCallingAgent
from agentrl_envs.wordle.env import Wordle
from hypothesis import given
from hypothesis import strategies as st
from support import PLUGINS, ScriptedEngine, agent_loop, chat_format, command, play, real_template
from test_gateway import ask
from test_gateway import run as run_gateway
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

import agentrl
from agentrl import Action, Message, ToolCall
from agentrl.cli import app
from agentrl.experiments.best_chats import _chat as as_openai_chat
from agentrl.rollout.formats.family_calls import FORMATS
from agentrl.rollout.sft.chat_rows import chat_of
from agentrl.rollout.sft.written_chats import written_turns
from agentrl.trainer.rows import mini_batch

# Written for these tests, with the rules of Mistral Nemo's and Mistral Small 3.2's templates: calls
# have ids of nine characters and no text, and the other messages alternate.
_MISTRAL = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('Alternate.') if (m.role == 'user') != loop.index is odd }}{% endfor %}"
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('Ids.') if m.tool_calls[0].id | length != 9 }}SPELLED{{ eos_token }}"
    "{% elif m.role == 'tool' %}{{ raise_exception('Ids.') if m.tool_call_id | length != 9 }}"
    "[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}[/TOOL_RESULTS]"
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
WRITTEN = {
    "like_mistral_nemo": _MISTRAL.replace(
        "SPELLED",
        "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}]",
    ),
    "like_mistral_small": _MISTRAL.replace(
        "SPELLED",
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]"
        "{{ c.function.arguments | tojson }}{% endfor %}",
    ),
}
QWEN = ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_coder", "qwen3_coder_next"]
GLM = ["glm4moe", "glm4_7", "glm5_3"]
LLAMA = ["llama3_1", "llama3_2"]
DEEPSEEK = ["deepseekv3_v2", "deepseekv3_v4", "deepseekv3_v5"]  # R1-0528, V3-0324 and V3.1
FIRST_DEEPSEEK = ["deepseekv3_v3", "deepseekv3"]  # V3 writes no calls, and R1 garbles a second
SOUND = ["qwen3_instruct_2507", *QWEN, *GLM, *LLAMA, "mistral_medium_3_5", *WRITTEN, *DEEPSEEK]
ONE_OF_EACH = ["qwen3_5_think", "glm4moe", "llama3_1", "like_mistral_small", "deepseekv3_v5"]
THINKING = ["qwen3_5_think", "qwen3_6", *GLM, "mistral_medium_3_5"]
ENDS = {
    "qwen": "<|im_end|>",
    "nemotron": "<|im_end|>",
    "llama": "<|eot_id|>",
    "deepseek": "<\uff5cend\u2581of\u2581sentence\uff5c>",
}
CODE = '    if a < b:\n\t\treturn "\\n"  # 中文\n\n'


def on(*names):
    return pytest.mark.parametrize("name", names)


@cache
def model(name):
    template = WRITTEN.get(name) or real_template(name).read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    eos = next((token for family, token in ENDS.items() if family in name), "</s>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=eos)
    special = r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>"
    tokenizer.add_tokens(sorted(set(re.findall(special, template))), special_tokens=True)
    tokenizer.add_tokens(re.findall(r"</?(?:think|tool_call|tool_response|arg_\w+)>", template))
    tokenizer.chat_template = template
    return tokenizer, chat_format(tokenizer)


class Files(agentrl.Env):
    def __init__(self):
        self.toolbox, self.ran = agentrl.Toolbox([self.write]), []

    @agentrl.tool
    def write(
        self, text: str, line: int = 0, force: bool = False, tags: list[str | None] | None = None
    ) -> str:
        """Write a file."""
        self.ran.append(text)
        return f"Wrote {len(text)}."

    def reset(self, *, seed=None, options=None):
        return "Write.", {"tools": TOOLS}

    async def step(self, action):
        if action.tool_calls:
            return await self.toolbox.run(action.tool_calls), 0, False, False, {}
        return "Over.", 1, True, False, {}


TOOLS = Files().toolbox.schemas


def write(text, call_id="", **more):
    return ToolCall(call_id, "write", {"text": text, **more})


def as_given(name, action, thought=None):
    """A reply, as this template wants it."""
    spell = partial(json.dumps, ensure_ascii=False) if "deepseek" in name else dict
    calls = [
        {
            "id": c.id,
            "type": "function",
            "function": {"name": c.name, "arguments": spell(c.arguments)},
        }
        for c in action.tool_calls
    ]
    more = {"tool_calls": calls, "reasoning_content": thought}
    return {"role": "assistant", "content": str(action)} | {k: v for k, v in more.items() if v}


def whole(name, messages, prompt=True):
    tokenizer, chat = model(name)
    messages = [{"role": "user", "content": "Write."}, *messages]
    if "deepseek" in name:  # whose templates leave the tools to the system message
        messages.insert(0, {"role": "system", "content": chat.call_format.instructions(TOOLS)})
    return tokenizer.apply_chat_template(
        messages, TOOLS, add_generation_prompt=prompt, tokenize=False
    )


def run(name, *texts, agent=ToolCallingAgent, env=None, **limits):
    """The model says just these texts. The last, "Done.", may have to close its reasoning."""
    tokenizer, chat = model(name)
    replies = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    engine = ScriptedEngine([*replies, chat.written_reply("Done.")])
    return play(agent_loop(chat, engine, lambda: env or Files(), agent, context=9999, **limits))


def rendered_reply(name, action):
    """What the template writes for it, from its text or its first call on."""
    tokenizer, chat = model(name)
    text = whole(name, [as_given(name, action)], prompt=False).partition("Write.")[2]
    start = chat.call_format.opening.search(text).start()
    opens = chat.opened_reasoning(tokenizer.encode(whole(name, [])))
    return "</think>" * bool(opens) + text[start:].rstrip().removesuffix(tokenizer.eos_token)


def gist(calls):
    return [(call.name, json.dumps(call.arguments), call.error) for call in calls]


QUOTES = [
    "a </think> b <think> c [/THINK]",
    "<tool_call> and </tool_call>\n<tool_response>",
    "</parameter> </arg_value> </function> <parameter=line> <arg_key>",
    "[TOOL_CALLS]write[ARGS]{} ``` }]",
]


@on(*SOUND, "deepseekv3", "qwen3_coder_v2", "nemotron_3_nano")
def test_a_call_that_the_template_renders_parses_back_to_itself(name):
    calls = [write(CODE, line=7, force=True, tags=["a", None]), write("123", tags=None)]
    calls += map(write, ["", "null", '{"a": 1}', *QUOTES])
    calls.append(write(model(name)[1].call_format.spell(Action("", [write("x", "abcdefghi")]))))
    calls = [ToolCall(f"call{n:05d}", c.name, c.arguments) for n, c in enumerate(calls)]
    for some in ([call] for call in calls) if name in LLAMA else [calls]:
        episode = run(name, rendered_reply(name, Action("", some)), max_turn_tokens=4000)
        assert gist(episode.turns[0].action.tool_calls) == gist(some)
        assert (episode.turns[0].action, episode.error) == ("", None)


@on(*SOUND)
def test_no_cut_off_call_runs_nor_one_that_it_quotes(name):
    chat = model(name)[1]
    inner = chat.call_format.spell(Action("", [ToolCall("", "wipe", {"a": 1})]))
    empty = chat.call_format.spell(Action("", [ToolCall("", "wipe", {})]))
    call = write(f"{inner} x </think> {empty} y")
    text = chat.call_format.spell(Action("", [call]))
    ran_at = []
    for end in range(len(text) + 1):
        calls = chat.call_format.parse(chat.parse(text[:end], True).answer, TOOLS).tool_calls
        if sound := [each for each in calls if not each.error]:
            assert gist(sound) == gist([call])
            ran_at.append(end)
    assert len(text) - 20 < ran_at[0] and ran_at[-1] == len(text)  # DeepSeek's last token may lack


class Speaker:
    """An engine that says what an agent spells, as a teacher does."""

    def __init__(self, chat, actions, thought=None):
        self.chat, self.actions, self.thought = chat, iter(actions), thought

    async def generate(self, request):
        text = f"<think>{self.thought}</think>" if self.thought else ""
        text += self.chat.call_format.spell(next(self.actions))
        ids = self.chat.written_reply(text, request.prompt_ids)
        return await ScriptedEngine([ids]).generate(request)


def script(name):
    first = [write(CODE, "call00001", force=True), write("2", "call00002", line=3)]
    return [
        Action("Let me see.", first[:1] if name in LLAMA else first),
        Action("", [write("b", "call00003")]),
        Action("", [write("c", "call00004")]),
        Action("Done."),
    ]


def spoken(name, agent=ToolCallingAgent, thought=None):
    chat = model(name)[1]
    engine = Speaker(chat, script(name), thought)
    return play(agent_loop(chat, engine, Files, agent, context=9999, max_turn_tokens=999))


class Rerendering(ToolCallingAgent):
    """An assistant's message in the opening has the whole chat rendered for each turn."""

    def start(self, *given):
        return [*super().start(*given), Message("assistant", "Now?"), Message("user", "Yes.")]

    def rewrite(self, history):
        return history


@pytest.mark.parametrize(
    ("name", "thought"),
    # GLM-4.7's history drops the `<think>` of empty reasoning, which its prompt did show.
    [(name, None) for name in SOUND if name != "glm4_7"] + [(name, "Hm.") for name in THINKING],
)
@pytest.mark.parametrize("agent", [ToolCallingAgent, Rerendering])
def test_an_episode_with_results_has_the_ids_of_the_whole_chat(name, thought, agent):
    tokenizer = model(name)[0]
    episode, messages = spoken(name, agent, thought), []
    if agent is Rerendering:
        messages = [{"role": "assistant", "content": "Now?"}, {"role": "user", "content": "Yes."}]
    assert episode.error is None
    for turn, action in zip(episode.turns, script(name), strict=True):
        assert tokenizer.decode(turn.context_ids) == whole(name, messages)
        assert turn.context_ids == tokenizer.encode(whole(name, messages))
        messages.append(as_given(name, action, thought))
        messages += [
            {"role": "tool", "content": f"Wrote {len(c.arguments['text'])}.", "tool_call_id": c.id}
            for c in action.tool_calls
        ]
    assert episode.turns[-1].action == "Done." and len(mini_batch([[episode]], None).rows) == 1


@on(*THINKING)
def test_dropping_reasoning_gives_the_templates_chat_of_the_answers(name):
    dropped = spoken(name, partial(ToolCallingAgent, keep_reasoning=False), "Hm.").turns[1]
    first = script(name)[0]
    results = [
        {"role": "tool", "content": each.content, "tool_call_id": each.tool_call_id}
        for each in dropped.observation
    ]
    expected = whole(name, [as_given(name, first), *results])
    assert dropped.context_ids == model(name)[0].encode(expected)


@on(*FIRST_DEEPSEEK)
def test_the_first_deepseek_templates_play_in_one_row(name):
    episode = spoken(name)
    assert [len(turn.action.tool_calls) for turn in episode.turns] == [2, 1, 1, 0]
    assert episode.turns[-1].reply == "Done." and len(mini_batch([[episode]], None).rows) == 1


@on(*ONE_OF_EACH, "mistral_medium_3_5", "like_mistral_nemo")
def test_an_episode_written_out_as_a_chat_gives_sft_the_same_ids(name):
    episode = spoken(name, thought="Hm." if name in THINKING else None)
    chat, _ = chat_of(as_openai_chat(episode), ())
    turns = written_turns(chat, model(name)[1], ToolCallingAgent)
    assert [(t.context_ids, t.sampled_ids) for t in turns] == [
        (t.context_ids, t.sampled_ids) for t in episode.turns
    ]


@on(*ONE_OF_EACH)
def test_the_gateway_returns_typed_calls_and_takes_a_history_with_any_ids(name):
    earlier = as_given("deepseek", Action("", [write("a", "call_0")]))  # OpenAI's form too
    result = {"role": "tool", "content": "Wrote 1.", "tool_call_id": "call_0"}
    messages, calls = [{"role": "user", "content": "Write."}, earlier, result], []

    async def solve(task, base_url):
        while (reply := (await ask(base_url, messages, tools=TOOLS)).choices[0].message).tool_calls:
            calls.extend(reply.tool_calls)
            messages.extend([reply, *(result | {"tool_call_id": c.id} for c in reply.tool_calls)])
        return float(reply.content == "Done.")

    tokenizer, chat = model(name)
    engine = Speaker(chat, [Action("", [write("7", "abcDEF123", line=7)]), Action("Done.")])
    episode = run_gateway(model(name), solve, agent=ToolCallingAgent, engine=engine)
    assert (episode.error, episode.reward, episode.turns[1].opens_row) == (None, 1, False)
    assert [json.loads(call.function.arguments) for call in calls] == [{"text": "7", "line": 7}]
    if "mistral" in name:
        context = tokenizer.decode(episode.turns[1].context_ids)
        assert re.findall(r"ID\](\w+)", context) == re.findall(r"\[TOOL_RESULTS\](\w+)", context)


@on(*ONE_OF_EACH)
def test_a_malformed_call_is_an_observation_and_one_in_reasoning_is_nothing(name):
    call = model(name)[1].call_format.spell(Action("", [write("some text")]))
    broken = call[: call.index("some text") + 4]
    episode = run(name, f"<think>{call}</think>{broken}", env=(env := Files()))
    (result,) = episode.turns[1].observation
    assert result.content.startswith("Error: ") and len(result.content) < 200
    assert (env.ran, episode.error, episode.reward) == ([], None, 1)
    assert len(run(name, f"<think>\n{call}", env=env).turns) == 1 and not env.ran


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, " 1", " 1"),
        ({"type": "integer"}, " 1", 1),
        ({"type": "integer"}, "one", "one"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "null"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1", 1),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Name"}, "true", "true"),
        ({"$ref": "#/properties/a"}, "true", True),
        ({"type": "object"}, "{'b': [True]}", {"b": [True]}),
        ({"type": "array"}, "{1, 2}", "{1, 2}"),
        (True, '"quoted"', '"quoted"'),
    ],
)
def test_a_value_in_tags_gets_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"a": schema}, "$defs": {"Name": {"type": "string"}}}
    reply = f"<tool_call>f<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    action = model("glm4moe")[1].call_format.parse(reply, [{"name": "f", "parameters": parameters}])
    assert gist(action.tool_calls) == gist([ToolCall("", "f", {"a": value})])


def test_glm_ends_a_reply_with_the_next_speaker_and_a_wrong_one_leaves_the_context():
    tokenizer, chat = model("glm4moe")
    user, observation = tokenizer.encode("<|user|><|observation|>")
    right = spoken("glm4moe").turns
    assert [turn.sampled_ids[-1] for turn in right] == [observation] * 3 + [user]
    engine = ScriptedEngine([[*right[0].sampled_ids[:-1], user], right[-1].sampled_ids])
    loop = agent_loop(chat, engine, Files, ToolCallingAgent, max_turn_tokens=999)
    first, second = play(loop).turns
    assert first.sampled_ids[-1] == user and second.context_ids == right[1].context_ids


def test_llama_makes_one_call_after_any_python_tag_and_other_json_is_an_answer():
    tokenizer, chat = model("llama3_1")
    call = chat.call_format.spell(Action("", [write("a")]))
    engine = ScriptedEngine([tokenizer.encode(f"<|python_tag|>{call}; {call}<|eom_id|>")])
    chat = chat_format(tokenizer, more_eos=tokenizer.encode("<|eom_id|>"))
    first, second = play(agent_loop(chat, engine, Files, ToolCallingAgent, max_turns=2)).turns
    assert [each.error for each in first.action.tool_calls] == [None, "Make one call at a time."]
    assert "<|eom_id|><|start_header_id|>ipython" in tokenizer.decode(second.context_ids)
    assert not chat.call_format.parse('{"name": "Ada", "age": 36}').tool_calls
    with pytest.raises(agentrl.InputError, match="single tool-calls"):
        chat.call_format.spell(Action("", [write("a"), write("b")]))


@on("gemma3", "gemma", "phi3", "mistral")
def test_without_tools_in_the_template_react_and_wordle_work(name):
    assert "ignores tools. Set agent.id to react" in run(name).error
    call = ReactAgent().spell(Action("", [write("a"), write("b")]))
    assert run(name, call, agent=ReactAgent, env=(env := Files())).reward and env.ran == ["a", "b"]
    brief = partial(ChatAgent, system_prompt="Be brief.")
    episode = run(name, "crane", "slate", agent=brief, env=Wordle(), max_turns=3)
    assert episode.error is None and len(mini_batch([[episode]], None).rows) == 1
    assert model(name)[0].decode(episode.turns[2].context_ids).count("Be brief.") == 1


@pytest.mark.parametrize(
    ("name", "role", "problem"),
    [("gemma3", "user", "must alternate"), ("phi3", "tool", "leaves out tool results")],
)
def test_messages_that_a_template_cannot_show_are_an_error(name, role, problem):
    env = Files()
    env.reset = lambda **_: ([Message("user", "One."), Message(role, "Two.")], {})
    assert problem in run(name, agent=ChatAgent, env=env).error


@on("deepseekv4_1_flash", "olmo3_instruct", "gemma4")
def test_a_format_that_is_not_known_is_refused(name):
    assert "another form. Set agent.id to react" in run(name).error


def test_r1s_template_without_its_tokens_for_calls_presents_no_tools(tiny_model):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tiny_model)
    tokenizer.chat_template = real_template("deepseek_r1_distill").read_text()
    loop = agent_loop(chat_format(tokenizer), None, Files, ToolCallingAgent)
    assert "ignores tools. Set agent.id to react" in play(loop).error


def test_sft_and_check_env_spell_a_teachers_call_as_the_template_does(recipe, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    template = real_template("qwen3_5_think").read_text().replace("<|im_end|>", "<|end|>")
    (folder / "chat_template.jinja").write_text(template)
    env = f"{PLUGINS}:Adder"
    recipe |= {"model": {"path": folder}, "env": {"id": env}, "agent": {"id": "tool_calling"}}
    recipe["rollout"] |= {"max_turn_tokens": 200}
    agentrl.sft(recipe, sft={"batch_size": 1}, run={"steps": 1}, eval={"tasks": 0})
    episode = agentrl.read_episodes(recipe["run"]["dir"])[0]
    assert "<function=add>\n<parameter=a>\n2\n" in episode.turns[0].reply and episode.success
    options = ["agent.id=tool_calling", "rollout.max_turn_tokens=20", "--tokenizer", folder]
    said = CliRunner().invoke(app, ["check-env", env, *map(str, options)]).output
    assert f"teacher has {len(episode.turns[0].sampled_ids)} tokens" in said


def test_play_reads_a_call_in_any_format():
    call = model("glm4_7")[1].call_format.spell(Action("", [write("123")]))
    typed = f"{call}\nDone.\n"
    shown = command("play", "test_call_formats:Files", "agent.id=tool_calling", typed=typed)
    assert "Wrote 3." in shown


PIECES = ["<tool_call>", "</tool_call>", "<function=f>", "</function>", "<parameter=a>", "{", "["]
PIECES += ["</parameter>", "f<arg_key>a</arg_key><arg_value>", "</arg_value>", '"', "}", "]", " "]
PIECES += ["[TOOL_CALLS]", "f[ARGS]", '\n{"name": "f", "parameters": ', "\\", "</think>", ":", "\n"]
PIECES += next(kind.markup for kind in FORMATS if kind.__name__ == "DeepSeek")


@given(st.lists(st.sampled_from([*PIECES, "NaN", "True", "9" * 5000])).map("".join))
def test_no_reply_makes_a_format_raise(text):
    for kind in FORMATS:
        for call in kind().parse(text, TOOLS).tool_calls:
            json.dumps(call.arguments, allow_nan=False)


@on(*ONE_OF_EACH)
def test_parsing_a_long_reply_takes_no_quadratic_time(name):
    chat = model(name)[1]
    call = chat.call_format.spell(Action("", [write("VALUE")]))
    begun, started = call.partition("VALUE")[0], time.process_time()
    for piece in (call, begun, begun[:12], " ", "\n", "</parameter> ", '\\"'):
        for start in ("", begun):
            text = "</think>" + start + piece * (50_000 // len(piece))
            chat.call_format.parse(chat.parse(text, True).answer, TOOLS)
    assert time.process_time() - started < 2
