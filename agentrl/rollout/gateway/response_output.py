"""An answer as the items of the Responses API, and as the events that build them up."""

import json
from collections.abc import Iterator

from agentrl.rollout.gateway.wire import Answer, Json


def output_of(answer: Answer, with_summary: bool) -> list[Json]:
    action, stem, items = answer.action, answer.id.removeprefix("resp_"), list[Json]()
    if text := answer.reasoning:
        items.append(
            {
                "type": "reasoning",
                "id": f"rs_{stem}",
                "content": [{"type": "reasoning_text", "text": text}],
                "summary": [{"type": "summary_text", "text": text}] * with_summary,
                "encrypted_content": f"rs_{stem}",  # for clients that send back nothing else
            }
        )
    if action or not action.tool_calls:
        items.append(
            {
                "type": "message",
                "id": f"msg_{stem}",
                "role": "assistant",
                "status": "incomplete" if action.cut_off else "completed",
                "content": [{"type": "output_text", "text": str(action), "annotations": []}],
            }
        )
    return items + [
        {
            "type": "function_call",
            "id": f"fc_{stem}_{place}",
            "status": "completed",
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments),
        }
        for place, call in enumerate(action.tool_calls)
    ]


def usage_of(answer: Answer) -> Json:
    return {
        "input_tokens": answer.prompt_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": answer.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": answer.prompt_tokens + answer.completion_tokens,
    }


def events_of(response: Json) -> Iterator[Json]:
    unknown: Json = {
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    for kind in ("created", "in_progress"):
        yield _event(kind, response=response | unknown)
    for index, item in enumerate(response["output"]):
        empty: Json = {"status": "in_progress", "content": [], "summary": [], "arguments": ""}
        begun = {name: empty.get(name, value) for name, value in item.items()}
        yield _event("output_item.added", output_index=index, item=begun)
        for event in _filling(item):
            yield event | {"item_id": item["id"], "output_index": index}
        yield _event("output_item.done", output_index=index, item=item)
    yield _event(response["status"], response=response)


def _filling(item: Json) -> Iterator[Json]:
    if item["type"] == "function_call":
        yield _event("function_call_arguments.delta", delta=item["arguments"])
        yield _event("function_call_arguments.done", arguments=item["arguments"])
    for part in item.get("content", ()):
        more: Json = {"logprobs": []} if part["type"] == "output_text" else {}
        yield from _part_events(part, "content_part", part["type"], content_index=0, **more)
    for part in item.get("summary", ()):
        kinds = "reasoning_summary_part", "reasoning_summary_text"
        yield from _part_events(part, *kinds, summary_index=0)


def _part_events(part: Json, part_kind: str, text_kind: str, **place: object) -> Iterator[Json]:
    yield _event(f"{part_kind}.added", part=part | {"text": ""}, **place)
    yield _event(f"{text_kind}.delta", delta=part["text"], **place)
    yield _event(f"{text_kind}.done", text=part["text"], **place)
    yield _event(f"{part_kind}.done", part=part, **place)


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}
