"""Checkpoints that are written while training goes on, and what they are good for afterwards."""

import errno
import json
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch
from plugins import Vowels
from safetensors.torch import load_file, save_file
from support import assert_same_as_unbroken, command, exported_weights, same_weights

import agentrl
from agentrl import InputError, Session
from agentrl.digests import file_digests
from agentrl.metrics.curves import curves_of
from agentrl.preflight.dry_run import dry_run
from agentrl.store import atomic
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import SavedRun
from agentrl.trainer import host_memory, state_writing
from agentrl.trainer.state_files import load_state


def one_step(session):
    session.credit(groups := session.rollout())
    session.update(groups)


@pytest.fixture
def slow_disk(monkeypatch):
    """A write in the background waits until it is released."""
    turns, add = threading.Semaphore(0), state_writing._RankFile.add

    def held_up(file, shard, tensor):
        if threading.current_thread().name.startswith("agentrl-checkpoint") and not file._size:
            assert turns.acquire(timeout=120)
        add(file, shard, tensor)

    monkeypatch.setattr(state_writing._RankFile, "add", held_up)
    return turns


def test_training_goes_on_and_a_checkpoint_counts_once_it_is_whole(recipe, slow_disk, tmp_path):
    recipe["run"] |= {"steps": 6, "save_every": 2, "keep_checkpoints": 1}
    checkpoints = RunFolder(run := tmp_path / "run").checkpoints
    with Session(recipe) as session:
        for _ in range(3):
            one_step(session)
            session.state["seen"] = session.step
        assert checkpoints.steps() == []
        shutil.copytree(run, tmp_path / "killed-early")
        slow_disk.release()
        one_step(session)  # which waits for the write before its own
        session.state["seen"] = 4
        one_step(session)
        assert checkpoints.steps() == [2] and checkpoints.whole(2).state == {"seen": 2}
        shutil.copytree(run, tmp_path / "killed")
        threading.Timer(0.1, slow_disk.release).start()
        session.save()
        assert checkpoints.steps() == [5]

    with Session(recipe, run={"dir": tmp_path / "killed-early"}) as session:
        assert session.step == 0
    slow_disk.release(3)
    shutil.rmtree(run)
    (tmp_path / "killed").rename(run)
    agentrl.train(recipe)
    assert_same_as_unbroken(recipe, tmp_path)


def test_no_checkpoint_lacks_what_a_loop_adds_to_its_state_after_the_update(recipe, tmp_path):
    recipe["run"] |= {"steps": 2, "save_every": 1}
    checkpoints = RunFolder(tmp_path / "run").checkpoints
    with Session(recipe, eval={"tasks": 0}) as session:
        session.state["seen"] = 0
        one_step(session)
        time.sleep(2)  # in which the write can end, and the run be killed
        assert checkpoints.latest() is None
        session.state["seen"] = 1
    assert checkpoints.latest().state == {"seen": 1}


def test_a_write_that_fails_stops_the_run_with_its_cause(recipe, tmp_path, monkeypatch):
    recipe["run"] |= {"steps": 9, "save_every": 2, "keep_checkpoints": 1}
    begin, run = state_writing._RankFile.__init__, tmp_path / "run"

    def filling_up(file, path):
        begin(file, path if "000002" in path.parent.name else Path("/dev/full"))

    monkeypatch.setattr(state_writing._RankFile, "__init__", filling_up)
    with pytest.raises(OSError, match="No space left") as raised:
        agentrl.train(recipe)
    assert raised.value.errno == errno.ENOSPC and max(SavedRun.at(run).metrics()) <= 6
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["000002"]


