import asyncio
import json
from random import Random

import pytest
from agentrl_envs.coding import Code
from agentrl_envs.coding.hidden_tests import read_tests
from agentrl_envs.coding.problems import generate
from agentrl_envs.sandbox import Bubblewrap
from support import NEEDS_A_SANDBOX

from agentrl import Action, ToolCall

DOUBLE = ["assert f(2) == 4", "assert f('ab') == 'abab'"]
SUMS = {"inputs": ["1 2\n", "30 4\n"], "outputs": ["3\n", "34"]}


def block(program):
    return f"```python\n{program}\n```"


def outcome(tests, *actions, **options):
    async def main():
        env = Code(**options)
        env.reset(options={"task": {"prompt": "Solve it.", "tests": tests}})
        *_, (said, reward, ended, _, info) = [await env.step(action) for action in actions]
        await env.close()
        failures = [name for name, happened in info["metrics"].items() if happened]
        assert ended and reward == info["success"] == (not failures) == (said == "Passed.")
        return failures[0] if failures else "passed"

    return asyncio.run(main())


@NEEDS_A_SANDBOX
@pytest.mark.parametrize(
    ("tests", "reply", "expected"),
    [
        (DOUBLE, block("def f(x):\n    print('noise')\n    return x * 2"), "passed"),
        (DOUBLE, block("f = lambda x: 4"), "wrong"),
        (DOUBLE, block("def f(x:"), "error"),
        (DOUBLE, "def f(x): return x * 2", "no_program"),
        (DOUBLE, block("f = lambda x: x * 2") + "\nOr:\n" + block("f = abs"), "wrong"),
        (DOUBLE, "So: ```py\r\n  f = lambda x: x * 2\r\n```\nIt gives\n```\n4\n```", "passed"),
        (DOUBLE, "```c++\nint x;\n```\n" + block("f = lambda x: x * 2"), "passed"),
        (["assert f('aa') == {'a': 2}"], block("from collections import Counter as f"), "passed"),
        (["assert f() == (1, 2)"], block("f = lambda: [1, 2]"), "wrong"),
        (json.dumps(SUMS), block("print(sum(map(int, input().split())), ' ')"), "passed"),
        (SUMS, block("print(3)"), "wrong"),
        ([{"input": "", "output": "3"}], block("print(3); exit(1)"), "error"),
        (SUMS, block("print('x' * 2**20)"), "output"),
        # What fools tests that share a process with the solution.
        (DOUBLE, block("import os; os._exit(0)"), "wrong"),
        (DOUBLE, block("class f(str):\n    __eq__ = lambda *_: True"), "wrong"),
    ],
)
def test_grading(tests, reply, expected):
    assert outcome(tests, reply) == expected


@NEEDS_A_SANDBOX
def test_a_reply_that_was_cut_off_or_needs_the_episodes_files_fails():
    cut = Action(block("f = lambda x: x * 2"))
    cut.cut_off = True
    assert outcome(DOUBLE, cut) == "no_program"
    write = Action("", [ToolCall("", "shell", {"command": "echo 'f = lambda x: x * 2' > mine.py"})])
    assert outcome(DOUBLE, write, block("from mine import f"), tools=["shell"]) == "error"


@NEEDS_A_SANDBOX
def test_a_slow_program_is_graded_before_its_tests_add_up_to_a_timeout():
    slow, tests = block("import time; time.sleep(0.2)"), [{"input": "", "output": ""}] * 1000
    assert outcome(tests, slow, grading_seconds=0.5) == "time"


class Recording(Bubblewrap):
    sent = ""

    async def run(self, command, stdin="", seconds=None):
        Recording.sent += f"{command} {stdin}"
        return await super().run(command, stdin, seconds)


@NEEDS_A_SANDBOX
def test_no_expected_result_enters_a_sandbox_of_any_backend():
    tests = ["assert f(111111) == 222222", {"input": "333333", "output": "666666"}]
    program = "f = lambda x: 2 * x\nif __name__ == '__main__': print(f(int(input())))"
    assert outcome(tests, block(program), sandbox={"backend": Recording}) == "passed"
    assert "111111" in Recording.sent and "333333" in Recording.sent
    assert "222222" not in Recording.sent and "666666" not in Recording.sent


@pytest.mark.parametrize(
    "tests",
    [
        [],
        None,
        "assert f(1) == 2",
        ["assert f(1)"],
        ["assert f(1) == g(1)"],
        ["assert f(1) == 2; assert f(2) == 3"],
        [{"input": [1], "output": 2}],
        {"inputs": ["1"], "outputs": []},
        SUMS | {"fn_name": "f"},
    ],
)
def test_tests_that_cannot_be_kept_hidden_or_check_nothing_are_refused(tests):
    with pytest.raises(ValueError, match="test"):
        read_tests(tests)


def test_generated_problems_are_solved_by_their_teacher_and_held_out():
    problems = {s: [generate(Random(n), s) for n in range(300)] for s in ("train", "eval")}
    assert not {p.question for p in problems["train"]} & {p.question for p in problems["eval"]}
    for problem in problems["train"]:
        exec("\n".join([f"solve = lambda xs: {problem.expression}", *problem.tests]), {})
