"""The benchmarks run, and count their work rightly. Their timings are not checked."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.against_trl.__main__ import measure


def test_the_trainer_benchmark_predicts_no_gain_where_nothing_is_shared(tiny_model):
    work = ["--work", "row-per-turn", "--work", "nothing-shared", "--repeats", "1"]
    command = [sys.executable, "-m", "benchmarks.trainer_speed", "--model", tiny_model, *work]
    root = Path(__file__).parents[2]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    by_turn, unshared = map(float, re.findall(r"([\d.]+) that the tokens predict", output))
    assert by_turn > 2
    assert unshared == 1


def test_our_side_of_the_comparison_samples_and_trains_every_token(tiny_model, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    (step,) = measure(sys.executable, "AgentRL", "single", str(tiny_model), steps=1)
    assert step.sampled_tokens == step.trained_tokens == 16 * 32
    assert step.forward_tokens < step.prefilled_tokens + step.sampled_tokens
    assert 0 < step.sampling_seconds < step.seconds
