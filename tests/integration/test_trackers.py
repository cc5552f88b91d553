"""W&B and SwanLab: their real clients, offline, read back from the files that they would sync."""

import json
import os
import shutil
import struct
import subprocess
import sys

import pytest
import yaml
from support import PLUGINS, read_metrics

import agentrl
from agentrl.metrics import trackers

OFFLINE = {"run.wandb": "offline", "run.swanlab": "offline", "run.project": "credit"}
SECRET = "sk-not-for-the-logs"


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("WANDB_", "SWANLAB_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("SWANLAB_API_HOST", "http://127.0.0.1:1")
    monkeypatch.chdir(tmp_path)


def records(path, record_type):
    """Both clients write LevelDB's log format: blocks of 32 KiB, and pieces with 7-byte heads."""
    data, at, whole = path.read_bytes(), 7, b""
    while at < len(data):
        if (room := -at % 32768) < 7:
            at += room
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record_type.FromString(whole)
            whole = b""


def from_wandb(run):
    from wandb.proto.wandb_internal_pb2 import Record

    starts, points = [], {}
    for file in run.glob("wandb/offline-run-*/*.wandb"):
        for record in records(file, Record):
            if record.HasField("run"):
                starts.append((record.run.project, record.run.run_id))
            items = record.history.item
            row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}
            points |= {(name, row["step"]): value for name, value in row.items()}
    return starts, points


def from_swanlab(run):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    starts, points = [], {}
    for file in run.glob("swanlab/run-*/*.swanlab"):
        for record in records(file, Record):
            if record.HasField("start"):
                starts.append((record.start.project, record.start.id))
            if record.HasField("scalar"):
                points[record.scalar.key, record.scalar.step] = record.scalar.value.number
    return starts, points


def test_both_get_every_metric_under_one_id_across_ctrl_c_and_no_secret(recipe, tmp_path):
    recipe["env"] = {"id": f"{PLUGINS}:Signalled"}
    recipe["run"]["steps"] = 4
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    settings = [f"{key}={value}" for key, value in OFFLINE.items()]
    command = [sys.executable, "-m", "agentrl", "train", "recipe.yaml", *settings]
    command.append(f"env.options.api_key={SECRET}")
    for signal, status in (({"SIGNAL": "SIGINT", "AT_TASK": "5"}, 1), ({}, 0)):
        result = subprocess.run(command, env=os.environ | signal, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert "Warning" not in result.stdout and "Traceback" not in result.stderr

    run = tmp_path / "run"
    summary = json.loads((run / "summary.json").read_text())
    expected = {
        (name, row["step"]): value
        for row in read_metrics(run)
        for name, value in row.items()
        if value is not None and name != "step"
    }
    expected["eval/reward", 0] = summary["before"]["reward"]
    expected["eval/reward", 4] = summary["after"]["reward"]
    for read in (from_wandb, from_swanlab):
        starts, points = read(run)
        assert starts == [("credit", (run / "tracker_id").read_text())] * 2
        assert {key: points[key] for key in expected} == pytest.approx(expected)
    for tracker in ("wandb", "swanlab"):
        written = b"".join(f.read_bytes() for f in (run / tracker).rglob("*") if f.is_file())
        assert b"<secret>" in written and SECRET.encode() not in written


def test_a_tracker_may_join_a_run_and_fail_without_ending_it(recipe, tmp_path, monkeypatch, capsys):
    import swanlab

    def refuse(*arguments):
        raise OSError("no space left")

    agentrl.train(recipe)
    monkeypatch.setattr(swanlab.Run, "log", refuse)
    assert agentrl.train(recipe, **OFFLINE, run={"steps": 4})["steps"] == 4
    assert capsys.readouterr().out.count("swanlab failed") == 1
    assert [step for name, step in from_wandb(tmp_path / "run")[1] if name == "loss"] == [3, 4]
    assert not swanlab.has_run()


@pytest.mark.parametrize("tracker", ["wandb", "swanlab"])
def test_online_without_an_account_says_what_to_do(tracker, recipe):
    with pytest.raises(agentrl.InputError, match=f"`{tracker} login`, or set run.{tracker}=offl"):
        agentrl.train(recipe, run={tracker: "online"})


def test_mistakes_show_before_anything_is_written(recipe, tmp_path, monkeypatch):
    with pytest.raises(agentrl.InputError, match="project needs wandb or swanlab"):
        agentrl.train(recipe, run={"project": "credit"})
    monkeypatch.setattr(trackers, "find_spec", lambda name: None)
    with pytest.raises(agentrl.InputError, match="pip install wandb"):
        agentrl.train(recipe, run={"wandb": "offline"})
    assert not (tmp_path / "run").exists()


def test_swanlab_gets_a_new_run_where_steps_are_played_again(recipe, tmp_path):
    run, recipe["run"]["save_every"] = tmp_path / "run", 1
    agentrl.train(recipe, run={"swanlab": "offline"})
    shutil.rmtree(run / "checkpoints/000002")
    shutil.rmtree(run / "swanlab")
    agentrl.train(recipe, run={"swanlab": "offline"}, trainer={"lr": 1e-4})
    ((_, run_id),), points = from_swanlab(run)
    assert run_id != (run / "tracker_id").read_text()
    assert [points["lr", step] for step in (1, 2)] == pytest.approx([1e-3, 1e-4])
