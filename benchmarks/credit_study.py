"""Does credit by turn beat credit by episode? The study in docs/credit-study.md.

    python -m benchmarks.credit_study [--tasks errand hops] [--dir FOLDER] [--jobs N]

The same command resumes. Each task ends with FOLDER/TASK/results.md, and with its curves and CSV
files in FOLDER/TASK/study.
"""

import argparse
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import agentrl
from agentrl.config.loading import parse_overrides
from agentrl.experiments.sweep.api import sweep
from agentrl.experiments.sweep.arms import arms_in
from agentrl.experiments.sweep.learning_curves import Cost
from agentrl.experiments.sweep.measures import Metric, ReportOptions, measure
from agentrl.experiments.sweep.results import write_results
from agentrl.experiments.tables import markdown_table

METHODS = {
    "grpo": "advantage.estimator=grpo",
    "gigpo": "advantage.estimator=gigpo",
    "graph": "advantage.estimator=graph",
    "igpo": "advantage.estimator=igpo",
    "tree": "advantage.estimator=tree, rollout.branching={roots: 4}",
}
REPORT = ReportOptions("grpo", Metric.EVAL_SUCCESS, Cost.SAMPLED)
# Only the budget ends a run. The rate is constant, since the methods differ in their steps.
EVERY_RUN = (
    "run.steps=100000",
    "trainer.warmup=0",
    "trainer.final_lr_ratio=1",
    "run.keep_checkpoints=1",
)


@dataclass(frozen=True)
class Study:
    task: str
    methods: tuple[str, ...]
    rates: tuple[str, ...]
    sampled_tokens: int
    training: tuple[str, ...] = ()
    """Overrides for RL."""
    imitation: tuple[str, ...] = ()
    """Overrides for SFT."""
    tuning_seeds: str = "100,101"
    seeds: str = "0,1,2,3,4,5,6,7"

    def shrunk(self) -> "Study":
        """Every stage, at the least size. Its numbers mean nothing."""
        return replace(
            self,
            rates=self.rates[:2],
            sampled_tokens=100,
            training=("eval.every=1", "eval.tasks=2", "rollout.tasks_per_step=1"),
            imitation=("run.steps=20", "sft.batch_size=4", "eval.tasks=0"),
            tuning_seeds="100",
            seeds="0,1",
        )


STUDIES = [
    Study(
        "errand",
        ("grpo", "gigpo", "graph", "tree"),
        ("7e-4", "1.5e-3", "3e-3"),
        15_000,
        ("eval.every=2", "eval.tasks=64"),
    ),
    Study("hops", ("grpo", "igpo", "tree"), ("5e-4", "1e-3", "2e-3"), 40_000, ("eval.every=5",)),
]


def run_study(study: Study, folder: Path, jobs: int) -> None:
    start, budget = _imitator(study, folder), study.sampled_tokens
    shared = [*EVERY_RUN, *study.training, f"model.path={start}", f"run.sampled_tokens={budget}"]

    def train(stage: str, arms: list[str], *varied: str) -> None:
        arguments = [*shared, *varied, f"run.dir={folder / stage}"]
        # With several rates, no arm is called grpo alone.
        report = REPORT if stage == "study" else replace(REPORT, baseline=None)
        sweep(f"{study.task}/tiny", arguments, arms=arms, options=report, jobs=jobs)

    try:
        arms = [f"{method}({METHODS[method]})" for method in study.methods]
        train(
            "tuning", arms, f"trainer.lr={','.join(study.rates)}", f"run.seed={study.tuning_seeds}"
        )
    except agentrl.RunError as error:  # a rate may be too high to finish
        print(error, file=sys.stderr)
    rates, tuning = _tuned(study, folder / "tuning")
    arms = [f"{method}({METHODS[method]}, trainer.lr={rates[method]})" for method in study.methods]
    train("study", arms, f"run.seed={study.seeds}")

    sections = {"Learning rates": tuning}
    sections["By sampled tokens"] = (folder / "study/sweep.md").read_text(encoding="utf-8")
    charged = measure(arms_in(folder / "study"), replace(REPORT, by=Cost.ALL))
    assert charged is not None
    if any("scorer/tokens" in run.by_step for own in charged.runs.values() for run in own.values()):
        sections["By sampled and scored tokens"] = write_results(charged, folder / "all-tokens")
    text = "\n".join(f"## {title}\n\n{body}" for title, body in sections.items())
    (folder / "results.md").write_text(text, encoding="utf-8")
    print(f"The results are in {folder / 'results.md'}")


def _imitator(study: Study, folder: Path) -> str:
    """The one SFT checkpoint that all of the task's runs start from."""
    from agentrl_recipes.tiny_model import write_tiny_model

    if not (folder / "random/tokenizer.json").exists():
        write_tiny_model(study.task, folder / "random")
    overrides = [*study.imitation, f"model.path={folder / 'random'}", f"run.dir={folder / 'sft'}"]
    return agentrl.sft(f"{study.task}/tiny-sft", **parse_overrides(overrides))["model"]


def _tuned(study: Study, folder: Path) -> tuple[dict[str, str], str]:
    """Each method's rate with the most area, among those that every tuning seed finished."""
    results = measure(arms_in(folder), REPORT)
    found = results.compared["area"].values if results else {}
    seeds, rates, rows = list(map(int, study.tuning_seeds.split(","))), {}, []
    for method in study.methods:
        areas = {}
        for rate in study.rates:
            if (own := found.get(f"{method} trainer.lr={rate}", {})).keys() >= set(seeds):
                areas[rate] = fmean(own[seed] for seed in seeds)
        if not areas:
            raise agentrl.RunError(f"{method} finished at none of the rates in {folder}.")
        rates[method] = max(areas, key=areas.__getitem__)
        cells = (f"{areas[rate]:.3f}" if rate in areas else "failed" for rate in study.rates)
        rows.append([method, *cells, rates[method]])
    table = markdown_table(["method", *study.rates, "chosen"], rows)
    return rates, f"{table}\n\nThe area under evaluation success, on seeds {study.tuning_seeds}.\n"


if __name__ == "__main__":
    tasks = [study.task for study in STUDIES]
    parser = argparse.ArgumentParser(description="Compare ways of giving credit on long tasks.")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--dir", type=Path, help="by default runs/credit-study")
    parser.add_argument("--jobs", type=int, default=2, help="runs at once, a thread each (2)")
    parser.add_argument("--shrunk", action="store_true", help=Study.shrunk.__doc__)
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs must be 1 or more")
    os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads, so that --jobs changes no number
    root = given.dir or Path("runs/credit-study" + "-shrunk" * given.shrunk)
    try:
        for each in (study for study in STUDIES if study.task in given.tasks):
            run_study(each.shrunk() if given.shrunk else each, root / each.task, given.jobs)
    except (agentrl.InputError, agentrl.RunError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes.")
