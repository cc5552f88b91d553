"""Reward functions that were written for verl or TRL. EasyR1's are in test_math.py."""

import asyncio
import runpy
import sys
from contextlib import closing
from pathlib import Path

import pytest
from agentrl_envs.math import Math, reward_worker, rewards
from support import write_lines

import agentrl
from agentrl import Action
from agentrl.env.tasks.files import checked_row

TRL = Path(__file__).parents[2] / ".venv/trl"
SHIPPED = f"""
import os, sys
sys.path.append({str(TRL)!r})
os.environ["PYTHONPATH"] = {str(TRL)!r}  # it grades in a process of its own
from trl.rewards import *

accuracy, form, reasoned = accuracy_reward, think_format_reward, reasoning_accuracy_reward
cosine = get_cosine_scaled_reward(max_len=8)
repeats = get_repetition_penalty_reward(ngram_size=1)
overlong = get_soft_overlong_punishment(max_completion_len=6, soft_punish_cache=4)
"""
OWN = """
import asyncio
import numpy as np

def compute_score(data_source, solution_str, ground_truth, extra_info=None, scale=1):
    assert data_source == "countdown" and extra_info["num_turns"] is None
    right = solution_str == f"<think></think>{ground_truth['target']}"
    return {"score": scale * right + extra_info["bonus"], "acc": np.bool_(right), "pred": "x"}

async def waits(data_source, solution_str, ground_truth, extra_info):
    await asyncio.sleep(0)
    return np.float32(len(solution_str))

def batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [each["target"] for each in ground_truths]

async def plain(prompts, completions, extra_info, log_metric, **kwargs):
    log_metric("seen", len(prompts))
    return [len(p) + len(c) + e["bonus"] for p, c, e in zip(prompts, completions, extra_info)]

def id_sum(completion_ids, **kwargs):
    return list(map(sum, completion_ids))

def tells(completions, answer, log_extra, **kwargs):
    log_extra("answer", answer)
    return [0]

def skips(completions, **kwargs):
    return [None]

def too_many(completions, **kwargs):
    return [1, 1]

def infinite(solution_str, **kwargs):
    return float("inf")

def no_score(solution_str, **kwargs):
    return {"reward": 1}

def nameless(**kwargs):
    return 1

def misnamed(data_source, solution, ground_truth):
    return 1

def easyr1(samples):
    return [{"overall": 1}]

constant = 1
"""
GOLD = {"target": 24, "numbers": [4, 6]}
ROW = {"prompt": "Q?", "data_source": "countdown", "extra_info": {"bonus": 0.5}}
ROW |= {"reward_model": {"ground_truth": GOLD}}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("rewards") / "own.py").write_text(OWN)
    return file


def paid(file, names, row=ROW, reply="<think></think>24", ids=(), cut_off=False, **options):
    env = Math(reward_function=[f"{file}:{name}" for name in names.split()], **options)
    env.reset(options={"task": row})
    action = Action(agentrl.strip_reasoning(reply))
    action.reply, action.reply_ids, action.cut_off = reply, list(ids), cut_off
    _, reward, _, _, info = asyncio.run(env.step(action))
    return reward, info


def test_a_verl_function_gets_the_row_and_the_whole_reply(own):
    info = {"success": None, "rewards": {"acc": 1}, "notes": {"pred": "x"}}
    assert paid(own, "compute_score", reward_kwargs={"scale": 3}) == (3.5, info)
    assert paid(own, "compute_score", cut_off=True)[0] == 0.5
    assert paid(own, "waits")[0] == 17 and paid(own, "batch")[0] == 24


def test_functions_add_up_by_weight_and_one_that_gives_none_is_left_out(own):
    reward, info = paid(own, "plain skips compute_score", reward_weights=[2, 5, -1])
    assert reward == 39 - 1.5 and info["metrics"] == {"seen": 1}
    assert info["rewards"] == {"plain": 39, "compute_score": -1.5, "compute_score/acc": -1}


