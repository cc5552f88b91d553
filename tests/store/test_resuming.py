import errno
import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import yaml
from support import (
    PLUGINS,
    assert_same_as_unbroken,
    command,
    read_metrics,
    same_weights,
    write_lines,
)

import agentrl
from agentrl import InputError
from agentrl.store import atomic
from agentrl.store.folder import RunFolder


@pytest.fixture
def long_recipe(recipe, tmp_path):
    """Two epochs of three steps, with a schedule, a reference model and Adam's state to restore."""
    recipe["tasks"] = {"train": write_lines(tmp_path / "t.jsonl", [{"n": n} for n in range(6)])}
    recipe["tasks"]["eval"] = write_lines(tmp_path / "e.jsonl", [{"n": -n} for n in range(1, 5)])
    recipe["env"]["id"] = f"{PLUGINS}:Signalled"
    recipe["eval"]["every"] = 2
    recipe["loss"] = {"kl": 0.1}
    recipe["trainer"] |= {"warmup": 0.3, "final_lr_ratio": 0.1}
    recipe["run"] |= {"steps": None, "epochs": 2, "save_every": 2}
    return recipe


def train_until_signal(recipe, tmp_path, name, at_task):
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    train = [sys.executable, "-m", "agentrl", "train", file]
    environment = os.environ | {"SIGNAL": name, "AT_TASK": str(at_task)}
    return subprocess.run(train, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_a_run_killed_again_and_again_ends_as_the_unbroken_one(long_recipe, tmp_path):
    said = []
    for at_task in (3, 5, 3, 5, 3):  # during steps 2 to 6
        result = train_until_signal(long_recipe, tmp_path, "SIGKILL", at_task)
        assert result.returncode == -9, result.stderr
        said.append(result.stdout)
    assert "before its first checkpoint" in said[1] and "after step 2" in said[2]
    agentrl.train(long_recipe)
    assert_same_as_unbroken(long_recipe, tmp_path)
    assert sorted(os.listdir(tmp_path / "run/checkpoints")) == ["000004", "000006"]  # noqa: PTH208


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.slow
def test_a_polite_signal_saves_the_last_whole_step(name, long_recipe, tmp_path):
    result = train_until_signal(long_recipe, tmp_path, name, at_task=7)
    assert result.returncode == 1 and "Interrupted" in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "run/checkpoints/000003").is_dir()
    agentrl.train(long_recipe)
    assert_same_as_unbroken(long_recipe, tmp_path)


@pytest.mark.parametrize(
    "target",
    [
        "000000-eval",
        "000003-train",
        "000004.partial",
        ".model",
        "000002-eval",
        "000006-eval",
        "summary",
    ],
)
def test_a_full_disk_at_any_write_loses_nothing(target, long_recipe, tmp_path, monkeypatch):
    long_recipe["run"]["keep_checkpoints"] = 1
    flush = atomic._flush

    def fail_on_target(path):
        if target in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(atomic, "_flush", fail_on_target)
        agentrl.train(long_recipe)
    agentrl.train(long_recipe)
    assert_same_as_unbroken(long_recipe, tmp_path)
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_a_cut_checkpoint_is_passed_over_aloud_and_none_whole_is_refused(
    long_recipe, tmp_path, capsys
):
    def cut(step):
        (shard,) = (tmp_path / f"run/checkpoints/00000{step}").glob("*.distcp")
        shard.write_bytes(shard.read_bytes()[:1000])

    agentrl.train(long_recipe)
    cut(6)
    agentrl.train(long_recipe)
    printed = capsys.readouterr().out
    assert "000006 is damaged" in printed and "after step 4" in printed
    assert_same_as_unbroken(long_recipe, tmp_path)
    cut(4)
    cut(6)
    with pytest.raises(InputError, match=r"No checkpoint .* is whole"):
        agentrl.train(long_recipe)
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="finished run without its checkpoints"):
        agentrl.train(long_recipe)


def test_old_episodes_are_pruned_but_not_the_first_step_or_the_evaluations(long_recipe, tmp_path):
    assert agentrl.train(long_recipe, run={"keep_episodes": 2})["before"] is not None
    kept = {(ep.split, ep.step) for ep in agentrl.read_episodes(tmp_path / "run")}
    assert kept == {("train", n) for n in (1, 5, 6)} | {("eval", n) for n in (0, 2, 4, 6)}
    assert len(read_metrics(tmp_path / "run")) == 6
    assert json.loads(command("advantages", tmp_path / "run", "--json"))["steps"] == 3
    with pytest.raises(InputError, match="keep_episodes pruned"):
        command("advantages", tmp_path / "run", "--steps", 3)


def test_a_finished_run_is_left_alone_and_can_be_made_longer(recipe, tmp_path):
    recipe["agent"] = {"options": {"system_prompt": r"It costs \${price}."}}
    summary, metrics = agentrl.train(recipe), read_metrics(tmp_path / "run")
    assert agentrl.train(recipe) == agentrl.train(tmp_path / "run/recipe.yaml") == summary
    assert read_metrics(tmp_path / "run") == metrics
    with pytest.raises(InputError, match="at step 2, past"):
        agentrl.train(recipe, run={"steps": 1})
    assert agentrl.train(recipe, run={"steps": 3})["before"] == summary["before"]
    agentrl.train(recipe, run={"steps": 3, "dir": tmp_path / "direct"})
    assert same_weights(tmp_path / "run", tmp_path / "direct")


def test_more_epochs_after_a_short_last_step_lose_no_task(long_recipe, tmp_path):
    for epochs in (1, 2):
        agentrl.train(long_recipe, rollout={"tasks_per_step": 4}, run={"epochs": epochs})
    episodes = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.split == "train"]
    assert sorted(ep.task["n"] for ep in episodes if ep.index == 0) == sorted([*range(6)] * 2)


def test_a_folder_is_refused_to_any_other_run(recipe, tmp_path):
    agentrl.train(recipe)
    with pytest.raises(InputError, match=r"trainer\.lr: 0\.001 there, 0\.5 here\n  run\.seed"):
        agentrl.train(recipe, trainer={"lr": 0.5}, run={"seed": 1})
    with pytest.raises(InputError, match="a run of `agentrl train`"):
        agentrl.sft(recipe)
    with RunFolder(tmp_path / "run").locked(), pytest.raises(InputError, match="Another run"):
        agentrl.train(recipe)
    (tmp_path / "mine/model").mkdir(parents=True)
    with pytest.raises(InputError, match="would overwrite model"):
        agentrl.train(recipe, run={"dir": tmp_path / "mine"})


def test_a_run_that_never_trained_may_start_over_with_a_corrected_recipe(recipe):
    with pytest.raises(agentrl.RunError, match="prompt_too_long"):
        agentrl.train(recipe, rollout={"max_context": 4})
    assert agentrl.train(recipe)["steps"] == 2


def test_newer_formats_are_refused_by_name(recipe, tmp_path):
    agentrl.train(recipe)
    for name in ("run.json", "checkpoints/000002/checkpoint.json"):
        file = tmp_path / "run" / name
        text = file.read_text()
        file.write_text(json.dumps(json.loads(text) | {"format": 99}))
        with pytest.raises(InputError, match="format 99"):
            agentrl.train(recipe)
        with pytest.raises(InputError, match="format 99"):
            command("export", tmp_path / "run")
        file.write_text(text)
    file = tmp_path / "run/episodes/000001-train.parquet"
    pq.write_table(pq.read_table(file).replace_schema_metadata({"agentrl.episodes": "99"}), file)
    with pytest.raises(InputError, match="format 99"):
        agentrl.read_episodes(tmp_path / "run")
