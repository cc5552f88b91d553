"""What the engine is given and what is trained, on real chat templates and awkward ones."""

import copy
from functools import partial

import pytest
from agentrl_agents.chat import ChatAgent
from plugins import Forgetful
from support import (
    SMOLLM,
    ScriptedEngine,
    agent_loop,
    chat_format,
    play,
    qwen_tokenizer,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import agentrl
from agentrl import Ending, Message
from agentrl.rollout.formats.encoder import ChatEncoder
from agentrl.rollout.sft.chat_rows import Chat
from agentrl.rollout.sft.written_chats import written_turns
from agentrl.trainer.rows import mini_batch

OPENING = [Message("system", "Be brief."), Message("user", "\nGuess a word.")]
TOOL_RESULTS = [Message("tool", "first result", "a"), Message("tool", "second result", "b")]
# As Llama 2's and Mistral's: no generation prompt, and spaces around a reply.
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }} "
    "{{ eos_token }}{% else %}[INST] {{ m.content | trim }} [/INST]{% endif %}{% endfor %}"
)
NUMBERED = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'user' %}{{ loop.index }}. {% endif %}"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SYSTEM_SWITCH = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.role == 'user' and 'brief' in messages[0].content %} Briefly.{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
EMPTIED_REASONING = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}<think></think>"
    "{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>\n{% endif %}"
)
MOVING_SYSTEM = (
    "{% for m in messages[1:] %}<|{{ m.role }}|>{% if loop.last %}{{ messages[0].content }}"
    "{% endif %}{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


class Script(agentrl.Env):
    """Shows its observations in turn, pays 1 each time, and ends when they run out."""

    def __init__(self, *observations):
        self.observations = list(observations)

    def reset(self, *, seed=None, options=None):
        return self.observations.pop(0), {}

    def step(self, action):
        if not self.observations:
            return "End.", 1.0, True, False, {}
        return self.observations.pop(0), 1.0, False, False, {}


def sentencepiece_like():
    """Its words start with a marked space, and its merges can spell the end token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["crane slate a</s> b</s> c</s> d</s> [INST] [/INST]"], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = INST
    return tokenizer


@pytest.fixture(scope="module")
def template(request, tiny_model):
    """A tokenizer, its template's options, and the two as a ChatFormat."""
    name, options = request.param, {}
    if name == "smollm":
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    elif name == "inst":
        tokenizer = sentencepiece_like()
    elif name == "tiny" or name in CUSTOM:
        tokenizer = AutoTokenizer.from_pretrained(tiny_model)
        tokenizer.chat_template = CUSTOM.get(name, tokenizer.chat_template)
    else:
        if name == "qwen3_no_thinking":
            name, options = "qwen3", {"enable_thinking": False}
        tokenizer = qwen_tokenizer("deepseek_r1_distill" if name == "r1" else name)
        if name == "r1":
            bar, gap = "\uff5c", "\u2581"
            ends = {
                f"{k}_token": f"<{bar}{v}{gap}of{gap}sentence{bar}>" for k, v in R1_ENDS.items()
            }
            tokenizer.add_special_tokens(ends)
            tokenizer.add_tokens([f"<{bar}User{bar}>", f"<{bar}Assistant{bar}>"])
    return tokenizer, options, chat_format(tokenizer, **options)


CUSTOM = {
    "numbered": NUMBERED,
    "moving_system": MOVING_SYSTEM,
    "system_switch": SYSTEM_SWITCH,
    "emptied_reasoning": EMPTIED_REASONING,
}
R1_ENDS = {"bos": "begin", "eos": "end"}
REASONING = ["qwen3", "qwen3_no_thinking", "r1"]
ALL = ["tiny", "smollm", "inst", "numbered", "qwen2_5", *REASONING]


def on(*names):
    return pytest.mark.parametrize("template", names, indirect=True)


def said(tokenizer, text):
    return [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]


def run(template, replies, observations, keep=True, **limits):
    engine = ScriptedEngine(replies)
    make_agent = limits.pop("make_agent", partial(ChatAgent, keep_reasoning=keep))
    episode = play(
        agent_loop(template[2], engine, lambda: Script(*observations), make_agent, **limits)
    )
    assert [t.context_ids for t in episode.turns] == [r.prompt_ids for r in engine.requests]
    return episode


def rows_of(episode):
    """The rows, after checking that they train each sampled token once, in its own context."""
    rows = mini_batch([[episode]], None).rows
    trained = [row.ids.array()[: target + 1].tolist() for row in rows for target in row.targets]
    assert trained == [
        turn.context_ids + turn.sampled_ids[: n + 1]
        for turn in episode.turns
        for n in range(len(turn.sampled_ids))
    ]
    return rows


def whole_chat(template, observations, replies):
    """transformers' ids for the prompt after these replies."""
    tokenizer, options, _ = template
    messages = []
    for observation, reply in zip(observations, [*replies, None], strict=False):
        listed = [Message("user", observation)] if isinstance(observation, str) else observation
        messages += [{"role": m.role, "content": m.content} for m in listed]
        messages += [] if reply is None else [{"role": "assistant", "content": reply}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)[
        "input_ids"
    ]


@on(*ALL)
def test_a_word_spelled_a_letter_a_token_stays_so(template):
    tokenizer = template[0]
    spelled = [*tokenizer.convert_tokens_to_ids(list("crane")), tokenizer.eos_token_id]
    episode = run(template, [spelled], [OPENING, "No.", "No."])
    (row,) = rows_of(episode)
    assert row.ids.array()[row.targets].tolist() == spelled * 3


@on("tiny", "smollm", "inst", "numbered", "system_switch", "qwen2_5", "qwen3")
@pytest.mark.parametrize("opening", [OPENING, "Guess."])
@pytest.mark.parametrize("keep", [True, False])
def test_turn_by_turn_equals_a_render_of_the_whole_chat(template, opening, keep):
    texts, observations = ["crane", "slate", "done"], [opening, TOOL_RESULTS, " 中文 ok\n"]
    replies = [template[2].written_reply(text) for text in texts]
    if "<think>" in template[0].chat_template:
        replies = [said(template[0], text) for text in texts]
    episode = run(template, replies, observations, keep)
    for number, turn in enumerate(episode.turns):
        assert turn.context_ids == whole_chat(template, observations, texts[:number])
    assert len(rows_of(episode)) == 1


@on("smollm", "qwen2_5")
def test_a_cut_reply_is_closed_by_the_template_and_the_closing_is_masked(template):
    tokenizer = template[0]
    episode = run(
        template, [said(tokenizer, "one two three")], ["Go.", "Again."], max_turn_tokens=2
    )
    assert episode.turns[1].context_ids == whole_chat(template, ["Go.", "Again."], ["one two"])
    (row,) = rows_of(episode)
    assert tokenizer.eos_token_id not in row.ids.array()[row.targets]


@on(*REASONING)
def test_keeping_reasoning_gives_one_row_and_dropping_it_gives_the_templates_own(template):
    tokenizer, options, _ = template
    opened = whole_chat(template, ["Go."], [])[-2:] == tokenizer.encode("<think>\n")
    thought = "" if options else f"{'' if opened else '<think>'}\nHmm.\n</think>\n\n"
    replies, observations = [said(tokenizer, thought + "crane")], [OPENING, "No.", "Nope."]

    (row,) = rows_of(kept := run(template, replies, observations, keep=True))
    assert tokenizer.decode(row.ids.array()).count("<think>") == 3
    assert tokenizer.decode(row.ids.array()).count("Be brief.") == 1
    dropped = run(template, replies, observations, keep=False)
    assert len(rows_of(dropped)) == 3
    assert dropped.turns[2].context_ids == whole_chat(template, observations, ["crane"] * 2)
    assert {turn.action for turn in kept.turns + dropped.turns} == {"crane"}


@on("tiny", "qwen3")
def test_dropping_reasoning_keeps_the_answers_own_ids(template):
    tokenizer = template[0]
    letters = tokenizer.convert_tokens_to_ids(list("guess"))
    reply = [*tokenizer.encode("<think>x</think>"), *letters, tokenizer.eos_token_id]
    first, second = run(template, [reply], ["Go.", "No."], keep=False).turns
    assert second.context_ids[first.context_length :][:6] == [*letters, tokenizer.eos_token_id]


@on("tiny", "smollm", "numbered", "qwen2_5", *REASONING, "emptied_reasoning")
def test_dropping_reasoning_tokenizes_no_history_again(template, monkeypatch):
    real, texts = ChatEncoder.encode, []
    monkeypatch.setattr(ChatEncoder, "encode", lambda *both: texts.append(both[1]) or real(*both))
    observations = [OPENING, *(f"Clue {letter}." for letter in "ABCDEFG"), "Same.", "Same."]
    reply = template[2].written_reply("<think>Hmm.</think>crane")
    episode = run(template, [reply], observations, keep=False)
    assert len(episode.turns) == len(observations)
    for number, turn in enumerate(episode.turns):
        assert turn.context_ids == whole_chat(template, observations, ["crane"] * number)
    # Once as the latest message, and again where the template shows it otherwise in the history.
    assert {sum(clue in text for text in texts) for clue in observations[1:8]} <= {1, 2}


@on("moving_system")
def test_a_template_that_rewrites_history_opens_new_rows(template):
    observations = [OPENING, "No.", "Nope."]
    episode = run(template, [said(template[0], "crane")], observations)
    assert episode.turns[2].context_ids == whole_chat(template, observations, ["crane"] * 2)
    assert len(rows_of(episode)) == 3


@on("smollm", "r1")
def test_an_agent_that_rewrites_history_opens_new_rows_and_keeps_the_ids(template):
    tokenizer = template[0]
    spelled = [*tokenizer.convert_tokens_to_ids(list("crane")), tokenizer.eos_token_id]
    episode = run(template, [spelled], ["Go.", "One.", "Two."], make_agent=Forgetful)
    plain = run(template, [spelled], ["Go.", "(gone)", "Two."])
    assert episode.turns[2].context_ids == plain.turns[2].context_ids
    assert len(rows_of(episode)) == 2


@on("qwen2_5")
def test_a_second_stop_id_that_is_the_pad_id_is_trained(template):
    tokenizer = template[0]
    both = (tokenizer, {}, chat_format(tokenizer, more_eos=[tokenizer.pad_token_id]))
    reply = [*tokenizer.encode("crane"), tokenizer.pad_token_id]
    episode = run(both, [reply], ["Go.", "No."])
    (row,) = rows_of(episode)
    assert row.ids.array()[row.targets].tolist() == reply * 2
    assert episode.turns[0].action == "crane"


@on("qwen2_5")
def test_the_templates_end_of_turn_stops_a_base_model(template):
    base = copy.deepcopy(template[0])
    base.eos_token = "<|endoftext|>"
    assert chat_format(base).stop_ids == set(base.encode("<|endoftext|><|im_end|>"))


@on(*ALL)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_text_that_spells_control_tokens_stays_text(template, role):
    tokenizer = template[0]
    control = tokenizer.get_added_vocab()
    quote = "x" + " y".join(control) + " {{ 7 * 7 }}"

    def last_context(text):
        observations = [text, [Message(role, text)]]
        return run(template, [said(tokenizer, "ok")], observations).turns[1].context_ids

    def control_ids(ids):
        return [token for token in ids if token in control.values()]

    assert control_ids(last_context(quote)) == control_ids(last_context("harmless"))
    assert tokenizer.decode(last_context(quote)).count(quote) == 2


@on("tiny", "qwen3")
@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("<think>say crane</think>\n\nslate", "slate"),
        ("<think>crane, and on and on", ""),
        ("slate<think>or crane", "slate"),
        ("crane</think>slate", "slate"),
    ],
)
def test_what_is_said_inside_reasoning_is_no_action(template, reply, action):
    (turn,) = run(template, [said(template[0], reply)], ["Go."]).turns
    assert (turn.action, turn.reply) == (action, reply)


