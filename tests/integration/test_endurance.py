"""Kills, a full disk and a long run. `make test-endurance` runs them at their full size."""

import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil
import pytest
import yaml
from fake_vllm import FakeVllm
from support import PLUGINS, assert_same_as_unbroken, read_metrics, same_weights, write_lines
from watching import running

import agentrl

FULL = bool(os.environ.get("AGENTRL_ENDURANCE"))
KILLS, SOAK_STEPS = (50, 500) if FULL else (8, 100)
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


@pytest.fixture
def epochs(recipe, tmp_path):
    """Two epochs of KILLS steps each, with all that a checkpoint has to restore."""
    tasks = write_lines(tmp_path / "t.jsonl", [{"n": n} for n in range(2 * KILLS)])
    held_out = write_lines(tmp_path / "e.jsonl", [{"n": -n} for n in range(1, 5)])
    recipe |= {"tasks": {"train": tasks, "eval": held_out}, "loss": {"kl": 0.1}}
    recipe["eval"]["every"] = 3
    recipe["trainer"] |= {"warmup": 0.3, "final_lr_ratio": 0.1}
    recipe["run"] |= {"steps": None, "epochs": 2, "save_every": 2, "keep_checkpoints": 1}
    return recipe


def endure(hardship, recipe, tmp_path, *arguments, under=()):
    """What was printed, and each life's exit status."""
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    script = Path(__file__).with_name("hardships.py")
    command = [*under, sys.executable, script, hardship, file, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stdout, result.stdout[-6000:]
    endings = re.findall(r"ended with (-?\d+) after step (\d+)", result.stdout)
    print(f"\n{hardship}, by status and step: {endings}")
    return result.stdout, [int(status) for status, _ in endings]


def test_a_run_killed_at_random_moments_ends_as_the_unbroken_one(epochs, tmp_path):
    _, statuses = endure("kills", epochs, tmp_path, KILLS, 2 * KILLS)
    assert statuses == [-9] * KILLS
    assert_same_as_unbroken(epochs, tmp_path)
    assert not list((tmp_path / "run").rglob("*.partial"))


def test_an_asynchronous_run_killed_at_random_moments_trains_each_task_once_an_epoch(
    epochs, tiny_model, tmp_path
):
    server = FakeVllm(tiny_model)
    epochs["engine"] = {"kind": "vllm", "urls": [server.start()]}
    epochs["rollout"] |= {"max_staleness": 2, "max_turn_tokens": 2}
    try:
        _, statuses = endure("kills", epochs, tmp_path, KILLS, 2 * KILLS)
    finally:
        server.stop()
    assert statuses == [-9] * KILLS
    episodes = [ep for ep in agentrl.read_episodes(tmp_path / "run") if ep.split == "train"]
    trained = Counter((ep.step > KILLS, ep.task["n"]) for ep in episodes if not ep.failed)
    assert trained == {(late, n): 4 for late in (False, True) for n in range(2 * KILLS)}
    metrics = read_metrics(tmp_path / "run")
    assert [line["step"] for line in metrics] == list(range(1, 2 * KILLS + 1))
    assert max(line["staleness_max"] for line in metrics) == 2


def test_a_disk_that_is_really_full_loses_nothing(epochs, tmp_path):
    if subprocess.run([*OWN_MOUNTS, "mount", "-t", "tmpfs", "none", tmp_path]).returncode:
        pytest.skip("no file system can be mounted here")
    epochs["run"] |= {"steps": 4, "epochs": None}
    said, statuses = endure("full_disk", epochs, tmp_path, 10 if FULL else 80, under=OWN_MOUNTS)
    assert len(statuses) > 5 and statuses == [1] * (len(statuses) - 1) + [0]
    assert len(re.findall("No space left.*Free some space", said)) == len(statuses) - 1, said
    (tmp_path / "run-copy").replace(tmp_path / "run")
    assert_same_as_unbroken(epochs, tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_the_start_leaves_no_process(number, recipe):
    recipe["env"] |= {"runs_in": "process", "workers": 1}
    with running(recipe) as run:
        while not (run.folder / ".lock").exists():
            assert run.process.poll() is None, run.said
            time.sleep(0.01)
        run.seen |= set(run.process.children(recursive=True))
        run.process.send_signal(number)
        assert run.process.wait(120) == (-9 if number == signal.SIGKILL else 1)
        assert "Traceback" not in run.said and run.steps == 0 and run.survivors() == []
    assert agentrl.train(recipe)["steps"] == 2


def test_two_runs_at_once_both_work(recipe, tmp_path):
    other = recipe | {"run": recipe["run"] | {"dir": str(tmp_path / "other")}}
    with running(recipe) as first, running(other) as second:
        assert (first.process.wait(300), second.process.wait(300)) == (0, 0)
    assert same_weights(first.folder, second.folder)


def test_a_long_run_with_failing_episodes_stays_level(recipe, stock_python):
    flaky = {"id": f"{PLUGINS}:Flaky", "timeout": 1}
    places = {"loop": {}, "thread": {}, "process": {"workers": 2}}
    recipe["env"] = None
    recipe["mix"] = {at: {"env": flaky | {"runs_in": at} | more} for at, more in places.items()}
    recipe["trainer"]["lr"] = 1e-5  # so that replies, which decide the faults, stay varied
    recipe["rollout"]["tasks_per_step"] = 3
    recipe["run"] |= {"steps": SOAK_STEPS, "keep_episodes": 20}
    samples = []
    with running(recipe) as run:
        for step in range(SOAK_STEPS // 5, SOAK_STEPS - 1):
            run.wait_for_step(step)
            own = run.process
            children = [c for c in own.children() if c.status() != psutil.STATUS_ZOMBIE]
            samples.append((own.memory_info().rss, own.num_threads(), own.num_fds(), len(children)))
            assert not [c for c in own.net_connections() if c.status == psutil.CONN_LISTEN]
        assert run.process.wait(300) == 0 and run.survivors() == []

    quarter = len(samples) // 4
    early, late = (
        [median(column) for column in zip(*part, strict=True)]
        for part in (samples[:quarter], samples[-quarter:])
    )
    metrics = read_metrics(run.folder)
    failed = sum(m["failed"] for m in metrics) / sum(m["episodes"] for m in metrics)
    print(f"\nbytes, threads, files, children: {early}, then {late}. {failed:.1%} failed")
    assert len(metrics) == SOAK_STEPS and 0.02 < failed < 0.1
    assert {"endings/env_error", "endings/env_timeout"} <= {key for m in metrics for key in m}
    assert late[0] < early[0] * 1.02
    assert all(after <= before + 4 for before, after in zip(early[1:], late[1:], strict=True))
    assert len(list(run.folder.glob("episodes/*-train.parquet"))) == 21
    assert len(list(run.folder.glob("checkpoints/*"))) == 2


def test_2048_episodes_at_once_all_finish(recipe, tmp_path):
    recipe["env"] = {"id": f"{PLUGINS}:Crowded", "options": {"crowd": 2048}}
    recipe["rollout"] |= {"tasks_per_step": 256, "group_size": 8, "concurrency": 2048}
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0})
    episodes = agentrl.read_episodes(tmp_path / "run")
    assert len({(ep.group, ep.index) for ep in episodes}) == len(episodes) == 2048
    assert {ep.ending for ep in episodes} == {"terminated"}
