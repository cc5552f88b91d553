"""Do our parsers take linear time on the worst text? python -m benchmarks.parsers"""

import timeit
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from agentrl_agents.react import ReactAgent
from agentrl_agents.tool_calling import ToolCallingAgent
from agentrl_envs.math.answers import marked_answer
from agentrl_envs.wordle.text import parse_guess

from agentrl import InputError, Reply, strip_reasoning
from agentrl.config.placement import _devices

SMALL, LARGE = 50_000, 500_000


def _placement(text: str) -> None:
    with suppress(InputError):
        _devices(text)


# Each parser, with a start and then pieces to repeat.
CASES: dict[str, tuple[Callable[[str], object], str, list[str]]] = {
    "reasoning": (strip_reasoning, "<think>", ["<think>", "</think>a", "<"]),
    "guesses": (
        partial(parse_guess, format="tag"),
        "<guess>",
        ["<guess>", "[", " ", "<guess>[a]</guess>"],
    ),
    "tool_calling": (
        lambda text: ToolCallingAgent().act(Reply(text, text)),
        "<tool_call>",
        ["<tool_call>", "</tool_call><tool_call>{", "[", '{"a":'],
    ),
    "react": (
        lambda text: ReactAgent().act(Reply(text, text)),
        "Action: a\nAction Input:",
        ["\nAction:", "\nAction: a\nAction Input: [", "[", "\n", "Final Answer:"],
    ),
    "boxes": (marked_answer, "\\boxed{", ["\\boxed{", "{", "} ", "\\", "\\boxed{1}, "]),
    "labels": (marked_answer, "Answer: ", ["answer ", "Answer:", "\\[", "$$ ", "a ", " ", ". "]),
    "placement": (_placement, "0", [",0", "0", "-", " "]),
}


def seconds(parse: Callable[[str], object], start: str, piece: str, size: int) -> float:
    return min(timeit.repeat(partial(parse, start + piece * (size // len(piece))), number=1))


def main() -> None:
    print(f"parser        slowest at {LARGE:,} characters, and its growth from {SMALL:,}")
    for name, (parse, start, pieces) in CASES.items():
        large, piece = max((seconds(parse, start, piece, LARGE), piece) for piece in pieces)
        growth = large / seconds(parse, start, piece, SMALL)
        print(f"{name:<13} {large * 1000:6.1f} ms  {growth:4.1f}x")


if __name__ == "__main__":
    main()
