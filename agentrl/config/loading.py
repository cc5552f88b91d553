"""From a YAML file, what it extends and the overrides, to a checked `Recipe`."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from agentrl.config.plain_data import CODE_KEYS, ROWS_KEYS, outside_mix, plain
from agentrl.config.problems import explain
from agentrl.config.references import at, escaped, kept_references, leaves, put, refuse_many_copies
from agentrl.config.schema import Recipe
from agentrl.config.scoring import POLICY
from agentrl.config.section import Section
from agentrl.errors import InputError, suggest
from agentrl.textfiles import read_text

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]

_DEFAULTS = {
    name: field.default.model_dump(mode="json")
    for name, field in Recipe.model_fields.items()
    if isinstance(field.default, Section)
}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_VALUES, _MAX_NESTING = 100_000, 32
_OTHER_BASE = re.compile(r"[-+]?(0[0-7_]+|[1-9][0-9_]*(:[0-5]?[0-9])+(\.[0-9]*)?)")
_KEYS_THAT_NAME_FILES = ("model.path", "model.chat_template", *CODE_KEYS, *ROWS_KEYS)
_MODEL_KEY = re.compile(r"(distill|scorer\.models\.[^.]+|env\.opponent)\.model")


def load_recipe(source: RecipeSource, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """`source` is a file, a shipped name or a mapping. An override's key may be dotted."""
    objects: dict[str, object] = {}
    if isinstance(source, Mapping):
        with _reported_at("The recipe"):
            tree = _with_parent(OmegaConf.create(plain(source, "", objects)), Path(), ())
    else:
        tree = _read(_find(os.fspath(source), Path()), ())
    with _reported_at("The recipe"):
        # So that `${...}` can name a key that the recipe leaves out.
        tree = _merged(_DEFAULTS, tree)
    for key, value in (overrides or {}).items():
        with _reported_at(key):
            OmegaConf.update(tree, key, plain(value, key, objects), merge=True)
    with _reported_at("The recipe"):
        written: Any = OmegaConf.to_container(tree)
        refuse_many_copies(written)
        resolved: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    references = kept_references(written, resolved)  # and no message from here on quotes a secret
    try:
        recipe = Recipe.model_validate(resolved)
    except ValidationError as error:
        raise InputError(explain(error)) from error
    recipe.keep_references(references)
    return recipe


def read_tree(path: Path) -> dict[str, Any]:
    """Of a recipe that a run has stored. Format 1 left text such as `1e3` unquoted."""
    with _reported_at(str(path)):
        text = read_text(path)
        for event in yaml.parse(text, _LOADER):  # which can spell gigabytes in a few lines
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{path}: a stored recipe has no aliases.")
        if not isinstance(tree := yaml.safe_load(text), dict):
            raise InputError(f"{path} is not a recipe. Restore it.")
    return tree


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Command-line `key=value` pairs, with each value read as YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise InputError(
                f"'{argument}' is not an override. Write key=value, as in run.steps=5."
            )
        with _reported_at(key):
            _composed(text, key)
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        overrides[key] = parsed["value"]
    return overrides


def shipped_recipes() -> dict[str, Path]:
    root = Path(str(files("agentrl_recipes")))
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(root.glob("*/*.yaml"))}


def recipe_name(source: RecipeSource) -> str:
    """What its run folder is called by default."""
    name = "run" if isinstance(source, Mapping) else os.fspath(source)
    return name.replace("/", "-") if name in shipped_recipes() else Path(name).stem


