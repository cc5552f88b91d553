"""Tool calls in the format of Qwen3's and Qwen2.5's chat templates."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl import Action, Message, Observation, Reply, ToolCall

from ._tool_agent import ToolAgent, parse_json

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class ToolCallingAgent(ToolAgent):
    """The chat template presents the tools, and the model calls them in `<tool_call>` tags."""

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        self.tools = info.get("tools", ())
        return super().start(observation, info, task)

    def act(self, reply: Reply) -> Action:
        text, *blocks = reply.answer.split(_OPEN)
        said, calls = [text], []
        for block in blocks:
            body, closed, after = block.partition(_CLOSE)
            said.append(after)
            calls.append(
                self._parse(body) if closed else self._call("", {}, f"{_CLOSE} is missing.")
            )
        return Action("".join(said).strip() if calls else text, calls)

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
