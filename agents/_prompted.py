"""What all shipped agents have in common: prompts."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import validate_call

from agentrl import Agent, InputError, Message, Observation, Prompt

_VARIABLES = ("observation", "info", "task")


class PromptedAgent(Agent):
    @validate_call
    def __init__(
        self,
        *,
        system_prompt: str | None = None,
        user_prompt: str | None = None,
        keep_reasoning: bool = True,
    ) -> None:
        """The prompts are jinja2 templates that see `observation`, `info` and `task`."""
        self._system_prompt = None if system_prompt is None else Prompt(system_prompt, _VARIABLES)
        self._user_prompt = None if user_prompt is None else Prompt(user_prompt, _VARIABLES)
        self.keep_reasoning = keep_reasoning
        self._task: Mapping[str, Any] | None = None

    def start(
        self, observation: Observation, info: Mapping[str, Any], task: Mapping[str, Any] | None
    ) -> Sequence[Message]:
        self._task = task
        if inspect.iscoroutinefunction(self.observe):
            raise InputError("For an async observe, subclass agentrl.Agent. Or ask in rewrite.")
        messages = self.observe(observation, info)
        if self._system_prompt is None:
            return messages
        system = self._system_prompt.render(observation=observation, info=info, task=task)
        return with_system_text(messages, system)

    def observe(self, observation: Observation, info: Mapping[str, Any]) -> Sequence[Message]:
        if self._user_prompt is not None and isinstance(observation, str):
            observation = self._user_prompt.render(
                observation=observation, info=info, task=self._task
            )
        return super().observe(observation, info)


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    """Put `text` first in the system message, since templates allow only one."""
    if messages and messages[0].role == "system":
        return [Message("system", f"{text}\n\n{messages[0].content}"), *messages[1:]]
    return [Message("system", text), *messages]
