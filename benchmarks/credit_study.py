"""Does credit by turn beat credit by episode? The study in docs/credit-study.md.

    OMP_NUM_THREADS=1 python -m benchmarks.credit_study [wordle] [search] [--dir FOLDER]

The same command resumes. Each task ends with FOLDER/TASK/results.md and curves.png.
"""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

from agentrl_recipes.tiny_model import write_tiny_model

import agentrl
from agentrl.config.loading import parse_overrides
from agentrl.experiments.credit_comparison import compare, named_estimators
from agentrl.experiments.credit_report import ranking_report
from agentrl.experiments.ground_truth import measure_ground_truth
from agentrl.experiments.ground_truth_file import read_ground_truth
from agentrl.experiments.sweeps import sweep
from agentrl.store.saved_run import SavedRun

REWARDS = ("outcome", "stepwise")
# Dividing by a group's spread lowers a correlation by itself, so these are also ranked without.
RANKED = "reinforce_pp," + ",".join(
    f"{name},{name}(normalize=false)" for name in ("grpo", "per_step", "gigpo")
)


@dataclass(frozen=True)
class Study:
    task: str
    training: tuple[str, ...]
    """Overrides for RL, which make a run take about a minute on one core."""
    game: tuple[str, ...] = ()
    """Overrides for every stage."""
    estimators: str = "grpo,reinforce_pp,per_step,gigpo"
    seeds: str = "0,1,2"
    measured_groups: int = 64
    measured_turns: int = 1024


STUDIES = {
    # With the recipe's own 12 words, plain GRPO already wins nearly every game.
    "wordle": Study(
        "wordle",
        training=("run.steps=300", "rollout.tasks_per_step=8", "trainer.lr=1e-3"),
        game=("env.options.words=24",),
    ),
    "search": Study("search", training=("run.steps=150", "trainer.lr=4e-4")),
}


def run_study(study: Study, folder: Path) -> None:
    start = f"model.path={_imitator(study, folder)}"
    rankings = [_ranking(study, start, reward, folder / f"truth-{reward}") for reward in REWARDS]
    varied = [
        f"advantage.estimator={study.estimators}",
        f"env.options.reward={','.join(REWARDS)}",
        f"run.seed={study.seeds}",
    ]
    fixed = [*study.game, *study.training, start, f"run.dir={folder / 'sweep'}"]
    swept = sweep(f"{study.task}/tiny", [*varied, *fixed, "run.keep_checkpoints=1"])
    table = (swept / "sweep.md").read_text(encoding="utf-8")
    (folder / "results.md").write_text("\n".join([table, *rankings]), encoding="utf-8")
    shutil.copy(swept / "sweep.png", folder / "curves.png")


def _imitator(study: Study, folder: Path) -> str:
    """The one SFT checkpoint that all of the task's runs start from."""
    if not (folder / "random/tokenizer.json").exists():
        write_tiny_model(study.task, folder / "random")
    places = [f"model.path={folder / 'random'}", f"run.dir={folder / 'sft'}"]
    return agentrl.sft(f"{study.task}/tiny-sft", **parse_overrides([*study.game, *places]))["model"]


def _ranking(study: Study, start: str, reward: str, folder: Path) -> str:
    """On one large step, since only the first step is played by the checkpoint itself."""
    one_step = ["run.steps=1", "eval.tasks=0", f"rollout.tasks_per_step={study.measured_groups}"]
    overrides = [*study.game, *one_step, start, f"env.options.reward={reward}", f"run.dir={folder}"]
    agentrl.train(f"{study.task}/tiny", **parse_overrides(overrides))
    run = SavedRun.at(folder)
    if read_ground_truth(run) is None:
        measure_ground_truth(run, None, study.measured_turns, samples=32, overrides={})
    ranking = compare(run, named_estimators(run, RANKED), top=0).ground_truth
    assert ranking is not None
    report = f"With {reward} rewards. {ranking_report(ranking)}\n"
    print(report)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare estimators on the tiny recipes.")
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(STUDIES)}; by default all")
    parser.add_argument("--dir", type=Path, default=Path("runs/credit-study"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(STUDIES):
        parser.error(f"no such task: {', '.join(unknown)}")
    for name in arguments.tasks or STUDIES:
        run_study(STUDIES[name], arguments.dir / name)
