"""Episodes as Parquet: a file for each step and split, a row for each episode."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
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
from agentrl.parquet import BATCH_BYTES, row_batches
from agentrl.redaction import without_named_secrets
from agentrl.rollout.formats.reply_format import strip_reasoning
from agentrl.store.atomic import replacing
from agentrl.textfiles import plain_number

FORMAT = 2
_FORMAT_KEY = b"agentrl.episodes"
FILE_NAME = re.compile(r"(\d{6,7})-(train|eval)\.parquet")

# JSON that a group's episodes mostly have in common, and that is held and written once.
_SHARED = ("env_options", "task", "tools", "info", "final_observation")
_SHARED_TEXT = pa.dictionary(pa.int32(), pa.string())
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
        "info": pa.string(),
        "verdict": pa.string(),
        "value": pa.float64(),
        "advantage": pa.float64(),
        "trained": pa.bool_(),
        "aside": pa.bool_(),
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
        "env_options": _SHARED_TEXT,
        "member": pa.string(),
        "task": _SHARED_TEXT,
        "source": pa.string(),
        "seed": pa.int64(),
        "ending": pa.string(),
        "error": pa.string(),
        "success": pa.bool_(),
        "reward": pa.float64(),
        "metrics": _NAMED_NUMBERS,
        "tools": _SHARED_TEXT,
        "info": _SHARED_TEXT,
        "turns": pa.list_(_TURN),
        "final_observation": _SHARED_TEXT,
        "final_value": pa.float64(),
    },
    metadata={_FORMAT_KEY: str(FORMAT)},
)


def episode_file(folder: Path, step: int, split: Split) -> Path:
    return folder / f"{step:06d}-{split}.parquet"


def episode_files(folder: Path) -> list[tuple[int, Path]]:
    """Each file and its step, in the order of play: a step trains before it evaluates."""
    named = ((FILE_NAME.fullmatch(path.name), path) for path in folder.glob("*.parquet"))
    found = [(int(match[1]), path) for match, path in named if match]
    return sorted(found, key=lambda item: (item[0], item[1].stem.endswith("eval")))


def write_episodes(path: Path, episodes: Sequence[Episode]) -> None:
    options: dict[str, Any] = {
        "compression": "zstd",
        "dictionary_pagesize_limit": 2**30,
        "write_statistics": ["step", "group", "reward"],
    }
    with replacing(path) as partial, pq.ParquetWriter(partial, _SCHEMA, **options) as file:
        try:
            for table in _tables(episodes):
                file.write_table(table)
        except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
            problem = f"A field of an episode holds what cannot be stored: {error}"
            raise InputError(problem) from error


def _tables(episodes: Sequence[Episode]) -> Iterator[pa.Table]:
    """Of bounded size: Arrow counts a column's bytes in 32 bits."""
    rows, texts, size = list[dict[str, Any]](), dict[int, str](), 0
    for episode in episodes:
        rows.append(row := _episode_row(episode))
        for name in _SHARED:
            if id(value := row[name]) not in texts:
                texts[id(value)] = _json(without_named_secrets(value) if name == "info" else value)
                size += len(texts[id(value)])
            row[name] = texts[id(value)]
        size += sum(len(t["observation"]) + 16 * len(t["added_ids"]) for t in row["turns"])
        size += sum(len(t["state"] or "") + 32 * len(t["sampled_ids"]) for t in row["turns"])
        size += sum(len(t["info"]) + len(t["verdict"] or "") for t in row["turns"])
        if size > BATCH_BYTES or episode is episodes[-1]:
            yield _table(rows)
            rows, texts, size = [], {}, 0


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    def column(field: pa.Field) -> pa.Array:
        if field.name not in _SHARED:
            return pa.array([row[field.name] for row in rows], field.type)
        places: dict[str, int] = {}
        indices = [places.setdefault(row[field.name], len(places)) for row in rows]
        return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int32()), list(places))

    return pa.Table.from_arrays(list(map(column, _SCHEMA)), schema=_SCHEMA)


def read_episodes(path: str | os.PathLike[str]) -> list[Episode]:
    """Return the episodes of a run folder, its `episodes` folder or one file, in order of play."""
    place = Path(path).expanduser()
    if place.is_file():
        return read_step(place)
    files = episode_files(place / "episodes") or episode_files(place)
    if not files and not (place / "run.json").is_file():
        raise InputError(f"{path} is neither a run folder nor a file of episodes.")
    return [episode for _, file in files for episode in read_step(file)]


