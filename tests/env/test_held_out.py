"""Evaluation is held out, the same in every run, and counts each task once."""

import asyncio
import json

import pytest
from support import PLUGINS, command, write_lines

import agentrl
from agentrl.config.loading import load_recipe
from agentrl.run.setup.run_setup import make_setup


def questions(numbers, **more):
    return [{"prompt": f"{n}+1?", "answer": n + 1, **more} for n in numbers]


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(command="train", **overrides):
        recipe = load_recipe({"model": {"path": "m"}, "env": {"id": "math"}}, overrides)
        return asyncio.run(make_setup(command, recipe, "run"))

    return make


def prompts(tasks):
    return {task.row["prompt"] for task in tasks}


def test_without_a_file_for_it_rows_are_held_out(set_up, tmp_path, caplog):
    rows = [row for copy in range(2) for row in questions(range(50), index=copy)]
    tasks = {"train": write_lines(tmp_path / "t.jsonl", rows)}
    training = set_up(tasks=tasks)
    held, trained = prompts(training.eval_tasks), prompts(training.tasks.peek(200))
    assert (len(training.eval_tasks), len(trained)) == (5, 45) and not held & trained
    assert "5 tasks of tasks.train are kept for evaluation" in caplog.text
    assert set_up("eval", tasks=tasks, run={"seed": 1}).eval_tasks == training.eval_tasks
    assert len(prompts(set_up(tasks=tasks, eval={"tasks": 0}).tasks.peek(200))) == 50

    tasks = {"train": write_lines(tmp_path / "few.jsonl", questions(range(3)))}
    assert not set_up(tasks=tasks).eval_tasks
    with pytest.raises(agentrl.InputError, match=r"Set tasks\.eval"):
        set_up("eval", tasks=tasks)


def test_evaluation_rows_leave_the_training_set(set_up, tmp_path, caplog):
    write_lines(tmp_path / "a.jsonl", questions(range(4), index=0))
    write_lines(tmp_path / "b.jsonl", questions(range(3, 6), index=1, level=5))
    training = set_up(tasks={"train": "*.jsonl", "eval": "b.jsonl"})
    assert prompts(training.tasks.peek(9)) == {"0+1?", "1+1?", "2+1?"}
    assert "4 rows of tasks.train are in tasks.eval" in caplog.text
    with pytest.raises(agentrl.InputError, match="none is left"):
        set_up(tasks={"train": "b.jsonl", "eval": "b.jsonl"})


def test_a_run_that_began_without_holding_out_keeps_its_tasks(set_up, tmp_path):
    (tmp_path / "old/checkpoints/000002").mkdir(parents=True)
    (tmp_path / "old/run.json").write_text(json.dumps({"format": 1, "command": "train"}))
    rows = questions(range(20), images=["a.png"]) + questions([0], images=["b.png"])
    tasks = {"train": write_lines(tmp_path / "t.jsonl", rows), "drop_duplicates": True}
    old = set_up(tasks=tasks, run={"dir": "old", "epochs": 1}, loss={"clip_high": 0.3})
    assert old.tasks.limit == len(old.eval_tasks) == 20


