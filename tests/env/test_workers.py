import asyncio
import subprocess
import sys
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from support import PLUGINS, write_lines

import agentrl
from agentrl import InputError, WorkerError, WorkerPool

STANDALONE = Path(__file__).with_name("standalone.py")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def survivors(notes):
    pids = ",".join(file.name.removeprefix("pid-") for file in notes.glob("pid-*"))
    states = subprocess.run(
        ["ps", "-o", "stat=", "-p", pids], capture_output=True, text=True
    ).stdout
    return [state for state in states.split() if not state.startswith("Z")]


def play_faults(recipe, tmp_path, faults, **env):
    tasks = write_lines(tmp_path / "t.jsonl", [{"fault": f, "n": n} for n, f in enumerate(faults)])
    recipe["env"] = {"id": f"{STANDALONE}:Unruly", "options": {"notes": str(tmp_path)}, **env}
    agentrl.evaluate(recipe | {"tasks": {"eval": tasks}, "eval": {}})
    return agentrl.read_episodes(tmp_path / "run/evals/1")


def test_in_processes_each_fault_ends_its_own_episode_and_nothing_survives(recipe, tmp_path):
    faults = ["reset", "step", "child", "spin", "crash", *["none"] * 4]
    episodes = play_faults(recipe, tmp_path, faults, runs_in="process", workers=2, timeout=3)
    endings = ["env_error"] * 2 + ["env_timeout"] * 2 + ["env_error"] + ["terminated"] * 4
    assert [episode.ending for episode in episodes] == endings
    assert "Unruly.step raised ValueError: bad move (standalone.py, line" in episodes[1].error
    assert "exit status 7" in episodes[4].error
    assert {f.name for f in tmp_path.glob("closed-*")} == {
        f"closed-{n}" for n in ("reset", "step", "none")
    }
    assert eventually(lambda: not survivors(tmp_path))


def test_in_threads_a_blocked_call_holds_up_no_other_and_is_closed_when_it_returns(
    recipe, tmp_path
):
    episodes = play_faults(recipe, tmp_path, ["wait", "step", "none"], runs_in="thread", timeout=3)
    assert [episode.ending for episode in episodes] == ["env_timeout", "env_error", "terminated"]
    assert not (tmp_path / "closed-wait").exists()
    (tmp_path / "release").touch()
    assert eventually((tmp_path / "closed-wait").exists)


def test_an_environment_runs_in_a_python_without_agentrl(recipe, tmp_path):
    venv.create(tmp_path / "bare")
    python = tmp_path / "bare/bin/python"
    (episode,) = play_faults(recipe, tmp_path, ["none"], runs_in="process", python=str(python))
    assert (episode.turns[0].observation, episode.success) == (str(tmp_path / "bare"), True)
    with pytest.raises(InputError, match="there is no program"):
        agentrl.evaluate(recipe, env={"python": tmp_path / "absent"})
    with pytest.raises(InputError, match="Did you mean 'notes'"):
        agentrl.evaluate(recipe, env={"options": {"ntoes": 1}})
    with pytest.raises(InputError, match="No module named 'agentrl'"):
        agentrl.evaluate(recipe, env={"id": f"{PLUGINS}:Vowels", "workers": 1})
    with pytest.raises(InputError, match="need runs_in: process"):
        agentrl.evaluate(recipe, env={"runs_in": "thread"})


@pytest.mark.parametrize(
    ("env", "agent"), [("wordle", "chat"), (f"{PLUGINS}:Adder", "react")], ids=["wordle", "tools"]
)
def test_an_episode_is_the_same_wherever_its_environment_runs(env, agent, recipe, tmp_path):
    recipe |= {"env": {"id": env}, "agent": {"id": agent}, "sft": {"batch_size": 3, "skill": 0.5}}
    recipe["rollout"]["max_turn_tokens"] = 80
    episodes = []
    for place in ("loop", "thread", "process"):
        agentrl.sft(
            recipe, env={"runs_in": place}, run={"dir": tmp_path / place}, **{"eval.tasks": 0}
        )
        episodes.append(agentrl.read_episodes(tmp_path / place))
    assert episodes[0] == episodes[1] == episodes[2]
    assert len(episodes[0]) == 6 and not any(episode.failed for episode in episodes[0])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
@pytest.mark.parametrize("fault", ["spin", "child"])
def test_a_busy_worker_and_its_children_die_with_a_killed_parent(tmp_path, fault):
    code = f"""
from agentrl.env.workers.worker import Worker
worker = Worker("{STANDALONE}:Unruly", None)
worker.start()
worker.request("__init__", {{"notes": "{tmp_path}"}}, 60)
worker.request("reset", {{"options": {{"task": {{"fault": "{fault}"}}}}}}, 60)
worker.request("step", {{"text": "", "tool_calls": []}}, 120)
"""
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        assert eventually(lambda: len(list(tmp_path.iterdir())) == 2) and survivors(tmp_path)
        parent.kill()
    assert eventually(lambda: not survivors(tmp_path))


def test_a_cancelled_call_frees_its_worker():
    async def give_up_then_ask(pool):
        await pool.call(1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.call("forever"), 0.5)
        return await asyncio.wait_for(pool.call(2), 60)

    with closing(WorkerPool(f"{STANDALONE}:double", size=1, timeout=600)) as pool:
        assert asyncio.run(give_up_then_ask(pool)) == 4


def test_a_pool_replaces_workers_that_overrun_and_does_not_charge_the_queue():
    async def all_at_once(pool):
        calls = [pool.call(value) for value in ["forever"] * 3 + list(range(50))]
        return await asyncio.gather(*calls, return_exceptions=True)

    with closing(WorkerPool(f"{STANDALONE}:double", size=2, timeout=2)) as pool:
        results = asyncio.run(all_at_once(pool))
        assert [type(result) for result in results[:3]] == [TimeoutError] * 3
        assert results[3:] == list(range(0, 100, 2))
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(pool.call_blocking, ["a" * 10**6, [1]])) == [
                "a" * 2 * 10**6,
                [1, 1],
            ]
        with pytest.raises(WorkerError, match="double raised TypeError"):
            pool.call_blocking(None)
