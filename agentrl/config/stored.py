"""A recipe as a run folder holds it. It loads again as the same recipe."""

import re
from pathlib import Path
from typing import Any

import yaml

from agentrl.config.loading import load_recipe, read_tree
from agentrl.config.references import escaped, is_reference, leaves, put
from agentrl.config.schema import Recipe
from agentrl.errors import InputError


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _quoted(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """Recipes are read by other rules than PyYAML writes by: `1e3` is a number there."""
    is_plain = re.fullmatch(r"[A-Za-z_/<][\w./:<>-]*", text, re.ASCII)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _quoted)


def recipe_text(recipe: Recipe) -> str:
    tree = recipe.storable()
    for place, value in list(leaves(tree)):
        if isinstance(value, str) and place not in recipe.references:
            put(tree, place, escaped(value))
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def read_stored_recipe(path: Path) -> Recipe:
    """Its references stay text, so that it opens without their variables, and reads none."""
    tree = read_tree(path)
    for place, value in list(leaves(tree)):
        if is_reference(value):
            put(tree, place, escaped(value))
    try:
        return load_recipe(tree)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
