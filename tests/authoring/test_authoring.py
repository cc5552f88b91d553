"""`new-env`, `envs` and `play`. The trial in a new venv is among the integration tests."""

import re
import tomllib

import pytest
from support import PLUGINS, command, install

from agentrl import InputError, RunError


def test_a_new_package_is_listed_and_passes_the_checks(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    assert "pip install -e ./new-game" in command("new-env", "new-game")
    project = tomllib.loads((tmp_path / "new-game/pyproject.toml").read_text())["project"]
    assert project["dependencies"] == []  # `agentrl` on PyPI is another project
    install(tmp_path / "new-game/src", project["entry-points"]["agentrl.envs"])
    monkeypatch.syspath_prepend(tmp_path / "new-game/src")
    assert "new-game: Guess a number, with hints.\n  highest: 8\n" in command("envs")
    report = command("check-env", "new-game/recipe.yaml", "--tokenizer", tiny_model)
    assert [line.split()[0] for line in report.splitlines()[:-1]] == ["ok"] * 13


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mine", "exists already"),
        ("My Game", "cannot name a package"),
        ("../up", "cannot name a package"),
        ("2048", "cannot name a package"),
        ("wordle", "is installed"),
        ("random", "Python already uses the name random"),
        ("class", "Python already uses the name class"),
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("my notes")
    with pytest.raises(InputError, match=message):
        command("new-env", name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["my notes"]


def test_plugins_that_fail_to_import_are_reported_and_break_no_other(tmp_path, monkeypatch):
    (tmp_path / "lacks_a_library.py").write_text("import no_such_library")
    (tmp_path / "quits_at_once.py").write_text("raise SystemExit('no licence')")
    broken = {"a": "lacks_a_library:A", "b": "quits_at_once:B", "c": "json:C", "d": "math:pi"}
    install(tmp_path, broken)
    monkeypatch.syspath_prepend(tmp_path)
    listed = command("envs")
    assert "a: cannot import lacks_a_library. ModuleNotFoundError" in listed
    assert "b: cannot import quits_at_once. SystemExit: no licence" in listed
    assert "c: json has no 'C'" in listed and "d: its entry point is not an environment" in listed
    assert re.search(r"^wordle: Find.*\n  words: null\n  guesses: 6$", listed, re.M)


def test_play_shows_the_feedback_and_each_reward():
    options = ["env.options.words=[crane]", "env.options.reward=stepwise"]
    typed = "<guess>[eerie]</guess>\r\n<think>hm</think><guess>[crane]</guess>\nnever read\n"
    shown = command("play", "wordle", *options, typed=typed)
    assert "| X X Y X G" in shown and "never read" not in shown
    assert re.findall(r"reward \| (\S+)", shown) == ["0.5", "1.2"]
    assert "partial 0.3" in shown and "Total reward 1.7 (terminated, success)" in shown


def test_play_takes_tool_calls_over_several_lines_and_stops_with_the_input():
    typed = 'Action: add\\\nAction Input: {"a": 2, "b": 3}\n'
    shown = command("play", f"{PLUGINS}:Adder", typed=typed)
    assert '"name": "add"' in shown and "| Observation: 5" in shown
    assert "Total reward 0 (stopped)" in shown


def test_play_obeys_the_seed_and_the_turn_limit_and_names_a_failure():
    first, again, other = (
        command(
            "play", f"{PLUGINS}:Vowels", f"run.seed={seed}", "rollout.max_turns=1", typed="a\nb"
        )
        for seed in (1, 1, 2)
    )
    assert first == again != other and "Total reward 1.01 (max_turns, success)" in first
    with pytest.raises(RunError, match="reset raised ConnectionError: the simulator is down"):
        command("play", f"{PLUGINS}:Broken")


def test_play_shows_a_rewritten_history_and_the_judges_reward(endpoint):
    endpoint.answer = lambda body: "Score: 0.5"
    judged = [f"agent.id={PLUGINS}:Forgetful", f"judge.url={endpoint.url}", "judge.model=j"]
    shown = command("play", "wordle", "env.options.guesses=3", *judged, typed="a\nb\nc\n")
    assert "rewritten the history" in shown and "(gone)" in shown
    assert "judge 0.5" in shown and "Total reward 0.5 (terminated" in shown
