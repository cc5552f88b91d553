"""Tool calls as plain text, for chat templates that know nothing of tools."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from agentrl import Action, Message, Observation, Prompt, Reply, ToolCall, parse_json

from ._prompted import with_system_text
from ._tool_agent import ToolAgent

_INSTRUCTIONS = Prompt(str(Path(__file__).with_name("react.jinja")))
_OBSERVATION, _INPUT, _FINAL = "Observation:", "Action Input:", "Final Answer:"
_ACTION = re.compile(r"^Action:", re.MULTILINE)
_NEXT_PART = re.compile(rf"^(?:Thought:|{_FINAL})", re.MULTILINE)


class ReactAgent(ToolAgent):
    """The system message presents the tools, and results come back as one user message."""

    stop = (f"\n{_OBSERVATION}",)  # or the model makes up its tools' results

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        messages = super().start(observation, info, task)
        tools = [
            json.dumps(t.get("function", t), ensure_ascii=False) for t in info.get("tools", ())
        ]
        return with_system_text(messages, _INSTRUCTIONS.render(tools=tools)) if tools else messages

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Sequence[Message]:
        seen, shown = super().observe(observation, info), list[Message]()
        for stays, run in groupby(seen, lambda message: message.role in ("assistant", "system")):
            messages = list(run)
            if stays or not any(message.role == "tool" for message in messages):
                shown += map(self._with_calls_spelled, messages)
                continue
            lines = (f"{_OBSERVATION} " * (m.role == "tool") + m.content for m in messages)
            shown.append(Message("user", "\n".join(lines)))
        return shown

    def act(self, reply: Reply) -> Action:
        text, *blocks = _ACTION.split(reply.answer.removesuffix(self.stop[0]))
        calls = []
        for block in blocks:
            name, has_input, arguments = _NEXT_PART.split(block, maxsplit=1)[0].partition(_INPUT)
            value, error = parse_json(arguments) if has_input else ({}, f"{_INPUT} is missing.")
            if not isinstance(value, dict):
                value, error = {}, error or "A tool call's arguments must be a JSON object."
            calls.append(self._numbered(ToolCall("", name.strip(), value, error)))
        return Action((text if calls else text.rpartition(_FINAL)[2]).strip(), calls)

    def spell(self, action: Action) -> str:
        calls = [
            f"Action: {call.name}\n{_INPUT} {json.dumps(call.arguments, ensure_ascii=False)}"
            for call in action.tool_calls
        ]
        return "\n".join(filter(None, [action, *calls])) if calls else f"{_FINAL} {action}"

    def _with_calls_spelled(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        return Message(message.role, self.spell(Action(message.content, message.tool_calls)))
