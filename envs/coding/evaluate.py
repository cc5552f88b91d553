"""Runs in the sandbox: prints an expression's value, given the names of `solution.py`.

The solution shares this process, so nothing here is trusted. It can only choose its own answer.
"""

import os
import sys


def plain(value: object) -> object:
    """A Counter, a named tuple or a NumPy array has no literal of its own."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, dict):
        return {plain(key): plain(each) for key, each in value.items()}
    for kind in (list, tuple):
        if isinstance(value, kind):
            return kind(map(plain, value))
    return value


if __name__ == "__main__":
    expression = sys.stdin.read()
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # what the solution prints is not its answer
        answer.write(repr(plain(eval(expression, vars(__import__("solution"))))))
