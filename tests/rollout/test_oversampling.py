"""Starting tasks ahead of need changes how long a step waits, and nothing that it trains on."""

import asyncio
import json
import resource
import threading
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from fake_vllm import FakeVllm
from support import PLUGINS, ScriptedEngine, agent_loop, chat_format, read_metrics
from transformers import AutoTokenizer

import agentrl
from agentrl.config.loading import load_recipe
from agentrl.config.playing import EnvConfig
from agentrl.env.pools import make_pool
from agentrl.env.running import RunningEnv
from agentrl.env.tasks.source import Task
from agentrl.rollout.groups import independently
from agentrl.rollout.oversampling import UsableRate
from agentrl.rollout.scheduler import Scheduler
from benchmarks.scale.sampling import count_sampling, count_tokenized, rollout_stage, simulated


def dapo(**rollout):
    own = {f"rollout.{key}": value for key, value in ({"group_size": 2} | rollout).items()}
    return load_recipe("math/dapo-qwen3-30b-a3b", {"rollout.max_staleness": 0} | own)


@pytest.mark.parametrize(("usable", "tries"), [(0.5, 10), (0.2, 4), (0.9, 2)])
def test_the_demand_brackets_most_steps(usable, tries):
    taken = np.random.default_rng(0).geometric(usable, (20_000, 32)).clip(max=tries).sum(1)
    least, most = UsableRate(usable, 1).demand(32, tries)
    assert 0.02 < np.mean(taken > most) < 0.1 and np.mean(taken < least) < 0.1


def test_the_demand_at_its_extremes():
    assert UsableRate().demand(32, 4) == UsableRate(1, 2).demand(32, 1) == (32, 32)
    assert UsableRate(0, 9).demand(32, 4) == (128, 128)
    assert UsableRate(0, 9).demand(32, 10**9) == (512, 512)


def test_a_step_waits_for_about_one_round_when_half_the_groups_are_usable():
    counts = count_sampling(dapo(), steps=30)
    assert 1 <= counts.rounds <= 1.3 and 2 < counts.played_per_used < 2.6


def test_concurrency_is_the_engines_capacity_unless_it_is_set():
    many = {"tasks_per_step": 520, "max_refills": 0}
    counts = count_sampling(dapo(**many), steps=1)
    assert counts.concurrency == counts.capacity == 1024
    assert count_sampling(dapo(concurrency=7), steps=1).concurrency == 7


def test_the_benchmark_counts_no_more_tokenizing_without_reasoning():
    recipe = dapo(tasks_per_step=2, max_turns=6)
    assert count_tokenized(recipe, keep_reasoning=False) == count_tokenized(recipe, True) > 0


@pytest.mark.parametrize("staleness", [0, 1, 2])
def test_steps_take_the_tasks_that_serial_refills_would_while_the_rate_swings(staleness):
    def is_usable(number):
        return number % 4 == 0 or number // 60 % 2 == 1

    async def run():
        recipe, steps = dapo(tasks_per_step=6, max_refills=2, max_staleness=staleness), []
        async with rollout_stage(recipe, 1, 20) as (rollouts, engine):
            for step in range(1, 21):
                await engine.publish(step - 1)
                kept = await rollouts.play(step, step - 1, keep=keep)
                lags = [step - 1 - ep.turns[0].policy_version for group in kept for ep in group]
                steps.append(([group[0].group for group in kept], max(lags)))
                assert staleness or not engine._running
                await asyncio.sleep(0.5)
            return steps, rollouts.counts["engine/cancelled_groups"]

    def keep(group):
        asked.append(group[0].group)
        return is_usable(group[0].group)

    asked, numbers = [], count()
    steps, cancelled = simulated(run())
    for trained, _ in steps:
        expected = []
        for _ in range(3):
            expected += filter(is_usable, [next(numbers) for _ in range(6 - len(expected))])
        assert trained == expected
    assert asked == list(range(next(numbers)))
    assert max(lag for _, lag in steps) == staleness and cancelled > 0


@pytest.fixture
def flat_at_times(recipe):
    recipe["env"]["id"], recipe["eval"] = f"{PLUGINS}:SometimesFlat", {"tasks": 0}
    recipe["rollout"] |= {"max_turns": 1, "max_refills": 20, "group_size": 2}
    return recipe | {"advantage": {"drop_flat_groups": True}}