def test_the_rewards_that_trl_ships_pay_what_they_pay_when_called_directly(tmp_path, monkeypatch):
    (file := tmp_path / "shipped.py").write_text(SHIPPED)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", "")
    direct, names = runpy.run_path(str(file)), "accuracy form reasoned cosine repeats overlong"
    row = {"prompt": [{"role": "user", "content": "Half of 1?"}], "solution": r"$\frac12$"}
    totals = set()
    for reply, ids in [
        (r"<think>Hm.</think>\boxed{0.5}", [1, 2, 2]),
        (r"\boxed{0.5}", [1, 2, 3, 4]),
        (r"<think>Hm.</think>\boxed{2}", [7] * 7),
    ]:
        given = {"completions": [[{"role": "assistant", "content": reply}]]}
        given |= {"completion_ids": [ids], "solution": [row["solution"]]}
        expected = {name: direct[name](**given)[0] for name in names.split()}
        reward, info = paid(file, names, row, reply, ids)
        assert info["rewards"] == expected and reward == pytest.approx(sum(expected.values()))
        assert info["notes"]["accuracy/solution"] == row["solution"]
        totals.add((expected["accuracy"], expected["form"]))
    assert totals == {(1, 1), (1, 0), (0, 1)}


def test_a_run_gives_a_function_the_sampled_ids(own, recipe, tmp_path):
    recipe["tasks"] = {"train": write_lines(tmp_path / "t.jsonl", [ROW])}
    recipe["env"] = {"id": "math", "options": {"reward_function": f"{own}:id_sum"}}
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0})
    episodes = agentrl.read_episodes(tmp_path / "run")
    assert len(episodes) == 8
    for episode in episodes:
        (turn,) = episode.turns
        assert episode.reward == sum(turn.sampled_ids) == sum(turn.action.reply_ids)


@pytest.mark.parametrize(
    ("names", "options", "problem"),
    [
        ("skips", {}, "every reward function gave None"),
        ("too_many", {}, "one entry for each reply"),
        ("infinite", {}, "a finite number"),
        ("no_score", {}, "a finite `score`"),
        ("nameless", {}, "must take verl's solution_str"),
        ("misnamed", {}, "must take verl's solution_str.*; it takes data_source, solution, "),
        ("compute_score", {"row": {"prompt": "Q?", "truth": "4"}}, "needs a column `answer`"),
        ("easyr1", {}, "needs an `answer`"),
        ("constant", {}, "no function 'constant'"),
        ("absent", {}, "has no 'absent'"),
        ("batch batch", {}, "the same name"),
        ("batch", {"reward_weights": [1, 2]}, "needs 1 numbers"),
        ("batch", {"tries": 2}, "needs a `prompt` and an `answer`"),
        ("", {"reward_kwargs": {"scale": 2}}, "need a reward_function"),
    ],
)
def test_what_cannot_be_paid_says_why(own, names, options, problem):
    with pytest.raises((ValueError, agentrl.WorkerError, agentrl.InputError), match=problem):
        paid(own, names, **options)


def test_a_file_imports_its_neighbours_and_hands_its_functions_to_a_pool(tmp_path):
    (tmp_path / "grading.py").write_text("BONUS = 5")  # the name of one of math's own files
    (tmp_path / "mine.py").write_text(
        "import multiprocessing\nfrom grading import BONUS\n"
        "def size(text): return len(text.split()[-1]) + BONUS\n"
        "def pooled(solution_str, **kwargs):\n"
        "    with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "        return pool.apply(size, [solution_str])\n"
    )
    assert paid(tmp_path / "mine.py", "pooled", reply="is 24")[0] == 7
    with pytest.raises(ValueError, match=r"cut off, so .* an empty one, but .* IndexError"):
        paid(tmp_path / "mine.py", "pooled", reply="is 24", cut_off=True)


