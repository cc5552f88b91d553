"""A run knows what it was made from, takes only safe or accepted changes, and forks."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import command, read_metrics, same_weights, write_lines

import agentrl
from agentrl import InputError
from agentrl.config.loading import load_recipe

PLUGIN = """
import agentrl
from rules import PAY

class Env(agentrl.Env):
    def __init__(self, log=None, **others):
        self.log = log

    def reset(self, *, seed=None, options=None):
        if self.log:
            with open(self.log, "a") as file:
                print(seed, file=file)
        return "Go.", {}

    def step(self, action):
        return "Done.", PAY * (1 + len(action) % 3), True, False, {}
"""


@pytest.fixture
def own(recipe, tiny_model, tmp_path, monkeypatch):
    """A recipe with files of its own, in the working folder."""
    monkeypatch.chdir(tmp_path)
    Path("plug.py").write_text(PLUGIN)
    Path("rules.py").write_text("PAY = 1")
    Path("prompt.jinja").write_text("Be brief.")
    write_lines(Path("t.jsonl"), [{"n": n} for n in range(6)])
    return recipe | {
        "model": {"path": shutil.copytree(tiny_model, "start")},
        "env": {"id": "plug.py:Env"},
        "agent": {"options": {"system_prompt": "prompt.jinja"}},
        "tasks": {"train": "t.jsonl"},
        "eval": {"tasks": 0},
    }


def history(run):
    return json.loads(Path(run, "run.json").read_text())["history"]


def trained(run, after=0):
    episodes = agentrl.read_episodes(run)
    return [ep for ep in episodes if ep.split == "train" and ep.step > after and ep.index == 0]


def change_a_late_weight():
    weights = load_file("start/model.safetensors")
    weights["lm_head.weight"][-1] += 1
    save_file(weights, "start/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("key", "edit"),
    [
        ("env.id", lambda: Path("plug.py").write_text(PLUGIN.replace("PAY *", "50 *"))),
        ("env.id", lambda: Path("rules.py").write_text("PAY = 5")),
        ("agent.options.system_prompt", lambda: Path("prompt.jinja").write_text("Ramble.")),
        ("tasks.train", lambda: write_lines(Path("t.jsonl"), [{"n": -n} for n in range(6)])),
        ("model.path", change_a_late_weight),
    ],
)
def test_a_changed_input_is_refused_until_it_is_accepted(key, edit, own):
    own["trainer"]["lora"] = {"rank": 2}
    agentrl.train(own)
    edit()
    for steps in (2, 3):
        with pytest.raises(InputError, match=rf"(?s){key}: .* changed.*run\.accept=\[{key}\]"):
            agentrl.train(own, run={"steps": steps})
    agentrl.train(own, run={"steps": 3, "accept": [key]})
    agentrl.train("run/recipe.yaml", run={"steps": 4})
    first, second, _ = history("run")
    assert first["versions"]["torch"] == torch.__version__
    assert second["step"] == 2 and key in second["changes"]
    if key == "env.id":  # and this process has loaded the new code
        assert min(episode.reward for episode in trained("run", after=2)) >= 5


def test_moved_files_comments_and_an_environments_log_are_no_change(own):
    Path("seen.txt").write_text("")
    own["env"]["options"] = {"log": "seen.txt"}
    agentrl.train(own)
    Path("plug.py").write_text(f"# Mine.\n{PLUGIN}\nif __name__ == '__main__':\n    print()")
    Path("moved.jsonl").write_text(Path("t.jsonl").read_text().replace("\n", "\r\n"))
    moved = {"tasks.train": "moved.jsonl", "model.path": Path("start").rename("base")}
    assert agentrl.train(own, run={"steps": 3}, **moved)["steps"] == 3


def test_accepted_rows_each_come_once_and_trained_ones_are_never_held_out(own):
    own["eval"]["tasks"], own["rollout"] = (
        None,
        own["rollout"] | {"tasks_per_step": 9, "group_size": 2},
    )
    write_lines(Path("t.jsonl"), [{"n": n} for n in range(30)])
    agentrl.train(own)
    write_lines(Path("t.jsonl"), [{"n": n} for n in range(48)])
    agentrl.train(own, run={"steps": 7, "accept": ["tasks.train"]})
    counts = Counter(episode.task["n"] for episode in trained("run", after=2))
    held_out = {ep.task["n"] for ep in agentrl.read_episodes("run") if ep.split == "eval"}
    assert len(held_out) == 3 and counts == dict.fromkeys(set(range(48)) - held_out, 1)


def test_a_sweep_is_not_extended_over_an_edited_estimator(own):
    def sweep(seeds):
        command("sweep", "r.yaml", "advantage.estimator=est.py:f", f"run.seed={seeds}", "run.dir=s")

    Path("r.yaml").write_text(json.dumps(own))
    code = "def f(groups):\n    return [[SIGN * ep.rewards for ep in g] for g in groups]\nSIGN = "
    Path("est.py").write_text(f"{code}1")
    sweep("0")
    Path("est.py").write_text(f"{code}-1")
    with pytest.raises(InputError, match=r"advantage\.estimator: .* changed"):
        sweep("0,1")
    assert not Path("s/seed-1").exists()


def test_a_class_from_a_notebook_is_known_by_its_code(own):
    def defined(pay):
        exec(
            PLUGIN.replace("from rules import PAY", "").replace("PAY", pay),
            names := {"__name__": "__main__"},
        )
        return {"id": names["Env"]}

    agentrl.train(own, env=defined("1"))
    agentrl.train(own, env=defined("1"), run={"steps": 3})
    with pytest.raises(InputError, match=r"env\.id: .* changed"):
        agentrl.train(own, env=defined("2"), run={"steps": 4})
    with_a_constant = defined("1")
    with_a_constant["id"].bonus = 5
    with pytest.raises(InputError, match=r"env\.id: .* changed"):
        agentrl.train(own, env=with_a_constant, run={"steps": 4})


def test_two_plugins_each_get_the_helper_beside_them(own):
    for folder, pay in {"a": 1, "b": 100}.items():
        Path(folder).mkdir()
        Path(folder, "plug.py").write_text(PLUGIN)
        Path(folder, "rules.py").write_text(f"PAY = {pay}")
        result = agentrl.evaluate(
            own, env={"id": f"{folder}/plug.py:Env"}, tasks=None, eval={"tasks": 1}
        )
        assert pay <= result["reward"] <= 3 * pay


def test_a_longer_run_keeps_its_schedule_and_can_be_repeated(recipe, tmp_path):
    recipe["trainer"] |= {"warmup": 0.25, "final_lr_ratio": 0.1}
    for steps in (4, 6, 7):
        agentrl.train(recipe, run={"steps": steps})
    rates = [line["lr"] for line in read_metrics(tmp_path / "run")]
    assert rates == sorted(rates, reverse=True) and rates[4:] == pytest.approx([1e-4] * 3)
    agentrl.train(tmp_path / "run/recipe.yaml", run={"dir": tmp_path / "again"})
    assert same_weights(tmp_path / "run", tmp_path / "again")


def test_a_schedule_that_has_reached_nothing_is_not_extended(recipe):
    recipe["trainer"]["final_lr_ratio"] = 0
    agentrl.train(recipe)
    with pytest.raises(InputError, match=r"trainer\.schedule_steps=3"):
        agentrl.train(recipe, run={"steps": 3})
    assert agentrl.train(recipe, run={"steps": 3}, trainer={"schedule_steps": 3})["steps"] == 3


def test_a_lower_rate_and_a_moved_judge_are_recorded(recipe, endpoint, tmp_path):
    endpoint.answer = lambda body: "Score: 1"
    recipe["judge"] = {"url": endpoint.url, "model": "j"}
    agentrl.train(recipe)
    changes = {"trainer.lr": 1e-4, "judge.url": f"{endpoint.url}/", "trainer.precision": "fp32"}
    with pytest.raises(InputError, match="would change nothing"):
        agentrl.train(recipe, **changes)
    agentrl.train(recipe, run={"steps": 3}, **changes)
    recorded = history(tmp_path / "run")[-1]["changes"]
    assert {key: recorded[key][1] for key in changes} == changes
    assert read_metrics(tmp_path / "run")[-1]["lr"] == 1e-4


@pytest.mark.parametrize(
    "options",
    [
        {"tag": "1e3", "code": "010", "time": "1:30", "no": "no", "missing": r"\???"},
        {"tag": "a\x85b\u2028\t ", "cost": r"\${price} \\\${x}", "long": "word  " * 40},
        {"by_number": {1: "a"}, "most": float("inf"), "pair": (1, 2)},
    ],
)
def test_a_stored_recipe_loads_as_the_same_recipe(options, own):
    own["env"]["options"] = options
    agentrl.train(own)
    assert load_recipe(Path("run/recipe.yaml").absolute()) == load_recipe(own)
    assert agentrl.train(own) == agentrl.train("run/recipe.yaml")


def test_a_fork_goes_on_as_its_parent_did_and_names_it(own):
    own["run"] |= {"steps": 4, "save_every": 2}
    own["trainer"] |= {"final_lr_ratio": 0.1}
    own["tasks"]["eval"] = write_lines(Path("e.jsonl"), [{"n": -1}])
    own["eval"] = {"every": 2}
    agentrl.train(own)
    fork = {"dir": "fork", "fork_from": "run/checkpoints/000002"}
    summary = agentrl.train(own, run=fork)
    assert same_weights("run", "fork")
    assert agentrl.read_episodes("fork") == agentrl.read_episodes("run")[-18:]
    assert summary["before"]["reward"] == agentrl.read_episodes("fork")[0].reward
    parent = json.loads(Path("fork/run.json").read_text())["parent"]
    assert parent == {"run": str(Path("run").resolve()), "step": 2}

    other = {
        "advantage": {"estimator": "turn_gae"},
        "run": {"fork_from": "run", "dir": "c", "steps": 5},
    }
    agentrl.train(own, **other)
    assert history("c")[0]["changes"]["advantage.estimator"] == ["grpo", "turn_gae"]
    for wrong, message in [
        ({"run": fork | {"dir": "run/../x", "steps": 2}}, "counts on from its parent's step 2"),
        ({"run": fork | {"dir": "run", "steps": 5}}, "needs a folder of its own"),
        ({"run": {"dir": "x", "fork_from": "run/checkpoints/000003"}}, "of steps 2, 4"),
        ({"run": fork | {"dir": "x"}, "trainer": {"lora": {"rank": 2}}}, "other adapters"),
    ]:
        with pytest.raises(InputError, match=message):
            agentrl.train(own, **wrong)
    shutil.rmtree("run")
    assert agentrl.train(own, run=fork | {"steps": 5})["before"] == summary["before"]
    assert [line["step"] for line in read_metrics("fork")] == [3, 4, 5]


def test_another_class_or_function_of_the_same_file_is_a_change(own, monkeypatch):
    Path("plug.py").write_text(f"{PLUGIN}\nclass Other(Env):\n    pass")
    own["env"] = {"id": "plug.py:${oc.env:CLASS}", "options": {"grader": "rules.py:a"}}
    monkeypatch.setenv("CLASS", "Env")
    agentrl.train(own)
    monkeypatch.setenv("CLASS", "Other")
    with pytest.raises(InputError, match=r"(?s)env\.id: .*env\.options\.grader: "):
        agentrl.train(own, env={"options": {"grader": "rules.py:b"}}, run={"steps": 3})


def test_a_longer_sweeps_new_seeds_get_the_schedule_of_the_earlier_ones(own):
    own["trainer"]["final_lr_ratio"] = 0.1
    Path("r.yaml").write_text(json.dumps(own))
    for seeds, steps in (("0", 2), ("0,1", 3), ("0,1", 3)):
        command("sweep", "r.yaml", f"run.seed={seeds}", f"run.steps={steps}", "run.dir=s")
    first, second = ([line["lr"] for line in read_metrics(f"s/seed-{n}")] for n in (0, 1))
    assert first == second


def test_a_stored_recipe_goes_on_in_its_own_folder(own):
    agentrl.train(own)
    Path("run").rename("moved")
    assert agentrl.train("moved/recipe.yaml", run={"steps": 3})["model"] == "moved/model"
    assert history("moved")[-1]["step"] == 2
