"""Input past a stated limit is refused, and no text makes one of our parsers raise."""

import json
from contextlib import suppress

import openai
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from agentrl_agents.tool_calling import ToolCallingAgent
from agentrl_envs.math.answers import marked_answer
from agentrl_envs.wordle.text import parse_guess, spell_guess
from hypothesis import given
from hypothesis import strategies as st
from support import command

import agentrl
from agentrl import InputError, Reply
from agentrl.config.loading import load_recipe, parse_overrides
from agentrl.config.placement import place
from agentrl.config.playing import TasksConfig
from agentrl.env.tasks.files import read_tasks
from agentrl.parquet import row_batches
from agentrl.rollout.formats.encoder import ChatEncoder

OPTIONS = "model: {path: m}\nenv:\n  id: wordle\n  options:\n    a0: &a0 [1, 1, 1, 1]\n"
DOUBLING = "".join(f"    a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


def texts(*fragments):
    return st.lists(st.sampled_from(fragments) | st.text(max_size=4)).map("".join)


class Verbose(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        return "x" * (2**24 + 1), {}

    def step(self, action):
        return "", 0, True, False, {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DOUBLING, "limit of 100000"),
        ("    a: &a [*a]", "line 6: .*recursive"),
        ("    a: " + "[" * 5000 + "]" * 5000, "line 6: nested more than 32"),
        (f"    a: {[1] * 200_000}", "limit of 100000"),
        ("    a: 010", "line 6: YAML reads 010 in base 8"),
        ("    a: 1:30", "line 6: YAML reads 1:30"),
    ],
    ids=["aliases", "cycle", "nesting", "list", "octal", "minutes"],
)
def test_recipes(text, message, tmp_path):
    (file := tmp_path / "r.yaml").write_text(OPTIONS + text)
    with pytest.raises(InputError, match=rf"r\.yaml.*{message}"):
        load_recipe(file)


def test_a_long_list_in_a_recipe_and_a_quoted_number_are_fine(tmp_path):
    (file := tmp_path / "r.yaml").write_text(f"{OPTIONS}    words: {['crane'] * 13_000}")
    options = load_recipe(file, parse_overrides(["env.options.code='010'"])).env.options
    assert (len(options["words"]), options["code"]) == (13_000, "010")
    with pytest.raises(InputError, match="base 8"):
        parse_overrides(["run.steps=010"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("a.jsonl", lambda: "[" * 65 + "]" * 65, "row 1: a row is nested at most 64"),
        ("a.jsonl", lambda: "[" * 10**5 + "]" * 10**5, "line 1: a row is nested at most 64"),
        ("a.jsonl", lambda: "9" * 5000, "line 1: Exceeds the limit"),
        ("a.jsonl", lambda: json.dumps("x" * 2**26), "line 1: a row has at most 67,108,864"),
        ("a.json", lambda: json.dumps("x" * 2**26), "row 1: a row has at most 67,108,864"),
    ],
)
def test_task_rows(name, value, message, tmp_path):
    row = f'{{"a": {value()}}}'
    (tmp_path / name).write_text(row if name.endswith("l") else f"[{row}]")
    with pytest.raises(InputError, match=message):
        read_tasks(TasksConfig(train=str(tmp_path / name)), "train")


def test_observations(recipe):
    with pytest.raises(agentrl.RunError, match=r"env_error: .* at most 16,777,216 characters"):
        agentrl.evaluate(recipe, env={"id": "test_limits:Verbose"}, eval={"tasks": 1})


def test_references_copy_only_so_much():
    for copies in (lambda n: [f"${{env.options.a{n}}}"] * 10, lambda n: f"${{.a{n}}}" * 10):
        options = {"a0": "x"} | {f"a{n + 1}": copies(n) for n in range(9)}
        with pytest.raises(InputError, match="may copy 100,000 values"):
            load_recipe({"model": {"path": "m"}, "env": {"id": "e", "options": options}})