def test_the_embedded_engine_plays_only_what_is_taken(flat_at_times, tmp_path):
    agentrl.train(flat_at_times, run={"steps": 3})
    metrics, episodes = read_metrics(tmp_path / "run"), agentrl.read_episodes(tmp_path / "run")
    assert sum(line["engine/rounds"] for line in metrics) > 3
    assert not any(line["engine/cancelled_groups"] for line in metrics)
    prompts = sum(turn.context_length for episode in episodes for turn in episode.turns)
    assert sum(line["engine/prompt_tokens"] for line in metrics) == prompts


def test_a_resumed_run_oversamples_as_an_unbroken_one_and_loses_no_task(
    flat_at_times, tiny_model, tmp_path
):
    def outcome(name):
        lines, episodes = read_metrics(tmp_path / name), agentrl.read_episodes(tmp_path / name)
        counts = [(line["engine/rounds"], line["engine/cancelled_groups"]) for line in lines]
        return counts, [(ep.step, ep.group, ep.turns[0].sampled_ids) for ep in episodes]

    server, limits = FakeVllm(tiny_model), resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        flat_at_times["engine"] = {"kind": "vllm", "urls": [server.start()], "max_requests": 1000}
        for name, steps in (("unbroken", 4), ("resumed", 2), ("resumed", 4)):
            agentrl.train(flat_at_times, run={"dir": tmp_path / name, "steps": steps})
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 3000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        server.stop()
    counts, episodes = outcome("resumed")
    assert (counts, episodes) == outcome("unbroken")
    assert any(cancelled for _, cancelled in counts[:2])
    numbers = [number for _, number, _ in episodes[::2]]
    assert numbers == list(range(len(numbers)))
    manifests = [
        tmp_path / n / "checkpoints/000004/checkpoint.json" for n in ("resumed", "unbroken")
    ]
    first, second = (json.loads(file.read_text())["progress"]["usable_rate"] for file in manifests)
    assert first == second and 0 < first[0] < first[1]


def test_an_episode_that_is_cancelled_as_it_closes_still_closes(tiny_model):
    class SlowToClose(agentrl.Env):
        def reset(self, *, seed=None, options=None):
            return "Go.", {}

        def step(self, action):
            return "", 0.0, True, False, {}

        async def close(self):
            began.set()
            await asyncio.sleep(0.01)
            closed.append(True)

    async def run():
        chat = chat_format(AutoTokenizer.from_pretrained(tiny_model))
        loop = agent_loop(chat, ScriptedEngine([[5]]), SlowToClose)
        scheduler = Scheduler(loop.play, independently(1), 1)
        scheduler.start([Task("train", 0, 0, None)], step=1)
        await began.wait()
        assert await scheduler.cancel_older(1) == 1

    began, closed = asyncio.Event(), []
    asyncio.run(run())
    assert closed == [True]


def test_a_cancelled_episode_closes_its_environment_in_a_process(tmp_path):
    unruly = f"{PLUGINS.parent}/env/standalone.py:Unruly"
    config = EnvConfig(id=unruly, options={"notes": str(tmp_path)}, runs_in="process", workers=1)

    async def episode(fault, began):
        async with pool.acquire() as handle:
            await (env := RunningEnv(config, handle)).reset(Task("train", 0, 0, {"fault": fault}))
            began.set()
            try:
                await asyncio.sleep(600 * (fault == "cancelled"))
            finally:
                await env.close()

    async def run():
        first = asyncio.create_task(episode("cancelled", began := asyncio.Event()))
        await began.wait()
        first.cancel()
        await episode("next", began)

    with closing(pool := make_pool(config, None)):
        asyncio.run(run())
    assert (tmp_path / "closed-cancelled").exists()


def test_an_environment_that_is_cancelled_while_it_is_built_is_closed():
    building, may_finish, closed = (threading.Event() for _ in range(3))

    def build():
        building.set()
        may_finish.wait()
        return SimpleNamespace(close=closed.set)

    async def episode():
        config = EnvConfig(id="wordle", runs_in="thread")
        async with make_pool(config, build).acquire() as handle:
            try:
                await (env := RunningEnv(config, handle)).reset(Task("train", 0, 0, None))
            finally:
                await env.close()

    async def run():
        task = asyncio.create_task(episode())
        await asyncio.to_thread(building.wait)
        task.cancel()
        await asyncio.wait([task])
        may_finish.set()

    asyncio.run(run())
    assert closed.wait(30)
