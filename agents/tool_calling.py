"""Tool calls in the format of Qwen3's and Qwen2.5's chat templates."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl import Action, Message, Observation, Reply, ToolCall

from ._tool_agent import ToolAgent, parse_json

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_RESULT = "<tool_response>"
_TAG_OR_STRING = re.compile(rf'{_OPEN}|{_CLOSE}|(?<!\\)"(?:[^"\\\n]|\\.)*"(?=\s*[:,\]}}])')


class ToolCallingAgent(ToolAgent):
    """The chat template presents the tools, and the model calls them in `<tool_call>` tags."""

    call_tag = _OPEN
    stop = (f"\n{_RESULT}", _CLOSE + _RESULT)  # or the model makes up its tools' results

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        self.tools = info.get("tools", ())
        return super().start(observation, info, task)

    def act(self, reply: Reply) -> Action:
        said, calls, place = [], [], 0
        text = reply.answer.removesuffix(_RESULT)
        while (start := text.find(_OPEN, place)) >= 0:
            said.append(text[place:start])
            start += len(_OPEN)
            # A tag inside a string is part of an argument.
            tags = (found for found in _TAG_OR_STRING.finditer(text, start) if found[0][0] == "<")
            if (tag := next(tags, None)) and tag[0] == _CLOSE:
                calls.append(self._parse(text[start : tag.start()]))
                place = tag.end()
            else:
                calls.append(self._call("", {}, f"{_CLOSE} is missing."))
                place = tag.start() if tag else len(text)
        return Action("".join([*said, text[place:]]).strip() if calls else text, calls)

    def spell(self, action: Action) -> str:
        bodies = (
            json.dumps(
                {"name": call.name, "arguments": call.arguments}, ensure_ascii=False
            ).replace("tool_call>", "tool_call\\u003e")  # an argument may quote the tags
            for call in action.tool_calls
        )
        return "\n".join(filter(None, [action, *(f"{_OPEN}\n{body}\n{_CLOSE}" for body in bodies)]))

    def _parse(self, body: str) -> ToolCall:
        value, error = parse_json(body)
        fields = value if isinstance(value, dict) else {}
        return self._call(fields.get("name"), fields.get("arguments", {}), error)
