"""Episodes as Parquet: a file for each step and split, a row for each episode."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from agentrl.episode import Action, Ending, Episode, Message, Split, ToolCall, Turn, VersionSpan
from agentrl.errors import InputError
from agentrl.store.atomic import replacing

FORMAT = 1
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
        "value": pa.float64(),
        "advantage": pa.float64(),
    }
)
_SCHEMA = pa.schema(
    {
        "step": pa.int32(),
        "split": pa.string(),
        "group": pa.int64(),
        "index": pa.int32(),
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
    table = pa.Table.from_pylist([_episode_row(episode) for episode in episodes], _SCHEMA)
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
    return [_episode(row) for row in read_table(path).to_pylist()]


def _json(value: object) -> str:
    return json.dumps(value, default=asdict)


def _observation(text: str) -> Any:
    value = json.loads(text)
    return [Message(**message) for message in value] if isinstance(value, list) else value


def _episode_row(episode: Episode) -> dict[str, Any]:
    return vars(episode) | {
        "env_options": _json(episode.env_options),
        "task": _json(episode.task),
        "ending": episode.ending.value,
        "reward": episode.reward,
        "turns": [_turn_row(turn) for turn in episode.turns],
        "final_observation": _json(episode.final_observation),
    }


def _turn_row(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {
        "observation": _json(turn.observation),
        "versions": [span._asdict() for span in turn.versions],
        "reply_tokens": turn.action.reply_tokens,
        "tool_calls": _json(turn.action.tool_calls),
    }


def _episode(row: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    for fields in row["turns"]:
        calls = (ToolCall(**call) for call in json.loads(fields.pop("tool_calls")))
        fields |= {
            "observation": _observation(fields["observation"]),
            "versions": [VersionSpan(**span) for span in fields["versions"]],
            "action": Action(fields["action"], calls),
            "rewards": dict(fields["rewards"]),
        }
        fields["action"].reply = fields["reply"]
        fields["action"].reply_tokens = fields.pop("reply_tokens")
        fields["action"].cut_off = fields["finish_reason"] == "length"
        fields["charges"] = {n: v for n, v in fields["rewards"].items() if n in ("overlong", "kl")}
        turns.append(Turn(**fields, previous=turns[-1] if turns else None))
    del row["reward"]  # stored for queries; the turns hold it
    row |= {
        "env_options": json.loads(row["env_options"]),
        "task": json.loads(row["task"]),
        "ending": Ending(row["ending"]),
        "metrics": dict(row["metrics"]),
        "turns": turns,
        "final_observation": _observation(row["final_observation"]),
    }
    return Episode(**row)
