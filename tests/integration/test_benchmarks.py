"""The benchmarks run, and count their work rightly. Their timings are not checked."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from experiments.made_up_sweeps import write_run
from support import load_oracle

from agentrl.config.loss import LossConfig
from agentrl.model.kernels.selection import Kernels
from agentrl.trainer.rows import mini_batch
from benchmarks import branching, credit_study, overheads, parsers, staleness, viewer_speed
from benchmarks.against_trl.__main__ import fastest_micro_batch, measure
from benchmarks.device.transformers import backward
from benchmarks.made_up_episodes import Shape, made_up_groups
from benchmarks.scale.saving import count_saving

ROOT = Path(__file__).parents[2]


def test_the_trainer_benchmark_predicts_no_gain_where_nothing_is_shared(tiny_model):
    work = ["--work", "row-per-turn", "--work", "nothing-shared", "--repeats", "1"]
    command = [sys.executable, "-m", "benchmarks.trainer_speed", "--model", tiny_model, *work]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    by_turn, unshared = map(float, re.findall(r"([\d.]+) that the tokens predict", output))
    assert by_turn > 2
    assert unshared == 1


def test_our_side_of_the_comparison_samples_and_trains_every_token(tiny_model, monkeypatch):
    monkeypatch.chdir(ROOT)
    (step,) = measure(sys.executable, "AgentRL", "single", str(tiny_model), steps=1)
    assert step.sampled_tokens == step.trained_tokens == 16 * 32
    assert step.forward_tokens < step.prefilled_tokens + step.sampled_tokens
    assert 0 < step.sampling_seconds < step.seconds


def test_a_leaf_of_a_tree_takes_fewer_tokens_than_an_episode(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["branching", "--model", str(tiny_model), "--steps", "1"])
    branching.main()
    alone, leaf, unshared = (
        {name: float(value) for name, value in re.findall(r"(\w+) ([\d.]+)", line)}
        for line in capsys.readouterr().out.splitlines()[-3:]
    )
    assert leaf["sampled_tokens"] == unshared["sampled_tokens"] < alone["sampled_tokens"]
    assert leaf["forward_tokens"] < alone["forward_tokens"] < unshared["forward_tokens"]


def test_the_parsers_benchmark_times_each_parser(monkeypatch, capsys):
    monkeypatch.setattr(parsers, "SMALL", 100)
    monkeypatch.setattr(parsers, "LARGE", 200)
    parsers.main()
    assert re.findall(r"^(\w+) .* ms", capsys.readouterr().out, re.M) == list(parsers.CASES)


def test_the_overheads_benchmark_plays_and_plans_at_each_size(tiny_model, monkeypatch, capsys):
    play, plan = overheads.seconds_per_turn, overheads.measure_planning
    monkeypatch.setattr(overheads, "MODEL", str(tiny_model))
    monkeypatch.setattr(overheads, "REPEATS", 1)
    monkeypatch.setattr(overheads, "seconds_per_turn", lambda chat, *_: play(chat, 8, 2))
    monkeypatch.setattr(overheads, "measure_planning", lambda _: plan(Shape(2, 2, 2, 9, 4, 2)))
    overheads.main()
    shown = capsys.readouterr().out
    assert (shown.count("microseconds a turn"), shown.count("bytes a token")) == (4, 6)


def test_simulated_staleness_is_faster_and_keeps_its_bound(monkeypatch, capsys):
    for name, value in {"TASKS": 1, "GROUP": 2, "SEEDS": 1}.items():
        monkeypatch.setattr(staleness, name, value)
    staleness.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[1], row[-1]) for row in rows] == [(bound, bound) for bound in "012012"]
    assert [float(row[3]) > 1 for row in rows] == [False, True, True] * 2


def test_the_viewers_benchmark_makes_each_page(monkeypatch, capsys):
    made_up = viewer_speed._made_up
    monkeypatch.setattr(sys, "argv", ["viewer_speed"])
    monkeypatch.setattr(viewer_speed, "EPISODES", 16)
    monkeypatch.setattr(viewer_speed, "_made_up", lambda path, *_, **__: made_up(path, 1, 3))
    viewer_speed.main()
    shown = capsys.readouterr().out
    assert "16 episodes in 2 steps" in shown and shown.count("s of CPU") == 8


def test_trl_gets_its_fastest_micro_batch_among_those_that_fit():
    training = {1: 9, 2: 7, 4: 8, 8: 5, 16: 6}

    def trial(size):
        return SimpleNamespace(
            seconds=training[size] + size, sampling_seconds=size, peak_bytes=size
        )

    assert fastest_micro_batch(trial, episodes=16, free_bytes=100) == 8
    assert fastest_micro_batch(trial, episodes=16, free_bytes=7) == 2


def test_a_part_of_the_device_benchmark_that_aborts_loses_only_itself(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'benchmarks.device.part kernels' in ' '.join(sys.orig_argv): os.abort()"
    )
    parts, out = ["--part", "kernels", "--part", "engine"], tmp_path / "device.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.device", *parts, "--size", "small", "--out", out],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Failed: kernels" in done.stderr
    kernels, engine = json.loads(out.read_text()).values()
    assert not kernels["passed"] and "code -6" in kernels["error"]
    assert engine["passed"] and engine["sampled_tokens_per_s"] > 0


def test_transformers_gets_the_same_gradient_from_a_pack_as_from_lone_rows(tiny_model):
    rows = mini_batch(made_up_groups(Shape(1, 3, 2, 9, 4, 2), 200), LossConfig()).rows
    lone, packed = load_oracle(tiny_model), load_oracle(tiny_model)
    for row in rows:
        backward(lone, [row], Kernels())
    packed.set_attn_implementation("varlen")
    backward(packed, rows, Kernels())
    first, second = (torch.cat([w.grad.ravel() for w in m.parameters()]) for m in (lone, packed))
    assert (first - second).norm() < 0.03 * first.norm()  # both are in bf16


def test_the_credit_study_tunes_on_other_seeds_and_resumes(tmp_path):
    arguments = ["--shrunk", "--tasks", "hops", "--dir", tmp_path, "--jobs", "1"]
    command = [sys.executable, "-m", "benchmarks.credit_study", *arguments]

    def study():
        subprocess.run(command, cwd=ROOT, check=True)
        logs = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("metrics.jsonl")}
        return (tmp_path / "hops/results.md").read_text(), logs

    first = study()
    assert "By sampled and scored tokens" in first[0] and study() == first
    tuned, reported = (
        json.loads((tmp_path / f"hops/{stage}/sweep.json").read_text())
        for stage in ("tuning", "study")
    )
    assert [arm["arm"] for arm in reported] == ["grpo", "igpo", "tree"]
    assert not set(tuned[0]["seeds"]) & set(reported[0]["seeds"])


def test_the_credit_study_takes_the_rate_with_the_most_area_that_finished(tmp_path):
    study = credit_study.Study("task", ("grpo",), ("1", "2", "3"), 200)
    for seed in (100, 101):
        write_run(tmp_path, "grpo trainer.lr=1", seed, (0, 1, 7))
        write_run(tmp_path, "grpo trainer.lr=2", seed, (0, 5, 5))
        write_run(tmp_path, "grpo trainer.lr=3", seed, (0, 9, 9), finished=seed == 100)
    rates, table = credit_study._tuned(study, tmp_path)
    assert rates == {"grpo": "2"} and "| 0.225 | 0.375 | failed |" in table


def test_savings_counts_follow_from_the_models_size():
    parameters = 1_720_574_976  # Qwen3-1.7B's, with its tied head once
    ample, tight = (count_saving("wordle/qwen3-1.7b", free) for free in (2**36, 12e9))
    assert ample.copied == ample.written_in_background == 12 * parameters // 2 + 4
    assert ample.export_written < ample.export_gathered == 2 * parameters
    assert 0 < tight.written_in_background <= (12e9 - tight.copied) / 2 < tight.written_waiting
