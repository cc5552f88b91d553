"""Secrets stay out of what a run leaves, foreign code is not run, and dead ends say what to do."""

import json
import shutil
import sys

import pytest
import torch
from support import PLUGINS, command

import agentrl
from agentrl import InputError, RunError
from agentrl.cli import run_command
from agentrl.engines.batcher import Batcher
from agentrl.trainer import trainer

SECRET = "s3cr3t-"


@pytest.fixture
def fails(recipe, tmp_path, monkeypatch, capsys):
    """Runs the command, and gives its exit status and its error."""

    def run(*overrides):
        (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        monkeypatch.setattr(sys, "argv", ["agentrl", "train", str(file), *overrides])
        monkeypatch.setattr("signal.signal", lambda *given: None)
        with pytest.raises(SystemExit) as ending:
            run_command()
        said = capsys.readouterr().err
        assert said.startswith("Error: ") and "Traceback" not in said
        return ending.value.code, said

    return run


def test_no_secret_reaches_the_run_folder_or_the_log(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SEARCH_API_KEY", f"{SECRET}variable")
    options = {
        "api_key": f"{SECRET}key",
        "github_token": f"{SECRET}long-enough",
        "headers": {"Authorization": f"Bearer {SECRET}header"},
        "url": f"https://me:{SECRET}word@example.org/?token={SECRET}query",
        "command": ["serve", "--key", "${oc.env:SEARCH_API_KEY}", "--api-key", f"{SECRET}flag"],
        "credentials": {"key": f"{SECRET}nested"},
        "think_token": "<think>",
    }
    agentrl.train(recipe, env={"id": f"{PLUGINS}:Indiscreet", "options": options})
    episodes = agentrl.read_episodes(tmp_path / "run")
    files = (file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())
    said = "".join(capsys.readouterr())
    assert "refused: ['<secret>'" in said and any(episode.failed for episode in episodes)
    assert SECRET not in said + repr(episodes) and SECRET.encode() not in b"".join(files)
    assert episodes[0].env_options["think_token"] == "<think>"
    with pytest.raises(
        InputError, match=r"Give them again: env\.options\.api_key=.* env\.options\.command="
    ):
        agentrl.train(tmp_path / "run/recipe.yaml", run={"steps": 3})


def test_a_dry_run_shows_no_secret(recipe, tmp_path):
    recipe["engine"] = {"kind": "vllm", "python": "python", "flags": {"hf-token": f"{SECRET}hub"}}
    (file := tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    said = command("train", file, "--dry-run")
    assert "HF_TOKEN=<secret>" in said and SECRET not in said


def test_an_error_about_a_secret_does_not_quote_it(fails):
    _, said = fails(f"env.options.api_key={SECRET}wrong", "run.steps=${env.options.api_key}")
    assert "run.steps" in said and SECRET not in said


def test_a_models_own_code_is_never_run(recipe, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((model / "config.json").read_text())
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (model / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(InputError, match=r"model\.path"):
        agentrl.train(recipe, model={"path": model})
    assert not (tmp_path / "ran").exists()


def test_model_text_is_never_a_template():
    hostile = "{{ 6 * 7 }} {% raise %} ${oc.env:HOME} {0.__class__}"
    assert agentrl.Prompt("<{{ observation }}>").render(observation=hostile) == f"<{hostile}>"
    with pytest.raises(InputError, match="unsafe"):
        agentrl.Prompt("{{ task.__class__.__mro__ }}").render(task={})


@pytest.mark.parametrize(
    ("overrides", "status", "advice"),
    [
        (["model.path=./absent"], 2, "there is no folder ./absent"),
        (["model.path=a/b", "model.hub=modelscope"], 2, "pip install modelscope"),
        (["cluster.device=npu"], 2, "Install with `make ascend`"),
        (
            ["engine={kind: vllm, urls: ['http://127.0.0.1:9'], start_timeout: 0.2}"],
            1,
            "did not answer within engine.start_timeout",
        ),
    ],
)
def test_what_is_missing_is_named(fails, monkeypatch, overrides, status, advice):
    monkeypatch.setitem(sys.modules, "modelscope", None)
    code, said = fails(*overrides)
    assert code == status and advice in said and said.count("\n") == 1


@pytest.mark.parametrize(("owner", "name"), [(trainer, "score"), (Batcher, "step")])
def test_a_device_out_of_memory_says_what_to_lower(recipe, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *given: torch.empty(2**58))  # a real refusal
    with pytest.raises(RunError, match=r"out of memory(.|\n)*Lower trainer\.micro_batch_tokens"):
        agentrl.train(recipe, eval={"tasks": 0})
