"""Write docs/api.md from the signatures and docstrings of the public names.

It reads the source and imports none of it, so it needs neither torch nor an optional package.
"""

import ast
import inspect
import tomllib
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))

PUBLIC_MODULES = ("agentrl", "agentrl.advantages", "agentrl.scorers", "agentrl_envs.sandbox")
"""Each name in their `__all__` is public."""
OTHER_NAMES = (
    "agentrl_envs.math.grade",
    "agentrl.model.families.Family",
    "agentrl.model.families.general.TransformersFamily",
)
RECEIVED = {
    "The argument of a loss": "agentrl.trainer.tokens.Tokens",
    "The result of Agent.ask": "agentrl.rollout.agent.Aside",
    "The result of a tool": "agentrl.env.tools.ToolResult",
    "The summary of a run": "agentrl.run.record.Summary",
}
"""Types that users' code is handed, and never has to import."""
INTERNAL = {
    "CallFormat": "opening form markup other_ending results_need_calls __init__ read recovers "
    "with_types shown_id instructions malformed",
    "Episode": "unsettled provoked is_scored",
    "Tokens": "engine_log_ratio sequence joined mapped",
    "Turn": "estimated_mean previous drawn_logprobs routing room charge forget_credit "
    "has_advantage new_inputs opens_row",
}
"""Members that other modules of AgentRL use, and that are no part of the public API."""
EXPLAINED_ON = {
    "Episode": "[Episodes](episodes.md#episode)",
    "Turn": "[Episodes](episodes.md#turn)",
    "Ending": "[Environments](environments.md#endings)",
}
"""Classes whose fields have a table of their own in the manual."""

_OPENING = """\
# Python API

Look up a public class or function. Anything that is not on this page, or among the
[commands and recipe keys](reference.md), is private and may change.
`python scripts/write_api.py` writes this page from the docstrings.

Some signatures use short names for types. `RecipeSource` is a recipe's path, shipped name or dict.
`Floats` is a NumPy array of float64. `Group` is a list of episodes. `Groups` is a list of groups.
"""

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Member(NamedTuple):
    """A function, class, field or constant."""

    name: str
    node: ast.stmt
    about: str

    @property
    def is_field(self) -> bool:
        return isinstance(self.node, ast.Assign | ast.AnnAssign) or "property" in self.decorators

    @property
    def decorators(self) -> list[str]:
        return list(map(ast.unparse, getattr(self.node, "decorator_list", ())))


def api() -> str:
    parts = [_OPENING]
    for module in PUBLIC_MODULES:
        names = [f"{module}.{name}" for name in _exported(module)]
        parts.append(_section(module, {n: n for n in names if n not in PUBLIC_MODULES}))
    parts.append(_section("Grading and model families", {name: name for name in OTHER_NAMES}))
    parts.append(_section("Objects that your code receives", RECEIVED))
    return "\n".join([*parts, _shipped("agents", "agent"), _shipped("environments", "env")])


def find(path: str) -> Member:
    """The definition of a dotted name, through any imports."""
    module, _, name = path.rpartition(".")
    file = _file(module)
    for node in _parsed(file).body:
        if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            start = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            return find(".".join([*start, str(node.module), name]))
    return {member.name: member for member in _defined(_parsed(file).body)}[name]


def public_members(owner: ast.ClassDef) -> list[Member]:
    internal = INTERNAL.get(owner.name, "").split()
    return [
        member
        for member in _defined(owner.body)
        if (member.name == "__init__" or not member.name.startswith("_"))
        and member.name not in (*internal, "model_config")
        and f"{member.name}.setter" not in member.decorators
    ]


def _file(module: str) -> Path:
    package, *rest = module.split(".")
    path = ROOT.joinpath(PROJECT["tool"]["setuptools"]["package-dir"][package], *rest)
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _parsed(file: Path) -> ast.Module:
    return ast.parse(file.read_text(encoding="utf-8"))


def _exported(module: str) -> list[str]:
    node = find(f"{module}.__all__").node
    assert isinstance(node, ast.Assign)
    return list(ast.literal_eval(node.value))


