"""The chats in `sft.chats`, read and checked."""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentrl.config.training import ModelConfig, SftConfig
from agentrl.digests import digest_of
from agentrl.env.outcomes import ContractError
from agentrl.env.tasks.files import TaskTable, column_of
from agentrl.env.tasks.formats import Rows, given_rows, open_tasks, unnamed_test_files
from agentrl.errors import InputError
from agentrl.objects import is_object_name
from agentrl.rollout.sft.chat_rows import Chat, chat_of
from agentrl.textfiles import read_json_lines

_HEADER = ("messages", "conversations", "instruction", "output", "prompt", "completion", "response")
_TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chats:
    by_place: dict[tuple[str, int], Chat]
    """By file and line."""
    digest: str

    def __len__(self) -> int:
        return len(self.by_place)

    @property
    def use_tools(self) -> bool:
        return any(chat.uses_tools for chat in self.by_place.values())

    def as_tasks(self) -> TaskTable:
        """Without the files' names, so that they can move."""
        table, numbers = TaskTable(), {file: n for n, file in enumerate(self.files)}
        for file, line in self.by_place:
            table.append({"line": line} | ({"file": numbers[file]} if numbers[file] else {}), file)
        return table

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for file, _ in self.by_place))


def read_chats(config: SftConfig, model: ModelConfig, is_new: bool) -> Chats:
    """A run that has begun is refused no field that it had."""
    chats, digests, bad_rows = dict[tuple[str, int], Chat](), list[str](), list[str]()
    ignored, objections = {name.lower() for name in config.ignore}, list[str]()
    unused, doubtful = dict[str, None](), dict[str, str]()
    files = list(_files(str(config.chats), objections))
    objections += unnamed_test_files(str(config.chats), [file for file, _ in files], "sft.chats")
    for file, rows in files:
        is_padded = Path(file).suffix.lower() not in _TEXT_FORMATS and not is_object_name(file)
        for line, given in rows:
            place = f"{file}, line {line}"
            digests.append(digest_of([json.dumps(given, default=str)]))
            row = _renamed(_without_padding(given) if is_padded else given, config.columns, place)
            if row.get("chat_template_kwargs") == model.template_options:
                row = row | {"chat_template_kwargs": None}
            try:
                chats[file, line], left = chat_of(row, ignored)
            except ContractError as error:
                bad_rows.append(f"{place}: {error}.")
                continue
            unused |= dict.fromkeys(left)
            doubtful = {name: place for name in left if left[name]} | doubtful
    report_unusable(bad_rows, config.skip_unusable and bool(chats))
    if doubtful:
        names = ", ".join(f"'{name}'" for name in list(doubtful)[:20])
        objections.append(
            f"{next(iter(doubtful.values()))}: the field {names} may be meant to change training, "
            "and would not. Use it in sft.columns, or list it in sft.ignore."
        )
    if is_new and objections:
        raise InputError(objections[0])
    pairs = (zip(chat.messages, chat.weights, strict=True) for chat in chats.values())
    are_blank = [not said.text.strip() for own in pairs for said, weight in own if weight]
    if all(are_blank):
        raise InputError(
            f"{config.chats} has no reply to train on: each is blank, or has weight 0."
        )
    if any(are_blank):
        _log.warning("sft.chats: %d replies are blank, and teach silence.", sum(are_blank))
    if unused:
        _log.warning("sft.chats: these fields are not used: %s.", ", ".join(list(unused)[:20]))
    return Chats(chats, digest_of(digests))


def report_unusable(problems: list[str], may_skip: bool) -> None:
    listed = "\n".join(problems[:3])
    if problems and not may_skip:
        advice = "Mend them, or set sft.skip_unusable=true."
        raise InputError(f"{listed}\n{len(problems)} of the chats cannot be used. {advice}")
    if problems:
        _log.warning("%d chats are left out:\n%s", len(problems), listed)


def _renamed(row: dict[str, Any], columns: Mapping[str, str], place: str) -> dict[str, Any]:
    named = {name: column_of(row, column, place) for name, column in columns.items()}
    return {name: value for name, value in row.items() if name not in columns.values()} | named


def _files(place: str, objections: list[str]) -> Iterator[tuple[str, Rows]]:
    path = Path(place).expanduser()
    if is_object_name(place):
        yield place, given_rows("sft.chats", place)
    elif path.is_file() and path.suffix.lower() not in (*_TEXT_FORMATS, ".parquet"):
        yield place, read_json_lines(place)
    else:
        yield from open_tasks(place, "train", _HEADER, objections.append)


def _without_padding(value: Any) -> Any:
    """Parquet gives each row's calls the other rows' arguments, as nulls."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value
