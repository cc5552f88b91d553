"""A plugin's code in a form to compare: its source files, or else an object's bytecode."""

import ast
import dis
import importlib.util
import inspect
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple


class Source(NamedTuple):
    code: str
    """Without comments, layout and any `if __name__ == "__main__"` block."""
    strings: list[str]


def local_sources(file: Path) -> dict[Path, Source]:
    """It, and all that it imports from its own folder or package, directly or not."""
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    # Beside an installed package lie all the others.
    is_installed = root.name in ("site-packages", "dist-packages")
    own = file.relative_to(root).parts[0].removesuffix(".py") if is_installed else None
    found, waiting = dict[Path, Source](), [file]
    while waiting:
        if (path := waiting.pop()) in found or not path.is_file():
            continue
        found[path], imports = _parsed(path.read_bytes())
        for level, parts in imports:
            bases = path.parents[level - 1 : level] if level else (file.parent, root)
            for base in bases if level or own in (None, parts[0]) else ():
                for place in (base.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    waiting += [place.with_name(f"{place.name}.py"), place / "__init__.py"]
    return found


def code_of(value: Any) -> Iterator[str]:
    """Of a class or a function from a script or a notebook, whose other lines do not count."""
    if isinstance(value, partial):  # its name has its arguments
        yield from code_of(value.func)
    elif isinstance(value, CodeType):
        yield from (value.co_code.hex(), *value.co_names)
        for constant in value.co_consts:
            in_order = sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
            yield from code_of(constant) if isinstance(constant, CodeType) else [repr(in_order)]
    elif inspect.isfunction(value):
        yield from code_of(inspect.unwrap(value).__code__)
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield repr(list(filter(_is_constant, defaults)))
    else:
        own = value if isinstance(value, type) else type(value)
        kinds = [each for each in own.__mro__ if each.__module__ == own.__module__]
        members = [(n, _function_in(m)) for kind in kinds for n, m in vars(kind).items()]
        functions = [member for _, member in members if inspect.isfunction(member)]
        steps = (step for function in functions for step in dis.get_instructions(function))
        counters = {step.argval for step in steps if step.opname == "STORE_ATTR"}
        for name, member in members:
            if inspect.isfunction(member):
                yield from code_of(member)
            elif _is_constant(member) and name not in counters and not name.startswith("__"):
                yield repr((name, member))


def _function_in(member: Any) -> Any:
    """That of a static or class method, a property or a tool."""
    inner = (getattr(member, name, None) for name in ("__func__", "fget", "_function"))
    return next(filter(inspect.isfunction, inner), member)


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, str | int | float)


@lru_cache(256)  # each start of a run reads every plugin of this process several times
def _parsed(data: bytes) -> tuple[Source, list[tuple[int, list[str]]]]:
    try:
        tree = ast.parse(importlib.util.decode_source(data))
    except (SyntaxError, ValueError, RecursionError):  # it may be for another Python
        return Source(repr(data), []), []
    tree.body = [node for node in tree.body if not _runs_as_a_script(node)]
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = [each for each in constants if isinstance(each, str)]
    return Source(ast.unparse(tree), strings), list(_imports(tree))


def _runs_as_a_script(node: ast.stmt) -> bool:
    is_guard = isinstance(node, ast.If) and not node.orelse
    return is_guard and ast.unparse(node).startswith("if __name__ == '__main__':")


def _imports(tree: ast.Module) -> Iterator[tuple[int, list[str]]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)
