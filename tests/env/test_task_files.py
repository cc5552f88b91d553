import datetime
import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import PLUGINS, write_lines, write_model

import agentrl
from agentrl import InputError
from agentrl.config.playing import TasksConfig
from agentrl.env.tasks.files import read_tasks

ROWS = [{"prompt": 'Say "7", then\n七;', "answer": "007"}, {"prompt": "b", "answer": "1e3"}]
CSV = 'prompt,answer\n"Say ""7"", then\n七;",007\nb,1e3\n'
MESSAGES = [{"role": "user", "content": "Q"}]


def read(place, **options):
    return list(read_tasks(TasksConfig(train=str(place), **options), "train"))


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", CSV, "utf-8"),
        ("a.csv", CSV.replace(",a", ", a").replace(",0", ", 0").replace(",1", ", 1"), "utf-8"),
        ("a.CSV", CSV.replace("\n", "\r\n") + ",\r\n\r\n", "utf-8-sig"),
        (
            "a.csv",
            "sep=;\n" + CSV.replace(",a", " ; a").replace(",0", ";0").replace(",1", ";1"),
            "utf-8",
        ),
        (
            "a.tsv",
            "\n" + CSV.replace(",a", "\ta").replace(",0", "\t0").replace(",1", "\t1"),
            "utf-16",
        ),
        ("a.csv", f"Tasks, of 2024\n\n{CSV}", "utf-8"),
        ("a.csv", CSV.replace("b,1e3", "prompt,answer\nb,1e3"), "utf-8"),
        ("a.csv", f"题目,\n,\n{CSV}", "utf-8-sig"),
        ("a.json", json.dumps(ROWS, indent=2), "utf-8-sig"),
        ("a.json", "\n".join(map(json.dumps, ROWS)), "utf-8"),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)), "utf-16"),
    ],
)
def test_every_text_format_gives_the_same_rows(name, text, encoding, tmp_path):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert read(tmp_path / name) == ROWS


def test_headers_in_another_spelling_and_cells_that_only_look_like_headers(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.csv").write_text("Title\n Question ;GOLD  Answer;Data Source\nQ;7;mine\n")
    (row,) = read("~/a.csv")
    assert (row["prompt"], row["answer"], row["data_source"]) == ("Q", "7", "mine")
    (tmp_path / "b.csv").write_text('text,kind\nhi,greeting\n"Well, what?",question\n')
    assert [row["text"] for row in read("~/b.csv")] == ["hi", "Well, what?"]
    assert "b.csv, line 3: 'question' is taken as a cell" in caplog.text


def test_folders_globs_lists_and_parquet(tmp_path):
    (tmp_path / "sub").mkdir()
    pq.write_table(
        pa.Table.from_pylist([{"day": datetime.date(2024, 2, 29)}]), tmp_path / "sub/b.parquet"
    )
    write_lines(tmp_path / "a.jsonl", ROWS)
    for ignored in ("README.md", "._a.jsonl"):
        (tmp_path / ignored).write_text("not tasks")
    assert read(tmp_path) == [*ROWS, {"day": "2024-02-29"}]
    assert read(tmp_path / "**/*.parquet") == [{"day": "2024-02-29"}]
    both = read_tasks(TasksConfig(eval=[str(tmp_path / "sub"), str(tmp_path / "a.jsonl")]), "eval")
    assert both.sources == ["b.parquet", "a.jsonl", "a.jsonl"]


def test_a_data_set_is_loaded_by_name_config_and_split(tmp_path, monkeypatch):
    import datasets

    (folder := tmp_path / "set").mkdir()
    write_lines(folder / "train.jsonl", ROWS[:1])
    write_lines(folder / "test.jsonl", ROWS[1:])
    load, cache = datasets.load_dataset, tmp_path / "cache"

    def from_the_folder(name, config, split):
        assert name == "owner/set-1.0"
        return load(str(folder), config, split=split, cache_dir=cache)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", from_the_folder)
    assert read("owner/set-1.0") == ROWS[:1] and read("owner/set-1.0:default@test") == ROWS[1:]
    with pytest.raises(InputError, match="Unknown split"):
        read("owner/set-1.0@dev")


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"prompt": MESSAGES, "reward_model": {"ground_truth": "34"}}, MESSAGES, "34"),
        ({"question": "Q", "answer": "9 * 2 = 18\n#### 1,018"}, "Q", "1,018"),
        ({"problem": "Q", "answer": "025", "solution": "S"}, "Q", "025"),
        ({"prompt": "Q", "answer": "A\n#### Notes\nmore"}, "Q", "A\n#### Notes\nmore"),
        ({"origin_prompt": "Q", "gold_answer": 0}, "Q", 0),
        ({"Question": "Q", "Gold Answer": ["a"]}, "Q", ["a"]),
    ],
)
def test_known_forms_need_no_mapping(row, prompt, answer, tmp_path):
    (task,) = read(write_lines(tmp_path / "t.jsonl", [row]))
    assert (task["prompt"], task["answer"]) == (prompt, answer)
    assert all(value in task.values() for value in row.values())


def test_the_real_math_files(real_data):
    (objection,) = read_tasks(TasksConfig(train=str(real_data / "math")), "train").objections
    assert "holds training and test files" in objection
    table = read_tasks(TasksConfig(train=str(real_data / "math/*")), "train")
    assert len(table) == 30 + 300 + 1319 + 1000 + 500 and "math_dapo" in table.sources
    assert all(task["prompt"] and 0 < len(task["answer"]) < 99 for task in table)


