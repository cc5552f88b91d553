"""`agentrl sweep`: its arms, its runs and its table."""

import json
import statistics

import pytest
import yaml
from matplotlib.image import imread
from support import command, read_metrics, same_weights, write_lines

import agentrl
from agentrl import InputError, RunError
from agentrl.run import api
from agentrl.store.saved_run import SavedRun

GRID = ["advantage.estimator=grpo,per_step", "run.seed=0,1"]


@pytest.fixture
def recipe_file(recipe, tmp_path):
    (path := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return path


def test_a_stopped_sweep_resumes_and_its_table_is_its_runs(recipe_file, tmp_path, monkeypatch):
    train, started = api.train, []

    def stopping_at_the_third(source, **overrides):
        started.append(overrides["run.dir"])
        if len(started) == 3:
            train(source, **overrides | {"run.steps": 1})
            raise OSError("the disk is full")
        return train(source, **overrides)

    monkeypatch.setattr(api, "train", stopping_at_the_third)
    with pytest.raises(OSError, match="disk is full"):
        command("sweep", recipe_file, *GRID)
    (tmp_path / "run-sweep/sweep-arms.json").unlink()  # older sweeps have none
    said = command("sweep", recipe_file, "--estimators", "grpo,per_step", GRID[1])  # the same arms
    assert (said.count("is finished"), said.count("Resuming")) == (2, 1)

    folder = tmp_path / "run-sweep"
    table = (folder / "sweep.md").read_text()
    assert table in said
    for estimator, row in zip(["grpo", "per_step"], table.splitlines()[2:4], strict=True):
        runs = [folder / f"advantage.estimator={estimator}/seed-{seed}" for seed in (0, 1)]
        a, b = (json.loads((run / "summary.json").read_text())["after"]["reward"] for run in runs)
        # With two seeds, the standard error is half their distance.
        mean, half = (a + b) / 2, 12.706 * abs(a - b) / 2
        assert estimator in row and f"{mean:.3f} ({mean - half:.3f} to {mean + half:.3f})" in row
    trained = [statistics.fmean(step["reward"] for step in read_metrics(run)) for run in runs]
    assert json.loads((folder / "sweep.json").read_text())[1]["reward in training"] == trained

    alone = {"run.dir": tmp_path / "alone", "run.seed": 1, "advantage.estimator": "per_step"}
    agentrl.train(recipe_file, **alone)
    assert same_weights(tmp_path / "alone", runs[1]) and not same_weights(*runs)

    pixels = (imread(folder / "sweep.png")[..., :3] * 255).round().reshape(-1, 3)
    for colour in ([31, 119, 180], [255, 127, 14]):  # a line for each estimator
        assert (pixels == colour).all(axis=1).sum() > 200


def test_named_arms_join_those_of_an_earlier_sweep(recipe_file, tmp_path):
    shared = ["run.steps=9", "run.sampled_tokens=60", "trainer.lr=1e-4", "eval.tasks=1"]
    folder = tmp_path / "run-sweep"
    command("sweep", recipe_file, *shared, "--estimators", "gigpo(gamma=0.9, normalize=false)")
    tree = "tree(advantage.estimator=tree, rollout.branching={roots: 2}, trainer.lr=2e-3)"
    command("sweep", recipe_file, *shared, "--arm", tree, "--baseline", "tree", "--level", "0.5")
    records = json.loads((folder / "sweep.json").read_text())
    assert [each["arm"] for each in records] == ["gigpo(gamma=0.9, normalize=false)", "tree"]
    first, second = (SavedRun.at(each["runs"][0]).recipe() for each in records)
    assert first.advantage.estimator_options() == {"gamma": 0.9, "normalize": False}
    assert (first.trainer.lr, second.trainer.lr, second.rollout.branching.roots) == (1e-4, 2e-3, 2)
    assert "horizon of 60 sampled tokens" in (folder / "sweep.md").read_text()

    with pytest.raises(InputError, match=r"Arm tree: .*seed-0 holds a run of another recipe"):
        command("sweep", recipe_file, *shared, "--arm", "tree(trainer.lr=1)", "run.seed=1")
    (folder / "sweep-arms.json").unlink()  # as in a folder from before there were CSV files
    with pytest.raises(InputError, match=r"sweep\.csv .* would overwrite it"):
        command("sweep", recipe_file, *shared, "--arm", tree)


def test_no_run_joins_older_ones_that_were_evaluated_on_other_rows(recipe_file, tmp_path):
    rows = write_lines(tmp_path / "t.jsonl", [{"prompt": str(n)} for n in range(10)])
    arguments = ["sweep", recipe_file, f"tasks.train={rows}", "run.steps=1"]
    run = tmp_path / "run-sweep/seed-0"
    agentrl.train(recipe_file, tasks={"train": rows}, run={"dir": run, "steps": 1})
    (run / "run.json").write_text('{"format": 1, "command": "train"}')
    with pytest.raises(InputError, match="evaluated on other rows"):
        command(*arguments, "run.seed=0,1")
    assert "is finished" in command(*arguments)


def test_a_run_that_fails_costs_no_other(recipe_file, tmp_path):
    flat = ["env.options.scale=0,1", "advantage.drop_flat_groups=true", "rollout.max_refills=0"]
    with pytest.raises(RunError, match=r"1 of 2 runs failed(.|\n)*scale=0.*nothing to train on"):
        command("sweep", recipe_file, *flat, "run.steps=1")
    (record,) = json.loads((tmp_path / "run-sweep/sweep.json").read_text())
    assert record["settings"] == {"env.options.scale": "1"}


def test_an_estimator_that_fails_costs_no_other_and_a_run_holds_no_sweep(recipe_file, tmp_path):
    (tmp_path / "own.py").write_text("def nothing(groups):\n    return None\n")
    both = f"advantage.estimator={tmp_path}/own.py:nothing,grpo"
    with pytest.raises(RunError, match="1 of 2 runs failed"):
        command("sweep", recipe_file, both, "run.steps=1")
    run = tmp_path / "run-sweep/advantage.estimator=grpo/seed-0"
    with pytest.raises(InputError, match="holds a single run"):
        command("sweep", recipe_file, "run.seed=0,1", f"run.dir={run}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["advantage.estimator=grpo,gigp"], "Did you mean 'gigpo'"),
        (["advantage.estimator=gigpo,grpo", "advantage.gamma=0.9"], "grpo has no such option"),
        (["run.seed=0,1,"], "not key=value or key=a,b"),
        (["run.seed=0,1", "run.seed=2"], "given twice"),
        (["trainer.lr=1e-3,0.001"], "listed twice"),
        (["trainer.betas=[0.9,0.99],[0.9,2]"], "trainer.betas"),
        (["loss.policy=ppo,gpso"], "Did you mean 'gspo'"),
        (["model.path=./absent"], "no folder ./absent"),
        (["run.dir=a,b"], "folder of the whole sweep"),
        (["--estimators", "grpo(gamma=0.9)"], "grpo has no such option"),
        (["--estimators", "grpo,"], "empty entry"),
        (["--estimators", "my.py:f(api_key=abcdefghijk)"], "none may be a secret"),
        (["--estimators", "grpo", "advantage.estimator=rloo"], "not both"),
        (["--estimators", "grpo", "--arm", "grpo"], "Two arms are called grpo"),
        (["--arm", "trainer.lr=1"], "write a name"),
        (["--arm", "a(trainer.lr)"], "not an override"),
        (["--arm", "a(trainer.rl=1)"], "(?s)Arm a: .*trainer.rl"),
        (["--arm", "a(trainer.lr=1, trainer.lr=2)"], "given twice"),
        (["--arm", "a(run={seed: 1})"], "all arms share run.seed"),
        (["--arm", "a(trainer.lr=1)", "trainer.lr=2,3"], "also varies"),
        (["--arm", "plain", "--baseline", "plan"], "Did you mean 'plain'"),
        (["--arm", "gigpo"], "it would train grpo"),
        (["--metric", "success", "--level", "50"], "success cannot be 50"),
    ],
)
def test_a_mistake_in_any_run_shows_before_the_first(arguments, message, recipe_file, tmp_path):
    with pytest.raises(InputError, match=message):
        command("sweep", recipe_file, *arguments)
    assert not (tmp_path / "run-sweep").exists()
