"""Episodes as Parquet: a file for each step and split, a row for each episode."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from agentrl.episode import (
    Action,
    Ending,
    Episode,
    Message,
    Parent,
    Split,
    ToolCall,
    Turn,
    VersionSpan,
)
from agentrl.errors import InputError
from agentrl.rollout.reply_format import strip_reasoning
from agentrl.store.atomic import replacing

FORMAT = 2
_FORMAT_KEY = b"agentrl.episodes"

_NAMED_NUMBERS = pa.map_(pa.string(), pa.float64())
_TURN = pa.struct(
    {
        "observation": pa.string(),
        "state": pa.string(),
        "kept": pa.int32(),
        "added_ids": pa.list_(pa.int32()),
        "sampled_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "versions": pa.list_(pa.struct({"length": pa.int32(), "version": pa.int32()})),
        "finish_reason": pa.string(),
        "reply": pa.string(),
        "reply_tokens": pa.int32(),
        "action": pa.string(),
        "tool_calls": pa.string(),
        "reward": pa.float64(),
        "rewards": _NAMED_NUMBERS,
        "charges": _NAMED_NUMBERS,
        "env_reward": pa.float64(),
        "value": pa.float64(),
        "advantage": pa.float64(),
        "scores": _NAMED_NUMBERS,
        "columns": pa.map_(pa.string(), pa.list_(pa.float32())),
    }
)
_SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "split": pa.string(),
        "group": pa.int64(),
        "index": pa.int32(),
        "role": pa.string(),
        "parent": pa.struct({"episode": pa.int32(), "turns": pa.int32()}),
        "env_id": pa.string(),
        "env_options": pa.string(),
        "member": pa.string(),
        "task": pa.string(),
        "source": pa.string(),
        "seed": pa.int64(),
        "ending": pa.string(),
        "error": pa.string(),
        "success": pa.bool_(),
        "reward": pa.float64(),
        "metrics": _NAMED_NUMBERS,
        "turns": pa.list_(_TURN),
        "final_observation": pa.string(),
        "final_value": pa.float64(),
    },
    metadata={_FORMAT_KEY: str(FORMAT)},
)


def episode_file(folder: Path, step: int, split: Split) -> Path:
    return folder / f"{step:06d}-{split}.parquet"


def episode_files(folder: Path) -> list[tuple[int, Path]]:
    """Each file and its step, in the order of play: a step trains before it evaluates."""
    found = [(int(path.name.split("-")[0]), path) for path in folder.glob("[0-9]*-*.parquet")]
    return sorted(found, key=lambda item: (item[0], item[1].stem.endswith("eval")))


def write_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    try:
        table = pa.Table.from_pylist([_episode_row(episode) for episode in episodes], _SCHEMA)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"A field of an episode holds what cannot be stored: {error}") from error
    with replacing(path) as partial:
        pq.write_table(table, partial, compression="zstd")


def read_episodes(path: str | os.PathLike[str]) -> list[Episode]:
    """The episodes of a run folder, its `episodes` folder or one file, in the order of play."""
    place = Path(path).expanduser()
    if place.is_file():
        return _read_file(place)
    files = episode_files(place / "episodes") or episode_files(place)
    if not files and not (place / "run.json").is_file():
        raise InputError(f"{path} is neither a run folder nor a file of episodes.")
    return [episode for _, file in files for episode in _read_file(file)]


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            version = (file.schema_arrow.metadata or {}).get(_FORMAT_KEY)
            table = file.read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from error
    if version is None:
        raise InputError(f"{path} is a Parquet file, but not one of AgentRL's episodes.")
    if int(version) > FORMAT:
        raise InputError(f"{path} has episode format {int(version)}. Upgrade AgentRL to read it.")
    return table


def _read_file(path: Path) -> list[Episode]:
    table = read_table(path)
    rows = table.to_pylist()
    if int(table.schema.metadata[_FORMAT_KEY]) == 1:
        rows = map(_from_format_1, rows)
    return list(map(_episode, rows))


def _from_format_1(row: dict[str, Any]) -> dict[str, Any]:
    for turn in row["turns"]:
        parts = dict(turn["rewards"])
        charges = {name: parts[name] for name in ("overlong", "kl") if name in parts}
        # A judge or a cut may have added to the last turn.
        is_mixed = turn is row["turns"][-1] and ("judge" in parts or row["ending"] != "terminated")
        paid = None if is_mixed else turn["reward"] - sum(charges.values())
        turn |= {"charges": charges, "env_reward": paid, "scores": {}, "columns": {}}
    return row | {"parent": None}


def _json(value: object) -> str:
    return json.dumps(value, default=asdict)


def _observation(text: str) -> Any:
    value = json.loads(text)
    if not isinstance(value, list):
        return value
    return [Message(**m | {"tool_calls": _calls(m.get("tool_calls", ()))}) for m in value]


def _calls(stored: Iterable[dict[str, Any]]) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(**call) for call in stored)


def _episode_row(episode: Episode) -> dict[str, Any]:
    return vars(episode) | {
        "env_options": _json(episode.env_options),
        "task": _json(episode.task),
        "parent": episode.parent and episode.parent._asdict(),
        "ending": episode.ending.value,
        "reward": episode.reward,
        "turns": [_turn_row(turn) for turn in episode.turns],
        "final_observation": _json(episode.final_observation),
    }


def _turn_row(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {
        "observation": _json(turn.observation),
        "versions": [span._asdict() for span in turn.versions],
        "reward": turn.reward,
        "columns": {name: list(map(float, column)) for name, column in turn.columns.items()},
        "reply_tokens": turn.action.reply_tokens,
        "tool_calls": _json(turn.action.tool_calls),
    }


def _episode(row: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    for fields in row["turns"]:
        calls = _calls(json.loads(fields.pop("tool_calls")))
        fields |= {
            "observation": _observation(fields["observation"]),
            "versions": [VersionSpan(**span) for span in fields["versions"]],
            "action": Action(fields["action"], calls),
            "answer": strip_reasoning(fields["reply"]),
            **{name: dict(fields[name]) for name in ("rewards", "charges", "scores", "columns")},
        }
        fields["action"].reply = fields["reply"]
        fields["action"].reply_tokens = fields.pop("reply_tokens")
        fields["action"].cut_off = fields["finish_reason"] == "length"
        turns.append(Turn(**fields, previous=turns[-1] if turns else None))
    del row["reward"]  # stored for queries; the turns hold it
    row |= {
        "env_options": json.loads(row["env_options"]),
        "task": json.loads(row["task"]),
        "parent": row["parent"] and Parent(**row["parent"]),
        "ending": Ending(row["ending"]),
        "metrics": dict(row["metrics"]),
        "turns": turns,
        "final_observation": _observation(row["final_observation"]),
    }
    return Episode(**row)
