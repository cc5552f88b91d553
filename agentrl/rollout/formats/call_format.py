"""What a format of tool calls is, and the two grammars that most formats are a case of.

transformers' `parse_response` is of no use here: it takes a call that was cut off, and strips the
indentation of arguments.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from agentrl.episode import Action, ToolCall
from agentrl.rollout.formats.call_values import MAX_CHARACTERS, Tools, parse_json, typed

Read = tuple[list[ToolCall], int]
"""Calls, and where in the text their reading stopped."""

RESULT_TAG = "<tool_response>"
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[\]{}]', re.DOTALL)
_OPENS_JSON = re.compile(r"\s*+[\[{]")


class CallFormat(ABC):
    """How a family of models writes tool calls. An agent finds its model's in `call_format`."""

    opening: ClassVar[re.Pattern[str]]
    """What begins a call."""
    form: ClassVar[str]
    """An example, for the model that wrote something else."""
    stop: ClassVar[tuple[str, ...]] = ()
    """Strings that must end a reply, or the model would make up its tools' results."""
    markup: ClassVar[tuple[str, ...]] = ()
    """Special tokens that a reply may hold."""
    other_ending: ClassVar[str | None] = None
    """A token that ends a reply with a call as well as the template's own does."""
    results_need_calls: ClassVar[bool] = False
    """Whether templates show results properly only after a message with `tool_calls`."""

    def __init__(self, by_template: Callable[[Action], str] | None = None) -> None:
        self._by_template = by_template

    def parse(self, text: str, tools: Tools = ()) -> Action:
        """Split a reply into its text and its tool calls. The schemas in `tools` type the values.

        A malformed call has an `error`. A call has an id only if the model wrote one.
        """
        said, calls, place = list[str](), list[ToolCall](), 0
        text = text.removesuffix(RESULT_TAG) if self.stop else text
        while found := self.opening.search(text, place):
            said.append(text[place : found.start()])
            more, place = self.read(text, found.end())
            calls += more
            if more[-1].error and not self.recovers():
                place = len(text)
        calls = [call if call.error else self.with_types(call, tools) for call in calls]
        return Action("".join([*said, text[place:]]).strip() if calls else text, calls)

    def spell(self, action: Action) -> str:
        """Return the reply that `parse` would turn into this action."""
        assert self._by_template is not None
        return self._by_template(action) if action.tool_calls else str(action)

    @abstractmethod
    def read(self, text: str, place: int) -> Read:
        """At least one call, from just after an opening."""

    def recovers(self) -> bool:
        """Whether calls after a malformed one count. They may be quoted in its arguments."""
        return False

    def with_types(self, call: ToolCall, tools: Tools) -> ToolCall:
        return call

    def shown_id(self, call_id: str | None) -> str | None:
        """As the template must be given it."""
        return call_id

    def instructions(self, tools: Tools) -> str | None:
        """For the system message, in a family whose templates leave it to present the tools."""
        return None

    def malformed(self, place: int, error: str | None = None) -> Read:
        error = error or f"That call is malformed or cut off. Write {self.form}"
        return [ToolCall("", "", {}, error)], place


def checked_call(name: object, arguments: object, call_id: object = "") -> ToolCall:
    if not isinstance(name, str):
        return ToolCall("", "", {}, 'A tool call needs a "name".')
    if not isinstance(arguments, dict):
        return ToolCall("", name, {}, "A tool call's arguments must be a JSON object.")
    is_an_id = isinstance(call_id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
    return ToolCall(str(call_id) if is_an_id else "", name, arguments)


class JsonCalls(CallFormat):
    """A head, a JSON value and a tail. In the value's strings, a tag is text."""

    head: ClassVar[re.Pattern[str]] = re.compile("")
    tail: ClassVar[re.Pattern[str]] = re.compile("")

    def read(self, text: str, place: int) -> Read:
        if not (head := self.head.match(text, place)) or not _OPENS_JSON.match(text, head.end()):
            return self.malformed(place)
        depth = 0
        for found in _STRING_OR_BRACKET.finditer(text, head.end()):
            depth += (found[0] in ("[", "{")) - (found[0] in ("]", "}"))
            if not depth:
                value, error = parse_json(text[head.end() : found.end()])
                if error or not (tail := self.tail.match(text, found.end())):
                    return self.malformed(found.end(), error)
                return self.calls(value, head.groupdict()), tail.end()
        return self.malformed(len(text))

    def calls(self, value: Any, head: dict[str, str]) -> list[ToolCall]:
        return [checked_call(head["name"], value, head.get("id"))]


class TaggedCalls(CallFormat):
    """A name, and then keys and values in tags. Nothing in a value is escaped.

    So a closing tag ends a value only before another key or the call's end, and a whole call that
    a value quotes is passed over.
    """

    opening = re.compile("<tool_call>")
    name: ClassVar[str]
    key: ClassVar[str]
    closing: ClassVar[str]
    end: ClassVar[str]
    padding: ClassVar[str] = ""
    """On either side of a value, and no part of it."""

    def __init__(self, by_template: Callable[[Action], str] | None = None) -> None:
        super().__init__(by_template)
        self._name, self._key, self._end = map(re.compile, (self.name, self.key, self.end))
        self._in_value = re.compile(
            f"(?P<quote>{self.opening.pattern}{self.name}{self.key})"
            f"|{self.closing}(?=(?P<last>{self.end})|{self.key})"
        )

    def read(self, text: str, place: int) -> Read:
        if not (name := self._name.match(text, place)):
            return self.malformed(place)
        values, place = dict[str, str](), name.end()
        while key := self._key.match(text, place):
            if not (closing := self._closing_tag(text, key.end())):
                return self.malformed(len(text))
            if key[1] in values:
                return self.malformed(closing.end(), f"{key[1][:64]} is given twice.")
            value, place = text[key.end() : closing.start()], closing.end()
            values[key[1]] = value.removeprefix(self.padding).removesuffix(self.padding)
        if not (end := self._end.match(text, place)):
            return self.malformed(place)
        if place - name.end() > MAX_CHARACTERS:
            return self.malformed(place, f"That call has more than {MAX_CHARACTERS:,} characters.")
        return [ToolCall("", name[1], values)], end.end()

    def with_types(self, call: ToolCall, tools: Tools) -> ToolCall:
        return replace(call, arguments=typed(call.arguments, call.name, tools))

    def _closing_tag(self, text: str, place: int) -> re.Match[str] | None:
        depth = 0
        for found in self._in_value.finditer(text, place):
            if not depth and not found["quote"]:
                return found
            depth += bool(found["quote"]) - bool(found["last"])
        return None
