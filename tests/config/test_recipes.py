import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import PLUGINS

import agentrl
from agentrl import InputError
from agentrl.config.loading import load_recipe, parse_overrides

DOCS = Path(__file__).parents[2] / "docs"
MINIMAL = "model: {path: some/model}\nenv: {id: wordle}\n"


def test_extending_interpolation_and_overrides(tmp_path, monkeypatch):
    (tmp_path / "base.yaml").write_text(
        "extends: wordle/quickstart\ntrainer: {lr: 1e-6}\nrun:\n  dir: runs/${env.id}-${run.seed}\n"
    )
    (child := tmp_path / "child.yaml").write_text(
        "extends: base.yaml\nenv:\n  options: {guesses: 4}\nmodel:\n  path: ${oc.env:MODEL}\n"
    )
    monkeypatch.setenv("MODEL", "my/model")
    overrides = parse_overrides(["run.seed=3", "rollout.stop=[a,b]", "env.options.words=[apple]"])
    recipe = load_recipe(child, overrides | {"trainer": {"passes": 2}})
    assert (recipe.trainer.lr, recipe.trainer.passes) == (1e-6, 2)
    assert (recipe.model.path, recipe.run.dir) == ("my/model", "runs/wordle-3")
    assert recipe.rollout.stop == ["a", "b"]
    assert recipe.env.options.items() >= {"guesses": 4, "check_dictionary": True}.items()
    assert recipe.env.options["words"] == ["apple"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(encoding, tmp_path):
    text = MINIMAL + "agent: {options: {system_prompt: 你好}}\n"
    (file := tmp_path / "r.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load_recipe(file).agent.options == {"system_prompt": "你好"}


def test_null_clears_inherited_options():
    overrides = parse_overrides(["env.options=null", "env.options.guesses=2", "agent.options=null"])
    recipe = load_recipe("wordle/quickstart", overrides)
    assert (recipe.env.options, recipe.agent.options) == ({"guesses": 2}, {})


def test_files_are_found_beside_the_recipe(tmp_path):
    for name in ("my_env.py", "tasks.jsonl"):
        (tmp_path / name).touch()
    (file := tmp_path / "r.yaml").write_text(
        "model: {path: a/b}\nenv: {id: my_env.py:Env}\n"
        "tasks: {train: tasks.jsonl, eval: [tasks.jsonl, a/b, '${model.path}']}"
    )
    recipe = load_recipe(file)
    assert recipe.env.id == f"{tmp_path}/my_env.py:Env"
    assert recipe.tasks.train == f"{tmp_path}/tasks.jsonl"
    assert recipe.tasks.eval == [recipe.tasks.train, "a/b", "a/b"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "rollout.grup_size=4",
            "rollout.grup_size: unknown key. Did you mean 'rollout.group_size'",
        ),
        ("trainner.lr=1", "Did you mean 'trainer'"),
        ("run.lr=1", "Did you mean 'trainer.lr'"),
        ("env.guesses=3", "Did you mean 'env.options.guesses'"),
        ("env.options.gueses=3", "Did you mean 'guesses'"),
        ("env.options.guesses=0", "env.options.guesses: Input should be greater than 0"),
        ("env.options.words=[cat]", "'cat' is not one word of five letters"),
        ("env.id=wordel", "Did you mean 'wordle'"),
        ("env.id=missing.py:Env", "cannot import missing.py"),
        (f"env.id={PLUGINS}:Vowel", "Did you mean 'Vowels'"),
        ("env=null", "env.id: required"),
        ("agent.id=chatt", "Did you mean 'chat'"),
        ("agent.options.keep_reasonin=false", "Did you mean 'keep_reasoning'"),
        ("agent.options.system_prompt='{{ tsk }}'", "Did you mean 'task'"),
        ("agent.options.system_prompt=prompts/system.j2", "Cannot read prompts/system.j2"),
        ("advantage.gamma=0.9", "advantage.gamma: grpo has no such option"),
        ("trainer=3", "trainer: a section"),
        ("trainer.lr=fast", "trainer.lr: Input should be a valid number"),
        ("trainer.lr=.nan", "trainer.lr: Input should be"),
        ("trainer.parallel.context=0", "trainer.parallel.context: Input should be greater"),
        ("run.steps=true", "run.steps: this key is not a switch"),
        ("run.steps=${run.nope}", "run.nope"),
        ("run={steps: 1, epochs: 1}", "steps or epochs, not both"),
        ("run.epochs=2", "run.epochs needs a file in tasks.train"),
        ("rollout.group_size=1", "a group of 1 has no advantage"),
        ("tasks.train=missing.jsonl", "Cannot read missing.jsonl"),
        ("model.path=./nowhere", "there is no folder ./nowhere"),
        ("run.steps", "Write key=value"),
    ],
)
def test_a_bad_setting_is_named(override, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("r.yaml").write_text(MINIMAL.replace("some/model", "./absent"))
    with pytest.raises(InputError, match=re.escape(message)):
        agentrl.train("r.yaml", **parse_overrides([override]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a recipe holds sections"),
        ("- a\n", "a recipe holds sections"),
        (MINIMAL + "run: {steps: [1}\n", r"r\.yaml, line 3"),
        (MINIMAL + "model: {path: again}\n", r"r\.yaml, line 3: .*duplicate key"),
        ("env: {id: wordle}\n", r"model\.path: required"),
        ("extends: r.yaml\n", "extends itself"),
        ("extends: wordle/quickstrat\n", "Did you mean 'wordle/quickstart'"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (file := tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(file)


def test_the_docs_examples_run(tmp_path):
    assert doctest.testfile(str(DOCS / "estimators.md"), module_relative=False) == (0, 2)
    example = re.search(r"```yaml\n(.*?)```", (DOCS / "recipes.md").read_text(), re.S)[1]
    (file := tmp_path / "example.yaml").write_text(example)
    assert load_recipe(file).run.dir == "runs/per_step-0"


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--help"], 0, "train"),
        (["train", "wordle/quickstart", "env.options.gueses=1"], 2, "Did you mean 'guesses'"),
    ],
)
def test_help_and_refusals_load_no_torch_and_show_no_traceback(arguments, status, said, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "agentrl", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == status
    assert said in result.stdout + result.stderr and "Traceback" not in result.stderr
    assert not re.search(r"\| +(torch|transformers|ray|vllm)$", result.stderr, re.M)
    assert not list(tmp_path.iterdir())


def test_the_checkouts_agents_folder_hides_no_package_of_that_name(tmp_path):
    (tmp_path / "agents.py").write_text("raise SystemExit('the installed one')")
    result = subprocess.run(
        [sys.executable, "-m", "agentrl", "check-env", "agents:solve"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"},
        capture_output=True,
        text=True,
    )
    assert "the installed one" in result.stderr


def test_a_recipes_own_file_comes_first_and_no_key_is_lost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp").mkdir()
    for folder in (tmp_path, tmp_path / "exp"):
        (folder / "train.jsonl").touch()
        (folder / "r.yaml").write_text("model: {path: m}\ntasks: {train: train.jsonl}")
    assert load_recipe("exp/r.yaml").tasks.train == str(tmp_path / "exp/train.jsonl")
    assert load_recipe("r.yaml").tasks.train == "train.jsonl"
    (tmp_path / "r.yaml").write_text("env: {options: {pay: {1: 10, 1: -10}}}")
    with pytest.raises(InputError, match="line 1: found duplicate key 1"):
        load_recipe("r.yaml")
