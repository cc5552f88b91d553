"""A plugin's source files, found without running it."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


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
        found[path], tree = _read(path)
        for level, parts in _imports(tree):
            bases = path.parents[level - 1 : level] if level else (file.parent, root)
            for base in bases if level or own in (None, parts[0]) else ():
                for place in (base.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    waiting += [place.with_name(f"{place.name}.py"), place / "__init__.py"]
    return found


def _read(path: Path) -> tuple[Source, ast.Module]:
    data = path.read_bytes()
    try:
        tree = ast.parse(importlib.util.decode_source(data))
    except (SyntaxError, ValueError, RecursionError):  # it may be for another Python
        return Source(repr(data), []), ast.Module([], [])
    tree.body = [node for node in tree.body if not _runs_as_a_script(node)]
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return Source(ast.unparse(tree), [each for each in constants if isinstance(each, str)]), tree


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