def test_a_sample_spans_the_files_and_copies_are_one_task(recipe, tmp_path):
    files = []
    for name, win in (("easy", True), ("hard", False)):
        (tmp_path / name).mkdir()
        files.append(write_lines(tmp_path / name / "test.jsonl", [{"win": win}] * 32))
    recipe |= {"env": {"id": f"{PLUGINS}:AsTold"}, "tasks": {"eval": files}}
    result = agentrl.evaluate(recipe, eval={"tasks": 4})
    assert result["success"] == 0.5 and list(result["sources"]) == files
    assert result["tasks"] == 2 and result["success_interval"][0] < 0.1


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"loss": {"kl": 0.1, "kl_form": "k1"}}, "only adds noise"),
        ({"trainer.offload.reference": True}, "a reference only with loss.kl"),
        ({"eval.api_key": "k"}, "needs eval.url"),
        ({"tasks.columns": {"prompt": "text"}}, "need a file"),
        ({"loss.clip_high": 0.28}, "clip_high cannot act"),
        ({"loss.clip_low": 0.1, "trainer.mini_batch_tasks": 4}, "clip_low cannot act"),
        ({"loss.ratio_guard": 2}, "ratio_guard cannot act"),
        ({"rollout.repetition_penalty": 1.1}, "set eval.repetition_penalty"),
        ({"tasks.eval": "d/val.jsonl"}, "tasks.train is not set"),
        ({"tasks.eval": "d/val.jsonl", "env.id": "search"}, "would ignore the files"),
        ({"tasks.train": "d"}, "holds training and test files"),
        ({"tasks.train": "d/*.jsonl"}, "training and test files, such as d/val.jsonl"),
        ({"tasks.train": "packed"}, "more.jsonl.gz is compressed"),
        ({"tasks.train": [{"prompt": "Find x.", "image": "a.png"}]}, "images are not supported"),
        ({"rollout.top_k": 1}, "episodes are all the same"),
        ({"loss.clip_high": 0.2}, "clip_high cannot act"),
        ({"loss.engine_high": 5}, "engine_high cannot act"),
        ({"eval": {"tasks": 0, "every": 5}}, "eval.every cannot act"),
        ({"eval": {"temperature": 0, "top_p": 0.5}}, "top_p cannot act"),
        (
            {"advantage": {"estimator": "gigpo", "gamma": 0.5}, "rollout.max_turns": 1},
            "gamma cannot",
        ),
        ({"tasks.train": "images.jsonl"}, "row 1: images are not supported"),
        ({"tasks.train": "begun.jsonl"}, "ends with an assistant's message"),
        ({"tasks.train": "bare.csv"}, "line 1 looks like a task"),
    ],
)
def test_what_would_mislead_is_refused_before_a_new_run(set_up, tmp_path, overrides, said):
    (tmp_path / "d").mkdir()
    for number, name in enumerate(("train", "val")):
        write_lines(tmp_path / f"d/{name}.jsonl", questions([number]))
    (tmp_path / "packed").mkdir()
    for name in ("rows.jsonl", "more.jsonl.gz"):
        write_lines(tmp_path / "packed" / name, questions([1]))
    write_lines(tmp_path / "images.jsonl", questions([1], images=["a.png"]))
    begun = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "Let me see:"}]
    write_lines(tmp_path / "begun.jsonl", [{"prompt": json.dumps(begun), "answer": 4}])
    (tmp_path / "bare.csv").write_text("What is 2+2?,4\nWhat is 3+3?,6\n")
    with pytest.raises(agentrl.InputError, match=said):
        set_up(**overrides)


def test_one_question_is_one_task_in_any_file_and_beside_any_column(set_up, tmp_path):
    rows = [
        {"question": f"{n}+1?", "answer": n, "solution": way} for n in range(20) for way in "ab"
    ]
    training = set_up(tasks={"train": write_lines(tmp_path / "t.jsonl", rows)})
    assert prompts(training.eval_tasks).isdisjoint(prompts(training.tasks.peek(40)))
    (tmp_path / "e.csv").write_text("question,answer,solution\n0+1?,0,c\n")
    assert "0+1?" not in prompts(set_up(tasks={"train": "t.jsonl", "eval": "e.csv"}).tasks.peek(40))


def test_rows_that_share_only_an_instruction_are_different_tasks(set_up, tmp_path):
    rows = [{"prompt": "Is it even?", "number": n, "answer": n % 2 == 0} for n in range(40)]
    tasks = {"train": write_lines(tmp_path / "t.jsonl", rows)}
    training = set_up(tasks=tasks)
    held = {task.row["number"] for task in training.eval_tasks}
    trained = {task.row["number"] for task in training.tasks.peek(40)}
    assert len(held) == 4 and trained == set(range(40)) - held
    assert {r["number"] for r in rows if r in training.held_out[None]} == held

    (tmp_path / "e.csv").write_text("id,prompt,number,answer\n7,Is it even?,0,True\n")
    training = set_up(tasks=tasks | {"eval": "e.csv"})
    assert {task.row["number"] for task in training.tasks.peek(40)} == set(range(1, 40))


