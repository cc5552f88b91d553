"""Every code block of the README and the docs, a page at a time, in a folder of its own.

A block that follows "`name`:" is that file. Commands run as written, but with a tiny model and for
one short step. Those that need devices or several ranks get a dry run.
"""

import argparse
import doctest
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
import warnings
from functools import partial
from pathlib import Path

import pytest
import typer
import yaml
from huggingface_hub import constants
from support import SMOLLM, command, install, write_model

import agentrl
from agentrl.cli import app
from agentrl.config.loading import load_recipe, parse_overrides
from agentrl.config.problems import recipe_keys

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:^`([\w./-]+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.M | re.S)
HAVE_THEIR_OWN_TESTS = (ROOT / "docs/estimator-tutorial.md", ROOT / "docs/other-environments.md")
WITH_CODE = [p for p in PAGES if "```" in p.read_text() and p not in HAVE_THEIR_OWN_TESTS]
NOT_CODE = ("mermaid", "text")
BRIEF = ["run.steps=1", "eval.tasks=1", "rollout.tasks_per_step=1", "rollout.group_size=2"]
SHRUNK_IN_SWEEPS = ("run.seed=", "run.steps=")
OUR_BENCHMARKS = "tests/integration/test_benchmarks.py"
# What runs each benchmark, shrunk. Here, only their arguments are parsed.
BENCHMARKS = {
    "against_trl": OUR_BENCHMARKS,
    "branching": OUR_BENCHMARKS,
    "credit_study": OUR_BENCHMARKS,
    "curriculum": "tests/env/test_curriculum.py",
    "device": "Makefile",
    "overheads": OUR_BENCHMARKS,
    "parsers": OUR_BENCHMARKS,
    "scale": "tests/integration/test_scale_benchmark.py",
    "staleness": OUR_BENCHMARKS,
    "trainer_speed": OUR_BENCHMARKS,
    "viewer_speed": OUR_BENCHMARKS,
}


def in_sentences(page):
    return re.findall(r"`([^`\n]+)`", BLOCK.sub("", page.read_text()))


def check_benchmark(module, arguments):
    name = module.removeprefix("benchmarks.")
    assert re.search(rf"benchmarks(\.| import .*){name}\b", (ROOT / BENCHMARKS[name]).read_text())
    if not arguments:
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        parse(parser, arguments)
        raise SystemExit("parsed")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="parsed"):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.delitem(sys.modules, module, raising=False)
        runpy.run_module(module, run_name="__main__")


def check_make(arguments):
    """CI runs the targets, but for those that need a device, TRL or an hour."""
    planned = subprocess.check_output(["make", "--dry-run", *arguments], cwd=ROOT, text=True)
    for name in (each.split("=")[0] for each in arguments if "=" in each):
        assert f"$({name})" in (ROOT / "Makefile").read_text()
    if found := re.search(r"-m (benchmarks\.\w+) (.*[^\\])$", planned, re.M):
        check_benchmark(found[1], shlex.split(found[2]))


def needs_more_than_this_process(recipe, overrides):
    """tests/cluster trains such recipes for real."""
    plain = [each for each in overrides if not each.startswith("-")]
    loaded = load_recipe(recipe, parse_overrides(plain))
    return loaded.engine.kind == "vllm" or loaded.trainer.parallel.ranks > 1


