"""An OpenEnv server's environment, with one session for each episode."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, JsonValue, NonNegativeFloat, validate_call

from agentrl import Action, ActionError, Env, Message, Prompt, ToolCall, register

from ..extras import refuse_unknown
from .actions import ActionType

if TYPE_CHECKING:
    from .session import Session

_PROMPT = "{% if instruction %}{{ instruction }}\n\n{% endif %}{{ observation }}"
_Step = tuple[Any, float, bool, bool, dict[str, Any]]


@register("openenv")
class OpenEnv(Env):
    """The environment of a running OpenEnv server."""

    @validate_call
    def __init__(
        self,
        *,
        url: Annotated[str, Field(pattern=r"^https?://[^/]")],
        options: dict[str, JsonValue] | None = None,
        eval_options: dict[str, JsonValue] | None = None,
        show: list[str] | None = None,
        prompt: str = _PROMPT,
        wait: NonNegativeFloat = 45,
    ) -> None:
        self._url, self._show, self._wait = url.rstrip("/"), show, wait
        self._options = {"train": options or {}, "eval": (options or {}) | (eval_options or {})}
        self._prompt = Prompt(prompt, ["instruction", "observation"])
        self._session: Session | None = None

    async def reset(  # type: ignore[override]
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        from .session import Session  # aiohttp is slow to import

        super().reset(seed=seed)
        await self.close()
        task, split = (options or {}).get("task"), (options or {}).get("split", "train")
        self._session = session = Session(self._url)
        self._actions = ActionType(await session.action_schema())
        arguments = {"seed": seed} | self._options[split] | (task or {})
        result = await session.reset(arguments, self._wait)
        self._requests = [("reset", arguments)]
        if result["done"]:
            raise RuntimeError(f"{self._url} ended the episode in its reset: {result}")
        refuse_unknown("The observation", "field", self._show or (), result["observation"])
        info = _info(result)
        if self._actions.is_tool_call:
            listed = await session.request("step", {"type": "list_tools"})
            info["tools"] = [_as_schema(tool) for tool in listed["observation"]["tools"]]
        instruction, shown = self._actions.instruction, self._text(result)
        return self._prompt.render(instruction=instruction, observation=shown), info

    async def step(self, action: str) -> _Step:  # type: ignore[override]
        if self._actions.is_tool_call:
            return await self._call_tools(action.tool_calls if isinstance(action, Action) else ())
        try:
            typed = self._actions.read(str(action))
        except ValueError as error:
            return _refusal(str(error))
        return await self._send(typed)

    async def _send(self, typed: dict[str, Any]) -> _Step:
        from .session import ServerError

        assert self._session is not None
        try:
            result = await self._session.request("step", typed)
        except ServerError as error:
            if (complaint := self._actions.complaint(typed, error.details)) is not None:
                return _refusal(complaint)
            if error.details and await self._fails_again(typed):
                raise ActionError(str(error)) from error
            raise
        self._requests.append(("step", typed))
        text = _tool_result(result) if self._actions.is_tool_call else self._text(result)
        return text, float(result["reward"] or 0), result["done"], False, _info(result)

    async def _fails_again(self, typed: dict[str, Any]) -> bool:
        """A server does not say whose fault an error is. The action's would repeat in a replay."""
        from .session import ServerError

        assert self._session is not None
        for kind, data in [*self._requests, ("step", typed)]:
            try:
                await self._session.request(kind, data)
            except ServerError as error:
                return data is typed and bool(error.details)
        return False

    async def _call_tools(self, calls: tuple[ToolCall, ...]) -> _Step:
        """A reply with no call ends the episode, since the server takes nothing else."""
        results, total, is_over, info = [], 0.0, not calls, dict[str, Any]()
        for call in calls:
            text = call.error or "Not run, since the episode is over."
            if not (is_over or call.error):
                typed = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
                text, reward, is_over, _, info = await self._send(typed)
                total += reward
            results.append(Message("tool", text, call.id))
        return results or "Done.", total, is_over, False, info

    def _text(self, result: dict[str, Any]) -> str:
        """Metadata is not shown by default, since servers often keep the answer there."""
        observation = result["observation"]
        names = self._show or [name for name in observation if name != "metadata"]
        shown = {name: observation[name] for name in names if name in observation}
        match list(shown.values()):
            case []:
                return ""
            case [str(text)]:
                return text
        return "\n".join(f"{name}: {_as_text(value)}" for name, value in shown.items())

    async def close(self) -> None:  # type: ignore[override]
        if self._session is not None:
            await self._session.close()
            self._session = None


def _refusal(complaint: str) -> _Step:
    return f"That is not a valid action. {complaint}", 0.0, False, False, {}


def _info(result: dict[str, Any]) -> dict[str, Any]:
    return {"metadata": result["metadata"]} if result.get("metadata") else {}


def _as_schema(tool: dict[str, Any]) -> dict[str, Any]:
    about = {"name": tool["name"], "description": tool["description"]}
    return {"type": "function", "function": about | {"parameters": tool["input_schema"]}}


def _tool_result(result: dict[str, Any]) -> str:
    observation = result["observation"]
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    match observation.get("result", observation):
        case {"content": [*parts]} if all("text" in part for part in parts):
            return "\n".join(part["text"] for part in parts)
        case other:
            return _as_text(other)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
