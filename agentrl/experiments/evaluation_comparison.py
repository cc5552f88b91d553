"""Two stored evaluations, task by task. Pairing leaves out how much the tasks differ."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from agentrl.config.plain_data import outside_mix
from agentrl.config.schema import Recipe
from agentrl.env.tasks.files import identity
from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.experiments.intervals import bounds_of, paired_difference
from agentrl.experiments.tables import markdown_table
from agentrl.metrics.curves import kept_best
from agentrl.metrics.statistics import counted_rewards, is_won, reward_floors
from agentrl.store.episode_files import read_step
from agentrl.store.folder import RunFolder
from agentrl.store.recipe_changes import changes_between, is_housekeeping
from agentrl.store.saved_run import SavedRun, runs_under

_TASK_WIDTH = 60
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_turn_tokens")
_SCORING = (
    *("env.", "agent.", "judge.", "eval.", "model.template_options", "model.chat_template"),
    *(f"rollout.{name}" for name in (*_SAMPLING, "max_turns", "max_context", "stop")),
)


@dataclass(frozen=True)
class Difference:
    """Means over the tasks that both evaluations have."""

    first: float
    second: float
    difference: float
    interval: list[float] | None
    """Student's, at 95%. There is none if every task changed by the same amount."""
    better: int
    worse: int
    same: int


@dataclass(frozen=True)
class PairedTask:
    member: str | None
    role: str | None
    task: object
    """Its row, or else its seed."""
    scores: dict[str, tuple[float, float]]
    """The mean over its episodes, in the first evaluation and in the second."""


@dataclass(frozen=True)
class EvaluationComparison:
    first: str
    second: str
    only_in_first: int
    only_in_second: int
    metrics: dict[str, Difference]
    tasks: list[PairedTask]
    differing_keys: list[str]
    """Those of the two recipes that can change a score, whatever the model."""


def compare_evaluations(first: str, second: str) -> EvaluationComparison:
    """Each is a run's or an evaluation's folder, for its last evaluation, or FOLDER@STEP."""
    (one_name, one, ours), (other_name, other, theirs) = _read(first), _read(second)
    # The same for both, so that a failure is no better in one of them.
    floors = reward_floors([*one, *other])
    judged = [{ep.member for ep in own if ep.success is not None} for own in (one, other)]
    before, after, tasks = _by_task(one), _by_task(other), []

    def success(episodes: list[Episode]) -> float:
        return fmean(map(is_won, episodes))

    def reward(episodes: list[Episode]) -> float:
        return fmean(counted_rewards(episodes, floors))

    for old, new in ((before[key], after[key]) for key in before if key in after):
        shown, pairs = old[0], {"reward": (reward(old), reward(new))}
        if all(shown.member in members for members in judged):
            pairs["success"] = success(old), success(new)
        tasks.append(PairedTask(shown.member, shown.role, shown.task or shown.seed, pairs))
    if not tasks:
        raise InputError(f"{one_name} and {other_name} have no task in common.")
    names = [name for name in ("success", "reward") if any(name in task.scores for task in tasks)]
    metrics = {name: _difference(name, tasks) for name in names}
    left_out = len(before) - len(tasks), len(after) - len(tasks)
    keys = _differing_keys(ours, theirs)
    return EvaluationComparison(one_name, other_name, *left_out, metrics, tasks, keys)


