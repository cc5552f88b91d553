"""Commands that compare and show runs."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from agentrl.cli.arguments import Overrides, RecipeName
from agentrl.config.loading import parse_overrides
from agentrl.experiments.argument_lists import parse_steps
from agentrl.experiments.best_chats import write_best_chats
from agentrl.experiments.credit.comparison import compare, named_estimators
from agentrl.experiments.credit.ground_truth import rank_by_ground_truth
from agentrl.experiments.credit.report import comparison_report, ranking_report
from agentrl.experiments.judging_again import judge_again
from agentrl.experiments.sweep.api import sweep
from agentrl.experiments.sweep.learning_curves import Cost
from agentrl.experiments.sweep.measures import Metric, ReportOptions
from agentrl.store.saved_run import SavedRun

app = typer.Typer()

Run = Annotated[Path, typer.Argument(help="A run folder.")]
Steps = Annotated[str | None, typer.Option(help="Such as 7 or 10-20. By default all.")]
Estimators = Annotated[
    list[str] | None,
    typer.Option(
        help="A list such as 'grpo,gigpo(gamma=0.9),my.py:function'. By default the built-in ones."
    ),
]


@app.command("sweep")
def sweep_command(
    recipe: RecipeName,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(help="key=a,b,c for the keys that vary, and key=value for the others."),
    ] = None,
    estimators: Annotated[
        list[str] | None,
        typer.Option(help="An arm for each of a list such as 'grpo,gigpo(gamma=0.9),my.py:f'."),
    ] = None,
    arm: Annotated[
        list[str] | None,
        typer.Option(help="An arm, as in 'slow(trainer.lr=1e-4, run.steps=200)'. Repeat it."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The arm that differences are from. By default the first.")
    ] = None,
    metric: Annotated[
        Metric | None, typer.Option(help="What to compare. By default the first that all have.")
    ] = None,
    by: Annotated[
        Cost | None,
        typer.Option(help="The curves' axis. By default steps, or tokens with run.sampled_tokens."),
    ] = None,
    level: Annotated[
        list[float] | None,
        typer.Option(help="Report the tokens to this value of the metric. Repeat it for several."),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="How many runs train at once.")] = 1,
) -> None:
    """Train each arm and combination of values, and compare them. The same command resumes."""
    options = ReportOptions(baseline, metric, by, level or ())
    sweep(recipe, overrides or [], _joined(estimators), arm or (), options, jobs)


@app.command()
def advantages(
    run: Run,
    estimators: Estimators = None,
    steps: Steps = None,
    top: Annotated[int, typer.Option(min=0, help="How many disputed turns to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Compare estimators on a run's saved episodes, without a model."""
    saved = SavedRun.at(run)
    found = compare(saved, named_estimators(saved, _joined(estimators)), parse_steps(steps), top)
    print(json.dumps(asdict(found), indent=2) if as_json else comparison_report(found))


@app.command("compare")
def compare_command(
    first: Annotated[
        str, typer.Argument(help="A run or an evals/N in it, for its last evaluation, or RUN@STEP.")
    ],
    second: Annotated[str, typer.Argument(help="Another.")],
    top: Annotated[int, typer.Option(min=0, help="How many falls and gains to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every task.")] = False,
) -> None:
    """Compare two stored evaluations task by task, with an interval for the difference."""
    from agentrl.experiments.evaluation_comparison import compare_evaluations, evaluations_report

    found = compare_evaluations(first, second)
    if as_json:
        print(json.dumps(asdict(found), indent=2, default=str))
    else:
        print(evaluations_report(found, top))


@app.command()
def ground_truth(
    run: Run,
    overrides: Overrides = None,
    estimators: Estimators = None,
    steps: Annotated[str | None, typer.Option(help="Such as 7 or 10-20. By default 1.")] = None,
    turns: Annotated[int, typer.Option(min=1, help="The most turns to measure.")] = 256,
    samples: Annotated[int, typer.Option(min=2, help="Continuations from each point.")] = 32,
) -> None:
    """Measure saved turns' advantages by playing on from them, and rank estimators by that."""
    saved, keys = SavedRun.at(run), parse_overrides(overrides or [])
    named = named_estimators(saved, _joined(estimators))
    ranking = rank_by_ground_truth(saved, named, parse_steps(steps), turns, samples, keys)
    print(f"\n{ranking_report(ranking)}")


@app.command()
def chats(
    run: Run,
    to: Annotated[Path, typer.Option(help="A new JSON Lines file.")],
    best: Annotated[float, typer.Option(min=0, max=1, help="The share to take, by reward.")] = 0.25,
    steps: Steps = None,
) -> None:
    """Write a run's best training episodes as chats, for sft.chats."""
    print(write_best_chats(SavedRun.at(run), to, best, parse_steps(steps)))


@app.command()
def judge(
    run: Run,
    to: Annotated[Path, typer.Option(help="A new folder, which `advantages` and `view` open.")],
    overrides: Overrides = None,
    steps: Steps = None,
) -> None:
    """Judge a run's saved episodes again, as its recipe and any judge.KEY=value say."""
    print(judge_again(SavedRun.at(run), to, parse_steps(steps), parse_overrides(overrides or [])))


@app.command()
def view(
    runs: Annotated[
        list[Path],
        typer.Argument(help="Run folders, or folders that hold some, as a sweep's does."),
    ],
    estimators: Estimators = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8642,
) -> None:
    """Show curves, episodes and each turn's credit in a browser on this machine."""
    from agentrl.viewer.server import serve

    serve(runs, _joined(estimators), port)


def _joined(lists: list[str] | None) -> str | None:
    """Of an option that is given twice, typer would keep only the last."""
    return ",".join(lists) if lists else None