def read_step(path: Path) -> list[Episode]:
    """Nothing, if a run that is under way has pruned the file."""
    episodes: list[Episode] = []
    with suppress(FileNotFoundError), _opened(path) as (file, version):
        shared = lru_cache(maxsize=16)(_observation_or_data)
        for batch in row_batches(file):
            names = [name for name in _SHARED if name in batch.schema.names]
            rows = batch.drop_columns(names).to_pylist()
            for name in names:
                indices, texts = batch[name].indices.to_pylist(), batch[name].dictionary
                values = {index: shared(name, texts[index].as_py()) for index in set(indices)}
                for row, index in zip(rows, indices, strict=True):
                    row[name] = values[index]
            episodes += map(_episode, map(_from_format_1, rows) if version == 1 else rows)
    return episodes


def read_table(path: Path, columns: list[str]) -> pa.Table:
    """A column that the file's format lacks is null. Without rows, if the file has been pruned."""
    asked = _SCHEMA.empty_table().select([name.partition(".")[0] for name in columns])
    with suppress(FileNotFoundError), _opened(path) as (file, _):
        table = file.read(columns, use_threads=False)
        for field in asked.schema:
            if field.name not in table.column_names:
                table = table.append_column(field, pa.nulls(len(table), field.type))
        return table
    return asked


@contextmanager
def _opened(path: Path) -> Iterator[tuple[pq.ParquetFile, int]]:
    try:
        with path.open("rb") as stream:
            schema = pq.read_schema(stream)
            if (version := (schema.metadata or {}).get(_FORMAT_KEY)) is None:
                raise InputError(f"{path} is a Parquet file, but not one of AgentRL's episodes.")
            if int(version) > FORMAT:
                problem = f"{path} has episode format {int(version)}. Upgrade AgentRL to read it."
                raise InputError(problem)
            shared = [name for name in _SHARED if name in schema.names]
            yield pq.ParquetFile(stream, read_dictionary=shared, pre_buffer=False), int(version)
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from error


def _observation_or_data(column: str, text: str) -> Any:
    return _observation(text) if column == "final_observation" else json.loads(text)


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
    def plain(record: Any) -> Any:
        if isinstance(record, Message):  # without what a subclass adds
            return {name: getattr(record, name) for name in Message.__dataclass_fields__}
        return vars(record) if isinstance(record, ToolCall) else plain_number(record)

    return json.dumps(value, default=plain)


def _observation(text: str) -> Any:
    value = json.loads(text)
    if not isinstance(value, list):
        return value
    return [Message(**m | {"tool_calls": _calls(m.get("tool_calls", ()))}) for m in value]


def _calls(stored: Iterable[dict[str, Any]]) -> tuple[ToolCall, ...]:
    return tuple(ToolCall(**call) for call in stored)


def _episode_row(episode: Episode) -> dict[str, Any]:
    return vars(episode) | {
        "parent": episode.parent and episode.parent._asdict(),
        "ending": episode.ending.value,
        "reward": episode.reward,
        "turns": [_turn_row(turn) for turn in episode.turns],
    }


def _turn_row(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {
        "observation": _json(turn.observation),
        "info": _json(without_named_secrets(turn.info)),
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
            "info": json.loads(fields.get("info", "{}")),
            "versions": [VersionSpan(**span) for span in fields["versions"]],
            "action": Action(fields["action"], calls),
            "answer": strip_reasoning(fields["reply"]),
            **{name: dict(fields[name]) for name in ("rewards", "charges", "scores", "columns")},
        }
        fields["action"].reply = fields["reply"]
        fields["action"].reply_tokens = fields.pop("reply_tokens")
        fields["action"].reply_ids = fields["sampled_ids"] or None
        fields["action"].cut_off = fields["finish_reason"] == "length"
        turns.append(Turn(**fields, previous=turns[-1] if turns else None))
    del row["reward"]  # stored for queries; the turns hold it
    row |= {
        "parent": row["parent"] and Parent(**row["parent"]),
        "ending": Ending(row["ending"]),
        "metrics": dict(row["metrics"]),
        "turns": turns,
    }
    return Episode(**row)
