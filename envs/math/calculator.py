"""Exact arithmetic on a model's expression. It is parsed, never evaluated as Python."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction

from agentrl import ToolError, tool

_MAX_CHARACTERS = 200
_MAX_BITS = 4000


def _power(base: Fraction, exponent: Fraction) -> Fraction:
    if exponent.denominator != 1:
        raise ToolError("An exponent must be a whole number.")
    if _bits(base) * abs(exponent) > 2 * _MAX_BITS:
        raise ToolError("The result is too large.")
    return base ** int(exponent)


_OPERATORS: dict[type[ast.operator], Callable[[Fraction, Fraction], Fraction | int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}


@tool
def calculator(expression: str) -> str:
    """Work out an expression of numbers, + - * / // % ^ and brackets."""
    if len(expression) > _MAX_CHARACTERS:
        raise ToolError(f"An expression has at most {_MAX_CHARACTERS} characters.")
    try:
        return str(_value(ast.parse(expression.strip().replace("^", "**"), mode="eval").body))
    except ZeroDivisionError:
        raise ToolError("Division by zero.") from None
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise ToolError("That is not an expression of numbers, + - * / // % ^.") from None


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            value = Fraction(str(number))
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            value = -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            value = Fraction(_OPERATORS[type(op)](_value(left), _value(right)))
        case _:
            raise SyntaxError
    if _bits(value) > _MAX_BITS:
        raise ToolError("The result is too large.")
    return value


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())