@pytest.mark.parametrize(
    "key",
    "rollout.group_size rollout.max_staleness eval.tasks eval.samples sft.batch_size "
    "trainer.passes trainer.parallel.fsdp".split(),
)
def test_a_count_that_would_fill_the_memory_is_refused_by_name(key, recipe):
    with pytest.raises(InputError, match=key.rpartition(".")[2]):
        load_recipe(recipe, {key: 10**9})


def test_a_sweep_is_counted_first():
    keys = ("run.seed", "rollout.group_size", "rollout.max_turns", "run.steps")
    with pytest.raises(InputError, match="10,000 runs, and a sweep has at most 1,000"):
        command("sweep", "wordle/quickstart", *(f"{key}=1,2,3,4,5,6,7,8,9,10" for key in keys))


class Floods(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        return options["task"]["prompt"], {}

    def step(self, action):
        return "a1 " * 5_000_000, 1, False, False, {}


async def floods(task, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        for text in ("Go.", "a1 " * 20_000_000):
            await client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": text}]
            )


def test_text_far_past_the_context_is_not_tokenized_whole(recipe, monkeypatch):
    lengths, encode = [], ChatEncoder._encode
    monkeypatch.setattr(
        ChatEncoder, "_encode", lambda self, text: lengths.append(len(text)) or encode(self, text)
    )
    tasks = {"eval": [{"prompt": "Go."}, {"prompt": "a1 " * 5_000_000}]}
    endings = agentrl.evaluate(recipe, env={"id": Floods}, tasks=tasks)["endings"]
    assert endings == {"context_full": 1, "prompt_too_long": 1}
    assert agentrl.evaluate(recipe, env={"id": floods}, eval={"tasks": 1})["endings"] == {
        "context_full": 1
    }
    assert sum(lengths) < 10**6


def test_a_small_parquet_file_of_large_equal_rows_is_read_a_few_at_a_time(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 100, ["x" * 5_000_000])
    pq.write_table(
        pa.table({"prompt": column}),
        file := tmp_path / "t.parquet",
        store_schema=False,
        dictionary_pagesize_limit=2**30,
    )
    assert max(batch.nbytes for batch in row_batches(pq.ParquetFile(file))) < 2**27


def test_tool_arguments():
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": "{"x" * 2**20}"}}}}</tool_call>'
    (call,) = ToolCallingAgent().act(Reply(text, text)).tool_calls
    assert "more than 1,048,576 characters" in call.error and call.arguments == {}


@given(texts("<guess>", "</guess>", "[crane]", "[", "]", "<think>", "</think>", "crane"))
def test_a_guess_is_five_letters_of_the_reply_and_the_last_one_counts(text):
    for format in ("tag", "bare"):
        word, well_formed = parse_guess(text, format)
        assert not well_formed if word is None else len(word) == 5 and word.isascii()
    assert parse_guess(f"{text}</think>{spell_guess('apple', 'tag')}", "tag")[0] == "apple"


@given(texts("\\boxed{", "{", "}", "\\", "Answer:", "answer is", "####", "\n", "$$", "\\[", "7"))
def test_an_answer_is_found_in_any_text_that_ends_with_one(text):
    assert isinstance(marked_answer(text), str | None)
    assert marked_answer(f"{text}\nSo, all in all: \\boxed{{42}}") == "42"


@given(st.sets(st.integers(0, 40), min_size=1), texts("0", "3", "-", ",", " ", "all", "9" * 9, "²"))
def test_a_placement_is_read_as_written_or_refused(devices, text):
    def placed(written):
        cluster = {"placement": {"trainer": written}}
        sections = {"cluster": cluster, "trainer": {"parallel": {"fsdp": len(devices)}}}
        return place(load_recipe({"model": {"path": "m"}} | sections), "cpu").trainer

    firsts = sorted(d for d in devices if d - 1 not in devices)
    lasts = sorted(d for d in devices if d + 1 not in devices)
    spans = [f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)]
    assert placed(", ".join(reversed(spans))) == sorted(devices)
    with suppress(InputError):
        assert len(set(placed(text))) == len(devices)
