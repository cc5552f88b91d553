"""The package as a user gets it: built, installed elsewhere, and run outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml
from openenv_servers import BIN, serving
from support import SMOLLM, read_metrics, write_model

from agentrl.config.loading import load_recipe

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip"]
ABOUT_THE_INSTALL = ("RECORD", "direct_url.json")
OTHERS = (ROOT / "docs/other-environments.md").read_text()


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


def documented(start):
    """The arguments of the page's first command that starts so."""
    line = re.search(rf"^{re.escape(start)}.*", OTHERS, re.M)[0]
    return shlex.split(line, comments=True)[1:]


@pytest.fixture(scope="module")
def echo_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openenv")
    # Without a PATH it finds no uv, which would ask PyPI for a lock file.
    run("env", "PATH=", BIN / "openenv", *documented(".venv-openenv/bin/openenv"), cwd=folder)
    with serving(documented(".venv-openenv/bin/uvicorn")[0], folder) as url:
        yield url


@pytest.mark.parametrize("kind", ["reasoning_gym", "textarena", "openenv", "verifiers"])
def test_another_packages_environment_trains(installed, tiny_model, tmp_path, request, kind):
    model = write_model(tmp_path / "model", tiny_model, max_position_embeddings=4096)
    own = [f"model.path={model}", "rollout.max_context=4096"]  # its tokens are mostly letters
    if kind == "openenv":
        own.append(f"env.options.url={request.getfixturevalue('echo_server')}")
    if kind == "verifiers":
        own.append(f"env.python={ROOT}/.venv-verifiers/bin/python")
    brief = ["run.steps=3", "eval.tasks=2", "rollout.tasks_per_step=2", "rollout.group_size=4"]
    arguments = documented(f"agentrl train {kind}/quickstart")
    run(installed / "agentrl", *arguments, *own, *brief, cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    steps = [line for line in read_metrics(folder) if "failed" in line]
    assert [(line["episodes"], line["failed"]) for line in steps] == [(8, 0)] * 3
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["after"]["episodes"], summary["after"]["failed"]) == (2, 0)


def test_the_recipes_on_their_page_load():
    for block in re.findall(r"```yaml\n(.*?)```", OTHERS, re.S):
        load_recipe({"model": {"path": SMOLLM}} | yaml.safe_load(block))
