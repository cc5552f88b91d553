"""A loop of the user's own, around `agentrl.Session`."""

import asyncio
import json
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest
import torch
from plugins import Vowels
from support import (
    assert_same_as_unbroken,
    load_oracle,
    oracle_logprobs,
    read_metrics,
    same_weights,
    write_lines,
)

import agentrl
from agentrl import InputError, Session


def one_step(session, **how):
    groups = session.rollout(**how)
    session.score(groups)
    session.credit(groups)
    return groups, session.update(groups)


def turns_of(groups):
    return [turn for group in groups for episode in group for turn in episode.turns]


def stored(tmp_path, step=1):
    return agentrl.read_episodes(tmp_path / f"run/episodes/{step:06d}-train.parquet")


def saved_steps(tmp_path):
    return sorted(int(path.name) for path in (tmp_path / "run/checkpoints").glob("[0-9]*"))


def test_the_loop_is_train_even_with_calls_repeated_and_extras_between(recipe, tmp_path):
    recipe |= {
        "advantage": {"estimator": "turn_gae", "overlong_buffer": 2},
        "loss": {"kl": 0.1, "kl_in": "reward"},
    }
    recipe["eval"]["every"], recipe["run"]["steps"] = 1, 3
    for _ in range(2):
        with Session(recipe) as session:
            while not session.finished:
                groups = session.rollout()
                for _ in range(2):
                    session.score(groups)
                    session.credit(groups)
                session.save()
                assert session.update(groups) == read_metrics(tmp_path / "run")[-1]
                result = session.evaluate()
                if session.step == 1:
                    break
            else:
                assert session.finish()["after"] == result
    assert_same_as_unbroken(recipe, tmp_path, doubled=["scorer/tokens"])


def test_update_trains_exactly_what_it_is_given(recipe, tiny_model, tmp_path):
    """Against transformers' gradient, with episodes dropped and advantages and weights edited."""
    with Session(recipe) as session:
        first, second = session.rollout()
        groups = [first[:2], [], second[3:]]
        session.credit([first, second])
        for number, turn in enumerate(turns := turns_of(groups)):
            turn.advantage = np.float32(number - 2)
        tokens = len(turns[0].sampled_ids)
        turns[0].columns["advantage"] = np.arange(tokens) - 0.5
        turns[1].columns["weight"] = [2.0] + [0.0] * (len(turns[1].sampled_ids) - 1)
        metrics = session.update(groups)

    oracle, total, count = load_oracle(tiny_model), 0, 0
    for turn in turns:
        logprobs = oracle_logprobs(oracle, turn.context_ids, turn.sampled_ids)
        weights = torch.tensor(turn.columns.get("weight", [1.0] * len(logprobs)))
        advantages = torch.as_tensor(turn.columns.get("advantage", turn.advantage))
        total, count = total - (logprobs * weights * advantages).sum(), count + (weights > 0).sum()
    (total / count).backward()
    norm = torch.stack([weight.grad.norm() for weight in oracle.parameters()]).norm()
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert (metrics["groups"], metrics["episodes"]) == (2, 8)
    episodes = stored(tmp_path)
    assert [ep.turns[0].advantage is not None for ep in episodes] == [1, 1, 0, 0, 0, 0, 0, 1]
    assert episodes[0].turns[0].columns == {"advantage": (np.arange(tokens) - 0.5).tolist()}


def test_a_turns_total_follows_its_parts_into_credit_metrics_and_the_file(recipe, tmp_path):
    with Session(recipe, advantage={"normalize": False}, env={"options": {"scale": 0}}) as session:
        groups = session.rollout()
        for bonus in (5, 2):
            groups[0][0].turns[0].rewards["bonus"] = bonus
        groups[0][0].turns[0].scores["mine"] = 0.25
        session.credit(groups)
        metrics = session.update(groups)
    assert (metrics["reward"], metrics["rewards/bonus"]) == (0.25, 0.25)
    best, other = stored(tmp_path)[:2]
    assert (best.reward, best.turns[0].advantage, other.turns[0].advantage) == (2, 1.5, -0.5)
    assert best.turns[0].scores == {"mine": 0.25}


