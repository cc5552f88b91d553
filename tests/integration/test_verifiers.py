"""The real verifiers package in its own Python, with its own `evaluate` as the oracle."""

import asyncio
import json
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from agentrl_agents.tool_calling import ToolCallingAgent
from support import ScriptedEngine, chat_format, qwen_tokenizer

import agentrl
from agentrl.config.loading import load_recipe
from agentrl.config.playing import RolloutConfig
from agentrl.engines.protocol import Sampling
from agentrl.env.tasks.source import Task
from agentrl.rollout.conversations import TokenConversation, TokenSetup
from agentrl.rollout.gateway.loop import GatewayLoop
from agentrl.rollout.policies import ModelPolicy
from agentrl.run.setup.gateway_agents import gateway_agent

PYTHON = str(Path(__file__).parents[2] / ".venv-verifiers/bin/python")
ENVS = str(Path(__file__).with_name("verifiers_envs.py"))
ADD = {"name": "add", "arguments": {"a": 3, "b": 4}}
PLAYS = {
    "single": [["<answer>7</answer>"], ["<answer>\n8\n</answer>"], [" It is 7. "], [""]],
    "multi": [["7"], ["5", "7"], ["5", "8", "6"], ["5", ""]],
    "tools": [[ADD, "It is 7."], ["7"], [ADD | {"arguments": {"a": 3}}, ADD, "8"], [ADD] * 3],
}
WEIGHTS = {"exact": 1, "format_reward_func": 0.2, "length": -0.01, "quick": 1}
WEIGHTS |= {"computed": 0.25, "said": 1}


@pytest.fixture(scope="module")
def qwen():
    tokenizer = qwen_tokenizer("qwen2_5")
    return tokenizer, chat_format(tokenizer)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    file = tmp_path_factory.mktemp("oracle") / "found.json"
    subprocess.run([PYTHON, ENVS, json.dumps(PLAYS), file], check=True)
    return json.loads(file.read_text())


def started(name=ENVS, **args):
    env = {"id": "verifiers", "runs_in": "process", "python": PYTHON}
    options = {"name": name, "args": args}
    recipe = load_recipe({"model": {"path": "none"}, "env": env | {"options": options}})
    return recipe.env, asyncio.run(gateway_agent(recipe, needs_teacher=False))


def played(qwen, config, agent, row, plays, **limits):
    """All at once, as in a run."""
    (tokenizer, chat), rollout = qwen, RolloutConfig(**limits)

    def play(replies):
        texts = [
            each if isinstance(each, str) else f"<tool_call>\n{json.dumps(each)}\n</tool_call>"
            for each in replies
        ]
        engine = ScriptedEngine([[*tokenizer.encode(t), tokenizer.eos_token_id] for t in texts])
        policy = ModelPolicy(engine, Sampling(stop_ids=chat.stop_ids))
        talk = partial(TokenConversation, TokenSetup(chat, policy, rollout, 4096))
        loop = GatewayLoop(config, agent.function, ToolCallingAgent, talk, rollout)
        return loop.play(Task("eval", 0, 0, row), 0, 0)

    async def together():
        return await asyncio.gather(*map(play, plays))

    return asyncio.run(together())


@pytest.mark.parametrize("kind", PLAYS)
def test_rewards_and_metrics_are_those_of_the_packages_own_evaluation(kind, qwen, oracle):
    config, agent = started(kind=kind)
    with closing(agent):
        answers = {split: [row["answer"] for row in rows] for split, rows in agent.tasks.items()}
        (row,) = agent.tasks["train" if kind == "multi" else "eval"]
        episodes = played(qwen, config, agent, row, PLAYS[kind])
    expected = {
        "single": {"train": ["a\n#### 1", "2"], "eval": ["7"]},
        "multi": {"train": ["7"]},  # its evaluation set is the same
        "tools": {"eval": ["7"]},
    }
    assert answers == expected[kind]
    assert len({each["reward"] for each in oracle[kind]}) >= 3
    for episode, replies, theirs in zip(episodes, PLAYS[kind], oracle[kind], strict=True):
        assert (episode.ending, episode.error, theirs["left"]) == ("terminated", None, [])
        assert episode.reward == theirs["reward"] and len(episode.turns) == len(replies)
        assert episode.success == (theirs["reward"] >= 0.5)
        parts, values = episode.turns[-1].rewards, theirs["metrics"]
        assert episode.metrics == {name: of for name, of in values.items() if name not in WEIGHTS}
        for name in values.keys() & WEIGHTS:
            assert parts.get(name, 0) == WEIGHTS[name] * values[name]


def test_what_the_package_would_score_as_0_fails_the_episode(qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("TORN_DOWN", str(tmp_path / "torn"))
    config, agent = started(kind="faulty")
    with closing(agent):
        play = partial(played, qwen, config, agent, agent.tasks["train"][0])
        plays = [["a", r"\boxed{7}"], ["a", "metric"], ["a", "raise"], ["a", "none"]]
        right, no_metric, *failed = play([*plays, ["sandbox"], ["slow"]])
        (cut,) = play([["a"]], max_turns=1)
        failed += play([["a", "lose"]])
    assert right.turns[-1].rewards == {"judged": 2, "correct_answer": 1} and right.reward == 3
    assert no_metric.reward == 2 and "metric" in right.metrics.keys() - no_metric.metrics.keys()
    assert cut.ending == "max_turns"
    causes = ["KeyError: 'x' (verifiers_envs.py, line", "NoneType", "no sandbox"]
    for episode, cause in zip(failed, [*causes, "timeout_seconds", "shutdown"], strict=True):
        assert episode.ending == "agent_error" and cause in episode.error
    assert [episode.provoked for episode in failed] == [True, True, False, False, False]
    assert (tmp_path / "torn").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "grouped"}, r"\(ranked\) has a function that scores a whole group"),
        ({"name": "someone/no-such-env"}, "No module named 'no_such_env'. Install it in .*python"),
    ],
)
def test_an_environment_that_cannot_be_played_is_refused(options, message):
    with pytest.raises(agentrl.InputError, match=message):
        started(**options)


def test_without_its_python_it_says_what_to_install():
    recipe = {"model": {"path": "none"}, "env": {"id": "verifiers", "options": {"name": "any"}}}
    with pytest.raises(agentrl.InputError, match=r"Run `make verifiers`.*env\.python="):
        agentrl.train(recipe)