def test_columns_are_mapped_by_dotted_name(tmp_path):
    file = write_lines(tmp_path / "t.jsonl", [{"text": "Q", "problem": "no", "meta": {"gold": 1}}])
    (task,) = read(file, columns={"prompt": "text", "answer": "meta.gold"})
    assert (task["prompt"], task["answer"]) == ("Q", 1)
    with pytest.raises(InputError, match=r"t\.jsonl, row 1: no column 'txet'. Did you mean 'text'"):
        read(file, columns={"prompt": "txet"})


def test_duplicates_are_reported_and_dropped_on_request(tmp_path, caplog):
    file = write_lines(tmp_path / "t.jsonl", [row | {"index": n} for n, row in enumerate(ROWS * 3)])
    assert len(read(file)) == 6 and "4 rows repeat" in caplog.text
    assert [task["index"] for task in read(file, drop_duplicates=True)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer\n", "is empty"),
        ("a.csv", "prompt,answer\na,1\nb,1,000\n", "line 3: 3 cells"),
        ("a.csv", "My tasks\ncity,size\na,1\n", "line 2: .* If that is a title"),
        ("a.csv", "Answer,answer \n1,2\n", "line 1: two columns"),
        ("a.jsonl", '{"a": 1}\n{"a": 1, "a": 2}', "line 2: the key 'a' is there twice"),
        ("a.csv", "a,a\n1,2\n", "line 1: two columns"),
        ("a.csv", 'a,b\n"open,2\n', "line 2"),
        ("a.tsv", 'a\tb\n"open\t1\nshut"\t2\n', "line 3: a cell that starts"),
        ("a.json", '{"rows": []}', "a list of objects"),
        ("a.json", "[{},\n3]", "item 2"),
        ("a.json", "[{},\n{]", "line 2"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "", "a task file ends in"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_the_tasks_command_prints_rows_and_writes_parquet(tmp_path):
    file = write_lines(tmp_path / "t.jsonl", [ROWS[0], ROWS[1] | {"late": 1}])
    command = [sys.executable, "-m", "agentrl", "tasks", "wordle/quickstart", f"tasks.train={file}"]
    printed = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, check=True
    ).stdout
    assert [json.loads(line) for line in printed.splitlines()] == read(file)
    subprocess.run([*command, "--parquet", tmp_path / "out.parquet"], check=True)
    assert read(tmp_path / "out.parquet") == [ROWS[0] | {"late": None}, ROWS[1] | {"late": 1}]


def test_wordle_plays_the_ascend_courses_parquet(recipe, tmp_path):
    shared = {"prompt": MESSAGES, "raw_prompt": MESSAGES, "data_source": "wordle"}
    rows = [
        shared | {"answer": word, "index": n, "reward_model": {"ground_truth": word}}
        for n, word in enumerate(["crane", "SLATE"])
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := tmp_path / "test.parquet")
    agentrl.evaluate(recipe, env={"id": "wordle", "options": {"guesses": 1}}, tasks={"eval": file})
    episodes = agentrl.read_episodes(tmp_path / "run/evals/1")
    assert [episode.final_observation[-6:] for episode in episodes] == ["crane.", "slate."]


@pytest.mark.parametrize("split", ["train", "eval"])
def test_long_prompts_are_counted_before_the_run(split, recipe, tmp_path, capsys):
    prompts = ["#" * 512, [{"role": "user", "content": "#" * 600}], "Wordle" * 100, "short"]
    file = write_lines(tmp_path / "t.jsonl", [{"prompt": p, "win": True} for p in prompts])
    run = agentrl.train if split == "train" else agentrl.evaluate
    run(recipe, env={"id": f"{PLUGINS}:AsTold"}, tasks={split: file})
    assert "2 distinct tasks have a prompt that fills" in capsys.readouterr().out


def test_a_prompt_that_only_the_default_context_cannot_hold_is_refused(recipe, tmp_path):
    model = write_model(tmp_path / "m", Path(recipe["model"]["path"]), max_position_embeddings=8192)
    file = write_lines(tmp_path / "t.jsonl", [{"prompt": "#" * 5000, "win": True}])
    with pytest.raises(InputError, match="the model's window is 8192"):
        agentrl.evaluate(recipe, model={"path": model}, tasks={"eval": file})


@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.tsv", "\t")])
def test_no_row_is_taken_for_the_header_and_no_space_is_lost(tmp_path, name, mark):
    lines = ["text,label", "hello,greeting", "problem,question", "Indent it,    return x", ""]
    (tmp_path / name).write_text("\n".join(lines).replace(",", mark))
    assert [row["label"] for row in read(tmp_path / name)] == [
        "greeting",
        "question",
        "    return x",
    ]


def test_only_a_number_is_cut_from_an_answer_and_only_an_index_is_ignored(tmp_path):
    row = {"prompt": "p", "answer": "Paris\n#### Notes"}
    rows = [row | {"db": n % 2, "id": n, "extra_info": {"index": n}} for n in range(4)]
    assert read(write_lines(tmp_path / "a.jsonl", rows), drop_duplicates=True) == rows[:2]
