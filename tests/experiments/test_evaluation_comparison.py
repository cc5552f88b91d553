import json

import pytest
from saved_runs import add_step, start_run, written_episode
from support import command

from agentrl import InputError


def evaluation(run, step, wins):
    """`wins` has each question's episodes. None is one that failed."""
    episodes = [
        written_episode(
            [float(bool(won)) - 0.5],
            split="eval",
            step=step,
            group=group,
            index=index,
            task={"prompt": question, "answer": "1", "index": group},
            success=won,
            error="It broke." if won is None else None,
        )
        for group, (question, own) in enumerate(wins.items())
        for index, won in enumerate(own)
    ]
    add_step(run, episodes)


def test_tasks_are_paired_by_their_rows(tmp_path):
    run, yes, no = start_run(tmp_path / "run"), True, False
    evaluation(run, 0, {"a": [no, no], "b": [yes, no], "c": [yes, yes], "d": [no, no], "x": [no]})
    evaluation(run, 7, {"d": [no], "c": [yes, None], "b": [yes], "a": [yes, yes]})
    found = json.loads(command("compare", f"{run}@0", run, "--json"))
    assert (found["only_in_first"], found["only_in_second"], len(found["tasks"])) == (1, 0, 4)
    # The differences are 1, 0.5, -0.5 and 0, and t is 3.182 at 3 degrees of freedom.
    for metric, first, high in [("success", 0.375, 1), ("reward", -0.125, 1.277)]:
        own = found["metrics"][metric]
        assert (own["first"], own["difference"]) == (first, 0.25)
        assert own["interval"] == pytest.approx([-0.777, high], abs=1e-3)
        assert (own["better"], own["worse"], own["same"]) == (2, 1, 1)
    said = command("compare", f"{run}@0", f"{run}@7", "--top", 1)
    assert "Left out: 1 that" in said and '"c"' in said and '"a"' in said and '"b"' not in said
    assert "| none " in command("compare", run, run)

    evaluation(run, 8, {"z": [yes]})
    for other, said in {f"{run}@0": "no task in common", f"{run}@3": "steps 0, 7, 8"}.items():
        with pytest.raises(InputError, match=said):
            command("compare", run, other)


def test_a_task_counts_once_for_each_role(tmp_path):
    run = start_run(tmp_path / "run")
    for step, earned in enumerate([{"a": 1, "b": -1}, {"a": -1, "b": 1, "c": 9}]):
        fields = {"split": "eval", "step": step}
        add_step(run, [written_episode([earned[role]], role=role, **fields) for role in earned])
    found = json.loads(command("compare", f"{run}@0", run, "--json"))
    scores = {task["role"]: task["scores"]["reward"] for task in found["tasks"]}
    assert (scores, found["only_in_second"]) == ({"a": [1, -1], "b": [-1, 1]}, 1)
    assert "b seed 0" in command("compare", f"{run}@0", run)


def test_it_names_the_keys_that_could_explain_a_difference(tmp_path):
    first = start_run(tmp_path / "first")
    changes = {"env.options.penalty": 2, "env.timeout": 5, "trainer.lr": 1, "model.path": "/other"}
    second = start_run(tmp_path / "second", **changes)
    for run in (first, second):
        evaluation(run, 0, {"a": [True]})
    assert "The recipes differ in env.options.penalty." in command("compare", first, second)
    assert "recipes differ" not in command("compare", first, first)


def test_sampling_keys_count_unless_the_evaluation_has_its_own(tmp_path):
    shared = {"eval.top_p": 0.9}
    first = start_run(tmp_path / "first", **shared)
    second = start_run(tmp_path / "second", **shared, rollout={"temperature": 0.5, "top_p": 0.5})
    for run in (first, second):
        evaluation(run, 0, {"a": [True]})
    assert "The recipes differ in rollout.temperature." in command("compare", first, second)


def test_a_folder_of_evaluations_stands_for_its_latest(tmp_path):
    for name, won in {"old/evals/1": False, "new/evals/9": False, "new/evals/10": True}.items():
        evaluation(start_run(tmp_path / name), 0, {"a": [won]})
    found = json.loads(command("compare", tmp_path / "old", tmp_path / "new", "--json"))
    assert found["second"].endswith("evals/10@0") and found["metrics"]["success"]["better"] == 1
