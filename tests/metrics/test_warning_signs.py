"""Each warning fires on its own trouble, once, and says what to try."""

import re
from pathlib import Path

import pytest
from agentrl_agents.react import ReactAgent
from plugins import Adder
from support import ScriptedEngine, agent_loop, chat_format, play
from transformers import AutoTokenizer

import agentrl
from agentrl.config.loading import load_recipe
from agentrl.metrics.statistics import step_metrics
from agentrl.metrics.warning_signs import WarningSigns

RECIPE = load_recipe({"model": {"path": "x"}, "rollout": {"group_size": 4}})
REFERENCE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
HEALTHY = {
    "entropy": 1.0,
    "kl": 0.02,
    "replies_cut": 0.1,
    "success": 0.5,
    "episodes": 32,
    "groups": 8,
    "groups_with_signal": 6,
    "malformed_calls": 0.1,
}


def warnings_of(changes):
    signs = WarningSigns(RECIPE)
    steps = enumerate(changes, start=1)
    return [text for step, change in steps for text in signs.after(step, HEALTHY | change)]


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ({"entropy": 0.1}, "Step 35: entropy has collapsed from 1.00 to 0.10"),
        ({"kl": 0.4}, "Step 31: the KL divergence .* from 0.020 to 0.400"),
        ({"replies_cut": 1.0}, "Step 33: 64% of the replies are cut off"),
        ({"groups_with_signal": 1}, "Step 35: 88% of the groups have no signal.*easier"),
        ({"groups_with_signal": 8, "episodes": 320}, "Step 32: 82% of the groups have no signal"),
        ({"malformed_calls": 0.9}, "Step 33: 58% of the actions are malformed"),
        ({"env/malformed": 0.9}, "Step 31: 90% of the actions are malformed"),
    ],
)
def test_trouble_is_reported_once_with_keys_that_exist(trouble, said):
    (warning,) = warnings_of([{}] * 30 + [trouble] * 30)
    assert re.match(said, warning)
    keys = re.findall(r"\b[a-z]+\.[a-z_]+", warning)
    assert keys and all(f"`{key}`" in REFERENCE for key in keys)


def test_one_bad_step_and_a_slowly_growing_kl_are_no_trouble():
    bad = {"entropy": 0.0, "replies_cut": 1.0, "groups_with_signal": 0, "malformed_calls": 1.0}
    assert warnings_of([bad, *[{}] * 10, bad, *[{}] * 10]) == []
    assert warnings_of([{"kl": 1e-4 * step**2} for step in range(100)]) == []
    assert warnings_of([{"kl": None, "entropy": None}] * 20) == []


def test_a_solved_task_is_told_apart_from_a_collapse():
    solved = {"entropy": 0.01, "success": 1.0, "groups_with_signal": 0}
    (warning,) = warnings_of([{}] * 10 + [{"success": 1.0}] * 10 + [solved] * 10)
    assert "solves these tasks" in warning


def test_tool_calls_that_do_not_parse_are_counted(tiny_model):
    chat = chat_format(AutoTokenizer.from_pretrained(tiny_model))
    call = 'Action: add\nAction Input: {"a": 2'
    replies = [[*chat.encode_text(text), 0] for text in (call, call, call + "}", "5")]
    episode = play(agent_loop(chat, ScriptedEngine(replies), Adder, ReactAgent))
    assert step_metrics([episode])["malformed_calls"] == 2 / 4


def test_a_random_model_at_wordle_is_warned_across_a_resume(recipe, capsys):
    recipe["env"] = {"id": "wordle", "options": {"prompt": "Wordle", "guesses": 2}}
    agentrl.train(recipe, run={"steps": 3}, eval={"tasks": 0})
    assert "Warning: Step" not in capsys.readouterr().out
    agentrl.train(recipe, run={"steps": 6}, eval={"tasks": 0})
    warnings = "\n".join(re.findall("Warning: Step.*", capsys.readouterr().out))
    assert warnings.count("Step 5: ") == warnings.count("Step") == 3
    for said in ("replies are cut off", "100% of the groups", "100% of the actions are malformed"):
        assert said in warnings
