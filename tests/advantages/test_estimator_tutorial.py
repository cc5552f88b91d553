"""The tutorial's own code and commands, with shorter runs."""

import doctest
import json
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
from support import command

from agentrl.viewer import server
from agentrl.viewer.site import GroupQuery, Site

TUTORIAL = Path(__file__).parents[2] / "docs/estimator-tutorial.md"
IDEA = "idea.py:same_state"
SHORTER = {
    "sft": ["run.steps=60", "sft.batch_size=8", "eval.tasks=0"],
    "train": ["rollout.tasks_per_step=4", "eval.tasks=0"],
    "ground-truth": ["--turns=12", "--samples=4"],
    "sweep": ["run.steps=2", "rollout.tasks_per_step=2", "eval.tasks=4"],
}


def blocks(language):
    return re.findall(f"```{language}\n(.*?)```", TUTORIAL.read_text(), re.S)


@pytest.mark.slow
def test_the_tutorial_leads_from_an_idea_to_a_compared_curve(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idea.py").write_text(*blocks("python"))
    assert doctest.testfile(str(TUTORIAL), module_relative=False) == (0, 2)

    sites, said = [], {}
    monkeypatch.setattr(server, "serve", lambda *given: sites.append(Site(*given[:2])))
    for program, name, *arguments in map(shlex.split, "".join(blocks("sh")).splitlines()):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            monkeypatch.delitem(sys.modules, arguments[0], raising=False)
            runpy.run_module(arguments[0], run_name="__main__")
        else:
            by_key = {each.split("=")[0]: each for each in [*arguments, *SHORTER.get(name, [])]}
            said[name] = command(name, *by_key.values())

    assert re.search(rf"\| {IDEA} +\| [1-9]\d\.\d%", said["advantages"])  # it finds signal
    assert re.search(rf"\| {IDEA} +\| -?\d\.\d\d", said["ground-truth"])
    grpo, idea = json.loads(Path("runs/idea/sweep.json").read_text())
    assert idea["settings"] == {"advantage.estimator": IDEA} and len(idea["reward after"]) == 3
    assert idea["reward in training"] != grpo["reward in training"]
    assert Path("runs/idea/sweep.png").exists()
    page = sites[0].group(GroupQuery(run="sample", step=1, group=0, estimator=IDEA))
    assert 'class="advantage up' in page
