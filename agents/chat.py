"""The plain chat agent."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import validate_call

from agentrl import Agent, Message, Observation, Prompt


class ChatAgent(Agent):
    """Shows each observation as a user message, and acts with the reply outside its reasoning."""

    @validate_call
    def __init__(
        self,
        *,
        system_prompt: str | None = None,
        user_prompt: str | None = None,
        keep_reasoning: bool = True,
    ) -> None:
        """The prompts are jinja2 templates that see `observation`, `info` and `task`."""
        self._system_prompt = None if system_prompt is None else Prompt(system_prompt)
        self._user_prompt = None if user_prompt is None else Prompt(user_prompt)
        self.keep_reasoning = keep_reasoning
        self._task: Mapping[str, Any] | None = None

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        self._task = task
        messages = list(self.observe(observation, info))
        if self._system_prompt is None:
            return messages
        system = self._system_prompt.render(observation=observation, info=info, task=task)
        if messages and messages[0].role == "system":  # templates allow only one
            system += f"\n\n{messages.pop(0).content}"
        return [Message("system", system), *messages]

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Sequence[Message]:
        if self._user_prompt is not None and isinstance(observation, str):
            observation = self._user_prompt.render(
                observation=observation, info=info, task=self._task
            )
        return super().observe(observation, info)
