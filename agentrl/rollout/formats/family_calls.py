"""Each family's format of tool calls. To add one, write its class and list it in `FORMATS`."""

import json
import re
from dataclasses import replace
from hashlib import blake2b
from typing import Any, ClassVar

from agentrl.episode import Action, ToolCall
from agentrl.rollout.formats.call_format import (
    RESULT_TAG,
    CallFormat,
    JsonCalls,
    Read,
    TaggedCalls,
    checked_call,
)
from agentrl.rollout.formats.call_values import Tools, parse_json


class Hermes(CallFormat):
    """Qwen2.5's and Qwen3's, and the form of a call that is for no model in particular."""

    opening = re.compile("<tool_call>")
    stop = (f"\n{RESULT_TAG}", f"</tool_call>{RESULT_TAG}")
    markup = ("<tool_call>", "</tool_call>")
    _tag_or_string = re.compile(r'</?tool_call>|(?<!\\)"(?:[^"\\\n]|\\.)*"(?=\s*[:,\]}])')

    def read(self, text: str, place: int) -> Read:
        tags = (found for found in self._tag_or_string.finditer(text, place) if found[0][0] == "<")
        if not (tag := next(tags, None)) or tag[0] != "</tool_call>":
            return self.malformed(tag.start() if tag else len(text), "</tool_call> is missing.")
        value, error = parse_json(text[place : tag.start()])
        return self.malformed(tag.end(), error) if error else ([_named(value)], tag.end())

    def recovers(self) -> bool:
        return True  # a quoted call has its quotation marks escaped, and so is no JSON

    def spell(self, action: Action) -> str:
        bodies = (
            _json({"name": call.name, "arguments": call.arguments}).replace(
                "tool_call>", "tool_call\\u003e"
            )  # an argument may quote the tags
            for call in action.tool_calls
        )
        calls = (f"<tool_call>\n{body}\n</tool_call>" for body in bodies)
        return "\n".join(filter(None, [action, *calls]))


class QwenXml(TaggedCalls):
    form = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    stop = (f"</function>\n</tool_call>\n{RESULT_TAG}",)  # a value may quote less than this
    markup = Hermes.markup
    name = r"\s*+<function=([^<>\n]++)>"
    key = r"\s*+<parameter=([^<>\n]*+)>"
    closing, padding = "</parameter>", "\n"
    end = r"\s*+</function>\s*+</tool_call>"


class Glm(TaggedCalls):
    form = "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"
    markup = (*Hermes.markup, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
    name = r"\s*+([^<>\s{]++)"
    key = r"\s*+<arg_key>([^<>\n]*+)</arg_key>\s*+<arg_value>"
    closing = "</arg_value>"
    end = r"\s*+</tool_call>"


class Llama(JsonCalls):
    """Bare JSON, so only its keys tell a call from an answer."""

    form = '{"name": NAME, "parameters": {...}}'
    opening = re.compile(
        r'<\|python_tag\|>|(?:(?m:^)|(?<=\});)[ ]*+(?=\{\s*+(?:"type": ?"function",\s*+)?'
        r'"name": ?"[^"\n]*+",\s*+"(?:parameters|arguments)")'
    )
    markup = ("<|python_tag|>",)
    other_ending = "<|eom_id|>"

    def calls(self, value: Any, head: dict[str, str]) -> list[ToolCall]:
        has_parameters = isinstance(value, dict) and "parameters" in value
        return [_named(value, "parameters" if has_parameters else "arguments")]

    def parse(self, text: str, tools: Tools = ()) -> Action:
        action = super().parse(text, tools)
        more = (replace(call, error="Make one call at a time.") for call in action.tool_calls[1:])
        return Action(action, [*action.tool_calls[:1], *more])


class Mistral(JsonCalls):
    """Since Mistral Small 3.2."""

    form = "[TOOL_CALLS]NAME[ARGS]{...}"
    opening = re.compile(r"\[TOOL_CALLS\]")
    head = re.compile(r"\s*+(?P<name>[^\s\[]++)(?:\[CALL_ID\](?P<id>[^\s\[]*+))?\[ARGS\]")
    markup = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    results_need_calls = True

    def shown_id(self, call_id: str | None) -> str:
        """Its templates take nine letters or digits, and nothing else."""
        if call_id and re.fullmatch(r"[A-Za-z0-9]{9}", call_id):
            return call_id
        return blake2b(repr(call_id).encode()).hexdigest()[:9]


class MistralList(Mistral):
    """Mistral 7B v0.3's and Nemo's."""

    form = '[TOOL_CALLS][{"name": NAME, "arguments": {...}}]'
    head = re.compile(r"(?=\s*+\[\s*+\{)")

    def calls(self, value: Any, head: dict[str, str]) -> list[ToolCall]:
        return list(map(_named, value))


_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)


class DeepSeek(JsonCalls):
    """Since V3.1. Calls are written here, since the family's first templates garble them."""

    layout: ClassVar[str] = f"{{name}}{_SEP}{{arguments}}"
    between: ClassVar[str] = ""
    form = "the call as the system message shows."
    opening = re.compile(rf"{_CALLS}(?:\s*+{_CALL})?|{_CALL}")
    head = re.compile(rf"(?P<name>[^<\s]++){_SEP}")
    tail = re.compile(rf"\s*+(?:```)?\s*+{_CALL_END}(?:\s*+{_CALLS_END})?")
    markup = (_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END)
    results_need_calls = True

    def spell(self, action: Action) -> str:
        bodies = (
            self.layout.format(name=call.name, arguments=_json(call.arguments))
            for call in action.tool_calls
        )
        calls = self.between.join(f"{_CALL}{body}{_CALL_END}" for body in bodies)
        return f"{action}{_CALLS}{calls}{_CALLS_END}" if calls else str(action)

    def instructions(self, tools: Tools) -> str:
        functions = (tool.get("function", tool) for tool in tools)
        listed = "".join(
            f"### {each.get('name')}\nDescription: {each.get('description', '')}\n\n"
            f"Parameters: {_json(each.get('parameters', {}))}\n\n"
            for each in functions
        )
        example = self.spell(Action("", [ToolCall("", "tool_name", {"parameter": "value"})]))
        return f"## Tools\nYou have these tools:\n\n{listed}Call them in just this form:\n{example}"


class FencedDeepSeek(DeepSeek):
    """V3's and R1's."""

    layout, between = f"function{_SEP}{{name}}\n```json\n{{arguments}}\n```", "\n"
    head = re.compile(rf"function{_SEP}(?P<name>[^<\s]++)\s*+```(?:json)?")


FORMATS = (Hermes, QwenXml, Glm, Mistral, MistralList, DeepSeek, FencedDeepSeek, Llama)
HERMES = Hermes()


def format_written_in(text: str) -> CallFormat:
    """To read what was written for no template. The result cannot spell."""
    readings = ((each, each.parse(text).tool_calls) for each in (kind() for kind in FORMATS))
    return next((each for each, calls in readings if calls and not calls[0].error), HERMES)


def _named(value: Any, arguments: str = "arguments") -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    return checked_call(fields.get("name"), fields.get(arguments, {}), fields.get("id"))


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
