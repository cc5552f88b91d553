"""An `eval` that computes data and formulas, and runs no other code.

Several scorers pass the model's answer to `eval`, either directly or through SymPy's parser.
"""

import ast
import sys
from collections.abc import Mapping
from typing import Any

import sympy
from sympy.parsing import sympy_parser

# No attribute, lambda, comprehension or f-string, so a value can come only from a name.
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Name, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop, ast.Call),
)
_FUNCTIONS = (
    *(sympy.Symbol, sympy.Integer, sympy.Float, sympy.Rational, sympy.Function),
    *(sympy.sqrt, sympy.cbrt, sympy.root, sympy.Max, sympy.Min, sympy.Pow, abs, pow),
)


def inert_eval(source: str, *namespaces: Mapping[str, Any]) -> Any:
    tree = ast.parse(source.lstrip(" \t"), mode="eval")
    names: dict[str, Any] = {}
    for node in ast.walk(tree):
        if not isinstance(node, _SYNTAX):
            raise ValueError(f"{type(node).__name__} is not allowed in an answer")
        if isinstance(node, ast.Name):
            found = [each[node.id] for each in namespaces if node.id in each]
            if not found or not _is_mathematical(found[-1]):
                raise NameError(f"{node.id} is not allowed in an answer")
            names[node.id] = found[-1]
    return eval(compile(tree, "<answer>", "eval"), {"__builtins__": {}}, names)


def _is_mathematical(value: object) -> bool:
    """SymPy's functions parse the strings that they are given, which comes back to `inert_eval`."""
    is_listed = any(value is each for each in _FUNCTIONS)
    return is_listed or isinstance(value, sympy.Atom | sympy.FunctionClass)


def replace_eval() -> None:
    """For good, so call it only in a process that does nothing but score."""
    own = [module for name, module in sys.modules.items() if name.startswith("reasoning_gym.")]
    for module in (*own, sympy_parser):
        vars(module)["eval"] = inert_eval
