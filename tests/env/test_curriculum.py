"""Rows whose groups are flat come less often, and neither peeking nor resuming changes a task."""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
from support import assert_same_as_unbroken, read_metrics, write_lines

import agentrl
from agentrl import Action, Ending, Episode, InputError, Turn
from agentrl.config.loading import load_recipe
from agentrl.config.playing import CurriculumConfig
from agentrl.env.tasks.curriculum import Curriculum
from agentrl.env.tasks.files import TaskTable
from agentrl.env.tasks.source import MixedStream, TaskStream
from benchmarks import curriculum as benchmark
from benchmarks.scale.sampling import rollout_stage, simulated


def table(numbers):
    rows = TaskTable()
    for number in numbers:
        rows.append({"n": number}, "rows")
    return rows


def curriculum(numbers=range(20), epochs=None, **config):
    return Curriculum(table(numbers), 3, epochs, CurriculumConfig(**config))


def mix():
    streams = {"a": curriculum(), "b": curriculum(range(7)), "seeds": TaskStream(None, 3, None)}
    return MixedStream(streams, {"a": 3, "b": 1.5, "seeds": 1})


def group(task, successes, rewards=(0, 0), ending=Ending.TERMINATED):
    fields = {"observation": "", "kept": 0, "added_ids": [], "sampled_ids": [], "logprobs": []}
    fields |= {"versions": [], "finish_reason": "stop", "reply": "", "action": Action("")}
    own = {"env_id": "", "seed": 0, "split": "train", "step": 0, "group": task.number}
    own |= {"task": task.row, "member": task.member, "ending": ending}
    return [
        Episode(**own, success=success, turns=[Turn(**fields, reward=reward)])
        for success, reward in zip(successes, rewards, strict=True)
    ]


def a_fourth_is_mixed(task):
    kind = (task.row or {"n": 0})["n"] % 4
    return group(task, [kind < 2, kind == 1])


def step(stream, play=a_fourth_is_mixed, ahead=0):
    tasks = stream.take(5)
    stream.observe(list(map(play, tasks)), ahead)
    return tasks


def counts(stream, play, steps=200):
    return Counter(task.row["n"] for _ in range(steps) for task in step(stream, play))


@pytest.mark.parametrize(
    "play",
    [
        a_fourth_is_mixed,
        lambda task: group(task, [None, None], [1, task.row["n"] % 4 > 0]),
        lambda task: group(task, [False, task.row["n"] % 4 == 0], [0.1, 0.2]),
    ],
)
def test_flat_rows_sink_to_the_floor(play):
    stream = curriculum(floor=0.2)
    assert sorted(counts(stream, play, steps=4)) == list(range(20))
    seen = counts(stream, play)
    mixed = sum(seen[n] for n in range(0, 20, 4))
    assert len(seen) == 20 and mixed / 1000 == pytest.approx(5 / (5 + 15 * 0.2), abs=0.04)


def test_a_row_comes_back_once_it_is_mixed_and_failures_say_nothing():
    stream = curriculum()
    counts(stream, lambda task: group(task, [False, False], ending=Ending.ENV_ERROR), steps=8)
    assert stream.state()["curriculum"]["chances"] == {}
    counts(stream, a_fourth_is_mixed, steps=20)
    assert len(stream.state()["curriculum"]["chances"]) == 15
    counts(stream, lambda task: group(task, [False, True]))
    assert stream.state()["curriculum"]["chances"] == {}


@pytest.mark.parametrize("ahead", [0, 12])
@pytest.mark.parametrize("make", [curriculum, mix])
def test_neither_peeking_nor_resuming_changes_a_task(make, ahead):
    unbroken, restless = make(), make()
    for number in range(40):
        before = restless.state()
        restless.take(number % 3), restless.peek(number * 7 % 50)
        restless.restore(before)  # as after a rollout that raised
        promised = restless.peek(5 + ahead + number % 30)[: 5 + ahead]
        assert step(restless, ahead=ahead) == step(unbroken, ahead=ahead) == promised[:5]
        assert restless.peek(ahead) == promised[5:]
        saved = json.loads(json.dumps(restless.state()))
        assert saved == unbroken.state()
        if number % 2:
            (restless := make()).restore(saved)