def test_a_loss_sees_a_column(recipe):
    def scaled(tokens):
        return -tokens.logprobs * tokens.columns["scale"]

    with Session(recipe, loss={"policy": scaled}) as session:
        session.credit(groups := session.rollout())
        *others, last = turns_of(groups)
        for turn in others:
            turn.columns["scale"] = [3] * len(turn.sampled_ids)
        with pytest.raises(InputError, match=r"lacks columns\['scale'\]"):
            session.update(groups)
        last.columns["scale"] = [3] * len(last.sampled_ids)
        logprobs = [logprob for turn in turns_of(groups) for logprob in turn.logprobs]
        assert session.update(groups)["loss"] == pytest.approx(-3 * np.mean(logprobs), rel=1e-4)


def test_mistakes_get_a_message_and_leave_the_session_usable(recipe):
    recipe |= {"advantage": {"estimator": "turn_gae"}}
    with Session(recipe) as session:
        for call in (session.score, session.credit, session.update):
            with pytest.raises(InputError, match="step 1 has no rollout yet"):
                call([])
        groups = session.rollout()
        with pytest.raises(InputError, match="Call score first"):
            session.credit(groups)
        with pytest.raises(InputError, match=r"turns\[0\] .*group=0 and index=0 has no advantage"):
            session.update(groups)
        for wrong in (groups[0], iter(groups), None):
            with pytest.raises(InputError, match="a list of groups"):
                session.score(wrong)
        session.score(groups)
        session.credit(groups)
        for spoil, message in [
            (lambda ep: setattr(ep.turns[1], "advantage", np.nan), r"s\[1\] .* advantage nan"),
            (lambda ep: ep.turns[0].rewards.update(mine=None), "reward part 'mine'"),
            (lambda ep: ep.turns[0].columns.update(weight=[1] * 99), "one a token"),
            (lambda ep: ep.turns.pop(0), "lost the turn before it"),
            (lambda ep: ep.turns[-1].sampled_ids.pop(), "other tokens than were sampled"),
            (lambda ep: setattr(ep, "split", "eval"), "from an evaluation"),
            (lambda ep: setattr(ep, "advantage", 5), ".advantage, which nothing reads"),
            (lambda ep: ep.metrics.update(verdict="good"), "cannot be stored"),
        ]:
            spoil((spoiled := deepcopy(groups))[1][2])
            with pytest.raises(InputError, match=message):
                session.update(spoiled)
        for name in session.update(groups):
            with pytest.raises(InputError, match="one of AgentRL's metrics"):
                session.log(**{name: 1})
        with pytest.raises(InputError, match="step 2 has no rollout yet"):
            session.update(groups)
        one_step_ahead = session.rollout()
        with pytest.raises(InputError, match="sampled 1 steps ago"):
            session.update(groups)
        session.update([[] for _ in one_step_ahead])
        with pytest.raises(InputError, match="the run is finished"):
            session.rollout()
    with pytest.raises(InputError, match="the session is closed"):
        session.finish()


def test_keep_replaces_the_groups_that_it_rejects(recipe, tmp_path):
    with Session(recipe) as session:
        groups, metrics = one_step(session, keep=lambda group: group[0].group % 2 == 1)
        assert session.rollout(tasks=[7], keep=lambda group: group[0].seed != 7) == []
        with pytest.raises(InputError, match="keep returned None"):
            session.rollout(keep=lambda group: None)
    assert [group[0].group for group in groups] == [1, 3]
    assert (metrics["groups"], metrics["episodes"], len(stored(tmp_path))) == (2, 16, 16)


