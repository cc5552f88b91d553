"""The chats in `sft.chats`, read and checked."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentrl.config.training import ModelConfig, SftConfig
from agentrl.digests import digest_of
from agentrl.env.outcomes import ContractError
from agentrl.env.task_files import TaskTable
from agentrl.env.task_formats import Rows, given_rows, open_tasks, unnamed_test_files
from agentrl.errors import InputError
from agentrl.objects import is_object_name
from agentrl.rollout.chat_rows import Chat, chat_of, may_change_training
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
    chats, digests, unused = dict[tuple[str, int], Chat](), list[str](), dict[str, None]()
    ignored, objections = {name.lower() for name in config.ignore}, list[str]()
    files = list(_files(str(config.chats), objections))
    objections += unnamed_test_files(str(config.chats), [file for file, _ in files], "sft.chats")
    for file, rows in files:
        for line, row in rows:
            if Path(file).suffix.lower() not in _TEXT_FORMATS and not is_object_name(file):
                row = _without_padding(row)
            try:
                chats[file, line], unread = chat_of(row, ignored)
            except ContractError as error:
                raise InputError(f"{file}, line {line}: {error}.") from error
            digests.append(digest_of([json.dumps(row, default=str)]))
            if unread.get("chat_template_kwargs") == model.template_options:
                del unread["chat_template_kwargs"]
            for name in filter(may_change_training, unread.keys() - unused.keys()):
                objections.append(
                    f"{file}, line {line}: the field '{name}' may be meant to change training, "
                    f"and would not. If it is not, add it to sft.ignore."
                )
            unused |= dict.fromkeys(unread)
    if is_new and objections:
        raise InputError(objections[0])
    if not any(any(chat.weights) for chat in chats.values()):
        raise InputError(f"{config.chats} has no assistant message to train on.")
    if unused:
        _log.warning("sft.chats: these fields are not used: %s.", ", ".join(list(unused)[:20]))
    return Chats(chats, digest_of(digests))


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