def test_what_the_host_has_no_room_for_is_written_at_once(tmp_path, monkeypatch):
    for name, text in {"memory.max": "9000\n", "memory.stat": "anon 700\nfile 5000\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    whole, writer = torch.arange(3000.0), state_writing.StateWriter(alone=True)
    state, copied = dict(zip("abc", whole.split(1000), strict=True)), []
    add = state_writing._RankFile.add

    def noting(file, shard, tensor):
        if threading.current_thread() is not threading.main_thread():
            copied.append(shard.name)
        add(file, shard, tensor)

    monkeypatch.setattr(state_writing._RankFile, "add", noting)
    hashes = writer.start(state, tmp_path / "tight")
    whole.zero_()
    assert hashes.result() == file_digests(tmp_path.glob("tight/*.distcp")) and copied == ["a"]
    load_state(state, tmp_path / "tight", alone=True)
    assert torch.equal(whole, torch.arange(3000.0))


def test_the_best_checkpoint_is_kept_and_any_kept_one_is_a_model(recipe, tmp_path, caplog):
    class Generous(Vowels):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + 100 * (step == best), *rest

    recipe["env"]["id"], recipe["eval"]["every"], best, step = Generous, 1, 2, 0
    recipe["run"] |= {"steps": 4, "keep_checkpoints": 1, "keep_best": "reward"}
    with Session(recipe) as session:
        while not session.finished:
            one_step(session)
            step = session.step
            session.evaluate()
            step = 0
        assert session.finish()["best_step"] == best
    rewards = curves_of(SavedRun.at(run := tmp_path / "run"))["eval/reward"]
    assert RunFolder(run).checkpoints.steps() == [best, 4]

    agentrl.train(recipe, run={"dir": tmp_path / "short", "steps": best}, eval={"every": None})
    command("export", run, "--step", "best", "--to", tmp_path / "best/model")
    assert same_weights(tmp_path / "short", tmp_path / "best")
    assert command("export", run, "--step", best).strip().endswith(f"model-{best:06d}")
    for wrong, said in {0: f"those of steps {best}, 4", "-1": "neither a step's number"}.items():
        with pytest.raises(InputError, match=said):
            command("export", run, "--step", wrong)

    del recipe["run"]["keep_best"]
    agentrl.train(recipe, run={"steps": 5})
    assert RunFolder(run).checkpoints.steps() == [best, 5]

    recipe["model"]["path"] = checkpoint = run / f"checkpoints/{best:06d}"
    dry_run(recipe, {})
    assert not (run / "checkpoint-models").exists()
    step = best
    assert agentrl.evaluate(recipe)["reward"] == rewards[best]
    found = json.loads(command("compare", f"{run}@best", run / "evals/1", "--json"))
    assert found["metrics"]["reward"]["same"] == 4
    agentrl.train(recipe, run={"dir": tmp_path / "next", "steps": 1})
    shutil.rmtree(checkpoint)
    assert agentrl.train(recipe, run={"dir": tmp_path / "next", "steps": 2})["steps"] == 2
    assert caplog.text.count("Exporting") == 1


def test_an_export_in_the_models_own_dtype(recipe, tiny_model, tmp_path, monkeypatch):
    recipe["model"]["path"] = base = shutil.copytree(tiny_model, tmp_path / "base")
    halved = {name: w.half() for name, w in load_file(base / "model.safetensors").items()}
    save_file(halved, base / "model.safetensors")
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0})
    again = {"run": {"steps": 1, "export_dtype": "own"}, "eval": {"tasks": 0}}

    def write_and_die(path, text, write=atomic.write_text):
        write(path, text)
        if path.name == "recipe.yaml":
            raise ZeroDivisionError

    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(atomic, "write_text", write_and_die)
        agentrl.train(recipe, **again)
    agentrl.train(recipe, **again)
    command("export", tmp_path / "run", "--own-dtype", "--to", tmp_path / "again/model")
    for run in (tmp_path / "run", tmp_path / "again"):
        assert {weight.dtype for weight in exported_weights(run).values()} == {torch.float16}
        assert json.loads((run / "model/config.json").read_text())["torch_dtype"] == "float16"
    assert same_weights(tmp_path / "run", tmp_path / "again")
