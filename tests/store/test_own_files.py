"""A run deletes and replaces only what it wrote, and never an input."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from saved_runs import written_episode
from support import assert_same_as_unbroken, command, exported_weights, read_metrics, write_lines

import agentrl
from agentrl import InputError
from agentrl.store import episode_files
from agentrl.store.episode_files import write_episodes
from agentrl.trainer.state_files import StateReader


@pytest.fixture
def run(recipe, tmp_path):
    """Finished, with a checkpoint of each of its two steps."""
    recipe["run"]["save_every"] = 1
    agentrl.train(recipe)
    return tmp_path / "run"


def extend(recipe, steps=3):
    recipe["run"]["steps"] = steps
    return agentrl.train(recipe)


def test_a_starting_model_inside_the_run_is_not_overwritten(recipe, tiny_model, tmp_path):
    with pytest.raises(agentrl.RunError):
        agentrl.train(recipe, rollout={"max_context": 4})
    start = shutil.copytree(tiny_model, tmp_path / "run/model")
    (link := tmp_path / "link").symlink_to(start)
    for path in (start, link):
        with pytest.raises(InputError, match=r"model\.path: .* is, or lies in, something that"):
            agentrl.train(recipe, model={"path": path})
    with pytest.raises(InputError, match="holds model"):
        agentrl.train(recipe)
    with pytest.raises(InputError, match=r"tasks\.train: .* lies in"):
        agentrl.train(recipe, tasks={"train": write_lines(start / "t.jsonl", [{"n": 1}])})
    assert (start / "model.safetensors").read_bytes() == (
        tiny_model / "model.safetensors"
    ).read_bytes()


def test_a_run_without_its_checkpoints_does_not_start_over(recipe, run):
    shutil.rmtree(run / "checkpoints")
    metrics = (run / "metrics.jsonl").rename(run / "aside")
    with pytest.raises(InputError, match="finished run without its checkpoints"):
        agentrl.train(recipe, trainer={"lr": 0.01})
    shutil.rmtree(run / "model")
    (run / "summary.json").unlink()
    metrics.rename(run / "metrics.jsonl")
    with pytest.raises(InputError, match="2 steps without their checkpoints"):
        agentrl.train(recipe)


def test_what_others_have_put_in_the_folder_stays(recipe, run, tmp_path):
    names = [
        "model/README.md",
        "model/onnx/model.onnx",
        "checkpoints/000001/notes.txt",
        "checkpoints/2026/notes.txt",
        ".download.partial",
        "episodes/1_000-best.parquet",
    ]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    best = shutil.copy(run / "episodes/000001-train.parquet", run / "episodes/2026-best.parquet")
    extend(recipe)
    assert [(run / name).read_text() for name in names] == names and Path(best).exists()
    assert [ep.step for ep in agentrl.read_episodes(run)].count(1) == 8
    assert not exported_weights(run)["lm_head.weight"].isnan().any()

    (run / "model/generation_config.json").write_text('{"temperature": 0.3}')
    with pytest.raises(
        InputError, match=r"generation_config\.json has changed since the run wrote"
    ):
        extend(recipe, 4)
    assert len(read_metrics(run)) == 3


def test_a_kill_between_two_renames_loses_no_file(recipe, run):
    (run / "model/README.md").write_text("Mine.")
    (run / "model").rename(run / ".model.old.partial")
    extend(recipe)
    assert (run / "model/README.md").read_text() == "Mine."


def test_links_are_removed_and_their_targets_kept(recipe, run, tmp_path):
    for name in ("checkpoints/000001", "model"):
        (run / name).symlink_to((run / name).rename(tmp_path / Path(name).name))
    before = (tmp_path / "model/model.safetensors").read_bytes()
    extend(recipe)
    extend(recipe, 4)
    assert not os.path.lexists(run / "checkpoints/000001") and not (run / "model").is_symlink()
    assert (tmp_path / "000001/checkpoint.json").exists()
    assert (tmp_path / "model/model.safetensors").read_bytes() == before


def test_a_checkpoint_damaged_at_the_same_size_is_passed_over(recipe, run, tmp_path, capsys):
    with (shard := run / "checkpoints/000002/__0_0.distcp").open("r+b") as file:
        file.seek(shard.stat().st_size // 2)
        file.write(bytes(4096))
    extend(recipe)
    assert "000002 is damaged" in capsys.readouterr().out
    assert_same_as_unbroken(recipe, tmp_path)


def test_the_figures_outlast_the_episodes(recipe, run):
    summary = json.loads((run / "summary.json").read_text())
    shutil.rmtree(run / "episodes")
    assert agentrl.train(recipe) == summary == json.loads((run / "summary.json").read_text())
    assert extend(recipe)["before"] == summary["before"] is not None


def test_a_cut_line_of_metrics_is_dropped(recipe, run, capsys):
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-40])
    extend(recipe)
    assert "is cut, and is dropped" in capsys.readouterr().out
    extend(recipe, 4)
    assert [line["step"] for line in read_metrics(run)] == [1, 3, 4]


def test_an_empty_recipe_is_named(recipe, run):
    (run / "recipe.yaml").write_text("")
    for call in (lambda: extend(recipe), lambda: command("export", run)):
        with pytest.raises(InputError, match=r"recipe\.yaml is not a recipe"):
            call()


def test_written_tasks_replace_only_written_tasks(tmp_path):
    def write(source, target):
        command("tasks", "math/quickstart", f"tasks.train={source}", "--parquet", target)

    tasks, ours = write_lines(tmp_path / "t.jsonl", [{"prompt": "1"}]), tmp_path / "t.parquet"
    write(tasks, ours)
    write(tasks, ours)
    for source in (tasks, ours):
        with pytest.raises(InputError, match="one of the recipe's task files"):
            write(source, source)
    with pytest.raises(InputError, match="exists already"):
        write(ours, tasks)
    assert Path(tasks).read_text() == '{"prompt": "1"}\n'


def test_a_checkpoints_index_runs_no_code(run, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    checkpoint = run / "checkpoints/000002"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Touch()))
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(manifest | {"files": {}, "hashes": {}}))
    with pytest.raises(InputError, match="not a checkpoint's index"):
        command("export", run)
    assert not (tmp_path / "ran").exists()


def test_readers_pass_over_what_a_live_run_prunes(run, monkeypatch):
    (later := run / "checkpoints/000002").rename(run / "aside")
    load, listed = StateReader.load, episode_files.episode_files(run / "episodes")

    def load_after_a_save(reader, state, alone):
        if not later.exists():
            (run / "aside").rename(later)
            shutil.rmtree(reader.path)
        load(reader, state, alone)

    monkeypatch.setattr(StateReader, "load", load_after_a_save)
    assert command("export", run).strip().endswith("model-000002")
    monkeypatch.setattr(episode_files, "episode_files", lambda folder: listed)
    (run / "episodes/000001-train.parquet").unlink()
    assert {ep.step for ep in agentrl.read_episodes(run)} == {0, 2}


def test_a_large_step_is_written_and_read_in_batches_and_a_row_once(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_files, "BATCH_BYTES", 2**20)
    task, file = {"text": os.urandom(100_000).hex()}, tmp_path / "000001-train.parquet"
    episodes = [
        written_episode([1], task=task, observation="x" * 2**16, index=n) for n in range(32)
    ]
    write_episodes(file, episodes)
    again, layout = agentrl.read_episodes(file), pq.read_metadata(file)
    assert [(ep.task, ep.turns[0].observation) for ep in again] == [(task, "x" * 2**16)] * 32
    assert len({id(episode.task) for episode in again}) == 1
    assert 1 < layout.num_row_groups < 5 and file.stat().st_size < 150_000 * layout.num_row_groups
