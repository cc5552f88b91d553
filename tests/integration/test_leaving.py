"""The command ends, whatever a plugin leaves running."""

import subprocess
import sys
from pathlib import Path

import pytest
import unruly
import yaml

UNRULY = Path(unruly.__file__)
pytestmark = pytest.mark.usefixtures("stock_python")


def run_command(recipe, tmp_path):
    (file := tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe | {"eval": {"tasks": 0}}))
    train = [sys.executable, "-m", "agentrl", "train", file]
    return subprocess.run(train, capture_output=True, text=True, timeout=300)


def test_a_stray_thread_does_not_hold_up_the_exit(recipe, tmp_path):
    recipe["env"] = {"id": f"{UNRULY}:Once", "options": {"does": "starts_a_thread"}}
    assert run_command(recipe, tmp_path).returncode == 0 and (tmp_path / "run/model").exists()


def test_native_code_that_cannot_be_stopped_ends_the_run_with_its_steps_saved(recipe, tmp_path):
    options = {"does": "computes_natively", "at": 17}
    recipe["env"] = {"id": f"{UNRULY}:Once", "options": options, "timeout": 1}
    recipe["run"]["steps"] = 3
    result = run_command(recipe, tmp_path)
    assert result.returncode == 1 and "env.runs_in=process" in result.stderr
    assert UNRULY.name in result.stderr and (tmp_path / "run/checkpoints/000002").is_dir()
