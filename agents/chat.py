"""The plain chat agent."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentrl import InputError, Message, Observation

from ._prompted import PromptedAgent


class ChatAgent(PromptedAgent):
    """Shows each observation as a user message, and acts with the reply outside its reasoning."""

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        if info.get("tools"):
            raise InputError("The environment offers tools. Set agent.id to tool_calling or react.")
        return super().start(observation, info, task)
