"""A model behind an OpenAI-compatible endpoint, through the official client."""

import asyncio
import json
import logging
import os
import random
import re
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from agentrl.redaction import BLANK, redacted
from agentrl.textfiles import valid_unicode

MAX_REPLY_BYTES = 2**26
_RETRIES = 3
_MAY_BE_REFUSED = re.compile(r"\b(max_tokens|temperature|top_p|seed)\b")
_UNSUPPORTED = re.compile(
    r"unsupported|not (support|permit|allow)|unknown|unrecognized|extra_forbidden|deprecated|both",
    re.IGNORECASE,
)
_log = logging.getLogger(__name__)


class EndpointError(RuntimeError):
    """The endpoint gave no usable answer, even after retries."""


@dataclass
class _Learnt:
    """About one served model, by all the calls to it."""

    last_answer: float = 0.0
    refused: set[str] = field(default_factory=set)


@cache
def _learnt(url: str, model: str) -> _Learnt:
    return _Learnt()


@dataclass(frozen=True)
class Endpoint:
    """A client for a model behind an OpenAI-compatible API.

    Failed requests are retried. Each method raises `EndpointError` if it gets no usable answer.
    """

    url: str
    """The API's base URL, which usually ends in `/v1`."""
    model: str
    """The model's name on that server."""
    api_key: str | None = field(default=None, repr=False)
    """The key to send. With None, no key is sent."""
    timeout: float = 300
    """Seconds for each attempt, and for a rate limit that lets no request through."""

    async def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> dict[str, Any]:
        """Return a chat completion's first choice, with `message`, `finish_reason` and `usage`.

        `messages` are dicts in OpenAI's form. `fields`, such as `max_tokens`, go into the request.
        """
        for _ in range(1 + _RETRIES):
            match answer := await self._post("chat/completions", {"messages": messages, **fields}):
                case {"choices": [{"finish_reason": "abort"}, *_]}:
                    continue
                case {"choices": [{"message": dict(message)} as choice, *_]}:
                    usage = answer.get("usage") or {}
                    return {**choice, "message": _with_text(message), "usage": usage}
            break
        raise EndpointError(redacted(f"{self.url} gave no chat completion: {str(answer)[:200]}"))

    async def reward(self, messages: Sequence[Mapping[str, Any]]) -> float:
        """Return a reward model's raw score of a chat, from vLLM's `/pooling` route."""
        # By default a classifier's score would go through a sigmoid, which flattens the high ones.
        match answer := await self._post(
            "pooling", {"messages": messages, "use_activation": False}
        ):
            # One score for the chat, or one for each token.
            case {
                "data": [{"data": [int() | float() as score] | [*_, [int() | float() as score]]}]
            }:
                return float(score)
        raise EndpointError(redacted(f"{self.url} gave no single score: {str(answer)[:200]}"))

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        """Return the log-probability of each token after the first. The server must be vLLM."""
        body = {"prompt": list(ids), "max_tokens": 1, "prompt_logprobs": 0}
        answer = await self._post("completions", body)
        try:
            return prompt_logprobs(answer, ids)
        except (LookupError, TypeError, ValueError) as error:
            problem = f"{self.url} gave no log-probs for a prompt: {str(answer)[:200]}"
            raise EndpointError(redacted(problem)) from error

    async def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these tokens. The server must be vLLM."""
        match answer := await self._post("detokenize", {"tokens": list(ids)}):
            case {"prompt": str(text)}:
                return text
        raise EndpointError(redacted(f"{self.url} decoded no tokens: {str(answer)[:200]}"))

    @property
    def _key(self) -> str:
        return (self.api_key or "").strip()  # a file of variables from Windows leaves a \r

    async def _post(self, route: str, body: dict[str, Any]) -> Any:
        import openai  # slow to import, and most runs have no endpoint

        learnt, started, pause = _learnt(self.url, self.model), time.monotonic(), 1.0
        while True:
            sent = _accepted({"model": self.model, **body}, learnt.refused)
            try:
                text = await self._send(route, sent)
                learnt.last_answer = time.monotonic()
                return json.loads(text)
            except openai.APIStatusError as error:
                problem = f"status {error.status_code}, {error.response.text[:2000]}"
                if error.status_code == 404 and not self.url.rstrip("/").endswith("/v1"):
                    problem += ". The URL usually ends in /v1"
                if error.status_code in (400, 422) and self._learns_from(problem, sent):
                    continue
                # The client's few retries do not outlast a queue of hundreds of episodes.
                is_moving = time.monotonic() - max(started, learnt.last_answer) < self.timeout
                if error.status_code != 429 or "insufficient_quota" in problem or not is_moving:
                    break
                await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 30)))
            except (openai.OpenAIError, ValueError, RecursionError) as error:
                cause = error.__cause__ or error
                problem = f"{type(error).__name__} {cause}"
                break
        if self._key:  # some servers quote it back
            problem = problem.replace(self._key, BLANK)
        raise EndpointError(redacted(f"{self.url} failed: {problem}")[:600])

    async def _send(self, route: str, body: dict[str, Any]) -> str:
        import openai

        url = urlsplit(self.url)
        path = url.path.rstrip("/").removesuffix(
            "/v1" if route in ("pooling", "detokenize") else ""
        )
        # The client would add the key and the account in $OPENAI_..., which are for OpenAI alone.
        unsent = ["OpenAI-Organization", "OpenAI-Project", *["Authorization"] * (not self._key)]
        extra = re.findall(r"(?m)^\s*([\w-]+)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        unsent += [name for name in extra if name.lower() != "authorization"]
        hooks = {"response": [_limit_size]}
        async with openai.AsyncOpenAI(
            base_url=url._replace(path=path, query="").geturl(),
            api_key=self._key or "none",
            default_query=dict(parse_qsl(url.query)),
            timeout=self.timeout,
            max_retries=_RETRIES,
            http_client=openai.DefaultAsyncHttpxClient(verify=_tls(), event_hooks=hooks),
        ) as client:
            options: Any = {"headers": dict.fromkeys(unsent, openai.Omit())}
            return await client.post(f"/{route}", cast_to=str, body=body, options=options)

    def _learns_from(self, refusal: str, sent: Mapping[str, Any]) -> bool:
        """Reasoning models refuse some of the usual fields."""
        names = [name for name in _MAY_BE_REFUSED.findall(refusal) if name in sent]
        if not (names and _UNSUPPORTED.search(refusal)):
            return False
        names.sort(key=lambda name: name != "top_p")  # where it takes only one of the two
        refused = _learnt(self.url, self.model).refused
        if names[0] not in refused and names[0] != "max_tokens":
            _log.warning("%s refuses %s, so its own setting applies.", self.model, names[0])
        refused.add(names[0])
        return True


def prompt_logprobs(answer: Any, ids: Sequence[int]) -> list[float]:
    given = answer["choices"][0]["prompt_logprobs"][1:]
    return [float(of[str(token)]["logprob"]) for token, of in zip(ids[1:], given, strict=True)]


def _accepted(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    if "max_tokens" in refused and "max_tokens" in body:
        body["max_completion_tokens"] = body["max_tokens"]
    return {name: value for name, value in body.items() if name not in refused}


def _with_text(message: dict[str, Any]) -> dict[str, Any]:
    """Its content may come in parts, or as a refusal."""
    content = message.get("content") or message.get("refusal")
    if isinstance(content, list):
        parts = [part if isinstance(part, dict) else {"text": part} for part in content]
        said = (part for part in parts if part.get("type") not in ("reasoning", "thinking"))
        content = "".join(str(part.get("text") or part.get("refusal") or "") for part in said)
    return message if content is None else message | {"content": valid_unicode(str(content))}


async def _limit_size(response: Any) -> None:
    unlimited = response.aiter_bytes

    async def limited(*args: Any, **kwargs: Any) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in unlimited(*args, **kwargs):
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise ValueError(f"a reply has at most {MAX_REPLY_BYTES:,} bytes")
            yield chunk

    response.aiter_bytes = limited


@cache
def _tls() -> Any:
    """A client belongs to one event loop, so each call makes one. This is the slow part."""
    import httpx2

    return httpx2.create_ssl_context()