def test_a_mix_keeps_its_shares():
    stream = mix()
    tasks = [task for _ in range(110) for task in step(stream)]
    assert Counter(task.member for task in tasks) == {"a": 300, "b": 150, "seeds": 100}
    assert sum(task.row["n"] % 4 == 0 for task in tasks if task.member == "a") > 180


def test_it_goes_on_from_a_plain_stream_and_keeps_its_chances_over_other_rows():
    plain, stream = TaskStream(table(range(20)), 3, 2), curriculum(epochs=2)
    plain.take(7)
    stream.restore(plain.state())
    assert stream.take(99) == plain.take(99) and stream.remaining == 0
    counts(stream := curriculum(), a_fourth_is_mixed, steps=20)
    (reordered := curriculum(reversed(range(20)))).restore(stream.state())
    assert sum(task.row["n"] % 4 == 0 for task in reordered.take(100)) > 60


@pytest.mark.parametrize("staleness", [0, 2])
def test_groups_that_start_early_are_of_the_rows_that_a_step_then_takes(staleness):
    async def run(resumed_at):
        own = {"tasks_per_step": 4, "group_size": 2, "max_refills": 2, "max_staleness": staleness}
        recipe = load_recipe("math/dapo-qwen3-30b-a3b", {f"rollout.{k}": own[k] for k in own})
        taken, stream = [], curriculum(range(24), floor=0.5)
        async with rollout_stage(recipe, 1, 12) as (rollouts, engine):
            with patch.object(rollouts, "_setup", replace(rollouts._setup, tasks=stream)):
                for number in range(1, 13):
                    await engine.publish(number - 1)
                    rollouts.begin_step()
                    due = stream.peek(12)
                    await rollouts.play(number, number - 1, keep=lambda g: g[0].task["n"] % 4 == 0)
                    rows = [each[0].task for each in rollouts.played]
                    assert rows == [task.row for task in due[: len(rows)]]
                    stream.observe(list(map(a_fourth_is_mixed, due[: len(rows)])), rollouts.ahead)
                    taken.append(rows)
                    if number == resumed_at:
                        await rollouts.scheduler.aclose()
                        stream.restore(json.loads(json.dumps(stream.state())))
                    await asyncio.sleep(0.5)
        return taken

    assert simulated(run(resumed_at=8)) == simulated(run(resumed_at=None))


class PaysOnEvenRows(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        self.pays = options["task"]["n"] % 2 == 0
        return "Go.", {}

    def step(self, action):
        return "", self.pays * sum(map(ord, action)) / 1000, True, False, {}


def test_a_run_has_fewer_flat_groups_and_resumes_exactly(recipe, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"n": n} for n in range(6)])
    own = {"env": {"id": PaysOnEvenRows}, "tasks": {"train": rows, "curriculum": {"memory": 0}}}
    recipe["mix"] = {"rows": own | {"weight": 5}, "seeds": {"env": recipe.pop("env")}}
    recipe["rollout"] |= {"tasks_per_step": 6, "max_turns": 1}
    recipe["eval"], recipe["run"]["steps"] = {"tasks": 0}, 5
    agentrl.train(recipe, run={"steps": 2})
    agentrl.train(recipe)
    assert_same_as_unbroken(recipe, tmp_path)
    assert sum(6 - line["groups_with_signal"] for line in read_metrics(tmp_path / "run")[2:]) <= 4


def test_it_needs_rows_and_groups(recipe, tmp_path):
    with pytest.raises(InputError, match="a seed never comes again"):
        agentrl.train(recipe, tasks={"curriculum": {}})
    tasks = {"train": write_lines(tmp_path / "rows.jsonl", [{"n": 1}]), "curriculum": {}}
    with pytest.raises(InputError, match="a group of 1 is always flat"):
        own = {"rollout": {"group_size": 1}, "advantage": {"estimator": "turn_gae"}}
        agentrl.train(recipe, tasks=tasks, **own)


def test_the_benchmarks_arms_start_alike_and_spend_their_budget(tmp_path):
    model = benchmark.taught_model(tmp_path, steps=1)
    uniform, own = (benchmark.measure(model, arm, 0, 1, rows=10) for arm in benchmark.ARMS)
    assert uniform == own and own["steps"] == 1
