"""Tool calls in the format of the model's chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentrl import Action, CallFormat, InputError, Message, Observation, Reply

from ._tool_agent import ToolAgent


class ToolCallingAgent(ToolAgent):
    """The chat template presents the tools, and the model calls them as it was trained to."""

    stop = ToolAgent.call_format.stop

    def adopt(self, call_format: CallFormat | None) -> None:
        if call_format is None:
            raise InputError(
                "tool_calling reads the calls of Qwen, GLM, Llama, Mistral and DeepSeek V3, and "
                "the model's chat template asks for another form. Set agent.id to react."
            )
        own = (each for each in self.stop if each not in self.call_format.stop)
        self.stop = (*call_format.stop, *own)
        super().adopt(call_format)

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        self.tools = info.get("tools", ())
        return super().start(observation, info, task)

    def act(self, reply: Reply) -> Action:
        action = self.call_format.parse(reply.answer, self.tools)
        return Action(action, map(self._numbered, action.tool_calls))

    def spell(self, action: Action) -> str:
        numbered = enumerate(action.tool_calls, self._calls + 1)
        calls = (replace(call, id=call.id or self._id(number)) for number, call in numbered)
        return self.call_format.spell(Action(action, calls))