def test_own_tasks_get_fresh_numbers_also_after_resuming(recipe, tmp_path):
    rows = [{"question": f"{n}?", "answer": str(n)} for n in range(20)]
    recipe["tasks"], numbers = {"train": write_lines(tmp_path / "t.jsonl", rows)}, []
    for _ in range(2):
        with Session(recipe) as session:
            (first,) = session.rollout(tasks=session.tasks[:1])
            again, new = session.rollout(tasks=[first[0], {"question": "Why?"}])
            session.credit(groups := [first, again, new])
            assert session.update(groups)["episodes"] == 12
            numbers += [group[0].group for group in groups]
            assert (again[0].task, again[0].seed) == (first[0].task, first[0].seed)
            assert new[0].task["prompt"] == "Why?"
            assert again[0].turns[0].sampled_ids != first[0].turns[0].sampled_ids
            if session.step == 1:
                with pytest.raises(InputError, match="kept for evaluation"):
                    session.rollout(tasks=rows)
                with pytest.raises(InputError, match="this run has rows"):
                    session.rollout(tasks=[1])
                with pytest.raises(InputError, match="task 1 is not a row"):
                    session.rollout(tasks=["2+2?"])
    assert len(set(numbers)) == 6


def test_state_and_logged_numbers_resume_with_their_step(recipe, tmp_path):
    def loop(fail_in=None):
        with Session(recipe, run={"steps": 3, "save_every": 1}) as session:
            while not session.finished:
                session.credit(groups := session.rollout())
                session.state["before"] = session.state.get("before", 0) + 1
                session.log(before=session.state["before"])
                assert session.step + 1 != fail_in
                session.update(groups)
                session.state["after"] = session.state.get("after", 0) + 1
                session.log(after=session.state["after"])
            return session.state, session.finish()

    with pytest.raises(AssertionError):
        loop(fail_in=2)
    state, summary = loop()
    assert (state, summary["logged"]) == ({"before": 3, "after": 3}, {"after": 3})
    lines = read_metrics(tmp_path / "run")
    assert [(line["before"], line.get("after")) for line in lines] == [(1, None), (2, 1), (3, 2)]
    assert loop() == (state, summary)


def test_state_that_would_not_resume_is_refused_and_costs_no_step(recipe, tmp_path):
    with pytest.raises(InputError, match="text for keys"), Session(recipe) as session:
        one_step(session)
        session.state["wins"] = {3: 1}
    assert saved_steps(tmp_path) == [1]


def test_a_loss_that_raises_costs_no_earlier_step(recipe, tmp_path):
    def fragile(tokens):
        assert not is_broken
        return -tokens.ratio * tokens.advantages

    recipe["loss"], is_broken = {"policy": fragile}, False
    with Session(recipe) as session:
        one_step(session)
        is_broken = True
        with pytest.raises(InputError, match="raised AssertionError"):
            one_step(session)
    assert saved_steps(tmp_path) == [1]
    is_broken = False
    agentrl.train(recipe)
    assert_same_as_unbroken(recipe, tmp_path)


def test_half_an_update_is_never_saved(recipe, tmp_path):
    def fragile(tokens):
        assert not is_broken or (tokens.ratio == 1).all()  # until the first optimizer step
        return -tokens.ratio * tokens.advantages

    recipe |= {"loss": {"policy": fragile}, "trainer": {"lr": 1e-3, "passes": 2}}
    is_broken = False
    with Session(recipe) as session:
        one_step(session)
        is_broken = True
        with pytest.raises(InputError, match=r"test_session\.py, line"):
            one_step(session)
        with pytest.raises(InputError, match="an update broke off"):
            session.rollout()
    assert saved_steps(tmp_path) == []


def test_an_interrupt_in_an_update_lets_the_loops_body_finish(recipe):
    def interrupting(tokens):
        if armed:
            signal.pthread_kill(threading.main_thread().ident, armed.pop())
        return -tokens.ratio * tokens.advantages

    recipe["loss"], armed = {"policy": interrupting}, []
    with pytest.raises(KeyboardInterrupt), Session(recipe) as session:
        armed.append(signal.SIGTERM)
        while not session.finished:
            one_step(session)
            session.state["level"] = session.step
    with Session(recipe) as session:
        assert (session.step, session.state) == (1, {"level": 1})


