"""`agentrl.read_turns`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from made_up_sweeps import write_run
from support import episode_of

import agentrl
from agentrl import Action, InputError, Message, ToolCall
from agentrl.episode import Parent
from agentrl.store.episode_files import episode_file, write_episodes


def test_a_sweeps_turns_are_one_table_whatever_each_run_stored(tmp_path):
    root = episode_of(([1], [2, 3], 0.5), ([1, 2, 3, 4], [5], None))
    first, second = root.turns
    first.rewards["hit"], first.scores["belief"], first.info = 2.0, -1.0, {"é": [1]}
    first.columns, first.verdict = {"advantage/distill": [1.0, 2.0]}, "good"
    second.observation, second.trained = [Message("tool", "42")], False
    second.action = Action("", [ToolCall("1", "add", {"n": 1})])
    branch = replace(root, index=1, parent=Parent(0, 1), task={"q": 1}, metrics={"moves": 2})
    runs = write_run(tmp_path, "plain", 3, (0,)), write_run(tmp_path, "tree", 4, (0,))
    for run, episodes in zip(runs, ([episode_of(([1], [2], 1.0))], [root, branch]), strict=True):
        write_episodes(episode_file(run / "episodes", 1, "train"), episodes)

    table = agentrl.read_turns(tmp_path)
    expected = {
        "run": ["arm=plain/seed-3", *["arm=tree/seed-4"] * 4],
        "arm": ["plain", *["tree"] * 4],
        "seed": [3, 4, 4, 4, 4],
        "episode": [0, 0, 0, 1, 1],
        "turn": [0, 0, 1, 0, 1],
        "parent": [None, None, None, 0, 0],
        "inherited": [False, False, False, True, False],
        "trained": [True, True, False, True, False],
        "reward": [0, 2, 0, 2, 0],
        "episode_reward": [0, 2, 2, 2, 2],
        "rewards/hit": [None, 2, None, 2, None],
        "scores/belief": [None, -1, None, -1, None],
        "metrics/moves": [None, None, None, 2, 2],
        "token_advantages": [[1], [1.5, 2.5], None, [1.5, 2.5], None],
    }
    assert table.select(list(expected)).to_pydict() == expected
    *_, shared, last = table.to_pylist()
    assert (shared["info"], shared["verdict"], last["task"]) == ('{"é": [1]}', "good", '{"q": 1}')
    assert last["observation"] == "tool: 42" and json.loads(last["tool_calls"])[0]["name"] == "add"

    assert agentrl.read_turns(runs[1], steps=[1])["arm"].to_pylist() == ["tree"] * 4
    for empty in ({"split": "eval"}, {"steps": range(2, 9)}):
        assert agentrl.read_turns(tmp_path, **empty)["reply"].to_pylist() == []


@pytest.mark.parametrize("version", ["format1", "format2"])
def test_older_runs_have_a_table_too(version):
    run = Path(__file__).parents[1] / "stored" / version / "run"
    turns = [turn for episode in agentrl.read_episodes(run) for turn in episode.turns]
    table = agentrl.read_turns(run).to_pydict()
    assert turns and set(table["arm"]) == {None}
    for name in ("reply", "reward", "advantage", "sampled_ids", "logprobs"):
        assert table[name] == [getattr(turn, name) for turn in turns]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "holds none"), ({"split": "test"}, "'train' or 'eval'"), ({"steps": 7}, "or a range")],
)
def test_a_mistake_is_named(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        agentrl.read_turns(tmp_path, **options)
