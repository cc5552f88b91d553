"""A model behind an OpenAI-compatible HTTP endpoint: messages in, text out."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentrl.redaction import BLANK

_ATTEMPTS = 4
_FIRST_PAUSE_SECONDS = 0.5
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)


class EndpointError(RuntimeError):
    """The endpoint gave no usable answer, even after retries."""


@dataclass(frozen=True)
class Endpoint:
    """The client for a judge, a reward model or a model to evaluate. `url` usually ends in /v1."""

    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 300
    """Seconds for each attempt."""

    async def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> dict[str, Any]:
        """The first choice of a chat completion: `message`, `finish_reason` and `usage`."""
        url = f"{self.url.rstrip('/')}/chat/completions"
        match answer := await self._post(url, {"messages": messages, **fields}):
            case {"choices": [{"message": dict()} as choice, *_]}:
                return {**choice, "usage": answer.get("usage") or {}}
        raise EndpointError(f"{url} gave no chat completion: {str(answer)[:200]}")

    async def reward(self, messages: Sequence[Mapping[str, Any]]) -> float:
        """A reward model's score of a chat, from vLLM's pooling route."""
        url = f"{self.url.rstrip('/').removesuffix('/v1')}/pooling"
        # By default a classifier's score would go through a sigmoid, which flattens the high ones.
        match answer := await self._post(url, {"messages": messages, "use_activation": False}):
            # One score for the chat, or one for each token.
            case {
                "data": [{"data": [int() | float() as score] | [*_, [int() | float() as score]]}]
            }:
                return float(score)
        raise EndpointError(f"{url} gave no single score: {str(answer)[:200]}")

    async def _post(self, url: str, body: dict[str, Any]) -> Any:
        import aiohttp  # slow to import, and most runs have no endpoint

        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        timeout = aiohttp.ClientTimeout(total=self.timeout)
        async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
            for attempt in range(_ATTEMPTS):
                if attempt:
                    await asyncio.sleep(_FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
                try:
                    async with session.post(url, json={"model": self.model, **body}) as response:
                        text = await response.text(errors="replace")
                    if response.ok:
                        return json.loads(text)
                except (aiohttp.ClientError, TimeoutError, json.JSONDecodeError) as error:
                    problem = f"{type(error).__name__} {error}"
                    continue
                problem = f"status {response.status}, {text}"
                if response.status not in _WORTH_RETRYING:
                    break
        if self.api_key:  # some servers quote it back
            problem = problem.replace(self.api_key, BLANK)
        raise EndpointError(f"{url} failed: {problem[:400]}")