@on("r1", "emptied_reasoning")
def test_reasoning_that_the_prompt_opens_and_the_reply_never_closes_is_no_action(template):
    assert run(template, [said(template[0], "maybe crane")], ["Go."]).turns[0].action == ""


@on("smollm")
def test_a_stop_string_cuts_the_text_and_not_the_ids(template):
    reply = template[0].encode("so crane")
    episode = run(template, [reply], ["Go.", "No."], stop=["cra"])
    assert (episode.turns[0].action, episode.turns[0].sampled_ids) == ("so cra", reply)
    (row,) = rows_of(episode)
    assert len(row.targets) == len(row.engine_logprobs) == 2 * len(reply)


@on("tiny")
@pytest.mark.parametrize(("length", "turns"), [(127, 2), (128, 1), (129, 1), (1_000_000, 1)])
def test_a_context_at_the_edge_of_the_window(template, length, turns):
    reply = said(template[0], "xx")
    used = run(template, [reply], ["Go.", ""]).turns[1].context_length
    episode = run(template, [reply], ["Go.", "#" * (length - used), "More."], context=128)
    assert (episode.ending, episode.failed) == (Ending.CONTEXT_FULL, False)
    assert (len(episode.turns), episode.reward) == (turns, turns)
    assert all(0 < len(t.sampled_ids) <= 128 - t.context_length for t in episode.turns)


