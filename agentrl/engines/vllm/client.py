"""One vLLM server's HTTP routes: token ids in, token ids out."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import torch

from agentrl.engines.endpoint import prompt_logprobs
from agentrl.engines.protocol import TOP_LOGPROBS, Request, Sampling
from agentrl.engines.sampling import estimate_drawn
from agentrl.engines.vllm.routing import decoded
from agentrl.episode import Choices
from agentrl.errors import RunError, describe

_HEALTH_SECONDS = 60
_TOKEN_COUNTS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.* (\S+)$", re.MULTILINE)


class UnavailableError(Exception):
    """No answer came, or one that another try may change."""


@dataclass(frozen=True)
class Stretch:
    """What one request sampled."""

    ids: list[int]
    logprobs: list[float]
    finish_reason: str
    """`stop`, `length`, or `abort` after a pause."""
    cached_tokens: int
    drawn_logprobs: list[float]
    routing: Choices | None


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, timeout: float, key: str | None = None
    ) -> None:
        self.url, self._session, self._timeout = url, session, timeout
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def is_healthy(self) -> bool:
        try:
            await self._text("GET", "/health", min(self._timeout, _HEALTH_SECONDS))
        except (UnavailableError, RunError):
            return False
        return True

    async def tokens_computed(self) -> float | None:
        """It grows while replies are being written. None if the server does not say."""
        try:
            text = await self._text("GET", "/metrics", min(self._timeout, _HEALTH_SECONDS))
        except (UnavailableError, RunError):
            return None
        return sum(map(float, counts)) if (counts := _TOKEN_COUNTS.findall(text)) else None

    async def window(self) -> int:
        return int((await self._request("GET", "/v1/models"))["data"][0]["max_model_len"])

    async def model_names(self) -> list[str]:
        """What it was started with, and the names that it serves that under."""
        served = (await self._request("GET", "/v1/models"))["data"]
        return list(dict.fromkeys(m[key] for m in served for key in ("root", "id") if m.get(key)))

    async def sample(self, request: Request, salt: str, seeded: bool) -> Stretch:
        """It has no deadline: only the whole server shows whether a reply is slow or stuck."""
        seed = request.seed if seeded else None
        tops = TOP_LOGPROBS * request.wants_drawn
        answer = await self._complete(request, salt, None, seed=seed, logprobs=tops)
        (choice,) = answer["choices"]
        ids = choice.get("token_ids") or []
        logprobs = (choice.get("logprobs") or {}).get("token_logprobs") or []
        reason = choice.get("finish_reason")
        is_whole = reason == "abort" or (reason in ("stop", "length") and ids)
        if not is_whole or len(ids) != len(logprobs) or None in logprobs:
            raise UnavailableError(
                f"{len(ids)} ids, {len(logprobs)} log-probs and the finish reason {reason!r}"
            )
        cached = ((answer.get("usage") or {}).get("prompt_tokens_details") or {}).get(
            "cached_tokens"
        )
        drawn = _drawn(choice["logprobs"], request.sampling) if tops and ids else []
        routed = choice.get("routed_experts") if request.wants_routing and ids else None
        try:
            routing = decoded(routed, len(request.prompt_ids) + len(ids) - 1)
        except ValueError as error:
            raise UnavailableError(f"routed_experts: {error}") from error
        return Stretch(ids, logprobs, reason, cached or 0, drawn, routing)

    async def logprobs_of(self, ids: Sequence[int], salt: str) -> list[float]:
        """Of each token but the first."""
        request = Request(ids, 1, 0, Sampling())
        answer = await self._complete(request, salt, self._timeout, prompt_logprobs=0)
        try:
            return prompt_logprobs(answer, ids)
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"vLLM at {self.url} gave no log-probs for a prompt.") from error

    async def control(self, route: str, **query: str | int) -> None:
        await self._request("POST", route, query=query)

    async def call_workers(self, method: str, *arguments: object) -> list[Any]:
        """A method of the extension. Returns the result on each worker's receipt."""
        body = {"method": method, "args": [str(argument) for argument in arguments]}
        answer = await self._request("POST", "/collective_rpc", body)
        receipts = (answer.get("results") if isinstance(answer, dict) else None) or [None]
        for receipt in receipts:
            if not isinstance(receipt, dict) or "result" not in receipt:
                problem = receipt.get("error") if isinstance(receipt, dict) else None
                problem = problem or "it gave no receipt. Start it with this version's extension."
                raise RunError(f"vLLM at {self.url} did not take the weights: {problem}")
        return [receipt["result"] for receipt in receipts]

    async def was_changed(self) -> bool:
        """Whether training has replaced the weights that it started with."""
        try:
            nothing = json.dumps({"config": {}, "buckets": []})
            return any(await self.call_workers("agentrl_check", nothing, ""))
        except (RunError, UnavailableError):  # it has no way to take weights
            return False

    async def _complete(
        self, request: Request, salt: str, timeout: float | None, **wanted: int | None
    ) -> Any:
        sampling = request.sampling
        # Every field is spelt out, since a missing one comes from the checkpoint's settings.
        body = {
            "prompt": list(request.prompt_ids),
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "n": 1,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "ignore_eos": True,
            "stop_token_ids": sorted(sampling.stop_ids),
            "stop": list(sampling.stop_strings),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            "add_special_tokens": False,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": salt,
        }
        route = "/v1/completions"
        return _parsed(route, await self._text("POST", route, timeout, body | wanted))

    async def _request(self, method: str, route: str, body: Any = None, query: Any = None) -> Any:
        return _parsed(route, await self._text(method, route, self._timeout, body, query))

    async def _text(
        self, method: str, route: str, timeout: float | None, body: Any = None, query: Any = None
    ) -> str:
        deadline = aiohttp.ClientTimeout(total=timeout)
        try:
            async with self._session.request(
                method,
                self.url + route,
                json=body,
                params=query,
                headers=self._headers,
                timeout=deadline,
            ) as response:
                text = await response.text(errors="replace")
            if response.ok:
                return text
        except (aiohttp.ClientError, TimeoutError) as error:
            raise UnavailableError(f"{route}: {describe(error)}") from error
        problem = f"{route} answered {response.status}: {text[:400]}"
        if response.status >= 500 or response.status in (408, 429):
            raise UnavailableError(problem)
        if response.status == 404 and not route.startswith("/v1"):
            problem += " Was it started with VLLM_SERVER_DEV_MODE=1?"
        raise RunError(f"vLLM at {self.url}: {problem}")


def _parsed(route: str, text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except json.JSONDecodeError as error:
        raise UnavailableError(f"{route}: {describe(error)}") from error


def _drawn(given: dict[str, Any], sampling: Sampling) -> list[float]:
    tops = [sorted(each.values(), reverse=True)[:TOP_LOGPROBS] for each in given["top_logprobs"]]
    padded = [top + [-math.inf] * (TOP_LOGPROBS - len(top)) for top in tops]
    own = torch.tensor(given["token_logprobs"])
    return estimate_drawn(torch.tensor(padded), own, sampling).tolist()