@pytest.fixture(scope="module")
def roomy_model(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy") / "model"
    return write_model(folder, tiny_model, max_position_embeddings=4096)


def _brief_session(session, brief, recipe, **overrides):
    return session(recipe, **overrides, **brief)


class Reader:
    def __init__(self, model, monkeypatch):
        self.model, self.monkeypatch = str(model), monkeypatch
        brief = parse_overrides([f"model.path={model}", *BRIEF])
        monkeypatch.setattr(agentrl, "Session", partial(_brief_session, agentrl.Session, brief))

    def python(self, code):
        if code.startswith(">>>"):
            examples = doctest.DocTestParser().get_doctest(code, {}, "docs", None, None)
            assert doctest.DocTestRunner().run(examples).failed == 0
            return
        Path("block.py").write_text(code)
        for name, value in runpy.run_path("block.py").items():
            if name.startswith("test_"):
                value()

    def yaml(self, code):
        Path("block.yaml").write_text(yaml.dump({"model": {"path": SMOLLM}} | yaml.safe_load(code)))
        load_recipe("block.yaml")

    def sh(self, code):
        for line in code.replace("\\\n", " ").splitlines():
            match shlex.split(line, comments=True):
                case ["agentrl", "train" | "doctor", recipe, *overrides] if (
                    needs_more_than_this_process(recipe, overrides)
                ):
                    with self.monkeypatch.context() as patch:
                        patch.setattr(constants, "HF_HUB_OFFLINE", True)
                        shown = command("train", recipe, *overrides, "--dry-run")
                    assert re.search("vLLM servers? on|trainer on 0.1", shown)
                case ["agentrl", "train" | "sft" | "eval" as name, recipe, *overrides]:
                    brief = [] if "--dry-run" in overrides else BRIEF
                    # A fork needs more steps than its parent had.
                    brief = brief[any("run.fork_from" in each for each in overrides) :]
                    shown = command(name, recipe, f"model.path={self.model}", *overrides, *brief)
                    assert not re.search(r"\bfailed", shown)
                case ["agentrl", "sweep", *arguments]:
                    own = (each for each in arguments if not each.startswith(SHRUNK_IN_SWEEPS))
                    brief = [f"model.path={self.model}", *BRIEF[:3], "rollout.max_turn_tokens=4"]
                    command("sweep", *own, *brief)
                case ["agentrl", *arguments]:
                    command(*arguments, typed="4\n")
                case ["make", *arguments]:
                    check_make(arguments)
                case ["python", "-m", module, *arguments] if module.startswith("benchmarks."):
                    check_benchmark(module, arguments)
                case ["python", "-m", "agentrl_recipes.tiny_model" as module, *arguments]:
                    self.monkeypatch.setattr(sys, "argv", [module, *arguments])
                    self.monkeypatch.delitem(sys.modules, module, raising=False)
                    runpy.run_module(module, run_name="__main__")
                case [script, *arguments] if script.endswith("/run.sh"):
                    self.recipe_script(script, arguments)
                case ["ray", *arguments]:  # tests/cluster/test_ray.py starts two nodes
                    with warnings.catch_warnings(action="ignore"):  # those of Ray Serve
                        from ray.scripts.scripts import cli
                    cli.commands[arguments[0]].make_context(arguments[0], arguments[1:])
                case ["source", file]:
                    assert f"source {file}" in (ROOT / "scripts/install_ascend.sh").read_text()
                case ["export" | "unset", setting, *_]:
                    sources = (path.read_text() for path in ROOT.glob("agentrl/**/*.py"))
                    scripts = (ROOT / "scripts/install_ascend.sh").read_text()
                    assert any(setting.split("=")[0] in text for text in [scripts, *sources])
                # tests/integration/test_new_user.py runs these two for real.
                case ["pip", "install", "-e", folder]:
                    project = tomllib.loads(Path(folder, "pyproject.toml").read_text())["project"]
                    install(Path(folder, "src"), project["entry-points"]["agentrl.envs"])
                    self.monkeypatch.syspath_prepend(Path(folder, "src").resolve())
                case ["pytest", folder]:
                    (tests,) = Path(folder).glob("tests/*.py")
                    self.python(tests.read_text())
                case words:
                    assert not words, f"This test cannot run: {line}"

    def recipe_script(self, script, arguments):
        """The script only prints its commands, so that they can be shrunk."""
        variables = os.environ | {"PYTHON": "echo"}
        printed = subprocess.check_output([ROOT / script, *arguments], env=variables, text=True)
        commands = re.findall(r"^-m (.*)", printed, re.M)
        assert commands
        for each in commands:
            self.sh(each if each.startswith("agentrl ") else f"python -m {each}")


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_its_code_runs(page, roomy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, reader = page.read_text(), Reader(roomy_model, monkeypatch)
    blocks = BLOCK.findall(text)
    assert len(blocks) == text.count("```") / 2
    for name, language, code in blocks:
        if name:
            Path(name).write_text(code)
            assert name in text.replace(f"`{name}`:", ""), f"Nothing uses {name}"
        elif language not in NOT_CODE:
            getattr(reader, language)(code)


SCRIPTS = {
    c for page in PAGES for c in in_sentences(page) if re.match(r"recipes/[a-z]+/run.sh ", c)
}


@pytest.mark.parametrize("script", sorted(SCRIPTS))
def test_a_script_that_a_sentence_names_runs(script, roomy_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Reader(roomy_model, monkeypatch).sh(script)


def test_the_tutorials_tool_environment_is_short_and_can_be_won(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, _, code in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        Path(name or "unnamed").write_text(code)
    assert len(Path("notes.py").read_text().splitlines()) <= 30
    typed = 'Action: search\\\nAction Input: {"word": "the"}\n'
    shown = [command("play", "notes.yaml", typed=typed + answer) for answer in ("shed", "Ida")]
    assert re.search(r'Observation: \["(The key is in the shed|Lent Ida the drill)."\]', shown[0])
    assert sorted("Total reward 1 (terminated, success)" in text for text in shown) == [False, True]
    agentrl.check_env("notes.yaml")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_and_keys_in_its_sentences_exist(page):
    keys, commands = set(recipe_keys()), typer.main.get_command(app).commands
    for code in in_sentences(page):
        if code.startswith("make "):
            check_make(shlex.split(code)[1:])
        if code.startswith("python -m benchmarks."):
            check_benchmark(code.split()[2], shlex.split(code)[3:])
        if found := re.match(r"agentrl ([a-z-]+)", code):
            flags = {flag for each in commands[found[1]].params for flag in each.opts}
            assert set(re.findall(r"--[\w-]+", code)) <= flags
        for key in re.findall(r"(?<![\w.])([a-z]+\.[a-z_.]+)=", code):
            assert key in keys or re.match(r"mix\.|.*\.(options|flags|variables)\.", key), code
