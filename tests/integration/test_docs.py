"""Every code block of the README and the docs, a page at a time, in a folder of its own.

A block that follows "`name`:" is that file. Commands run as written, but with a tiny model and for
one short step.
"""

import doctest
import re
import runpy
import shlex
import tomllib
from functools import partial
from pathlib import Path

import pytest
import typer
import yaml
from support import SMOLLM, command, install, write_model

import agentrl
from agentrl.cli import app
from agentrl.config.loading import load_recipe, parse_overrides
from agentrl.config.problems import recipe_keys

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:^`([\w./-]+)`:\n\n)?^```(\w*)\n(.*?)^```$", re.M | re.S)
NEEDS_NPUS = ROOT / "docs/ascend.md"
HAS_ITS_OWN_TEST = ROOT / "docs/estimator-tutorial.md"
WITH_CODE = [p for p in PAGES if "```" in p.read_text() and p not in (NEEDS_NPUS, HAS_ITS_OWN_TEST)]
NOT_CODE = ("mermaid", "text")
BRIEF = ["run.steps=1", "eval.tasks=1", "rollout.tasks_per_step=1", "rollout.group_size=2"]
SHRUNK_IN_SWEEPS = ("run.seed=", "run.steps=")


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
                # Its own tests start vLLM, with a model that its CPU kernels can run.
                case ["agentrl", "train", *arguments] if "engine.kind=vllm" in arguments:
                    assert "vLLM server on" in command("train", *arguments, "--dry-run")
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
                case ["make", target, *settings]:  # CI runs them
                    names = [f"{target}:", *(each.split("=")[0] + " ?=" for each in settings)]
                    assert all(f"\n{name}" in (ROOT / "Makefile").read_text() for name in names)
                case ["python", "-m", "benchmarks.device"]:  # `make test-device-benchmark` runs it
                    pass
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
    for code in re.findall(r"`([^`\n]+)`", BLOCK.sub("", page.read_text())):
        if found := re.match(r"agentrl ([a-z-]+)", code):
            flags = {flag for each in commands[found[1]].params for flag in each.opts}
            assert set(re.findall(r"--[\w-]+", code)) <= flags
        for key in re.findall(r"(?<![\w.])([a-z]+\.[a-z_.]+)=", code):
            assert key in keys or re.match(r"mix\.|.*\.(options|flags|variables)\.", key), code
