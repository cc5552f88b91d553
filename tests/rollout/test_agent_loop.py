import asyncio
import time

import gymnasium
import numpy as np
import pytest
from agentrl_agents.chat import ChatAgent
from plugins import AsyncVowels, Vowels
from support import ScriptedEngine, agent_loop, chat_format, play
from transformers import AutoTokenizer

import agentrl
from agentrl import Ending, Message
from agentrl.config.playing import EnvConfig
from agentrl.env.registry import env_factory


@pytest.fixture(scope="module")
def chat(tiny_model):
    return chat_format(AutoTokenizer.from_pretrained(tiny_model))


@pytest.fixture
def engine(chat):
    return ScriptedEngine([chat.written_reply("hi")])


def returning(result):
    return type("Fixed", (Vowels,), {"step": lambda self, action: result})


def test_an_episode_finishes_while_another_still_waits_in_its_first_turn(chat, engine):
    made, first_done = [], asyncio.Event()

    class Uneven(Vowels):
        async def step(self, action):
            if self is made[0]:
                await first_done.wait()
            return super().step(action)

        def close(self):
            first_done.set()

    def make_env():
        made.append(Uneven())
        return made[-1]

    slow, quick = play(agent_loop(chat, engine, make_env, timeout=20), size=2)
    assert slow.ending == quick.ending == Ending.TERMINATED and len(quick.turns) > 1


def test_failures_are_typed_stay_in_their_episode_and_are_closed(chat, engine):
    faults, closed = iter(["reset", "step", "hang", "block", "exit", "cancel", None, None]), []

    class Faulty(Vowels):
        def reset(self, *, seed=None, options=None):
            self.fault = next(faults)
            if self.fault == "reset":
                raise KeyError("no such level")
            return super().reset(seed=seed, options=options)

        def step(self, action):
            if self.fault == "step":
                raise TimeoutError("its own")
            if self.fault == "exit":
                raise SystemExit(3)
            if self.fault == "cancel":
                raise asyncio.CancelledError
            if self.fault == "block":
                time.sleep(1.1)
            return asyncio.Event().wait() if self.fault == "hang" else super().step(action)

        def close(self):
            closed.append(self.fault)

    group = play(agent_loop(chat, engine, Faulty, timeout=1), size=8)
    error, late = Ending.ENV_ERROR, Ending.ENV_TIMEOUT
    assert [ep.ending for ep in group] == [error, error, late, late, error, error] + [
        Ending.TERMINATED
    ] * 2
    assert "test-env.reset raised KeyError" in group[0].error
    assert "test_agent_loop.py, line" in group[0].error
    assert len(closed) == 8


@pytest.mark.parametrize(
    ("result", "named"),
    [
        (("ok", float("nan"), True, False, {}), "reward must be a finite number, got nan"),
        (("ok", None, True, False, {}), "got None"),
        (("ok", "1", True, False, {}), "got '1'"),
        (("ok", 1.0, True, {}), "terminated, truncated, info), got ('ok', 1.0, True, {})"),
        ((3, 1.0, True, False, {}), "text or a list of messages, got 3"),
        (([{"role": "me", "content": ""}], 1.0, True, False, {}), "got 'me'"),
        (("ok", 1.0, "no", False, {}), "terminated must be true or false"),
        (("ok", 1.0, True, False, None), "info must be a dict"),
        (("ok", 1.0, True, False, {"success": 0.5}), "info['success']"),
        (("ok", 1.0, True, False, {"metrics": {"a": "b"}}), "info['metrics']['a']"),
        (("ok", 1.0, True, False, {"state": object()}), "info['state']"),
    ],
)
def test_a_broken_contract_names_the_environment_and_the_value(chat, engine, result, named):
    episode = play(agent_loop(chat, engine, returning(result)))
    assert episode.ending == Ending.ENV_ERROR
    assert episode.error.startswith("test-env.step") and named in episode.error


def test_numpy_values_and_broken_unicode_are_accepted(chat, engine):
    info = {"success": np.True_, "state": np.arange(2), "rewards": {"part": np.float32(2)}}
    env = returning(("a\ud800", np.int64(2), np.False_, False, info))
    episode = play(agent_loop(chat, engine, env, max_turns=2))
    assert (episode.ending, episode.reward, episode.success) == (Ending.MAX_TURNS, 4.0, True)
    second = episode.turns[1]
    assert (second.observation, second.state, second.rewards) == ("a?", "[0, 1]", {"part": 2.0})


def test_truncation_and_agent_and_engine_failures_have_their_own_endings(chat, engine):
    class Mute(agentrl.Agent):
        def act(self, reply):
            return None

    cut = returning(("ok", 0, False, True, {}))
    assert play(agent_loop(chat, engine, cut)).ending == Ending.TRUNCATED
    assert play(agent_loop(chat, engine, Vowels, Mute)).ending == Ending.AGENT_ERROR
    assert play(agent_loop(chat, ScriptedEngine([]), Vowels)).ending == Ending.ENGINE_ERROR


def test_a_group_shares_its_environment_seed_but_no_sampling_seed(chat, engine):
    group = play(agent_loop(chat, engine, AsyncVowels), size=8)
    assert len({(ep.seed, ep.turns[0].observation, len(ep.turns)) for ep in group}) == 1
    assert len({request.seed for request in engine.requests}) == len(engine.requests) > 8


def test_concurrency_bounds_the_episodes_in_play(chat, engine):
    changes = []

    class Counted(AsyncVowels):
        def __init__(self):
            super().__init__()
            changes.append(1)

        async def close(self):
            changes.append(-1)

    play(agent_loop(chat, engine, Counted, concurrency=3), size=10)
    assert np.cumsum(changes).max() == 3


def test_the_chat_agents_prompts_are_sandboxed_templates(tmp_path):
    (file := tmp_path / "system.jinja").write_text("Level {{ task.level }}.\n")
    agent = ChatAgent(system_prompt=str(file), user_prompt="> {{ observation }}")
    opening = agent.start("{{ 7 * 7 }}", {}, {"level": 2})
    assert opening == [Message("system", "Level 2."), Message("user", "> {{ 7 * 7 }}")]
    merged = agent.start([Message("system", "Rules.")], {}, {"level": 2})
    assert merged == [Message("system", "Level 2.\n\nRules.")]
    for source, named in [
        ("{{ tsak }}", "tsak"),
        ("{{ ''.__class__ }}", "unsafe"),
        ("{%", "line 1"),
    ]:
        with pytest.raises(agentrl.InputError, match=named):
            agentrl.Prompt(source).render(task=1)


def test_registered_environments_serve_agentrl_and_gymnasium(chat, engine):
    agentrl.register("test-vowels")(Vowels)
    agentrl.register("test-async-vowels")(AsyncVowels)
    made = gymnasium.make("test-vowels", scale=2.0)
    made.reset(seed=0, options={"task": None})
    assert made.step("a")[1] == 2.02
    for name in ("test-async-vowels", "plugins:AsyncVowels"):
        make_env = env_factory(EnvConfig(id=name, options={"scale": 2.0}))
        assert play(agent_loop(chat, engine, make_env)).turns[0].reward == 2.04
