"""Tests whose expected results never enter a sandbox. Only their inputs do, one at a time."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..sandbox import SandboxOptions, TimeBudget

_EVALUATE = Path(__file__).with_name("evaluate.py").read_text()
_NO_LITERAL = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError)
_PARSED_ANYWAY = 10_000
_FAILURES = ("no_program", "wrong", "error", "time", "memory", "output")


@dataclass(frozen=True)
class OutputTest:
    """The program reads its standard input and prints."""

    stdin: str
    expected: str
    command = ("python3", "solution.py")

    def accepts(self, printed: str) -> bool:
        return _lines(printed) == _lines(self.expected)


@dataclass(frozen=True)
class ValueTest:
    """An expression has a value. It comes back as a literal, so it has no `__eq__` of its own."""

    stdin: str
    expected: object
    command = ("python3", "-c", _EVALUATE)

    def accepts(self, printed: str) -> bool:
        # A far longer text is wrong, and parsing it would hold up every episode.
        if len(printed) > _PARSED_ANYWAY + 4 * len(repr(self.expected)):
            return False
        try:
            return bool(ast.literal_eval(printed) == self.expected)
        except _NO_LITERAL:
            return False


HiddenTest = OutputTest | ValueTest


def column(task: Mapping[str, Any], name: str) -> Any:
    """In any letter case, as the usual columns of a task file are. None if it is absent."""
    return task.get(name, next((task[key] for key in task if key.strip().lower() == name), None))


def read_tests(given: object) -> list[HiddenTest]:
    """From a task's `tests`."""
    if isinstance(given, str):
        try:
            given = json.loads(given)
        except json.JSONDecodeError as error:
            raise ValueError(f"`tests` as text must be JSON: {error}") from None
    match given:
        case {"inputs": list(inputs), "outputs": list(outputs), **rest} if not rest.get("fn_name"):
            if len(inputs) != len(outputs):
                raise ValueError(f"`tests` has {len(inputs)} inputs and {len(outputs)} outputs")
            given = [{"input": i, "output": o} for i, o in zip(inputs, outputs, strict=True)]
    if not isinstance(given, list) or not given:
        raise ValueError(f"`tests` must be a list of one test or more, got {given!r:.200}")
    return [_read_test(each) for each in given]


def _read_test(given: object) -> HiddenTest:
    match given:
        case {"input": str(stdin), "output": str(expected)}:
            return OutputTest(stdin, expected)
        case str() if test := _read_assert(given):
            return test
    raise ValueError(
        "a test is `assert EXPRESSION == LITERAL`, or has the texts `input` and `output`; "
        f"got {given!r:.200}"
    )


def _read_assert(source: str) -> ValueTest | None:
    try:
        match ast.parse(source.strip()).body:
            case [ast.Assert(test=ast.Compare(left=left, ops=[ast.Eq()], comparators=[right]))]:
                return ValueTest(ast.unparse(left), ast.literal_eval(right))
    except _NO_LITERAL:
        pass
    return None


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


async def grade(
    program: str | None, tests: Sequence[HiddenTest], options: SandboxOptions, seconds: float
) -> dict[str, Any]:
    """`success`, and `metrics` with the cause of a failure. All the tests share `seconds`."""
    failure: str | None = "no_program"
    if program:
        async with options.make() as untouched:
            failure = await _first_failure(program, tests, TimeBudget(untouched, seconds))
    metrics = {name: float(name == failure) for name in _FAILURES}
    return {"success": failure is None, "metrics": metrics}


async def _first_failure(
    program: str, tests: Sequence[HiddenTest], sandbox: TimeBudget
) -> str | None:
    if not (await sandbox.run(["sh", "-c", "exec cat > solution.py"], stdin=program)).ok:
        return "error"
    for test in tests:
        result = await sandbox.run(test.command, stdin=test.stdin)
        if not result.ok:
            return result.limit or "error"
        if not test.accepts(result.stdout):
            return "wrong"
    return None