def evaluations_report(found: EvaluationComparison, top: int) -> str:
    parts = [f"From {found.first} to {found.second}, on {_counted(len(found.tasks))}."]
    if found.only_in_first or found.only_in_second:
        parts[0] += (
            f" Left out: {found.only_in_first:,} that only the first has, and "
            f"{found.only_in_second:,} that only the second has."
        )
    if found.differing_keys:
        keys = ", ".join(found.differing_keys)
        parts.append(f"The difference may not be the model's. The recipes differ in {keys}.")
    header = ["", "first", "second", "difference", "95% interval", "better", "worse", "same"]
    rows = [
        [
            *(name, f"{of.first:.3f}", f"{of.second:.3f}", f"{of.difference:+.3f}"),
            "{:+.3f} to {:+.3f}".format(*of.interval) if of.interval else "none",
            *map(str, (of.better, of.worse, of.same)),
        ]
        for name, of in found.metrics.items()
    ]
    parts.append(markdown_table(header, rows))
    name = next(iter(found.metrics))
    pairs = [(task, *task.scores[name]) for task in found.tasks if name in task.scores]
    pairs.sort(key=lambda pair: pair[2] - pair[1])
    falls, gains = [p for p in pairs if p[2] < p[1]], [p for p in pairs[::-1] if p[2] > p[1]]
    for title, changed in (("falls", falls[:top]), ("gains", gains[:top])):
        if rows := [[_shown(task), f"{old:.3f}", f"{new:.3f}"] for task, old, new in changed]:
            parts.append(markdown_table([f"largest {title} in {name}", "first", "second"], rows))
    return "\n\n".join(parts)


def _read(place: str) -> tuple[str, list[Episode], Recipe]:
    named = None if Path(place).exists() else re.fullmatch(r"(.+)@([0-9]{1,18}|best)", place)
    run = SavedRun.at(named[1] if named else _evaluated_in(place))
    files = run.files("eval")
    step = max(files, default=0)
    if named:
        step = kept_best(run.folder) if named[2] == "best" else int(named[2])
    if step not in files or not (episodes := read_step(files[step])):
        has = f"those of steps {', '.join(map(str, files))}" if files else "none"
        raise InputError(f"{place} names no evaluation. {run.folder} has {has}.")
    return f"{run.folder}@{step}", episodes, run.folder.stored_recipe()


def _evaluated_in(place: str) -> str | Path:
    """A `run.dir` in which nothing was trained stands for its last `agentrl eval`."""
    folder = RunFolder(Path(place).expanduser())
    numbered = [run for run in runs_under(folder.evals, 1) if run.name.isdecimal()]
    if folder.marker.is_file() or not numbered:
        return place
    return max(numbered, key=lambda run: int(run.name))


def _differing_keys(first: Recipe, second: Recipe) -> list[str]:
    overridden = {
        f"rollout.{name}"
        for name in _SAMPLING
        if None not in (getattr(first.eval, name), getattr(second.eval, name))
    }
    keys = (change.key for change in changes_between(first, second))
    scoring = (key for key in keys if outside_mix(key).startswith(_SCORING))
    return [key for key in scoring if not (is_housekeeping(key) or outside_mix(key) in overridden)]


def _by_task(episodes: Sequence[Episode]) -> Mapping[object, list[Episode]]:
    """A row is the same task wherever it stands in its file. In each role it is another task."""
    tasks = defaultdict[object, list[Episode]](list)
    for ep in episodes:
        own = (ep.env_id, ep.seed) if ep.task is None else identity(ep.task)
        tasks[ep.member, ep.role, own].append(ep)
    return tasks


def _difference(metric: str, tasks: Sequence[PairedTask]) -> Difference:
    first, second = zip(*(t.scores[metric] for t in tasks if metric in t.scores), strict=True)
    mean = paired_difference(dict(enumerate(second)), dict(enumerate(first)), bounds_of(metric))
    assert mean is not None
    changes = [new - old for old, new in zip(first, second, strict=True)]
    is_known = mean.low is not None and mean.high is not None and len(set(changes)) > 1
    return Difference(
        first=fmean(first),
        second=fmean(second),
        difference=mean.mean,
        interval=[mean.low or 0.0, mean.high or 0.0] if is_known else None,
        better=sum(change > 0 for change in changes),
        worse=sum(change < 0 for change in changes),
        same=changes.count(0),
    )


def _counted(tasks: int) -> str:
    return f"{tasks:,} task{'s' * (tasks != 1)}"


def _shown(task: PairedTask) -> str:
    if isinstance(row := task.task, dict):
        text = json.dumps(row.get("prompt", row), ensure_ascii=False, default=str)
    else:
        text = f"seed {row}"
    text = " ".join(filter(None, [task.member, task.role, text]))
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= _TASK_WIDTH else f"{text[: _TASK_WIDTH - 3]}..."
