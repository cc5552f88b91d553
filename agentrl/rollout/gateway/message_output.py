"""An answer as a message of Anthropic's API, the events that build it up, and its errors."""

import json
from collections.abc import Iterator

from agentrl.rollout.gateway.wire import Answer, ChatRequest, Json, RefusalError

_ERRORS = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}


def message_of(request: ChatRequest, answer: Answer, thinking: str | None) -> Json:
    """`thinking` is the text of its thinking block, if it is to have one."""
    action, blocks = answer.action, list[Json]()
    if thinking is not None:
        blocks.append({"type": "thinking", "thinking": thinking, "signature": answer.id})
    if action or not action.tool_calls:
        blocks.append({"type": "text", "text": str(action)})
    for call in action.tool_calls:
        about = {"id": call.id, "name": call.name, "input": call.arguments}
        blocks.append({"type": "tool_use", **about})
    stop = next((each for each in request.stop if action.reply.endswith(each)), None)
    reason = "tool_use" if action.tool_calls else "stop_sequence" if stop else "end_turn"
    reason = "max_tokens" if action.cut_off else reason
    usage = {"input_tokens": answer.prompt_tokens, "output_tokens": answer.completion_tokens}
    return {
        "id": answer.id,
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": reason,
        "stop_sequence": stop if reason == "stop_sequence" else None,
        "usage": usage | {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0},
    }


def anthropic_error(refusal: RefusalError) -> Json:
    # Clients look for these words, to know that they must shorten the chat.
    words = "prompt is too long. " if refusal.code == "context_length_exceeded" else ""
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{words}{refusal}"}}


def events_of(message: Json) -> Iterator[Json]:
    ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    unknown = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | dict.fromkeys(ending) | unknown}
    for index, block in enumerate(message["content"]):
        if block["type"] == "tool_use":
            empty: Json = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}
