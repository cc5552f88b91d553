"""Actions to try on an environment that nothing is known about."""

import re
from collections.abc import Iterator, Mapping, Sequence
from random import Random
from typing import Any

from agentrl.env.outcomes import Outcome
from agentrl.env.tasks.source import Task
from agentrl.episode import Action, ToolCall

_HUGE = 100_000
_ODD_TEXTS = (
    "",
    " \n\t ",
    "no such move " * (_HUGE // 13),
    "9" * _HUGE,
    "-1",
    "nan",
    "Hmm. 1.2.3, or - 4?",
    "\N{SUPERSCRIPT TWO}",  # a digit to `str.isdigit`, but not to `int`
    "\x00\ufffd\u202e \u4f60\u597d \U0001f3b2",
    "{[(<'\"\\ %s {0} <|im_end|>",
)
_EXTREMES = (
    {"string": "", "integer": 0, "number": 0.0},
    {"string": "x" * _HUGE, "integer": -1, "number": -1e300},
)


def odd_actions(opening: Outcome) -> Iterator[Action]:
    """What a model that is still learning will write sooner or later."""
    yield from map(Action, _ODD_TEXTS)
    if tools := _tools(opening):
        yield _calling("no_such_tool", {})
        yield Action("", [ToolCall("call", "", {}, "That is not valid JSON.")])
    for tool in tools[:8]:
        properties = _plain(tool.get("parameters")).get("properties", {})
        yield _calling(tool["name"], {})
        yield _calling(tool["name"], {name: [None] for name in (*properties, "no_such_argument")})
        for values in _EXTREMES:
            typed = {k: values.get(str(_plain(of).get("type"))) for k, of in properties.items()}
            yield _calling(tool["name"], {k: v for k, v in typed.items() if v is not None})


def plausible_action(task: Task, seen: Sequence[Outcome], rng: Random) -> Action:
    """A digit, a word that was shown, the task's answer, or a call of a tool."""
    words = re.findall(r"\w+", f"{_text(seen[0])} {_text(seen[-1])}") or ["yes"]
    if (tools := _tools(seen[0])) and rng.random() < 0.6:
        tool = rng.choice(tools)
        return _calling(tool["name"], _made_up(tool.get("parameters", {}), words, rng) or {})
    choices = [str(rng.randrange(10)), rng.choice(words)]
    if task.row is not None and "answer" in task.row:
        choices += [str(task.row["answer"]), f"\\boxed{{{task.row['answer']}}}"]
    return Action(rng.choice(choices))


def _plain(schema: object) -> Mapping[str, Any]:
    """A schema may be just `true`. Of a union, such as an optional value, this is the first."""
    if not isinstance(schema, Mapping):
        return {}
    return _plain(schema["anyOf"][0]) if schema.get("anyOf") else schema


def _made_up(given: object, words: Sequence[str], rng: Random) -> Any:
    schema = _plain(given)
    if schema.get("enum"):
        return rng.choice(schema["enum"])
    match schema.get("type"):
        case "object" | None if "properties" in schema:
            required = schema.get("required", ())
            fields = schema["properties"].items()
            return {name: _made_up(of, words, rng) for name, of in fields if name in required}
        case "string":
            return rng.choice(words)
        case "integer" | "number":
            return rng.randrange(10)
        case "boolean":
            return rng.random() < 0.5
        case "array":
            return [_made_up(schema.get("items", {}), words, rng)]
    return None


def _tools(opening: Outcome) -> list[Mapping[str, Any]]:
    tools = (tool.get("function", tool) for tool in opening.info.get("tools", ()))
    return [tool for tool in tools if "name" in tool]


def _calling(name: str, arguments: dict[str, Any]) -> Action:
    return Action("", [ToolCall("call", name, arguments)])


def _text(seen: Outcome) -> str:
    said = seen.observation
    return said if isinstance(said, str) else " ".join(message.content for message in said)