def _defined(body: list[ast.stmt]) -> Iterator[Member]:
    for node, following in pairwise([*body, None]):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield Member(node.name, node, ast.get_docstring(node) or "")
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                match following:
                    case ast.Expr(ast.Constant(str(about))):
                        yield Member(name, node, inspect.cleandoc(about))
                    case _:
                        yield Member(name, node, "")


def _section(title: str, paths: dict[str, str]) -> str:
    links = ", ".join(f"[{name.removeprefix(f'{title}.')}](#{_anchor(name)})" for name in paths)
    entries = (f"### {heading}\n\n{_entry(find(path))}\n" for heading, path in paths.items())
    return "\n".join([f"## {title}\n\n{links}\n", *entries])


def _anchor(heading: str) -> str:
    return heading.lower().replace(".", "").replace(" ", "-")


def _entry(member: Member) -> str:
    if isinstance(node := member.node, Function):
        return f"`{_signature(member.name, node)}`\n\n{_about(member)}"
    if not isinstance(node, ast.ClassDef):
        return f"`{ast.unparse(node)}`\n\n{_about(member)}"
    bases = ", ".join(map(ast.unparse, node.bases))
    parts = [f"`class {node.name}({bases})`" if bases else f"`class {node.name}`", _about(member)]
    # An override without a docstring does what its base class says.
    members = [m for m in public_members(node) if m.about or not _overrides(node, m.name)]
    fields = [each for each in members if each.is_field]
    if page := EXPLAINED_ON.get(node.name):
        listed = ", ".join(f"`{_field(each)}`" for each in fields)
        parts.append(f"{page} explains these members: {listed}.")
    elif fields:
        rows = (f"| `{_cell(_field(each))}` | {_cell(_about(each))} |" for each in fields)
        parts.append("\n".join(["| Field | Meaning |", "|---|---|", *rows]))
    for each in members:
        if each.name == "__init__" and isinstance(each.node, Function):
            parts[0] += f"\n\n`{_signature(node.name, each.node).removesuffix(' -> None')}`"
            parts[1] += f"\n\n{each.about}" if each.about else ""
        elif isinstance(each.node, Function) and not each.is_field:
            about = " ".join(_about(each).split())
            parts.append(f"- `{_signature(each.name, each.node)}`<br>{about}")
    return "\n\n".join(parts)


def _overrides(owner: ast.ClassDef, name: str) -> bool:
    paths = [*OTHER_NAMES, *(f"{m}.{n}" for m in PUBLIC_MODULES for n in _exported(m))]
    names = set(map(ast.unparse, owner.bases))
    bases = [find(path).node for path in paths if path.rpartition(".")[2] in names]
    classes = (base for base in bases if isinstance(base, ast.ClassDef))
    return any(each.name == name for base in classes for each in public_members(base))


def _about(member: Member) -> str:
    return member.about or "Undocumented."


def _signature(name: str, function: Function) -> str:
    arguments = ast.unparse(function.args).removeprefix("self").removeprefix(", ")
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    return f"{'async ' * isinstance(function, ast.AsyncFunctionDef)}{name}({arguments}){returns}"


def _field(member: Member) -> str:
    node = member.node
    match getattr(node, "annotation", None) or getattr(node, "returns", None):
        case None:
            return member.name
        case ast.Name(name) if name.startswith("_"):  # a descriptor, which says nothing to a reader
            return member.name
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([kind, *_])) | kind:
            default = getattr(node, "value", None)
            shown = f" = {ast.unparse(default)}" if isinstance(default, ast.Constant) else ""
            return f"{member.name}: {ast.unparse(kind)}{shown}"


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _shipped(noun: str, kind: str) -> str:
    lines = [f"## Shipped {noun}\n", f"| `{kind}.id` | Import | Summary |", "|---|---|---|"]
    for name, target in PROJECT["project"]["entry-points"][f"agentrl.{kind}s"].items():
        module, _, defined = target.partition(":")
        summary = _cell(_about(find(f"{module}.{defined}")).partition("\n\n")[0])
        lines.append(f"| `{name}` | `from {module} import {defined}` | {summary} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(api(), encoding="utf-8")