def test_a_run_charges_a_reply_that_a_function_cannot_parse(recipe, tmp_path, caplog):
    (file := tmp_path / "parses.py").write_text(
        "def score(completion_ids, **kwargs):\n"
        "    kind = completion_ids[0][0] % 3\n"
        "    return [open('/no/such/file') if kind == 2 else -int('1x'[kind])]\n"
    )
    recipe["tasks"] = {"train": write_lines(tmp_path / "t.jsonl", [ROW])}
    recipe["env"] = {"id": "math", "options": {"reward_function": f"{file}:score"}}
    sizes = {"tasks_per_step": 1, "group_size": 16}
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0}, rollout=sizes)
    episodes = agentrl.read_episodes(tmp_path / "run")
    found = {(ep.turns[0].sampled_ids[0] % 3, ep.ending, ep.reward) for ep in episodes}
    assert found == {(0, "terminated", -1), (1, "forfeited", -1), (2, "env_error", 0)}
    forfeited = next(ep for ep in episodes if ep.ending == "forfeited")
    assert "ValueError" in forfeited.error and "(parses.py, line 3)" in forfeited.error
    assert forfeited.turns[0].advantage is not None
    assert f"forfeited: {forfeited.error}" in caplog.text


def test_an_error_that_does_not_repeat_is_not_the_replys(tmp_path):
    (file := tmp_path / "flaky.py").write_text(
        "answers = [{'score': 3}, {'error': 'busy'}]\n"
        "def score(solution_str, **kwargs): return answers.pop()['score']\n"
    )
    assert paid(file, "score")[0] == 3


def test_an_evaluation_says_why_it_forfeits(endpoint, tmp_path, capsys):
    (file := tmp_path / "bug.py").write_text("def score(completions, n, **kwargs): return [1/n[0]]")
    rows = write_lines(tmp_path / "t.jsonl", [{"prompt": str(n), "n": n} for n in range(2)])
    endpoint.answer = lambda body: "abc"
    recipe = {
        "model": {"path": "policy"},
        "env": {"id": "math", "options": {"reward_function": f"{file}:score"}},
        "tasks": {"eval": rows},
        "eval": {"url": endpoint.url},
        "run": {"dir": tmp_path / "run"},
    }
    assert agentrl.evaluate(recipe)["endings"] == {"terminated": 1, "forfeited": 1}
    assert "ZeroDivisionError" in capsys.readouterr().out
    with pytest.raises(agentrl.RunError, match=r"(?s)ZeroDivisionError.*pay a low reward"):
        agentrl.evaluate(recipe, tasks={"eval": [{"prompt": "0", "n": 0}]})


def test_a_function_that_takes_too_long_blames_the_reply(tmp_path, monkeypatch):
    (file := tmp_path / "slow.py").write_text("def score(solution_str, **kwargs): return 9**9**9")
    with closing(agentrl.WorkerPool(f"{reward_worker.__file__}:score", timeout=0.3)) as hasty:
        monkeypatch.setattr(rewards, "pool", lambda name: hasty)
        with pytest.raises(agentrl.ActionError, match="score gave no"):
            paid(file, "score")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"answer": "9 * 2\n#### 18"}, "9 * 2\n#### 18"),
        ({"answer": "9 * 2\n#### 18", "solution": "Double it."}, "9 * 2\n#### 18"),
        ({"answer": "18", "solution": "9 * 2\n#### 18"}, "18"),
        ({"answer": "18", "raw_answer": "Eighteen dollars"}, "18"),
    ],
)
def test_a_trl_function_gets_the_answer_as_the_file_has_it(own, columns, expected):
    row = checked_row({"question": "Twice 9?", **columns}, {}, "here")
    assert row["answer"] == "18"
    assert paid(own, "tells", row)[1]["notes"] == {"answer": expected}


def test_a_files_own_raw_answer_stays():
    row = {"question": "Twice 9?", "answer": "9 * 2\n#### 18", "raw_answer": "Eighteen"}
    assert checked_row(row, {}, "here")["raw_answer"] == "Eighteen"
