"""Which API answers at which path of an episode's URL."""

from agentrl.rollout.gateway.completions import Completions
from agentrl.rollout.gateway.messages import Messages
from agentrl.rollout.gateway.responses import Responses
from agentrl.rollout.gateway.wire import Answerer, Json, RefusalError

# OpenAI's fields and Anthropic's, since both list their models at one path.
_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "agentrl"} | {
    "type": "model",
    "display_name": "policy",
    "created_at": "1970-01-01T00:00:00Z",
    "lifecycle": "active",
}


class Routes:
    def __init__(self, answerer: Answerer) -> None:
        self._completions = Completions(answerer)
        self._responses = Responses(answerer)
        self._messages = Messages(answerer)

    async def answer(self, method: str, route: str, body: bytes) -> Json | str:
        """Text is a stream of server-sent events."""
        match method, *route.split("/"):
            case "POST", "chat", "completions":
                return await self._completions.reply(body)
            case "POST", "responses":
                return await self._responses.reply(body)
            case "POST", "responses", "input_tokens":
                tokens = self._responses.count(body)
                return {"object": "response.input_tokens", "input_tokens": tokens}
            case "POST", "messages":
                return await self._messages.reply(body)
            case "POST", "messages", "count_tokens":
                return {"input_tokens": self._messages.count(body)}
            case "GET", "models":
                return {"object": "list", "data": [_MODEL], "has_more": False}
            case "GET", "models", *name:  # the policy answers to any
                return _MODEL | {"id": "/".join(name)}
        served = "chat/completions, responses and messages"
        raise RefusalError(f"The gateway serves {served}, not {method} {route}.", 404)
