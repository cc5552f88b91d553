"""The package as a user gets it: built, installed elsewhere, and run outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import read_metrics

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
ABOUT_THE_INSTALL = ("RECORD", "direct_url.json")


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_the_checkout(source):
    left_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, source, ignore=left_out)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A new venv's bin folder. It borrows the dependencies, but not the editable AgentRL."""
    place = tmp_path_factory.mktemp("wheel")
    source = copy_of_the_checkout(place / "source")
    run(*PIP, "wheel", "--no-deps", source, cwd=place)
    shutil.rmtree(source)
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=place)
    (wheel,) = place.glob("*.whl")
    run(*PIP, "--python", place / "venv", "install", "--no-deps", wheel, cwd=place)
    (packages,) = place.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    code = "import agentrl, agentrl_envs; print(agentrl.__file__, agentrl_envs.__file__)"
    assert run(place / "venv/bin/python", "-c", code, cwd=place).count(str(packages)) == 2
    assert (packages / "agentrl_envs/wordle/words.NOTICE").is_file()
    return place / "venv/bin"


def test_an_install_from_git_is_the_wheel_byte_for_byte(installed, tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=source)
    run(*PIP, "install", "--no-deps", "--target", "git", f"git+{source.as_uri()}", cwd=tmp_path)

    def contents(packages):
        files = (file for file in packages.glob("agentrl*/**/*") if file.is_file())
        kept = (f for f in files if f.suffix != ".pyc" and f.name not in ABOUT_THE_INSTALL)
        return {file.relative_to(packages): file.read_bytes() for file in kept}

    (from_the_wheel,) = installed.parent.glob("lib/*/site-packages")
    assert Path("agentrl/cli/__init__.py") in (expected := contents(from_the_wheel))
    assert contents(tmp_path / "git") == expected


def test_the_quickstart_and_the_readmes_environment_train(installed, tmp_path):
    brief = ["run.steps=1", "eval.tasks=2", "rollout.tasks_per_step=1"]
    run(installed / "agentrl", "train", "wordle/quickstart", *brief, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert read_metrics(folder)[0]["logprob_gap_max"] < 1e-3
    shutil.rmtree(folder)  # gigabytes

    readme = (ROOT / "README.md").read_text()
    (tmp_path / "my_env.py").write_text(re.search(r"```python\n(.*?)```", readme, re.S)[1])
    (tmp_path / "guess.yaml").write_text(re.search(r"```yaml\n(.*?)```", readme, re.S)[1])
    run(installed / "agentrl", "train", "guess.yaml", *brief, "rollout.max_turns=2", cwd=tmp_path)
    summary = json.loads((tmp_path / "runs/guess/summary.json").read_text())
    assert (summary["after"]["episodes"], summary["after"]["failed"]) == (2, 0)
    shutil.rmtree(tmp_path / "runs")