def _find(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    if path.is_file():
        return path
    shipped = shipped_recipes()
    if name in shipped:
        return shipped[name]
    raise InputError(
        f"No recipe file or shipped recipe is called '{name}'. {suggest(name, shipped)}"
    )


def _read(path: Path, children: tuple[Path, ...]) -> DictConfig:
    if path.resolve() in children:
        raise InputError(f"{path} extends itself, directly or through another recipe.")
    text = read_text(path)
    with _reported_at(str(path)):
        tree: object
        if path.name == "recipe.yaml" and path.with_name("run.json").exists():
            tree = OmegaConf.create(read_tree(path))
            if not children and path.parent.resolve().parent.name != "evals":
                # It goes on in its own folder, wherever that has moved, and from wherever.
                OmegaConf.update(tree, "run.dir", escaped(str(path.parent)))
        elif isinstance(_composed(text, str(path)), yaml.MappingNode):
            tree = OmegaConf.create(text, max_yaml_expanded_nodes=_MAX_VALUES)
        else:
            raise InputError(f"{path}: a recipe holds sections, such as `model:` and `env:`.")
        assert isinstance(tree, DictConfig)
        _look_beside(tree, path.parent)
        return _with_parent(tree, path.parent, (*children, path.resolve()))


def _composed(text: str, place: str) -> yaml.Node | None:
    """Refuses YAML's traps."""
    depth = values = 0
    events: Iterator[Any] = yaml.parse(text, _LOADER)
    for event in events:
        if (values := values + isinstance(event, yaml.NodeEvent)) > _MAX_VALUES:
            raise InputError(
                f"{place}: past the limit of {_MAX_VALUES} values. Put data in a file."
            )
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        at = f"{place}, line {event.start_mark.line + 1}"
        if depth > _MAX_NESTING:
            raise InputError(f"{at}: nested more than {_MAX_NESTING} deep.")
        is_plain = isinstance(event, yaml.ScalarEvent) and not event.style
        if is_plain and _OTHER_BASE.fullmatch(event.value):
            raise InputError(
                f"{at}: YAML reads {event.value} in base 8 or 60. Quote it, or write a decimal."
            )
    root: yaml.Node | None = yaml.compose(text, _LOADER)
    _refuse_repeated_keys(root, place, set())
    return root


def _refuse_repeated_keys(node: yaml.Node | None, place: str, visited: set[int]) -> None:
    """OmegaConf notices only those that are text."""
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return
    visited.add(id(node))
    pairs = node.value if isinstance(node, yaml.MappingNode) else [(None, v) for v in node.value]
    seen = set[tuple[str, str]]()
    for key, value in pairs:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if (key.tag, key.value) in seen:
                at = f"{place}, line {key.start_mark.line + 1}"
                raise InputError(f"{at}: found duplicate key {key.value}.")
            seen.add((key.tag, key.value))
        _refuse_repeated_keys(value, place, visited)


def _with_parent(tree: DictConfig, folder: Path, children: tuple[Path, ...]) -> DictConfig:
    parent = tree.pop("extends", None)
    if parent is None:
        return tree
    return _merged(_read(_find(str(parent), folder), children), tree)


def _merged(below: DictConfig | dict[str, Any], above: DictConfig) -> DictConfig:
    merged = OmegaConf.merge(below, above)
    assert isinstance(merged, DictConfig)
    return merged


def _look_beside(tree: DictConfig, folder: Path) -> None:
    """A file beside the recipe that names it comes before one in the working directory."""
    written: Any = OmegaConf.to_container(tree)
    for place, value in leaves(written):
        key = outside_mix(".".join(part for part in place if isinstance(part, str)))
        is_a_model = _MODEL_KEY.fullmatch(key) and value != POLICY
        # With a URL, the name is the server's.
        is_local = is_a_model and "model" in place[-1:] and not at(written, place[:-1]).get("url")
        if isinstance(value, str) and (key in _KEYS_THAT_NAME_FILES or is_local):
            put(tree, place, _beside(value, folder, key in CODE_KEYS))


def _beside(value: str, folder: Path, is_code: bool) -> str:
    if is_code and ".py:" not in value:
        return value
    file = value.rpartition(":")[0] if is_code else value
    beside, here = folder / file, Path(file)
    # A stored recipe's paths were written from the working directory.
    is_here = here.exists() or glob.has_magic(file)
    stays = is_here and ((folder / "run.json").exists() or beside.resolve() == here.resolve())
    is_beside = beside.exists() or glob.glob(file, root_dir=folder, recursive=True)  # noqa: PTH207
    return str(folder.resolve() / value) if is_beside and not stays else value


@contextmanager
def _reported_at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(f"{place}: nested more than {_MAX_NESTING} deep.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may notice first
            raise InputError(f"{place}{line}: nested more than {_MAX_NESTING} deep.") from error
        problem = str(error.problem).split(". ")[0].rstrip(".")  # the rest is for programmers
        is_text = problem.startswith(("found unhashable key", "mapping values are not allowed"))
        hint = ". Put text with braces or a colon in quotes, inside any for the shell" * is_text
        raise InputError(f"{place}{line}: {problem}{hint}.") from error
    except (yaml.YAMLError, OmegaConfBaseException, TypeError, ValueError) as error:
        key = getattr(error, "full_key", None)
        at = f", at {key}" if key else ""
        hint = ". A variable is read as ${oc.env:NAME}" * ("Interpolation key" in str(error))
        raise InputError(f"{place}{at}: {str(error).splitlines()[0]}{hint}") from error
