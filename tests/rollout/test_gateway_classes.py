"""Gateway agents that are classes, that bring their tasks, or that run in another process."""

import sys
from pathlib import Path

import psutil
import pytest

import agentrl

# The standard library alone, as in a Python that has no AgentRL.
AGENT = """
import asyncio, atexit, json, os, time, urllib.request
from pathlib import Path

def post(base_url):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Go."}]}).encode()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return json.load(opener.open(base_url + "/chat/completions", body))
    except urllib.error.HTTPError as error:
        raise LookupError("wrapped") from ValueError(error.read().decode())

async def plain(task, base_url, calls=1):
    for _ in range(calls):
        await asyncio.to_thread(post, base_url)
    return os.getpid()

class Agent:
    def __init__(self, train=("a", "b"), evaluation=("c",), pause=0, log=None):
        self.rows, self.longest_pause = {"train": train, "eval": evaluation}, pause
        if log:
            atexit.register(Path(log).touch)

    def tasks(self, split):
        return self.rows[split] and ({"word": each} for each in self.rows[split])

    async def __call__(self, task, base_url):
        await asyncio.to_thread(post, base_url)
        if task["word"] == "crash":
            os._exit(1)
        if task["word"] == "block":
            time.sleep(600)
        if task["word"] == "raise":
            raise KeyError("mine")
        return {"reward": ord(task["word"]), "metrics": {"process": os.getpid()}}
"""
ELSEWHERE = {"runs_in": "process", "python": sys.executable}


@pytest.fixture
def use(recipe, tmp_path):
    (file := tmp_path / "agent.py").write_text(AGENT)

    def use(name, place=ELSEWHERE, **options):
        recipe["env"] = {"id": f"{file}:{name}", "options": options, **place}
        recipe["rollout"] |= {"tasks_per_step": 2, "group_size": 2, "max_turn_tokens": 2}
        return recipe | {"run": {"dir": recipe["run"]["dir"], "steps": 1}, "eval": {}}

    return use


@pytest.mark.parametrize("place", [{}, ELSEWHERE], ids=["loop", "process"])
def test_a_class_is_built_once_and_brings_its_tasks(use, place, tmp_path):
    recipe = use("Agent", place, log=str(tmp_path / "exited") if place else None)
    summary = agentrl.train(recipe)
    episodes = agentrl.read_episodes(recipe["run"]["dir"])
    assert sorted(e.reward for e in episodes if e.split == "train") == [97, 97, 98, 98]
    assert summary["after"]["reward"] == 99
    (process,) = {int(episode.metrics["process"]) for episode in episodes}
    assert psutil.pid_exists(process) != bool(place) == (tmp_path / "exited").exists()


def test_a_refusal_that_a_function_wraps_in_its_process_is_still_a_cut(use):
    recipe = use("plain", {"runs_in": "process"}, calls=2)
    agentrl.train(recipe, rollout={"max_turns": 1}, eval={"tasks": 0})
    assert {each.ending for each in agentrl.read_episodes(recipe["run"]["dir"])} == {"max_turns"}


def test_a_process_that_crashes_or_blocks_is_replaced(use, capfd):
    words = ["a", "crash", "b", "raise", "block", "c"]
    recipe = use("Agent", ELSEWHERE | {"timeout": 2}, evaluation=words, train=None)
    recipe["rollout"]["concurrency"] = 1
    agentrl.evaluate(recipe)
    (folder,) = Path(recipe["run"]["dir"]).glob("evals/*")
    found = {each.task["word"]: each for each in agentrl.read_episodes(folder)}
    assert [found[word].reward for word in "abc"] == [97, 98, 99]
    assert len({found[word].metrics["process"] for word in "abc"}) == 3
    assert "lost its process" in found["crash"].error and found["block"].failed
    assert "Agent raised KeyError: 'mine' (agent.py, line" in found["raise"].error
    assert 'agent.py", line' in capfd.readouterr().err  # where it was blocked


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"trian": []}, {}, "Did you mean 'train'"),
        ({"train": []}, {}, "must give one or more dicts"),
        ({"train": 3}, {}, "TypeError"),
        ({"train": None}, {}, "has tasks only for evaluation"),
        ({"pause": 60}, {}, "may make no call for 60 s"),
        ({}, {"tasks.train": "rows.jsonl"}, "brings its own tasks"),
        ({}, {"env.workers": 2}, "one process plays all"),
    ],
)
def test_what_cannot_be_played_is_refused(use, options, overrides, message):
    with pytest.raises(agentrl.InputError, match=message):
        agentrl.train(use("Agent", **options), **overrides)
