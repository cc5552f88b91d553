"""Saved episodes as one flat table, with a row for each turn."""

import json
import os
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from agentrl.episode import Episode, Observation, Split, Turn
from agentrl.errors import InputError
from agentrl.experiments.sweep.arms import arm_names
from agentrl.store.episode_files import episode_files, read_step
from agentrl.store.saved_run import SavedRun, runs_under
from agentrl.textfiles import valid_unicode

_TEXT, _WHOLE, _NUMBER, _FLAG = pa.large_string(), pa.int64(), pa.float64(), pa.bool_()
_NUMBERS = pa.large_list(pa.float32())
_COLUMNS = {
    "run": _TEXT,
    "arm": _TEXT,
    "seed": _WHOLE,
    "split": _TEXT,
    "step": _WHOLE,
    "group": _WHOLE,
    "episode": _WHOLE,
    "turn": _WHOLE,
    "observation": _TEXT,
    "reply": _TEXT,
    "action": _TEXT,
    "tool_calls": _TEXT,
    "state": _TEXT,
    "info": _TEXT,
    "verdict": _TEXT,
    "reward": _NUMBER,
    "advantage": _NUMBER,
    "value": _NUMBER,
    "trained": _FLAG,
    "inherited": _FLAG,
    "finish_reason": _TEXT,
    "policy_version": _WHOLE,
    "context_tokens": _WHOLE,
    "sampled_tokens": _WHOLE,
    "sampled_ids": pa.large_list(pa.int32()),
    "logprobs": _NUMBERS,
    "token_advantages": _NUMBERS,
    "env_id": _TEXT,
    "member": _TEXT,
    "source": _TEXT,
    "task": _TEXT,
    "role": _TEXT,
    "parent": _WHOLE,
    "episode_seed": _WHOLE,
    "episode_info": _TEXT,
    "episode_turns": _WHOLE,
    "episode_reward": _NUMBER,
    "success": _FLAG,
    "ending": _TEXT,
    "error": _TEXT,
}
# Each of their names is a column of its own.
_FAMILIES = {"rewards": _NUMBER, "scores": _NUMBER, "columns": _NUMBERS, "metrics": _NUMBER}


def read_turns(
    path: str | os.PathLike[str], *, split: Split | None = None, steps: Container[int] | None = None
) -> pa.Table:
    """Return a table with a row for each turn of a run, or of every run in a folder."""
    if split not in (None, "train", "eval"):
        raise InputError(f"split: expected 'train' or 'eval', got {split!r}.")
    if isinstance(steps, str) or not isinstance(steps, Container | None):
        raise InputError(f"steps: expected a list or a range, such as [7], got {steps!r}.")
    root = Path(path).expanduser().resolve()
    if not (found := runs_under(root)):
        raise InputError(f"{path} is not a run folder, and holds none.")
    # An `agentrl eval` inside a run's folder may be of any model, so it is not of that run.
    runs = [run for run in found if not (run.parent.name == "evals" and run.parents[1] in found)]
    arms, tables = arm_names(runs), [pa.schema(_COLUMNS).empty_table()]
    for run in runs:
        folder, name = SavedRun.at(run).folder, run.relative_to(root).as_posix()
        own = {
            "run": valid_unicode(run.name if run == root else name),
            "arm": arms.get(run),
            "seed": folder.stored_recipe().run.seed,
        }
        for step, file in episode_files(folder.episodes):
            if (steps is None or step in steps) and file.stem.endswith(split or ""):
                tables.append(_table([own | row for ep in read_step(file) for row in _rows(ep)]))
    return pa.concat_tables(tables, promote_options="default")


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    named = sorted({name for row in rows for name in row} - _COLUMNS.keys())
    schema = _COLUMNS | {name: _FAMILIES[name.partition("/")[0]] for name in named}
    return pa.Table.from_pylist(rows, pa.schema(schema))


def _rows(episode: Episode) -> Iterator[dict[str, Any]]:
    shared = {
        name: getattr(episode, name)
        for name in "split step group env_id member source role success error".split()
    } | {
        "episode": episode.index,
        "task": None if episode.task is None else _json(episode.task),
        "parent": None if episode.parent is None else episode.parent.episode,
        "episode_seed": episode.seed,
        "episode_info": _json(episode.info),
        "episode_turns": len(episode.turns),
        "episode_reward": episode.reward,
        "ending": episode.ending.value,
        **{f"metrics/{name}": value for name, value in episode.metrics.items()},
    }
    for number, turn in enumerate(episode.turns):
        yield shared | _of_turn(turn) | {"turn": number, "inherited": episode.inherits(number)}


def _of_turn(turn: Turn) -> dict[str, Any]:
    names = "reply state verdict reward value trained finish_reason policy_version"
    credit = turn.token_advantages
    has_credit = turn.advantage is not None or "advantage" in turn.columns
    return {name: getattr(turn, name) for name in (*names.split(), "sampled_ids", "logprobs")} | {
        "observation": _text(turn.observation),
        "action": str(turn.action),
        "tool_calls": _json(list(map(vars, turn.action.tool_calls))),
        "info": _json(turn.info),
        "context_tokens": turn.context_length,
        "sampled_tokens": len(turn.sampled_ids),
        "advantage": float(credit.mean()) if has_credit and turn.columns else turn.advantage,
        "token_advantages": credit.tolist() if has_credit else None,
        **{
            f"{family}/{name}": value
            for family in ("rewards", "scores", "columns")
            for name, value in getattr(turn, family).items()
        },
    }


def _text(seen: Observation) -> str:
    text = seen if isinstance(seen, str) else "\n".join(f"{m.role}: {m.text}" for m in seen)
    return valid_unicode(text)


def _json(value: object) -> str:
    return valid_unicode(json.dumps(value, ensure_ascii=False))
