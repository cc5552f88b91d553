"""Saying what is wrong with a recipe, in the recipe's own terms."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from agentrl.config.mix import MemberConfig
from agentrl.config.plain_data import outside_mix
from agentrl.config.playing import PlayerConfig
from agentrl.config.schema import Recipe
from agentrl.config.section import Section
from agentrl.errors import suggest


def recipe_keys(section: type[Section] = Recipe, prefix: str = "") -> Iterator[str]:
    """Every dotted key, sections included, but not those inside `mix` or a player's `agent`."""
    for name, field in section.model_fields.items():
        yield prefix + name
        is_repeat = prefix + name == "mix" or (section is PlayerConfig and name == "agent")
        if (inner := section_in(field)) is not None and not is_repeat:
            yield from recipe_keys(inner, f"{prefix}{name}.{'NAME.' * holds_several(field)}")


def holds_several(field: FieldInfo) -> bool:
    """Whether it has a section for each name that the user gives."""
    return get_origin(field.annotation) is dict and section_in(field) is not None


def section_in(field: FieldInfo) -> type[Section] | None:
    kinds = (field.annotation, *get_args(field.annotation))
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, Section)), None)


def explain(error: ValidationError, prefix: str = "") -> str:
    """A line for each problem, starting with its key."""
    return "\n".join(_explain_one(problem, prefix) for problem in error.errors())


def _explain_one(problem: ErrorDetails, prefix: str) -> str:
    key = prefix + ".".join(str(part) for part in problem["loc"])
    # The keys of a member of the mix are looked up under that member's name.
    member = re.match(r"mix\.[^.]+", key)
    known = list(recipe_keys(MemberConfig, f"{member[0]}.") if member else recipe_keys())
    if named := re.search(r"(scorer\.models|env\.players)\.[^.]+", key):
        known = [each.replace(f"{named[1]}.NAME", named[0]) for each in known]
    if problem["type"] == "extra_forbidden":
        return f"{key}: unknown key. {_suggest_key(key, known)}".rstrip()
    if problem["type"].startswith("missing"):  # a field, or an argument
        return f"{'model.path' if key == 'model' else key}: required, but not set."
    if problem["type"] == "model_type":
        keys = ", ".join(_keys_inside(key, known))
        return f"{key}: a section, not a value such as {problem['input']!r}. It holds {keys}."
    message = problem["msg"].removeprefix("Value error, ")
    got = "" if isinstance(problem["input"], dict) else f" (got {problem['input']!r})"
    return f"{key}: {message}{got}." if key else f"{message}."


def _keys_inside(section: str, keys: list[str]) -> list[str]:
    return [key for key in keys if key.rpartition(".")[0] == section]


def _suggest_key(key: str, keys: list[str]) -> str:
    section, _, name = key.rpartition(".")
    # A fixed player's keys repeat names such as `temperature`, and are rarely what was meant.
    usual = [known for known in keys if not outside_mix(known).startswith("env.opponent.")]
    misplaced = [known for known in usual if known.rpartition(".")[2] == name]
    if misplaced:
        return f"Did you mean {' or '.join(map(repr, misplaced))}?"
    siblings = {known.rpartition(".")[2]: known for known in _keys_inside(section, keys)}
    if close := get_close_matches(name, siblings, n=1):
        return suggest(siblings[close[0]], siblings.values())
    if f"{section}.options" in siblings.values():
        return f"Did you mean '{section}.options.{name}'?"
    hint = "" if section else " An environment's own options go in env.options."
    return f"Choose from: {', '.join(siblings.values())}.{hint}" if siblings else ""
