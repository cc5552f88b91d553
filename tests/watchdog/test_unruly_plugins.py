"""Under the default `env.runs_in`, what a plugin does costs its own episode at most."""

import re
from pathlib import Path

import pytest
import unruly
from support import command, read_metrics, write_lines, write_model
from unruly import (
    Errs,
    Hangs,
    Leaves,
    Odd,
    Once,
    Slow,
    Wanders,
    exits,
    gathers_a_sleeper,
    gathers_a_stubborn_task,
    gathers_an_exit,
    hangs_in_a_thread,
    ignores_its_cancellation,
    matches,
    shouts,
    sleeps,
    swallows,
)

import agentrl
from agentrl import InputError, RunError

UNRULY = Path(unruly.__file__)


@pytest.fixture
def once(recipe, monkeypatch):
    monkeypatch.setattr(Once, "played", 0)
    return recipe | {"env": {"id": Once, "timeout": 0.5}, "eval": {"tasks": 0}}


@pytest.mark.parametrize(
    ("does", "ending"),
    [
        *((each, "env_timeout") for each in (sleeps, matches, swallows, hangs_in_a_thread)),
        (ignores_its_cancellation, "env_timeout"),
        (gathers_a_stubborn_task, "env_timeout"),
        (gathers_a_sleeper, "env_timeout"),
        *((each, "env_error") for each in (exits, gathers_an_exit, shouts)),
    ],
)
def test_it_fails_its_own_episode_and_is_named_by_file_and_line(does, ending, once, tmp_path):
    agentrl.train(once, env={"options": {"does": does.__name__}}, run={"steps": 1})
    (failed,) = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.failed]
    assert failed.ending == ending and len(failed.error) < 5000
    assert re.search(rf"\({UNRULY.name}, line \d+\)$", failed.error)


def test_an_episodes_clock_counts_only_its_own_time(recipe):
    limits = {"eval": {"tasks": 8}, "rollout": {"max_turn_tokens": 1}}
    assert agentrl.evaluate(recipe, env={"id": Slow, "timeout": 2}, **limits)["success"] == 1


@pytest.mark.parametrize("place", ["loop", "process"])
def test_a_tool_that_never_returns_times_out_into_an_observation(place, recipe, tmp_path):
    env = {"id": f"{UNRULY}:Stuck", "timeout": 2, "runs_in": place}
    result = agentrl.evaluate(recipe, env=env, eval={"tasks": 1}, rollout={"max_turns": 2})
    assert (result["failed"], result["reward"]) == (0, -4)
    (episode,) = agentrl.read_episodes(tmp_path / "run/evals/1")
    assert episode.turns[1].observation[0].content == "Error: spin timed out."


ENDLESS = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        ({"id": Leaves}, rf"SystemExit: 0 \({UNRULY.name}, line"),
        ({"id": Hangs}, rf"act took over env\.timeout .*{UNRULY.name}, line"),
        ({"id": Errs}, rf"KeyError: 'move' \({UNRULY.name}, line"),
        ({"options": {"user_prompt": ENDLESS}}, r"env\.timeout .*The prompt '\{% for a"),
    ],
)
def test_an_agent_is_held_to_the_same(agent, message, recipe):
    with pytest.raises(RunError, match=f"agent_error: .*{message}"):
        agentrl.evaluate(recipe, agent=agent, env={"timeout": 0.5}, eval={"tasks": 1})


@pytest.mark.parametrize("does", [exits, sleeps])
def test_so_is_a_constructor(does, recipe):
    class Unbuilt(Slow):
        def __init__(self):
            does()

    with pytest.raises(InputError, match=rf"env\..*{UNRULY.name}, line"):
        agentrl.train(recipe, env={"id": Unbuilt, "timeout": 0.5})


@pytest.mark.parametrize("place", ["loop", "thread"])
def test_changing_the_working_folder_does_not_move_the_run(place, recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (sandbox := tmp_path / "sandbox").mkdir()
    env = {"id": Wanders, "options": {"sandbox": sandbox}, "runs_in": place}
    summary = agentrl.train(recipe, env=env, run={"dir": "r"})
    assert summary["after"]["success"] == 1 and summary["model"] == "r/model"
    assert len(read_metrics("r")) == 2 and not list(sandbox.iterdir())


def test_a_signal_does_not_wait_for_a_call_that_hangs(once, tmp_path):
    options = {"does": "terminates_and_sleeps", "at": 17}
    with pytest.raises(KeyboardInterrupt):
        agentrl.train(once, env={"options": options, "timeout": 3000}, run={"steps": 3})
    assert (tmp_path / "run/checkpoints/000002").is_dir()


def test_a_worker_that_is_out_of_memory_is_replaced_and_any_timeout_is_taken(recipe):
    env = {"id": f"{UNRULY}:Leaks", "runs_in": "process", "workers": 1, "timeout": 1e9}
    assert agentrl.evaluate(recipe, env=env, eval={"tasks": 10})["failed"] == 1


def test_numpy_numbers_and_half_characters_are_taken(recipe, tiny_model, tmp_path):
    rows = write_lines(tmp_path / "t.jsonl", [{"prompt": "cut \ud83d", "data_source": "web\ud83d"}])
    recipe["model"]["path"] = write_model(tmp_path / "m", tiny_model, max_position_embeddings=2048)
    agent = {"id": "react", "options": {"user_prompt": "{{ info | tojson }}"}}
    agentrl.train(recipe, env={"id": Odd}, agent=agent, tasks={"train": rows}, run={"steps": 1})
    episode = agentrl.read_episodes(tmp_path / "run")[0]
    assert (episode.reward, episode.metrics, episode.source) == (1, {"f?": 1}, "web?")
    assert episode.tools[0]["parameters"]["maxProperties"] == 8
    command("tasks", "math/quickstart", f"tasks.train={rows}", "--parquet", tmp_path / "t.parquet")


def test_a_healthy_task_in_the_background_is_left_alone(recipe):
    assert agentrl.evaluate(recipe, env={"id": unruly.Polls}, eval={"tasks": 1})["reward"] == 1