def test_in_a_notebook_an_interrupted_rollout_gives_its_tasks_back(recipe, tmp_path):
    class Interrupted(Vowels):
        armed = False

        async def step(self, action):
            if Interrupted.armed:
                Interrupted.armed = False
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                await asyncio.sleep(60)
            return super().step(action)

    async def cell(code):
        return code()

    recipe["env"]["id"], usual = Interrupted, signal.getsignal(signal.SIGINT)
    with closing(asyncio.new_event_loop()) as kernel:
        session = kernel.run_until_complete(cell(lambda: Session(recipe)))
        kernel.run_until_complete(cell(lambda: one_step(session)))
        Interrupted.armed = True
        with pytest.raises(KeyboardInterrupt):
            kernel.run_until_complete(cell(session.rollout))
        for code in (lambda: one_step(session), session.finish, session.close):
            kernel.run_until_complete(cell(code))
    assert signal.getsignal(signal.SIGINT) is usual
    assert_same_as_unbroken(recipe, tmp_path)


def test_sft_has_the_same_loop_and_takes_weights(recipe, tiny_model, tmp_path):
    chat = {"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant")]}
    with Session(recipe, "sft", sft={"chats": [chat] * 2, "batch_size": 2}) as session:
        while not session.finished:
            groups = session.rollout()
            turns_of(groups)[0].advantage = 1
            with pytest.raises(InputError, match="SFT would ignore"):
                session.update(groups)
            for turn in turns_of(groups):
                turn.advantage, turn.columns["weight"] = None, [0] * len(turn.sampled_ids)
            assert session.update(groups)["trainer/trained_tokens"] == 0
        session.finish()
    assert same_weights(tmp_path / "run", tiny_model.parent)


LOOP = """
import json, os, signal, sys, time
import agentrl

session = agentrl.Session(json.loads(sys.argv[1]))
while not session.finished:
    groups = session.rollout()
    session.score(groups)
    session.credit(groups)
    if session.step == 2 and sys.argv[2]:
        print("ready", flush=True)
        time.sleep(60) if sys.argv[2] == "wait" else os.kill(os.getpid(), signal.SIGKILL)
    session.update(groups)
"""


@pytest.mark.parametrize("ending", ["kill", "pipe", "terminal"])
@pytest.mark.slow
def test_a_script_that_never_closes_resumes_as_train_after_any_ending(ending, recipe, tmp_path):
    recipe["run"] |= {"steps": 3, "save_every": 1 if ending == "kill" else 10}
    theirs, ours = pty.openpty()[::-1] if ending == "terminal" else os.pipe()[::-1]
    command = [
        sys.executable,
        "-c",
        LOOP,
        json.dumps(recipe),
        "kill" if ending == "kill" else "wait",
    ]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as script:
        os.close(theirs)
        with os.fdopen(ours, "rb") as output:
            assert any(b"ready" in line for line in output)
        for number in {"pipe": [signal.SIGINT], "terminal": [signal.SIGHUP] * 2}.get(ending, ()):
            script.send_signal(number)
    assert script.returncode and saved_steps(tmp_path)[-1] == 2
    agentrl.train(recipe)
    assert_same_as_unbroken(recipe, tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_and_a_second_session_leave_no_trace(recipe, tmp_path):
    usual, fork = signal.getsignal(signal.SIGTERM), multiprocessing.get_context("fork")
    with Session(recipe) as first, Session(recipe, run={"dir": tmp_path / "b"}) as second:
        for seconds, status in ((0, 0), (60, -signal.SIGTERM)):
            started = fork.Event()
            child = fork.Process(
                target=lambda e, s: e.set() or time.sleep(s), args=(started, seconds)
            )
            child.start()
            if started.wait(30) and seconds:
                child.terminate()
            child.join(30)
            assert child.exitcode == status
        for session in (first, second, first):
            one_step(session)
    assert signal.getsignal(signal.SIGTERM) is usual