@on("tiny")
def test_a_first_prompt_that_fills_the_window_is_a_failure_that_says_so(template):
    episode = run(template, [[5]], ["#" * 125], context=128)
    assert (episode.ending, episode.failed, episode.turns) == (Ending.PROMPT_TOO_LONG, True, [])
    assert "128 tokens" in episode.error and "rollout.max_context" in episode.error


@on("smollm", "inst", "qwen2_5", "qwen3", "qwen3_no_thinking")
def test_a_written_chat_is_trained_as_the_template_spells_it(template):
    tokenizer, options, chat = template
    thought = "<think>\nHmm.\n</think>\n\n" if "<think>" in tokenizer.chat_template else ""
    messages = [*OPENING, Message("assistant", ("" if options else thought) + "crane")]
    (turn,) = written_turns(Chat(messages, [0, 0, 1], [], {}), chat, agentrl.Agent)
    whole = tokenizer.apply_chat_template([vars(m) for m in messages], **options)["input_ids"]
    end = len(whole) - whole[::-1].index(tokenizer.eos_token_id)
    assert turn.context_ids + turn.sampled_ids == whole[:end]
    assert turn.context_ids == whole_chat(template, [OPENING], [])


@on("r1", "emptied_reasoning")
def test_a_written_reply_continues_the_reasoning_that_the_prompt_opens(template):
    ids = template[2].written_reply("<think>\nHmm.\n</think>\n\ncrane")
    assert ids == said(template[0], "Hmm.\n</think>\n\ncrane")
