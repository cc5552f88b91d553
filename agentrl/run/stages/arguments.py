"""Checking the tasks and groups that a user's loop hands to a Session."""

import math
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from agentrl.config.plain_data import json_rows
from agentrl.env.tasks.files import checked_row
from agentrl.env.tasks.source import Task, task_seed
from agentrl.episode import Episode, Group, Turn
from agentrl.errors import InputError, suggest
from agentrl.run.setup.run_setup import RunSetup

GivenTask = Mapping[str, Any] | int | Episode
"""A row, a seed, or an episode whose task is to be played again."""
GivenTasks = Iterable[GivenTask] | Mapping[str, Iterable[GivenTask]]
"""In a mix, by member."""

_FIRST_NUMBER = 10**9  # past any that the run's own tasks reach


def numbered_tasks(setup: RunSetup, given: GivenTasks, earlier: int) -> list[Task]:
    """Each gets a new number, since the seeds of its replies come from that."""
    numbers = count(_FIRST_NUMBER + earlier)
    by_member = (
        given.items() if setup.recipe.mix and isinstance(given, Mapping) else [(None, given)]
    )
    tasks = []
    for member, own in by_member:
        if isinstance(own, str | Mapping) or not isinstance(own, Iterable):
            of = "tasks" if member is None else f"tasks[{member!r}]"
            raise InputError(f"rollout: {of} must be a list of rows, seeds or episodes.")
        for place, each in enumerate(own, start=1):
            tasks.append(_task(setup, each, member, next(numbers), f"rollout: task {place}"))
    return tasks


def _task(setup: RunSetup, given: object, member: Any, number: int, place: str) -> Task:
    member = given.member if isinstance(given, Episode) else member
    if setup.chats is not None:
        raise InputError("rollout: SFT on sft.chats plays no tasks. Give the chats in the recipe.")
    if member not in setup.members:
        names = suggest(str(member), map(str, setup.members))
        raise InputError(f"{place}: in a mix, give tasks as {{member: [...]}}. {names}")
    if isinstance(given, Episode):
        if given.split != "train":
            raise InputError(f"{place} is from an evaluation, which is never trained on.")
        return Task("train", number, given.seed, given.task, given.source, member)
    if isinstance(given, Integral) and int(given) >= 0:
        if setup.training_rows[member] is not None:
            raise InputError(f"{place} is a number, but this run has rows. See session.tasks.")
        if any((task.member, task.seed) == (member, int(given)) for task in setup.eval_tasks):
            raise InputError(f"{place} is the seed of an evaluation task.")
        return Task("train", number, int(given), None, member=member)
    if not isinstance(given, Mapping):
        raise InputError(f"{place} is not a row such as {{'prompt': ...}}, a seed or an episode.")
    (row,) = json_rows([given], place)
    columns = setup.members[member].recipe.tasks.columns
    row = checked_row(row, {name: of for name, of in columns.items() if name not in row}, place)
    if row in setup.held_out[member]:
        raise InputError(f"{place} is kept for evaluation. Choose among session.tasks.")
    seed = task_seed(setup.recipe.run.seed, "train", number)
    return Task("train", number, seed, row, row.get("data_source"), member)


def checked_groups(call: str, given: Any) -> list[Group]:
    """Without the emptied ones, and with each of the turns' numbers as a float."""
    # No iterators: the first call would use one up, and leave the next with nothing.
    if not isinstance(given, Collection) or not all(
        isinstance(group, Collection) and all(isinstance(each, Episode) for each in group)
        for group in given
    ):
        got = reprlib.repr(given)
        raise InputError(f"{call} takes a list of groups, each a list of episodes. It got {got}.")
    groups = [list(group) for group in given if len(group)]
    for group in groups:
        if len({episode.member for episode in group}) > 1:
            raise InputError(f"{call}: a group holds episodes of several members of the mix.")
        for episode in group:
            if episode.failed or episode.split != "train" or not episode.turns:
                why = "failed, has no turns, or is from an evaluation. Drop it"
                raise InputError(f"{call}: {place_of(episode)} {why}.")
            if stray := _stray_field(episode):
                raise InputError(f"{call}: {place_of(episode)} {stray}.")
            for turn, before in zip(episode.turns, [None, *episode.turns], strict=False):
                if problem := next(_problems(turn, before), None):
                    raise InputError(f"{call}: {place_of(episode, turn)} {problem}.")
    return groups


def place_of(episode: Episode, turn: Turn | None = None) -> str:
    places = (f"turns[{n}] of " for n, each in enumerate(episode.turns) if each is turn)
    return f"{next(places, '')}the episode with group={episode.group} and index={episode.index}"


def _problems(turn: Turn, before: Turn | None) -> Iterator[str]:
    def ending(of: Turn | None) -> object:
        return of and (of.context_length, of.sampled_ids)

    if stray := _stray_field(turn):
        yield stray
    if turn.previous is not before and ending(turn.previous) != ending(before):
        yield "has lost the turn before it, which is its context. Give that weights of 0 instead"
    if turn.trained not in (True, False):
        yield f"has trained={turn.trained!r:.40}, which is neither True nor False"
    turn.trained = bool(turn.trained)
    if turn.logprobs and len(turn.logprobs) != len(turn.sampled_ids):
        yield "has other tokens than were sampled"
    for kind, named in {"reward part": turn.rewards, "score": turn.scores}.items():
        for name, value in named.items():
            if not (isinstance(name, str) and _is_finite(value)):
                yield f"has the {kind} {name!r}: {value!r:.40}, which is not a finite number"
            named[name] = float(value)
    for name in ("reward", "advantage", "value"):
        if (number := getattr(turn, name)) is not None:
            if not _is_finite(number):
                yield f"has the {name} {number!r:.40}, which is not a finite number"
            setattr(turn, name, float(number))
    for name, column in turn.columns.items():
        if not _has_finite_numbers(column, len(turn.sampled_ids)):
            count = len(turn.sampled_ids)
            yield f"needs {count} finite numbers in columns[{name!r}], one a token, detached"


def _stray_field(record: Episode | Turn) -> str | None:
    strays = (name for name in vars(record).keys() - record.__dataclass_fields__ if name[0] != "_")
    return (name := min(strays, default=None)) and (
        f"has .{name}, which nothing reads. A turn has reward, rewards, advantage, trained, "
        "scores and columns. Begin a name of your own with _"
    )


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False


def _has_finite_numbers(column: Any, length: int) -> bool:
    try:
        numbers = np.asarray(column, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError):
        return False
    return numbers.shape == (length,) and bool(np.isfinite(numbers).all())