@pytest.mark.parametrize("side", [{"data_source": "test"}, {"level": 1}])
def test_a_side_column_hides_no_copy_of_a_task_with_an_instruction(set_up, tmp_path, side):
    rows = [{"prompt": "Even?", "n": n, "answer": n % 2, "data_source": "a"} for n in range(4)]
    tasks = {"train": write_lines(tmp_path / "t.jsonl", rows)}
    tasks["eval"] = write_lines(tmp_path / "e.jsonl", [rows[0] | side])
    training = set_up(tasks=tasks)
    assert {task.row["n"] for task in training.tasks.peek(4)} == {1, 2, 3}
    assert [row["n"] for row in rows if row in training.held_out[None]] == [0]


@pytest.mark.parametrize(
    "spellings",
    [
        ({"answer": 0.5}, {"answer": r"$\frac{1}{2}$", "level": 3}),
        ({"answer": "#### 1,000"}, {"answer": "#### 1000"}),
        ({"gold_answer": "Paris.", "source": "a"}, {"gold_answer": "paris", "source": "b"}),
        ({"reward_model": {"ground_truth": "4.0"}}, {"reward_model": {"ground_truth": "4"}}),
    ],
)
def test_two_spellings_of_an_answer_are_one_task(set_up, tmp_path, spellings):
    first, second = ([{"prompt": f"Q{n}", **answer} for n in range(40)] for answer in spellings)
    training = set_up(tasks={"train": write_lines(tmp_path / "both.jsonl", first + second)})
    held, trained = prompts(training.eval_tasks), prompts(training.tasks.peek(80))
    assert (len(held), len(trained)) == (4, 36) and not held & trained

    tasks = {"train": write_lines(tmp_path / "t.jsonl", first[:3])}
    tasks["eval"] = write_lines(tmp_path / "e.jsonl", second[:1])
    assert prompts(set_up(tasks=tasks).tasks.peek(3)) == {"Q1", "Q2"}


def test_secrets_under_one_prompt_are_different_tasks(set_up, tmp_path):
    rows = [{"prompt": f"Guess my {game}.", "answer": word} for game in "xy" for word in "ab"]
    tasks = {"train": write_lines(tmp_path / "t.jsonl", rows)}
    tasks["eval"] = write_lines(tmp_path / "e.jsonl", rows[:1])
    assert list(set_up(tasks=tasks).training_rows[None]) == rows[1:]


@pytest.mark.parametrize("forms", [("{}", "{}.0"), ("{}", "not {}"), ("{}", "{}.0", "not {}")])
def test_held_out_rows_stay_so_when_their_questions_gain_answers(set_up, tmp_path, forms):
    rows = [{"prompt": f"Q{n}", "answer": form.format(n)} for form in forms for n in range(40)]
    tasks = {"train": write_lines(tmp_path / "t.jsonl", rows[:-40])}
    first = set_up(tasks=tasks)
    stored = {"format": 1, "command": "train", "task_order": 2}
    stored["held_out"] = {"": sorted(first.held_out[None].keys)}
    (tmp_path / "old/checkpoints/000002").mkdir(parents=True)
    (tmp_path / "old/run.json").write_text(json.dumps(stored))
    write_lines(tmp_path / "t.jsonl", rows)
    resumed = set_up(tasks=tasks, run={"dir": "old"})
    assert prompts(resumed.eval_tasks) == prompts(first.eval_tasks)
    for task in first.eval_tasks:
        assert task.row not in list(resumed.training_rows[None])


def test_messages_as_pandas_saves_them_are_messages(set_up, tmp_path):
    (tmp_path / "t.csv").write_text("""prompt\n"[{'role': 'user', 'content': '2+2?'}]"\n""")
    (task,) = set_up(tasks={"train": "t.csv"}).tasks.peek(1)
    assert task.row["prompt"] == [{"role": "user", "content": "2+2?"}]


def test_a_recipes_glob_is_its_own(tmp_path, monkeypatch):
    (tmp_path / "exp").mkdir()
    monkeypatch.chdir(tmp_path)
    for folder in (tmp_path, tmp_path / "exp"):
        write_lines(folder / "train1.jsonl", [{"in": folder.name}])
    (tmp_path / "exp/r.yaml").write_text("model: {path: x}\ntasks: {train: train*.jsonl}\n")
    assert json.loads(command("tasks", "exp/r.yaml")) == {"in": "exp"}
