"""Writing a new environment's package."""

import importlib.util
import keyword
import re
from pathlib import Path

import gymnasium
from jinja2 import StrictUndefined, Template

from agentrl.authoring.listing import installed_environments
from agentrl.errors import InputError
from agentrl.store import atomic

_TEMPLATES = Path(__file__).with_name("template")
_FILES = {
    "pyproject.toml": "pyproject.jinja",
    "recipe.yaml": "recipe.jinja",
    "src/{module}/__init__.py": "init.jinja",
    "src/{module}/env.py": "env.jinja",
    "tests/test_{module}.py": "test.jinja",
}


def write_package(name: str) -> list[Path]:
    """Into a new folder `name`. Returns its files."""
    folder, module = Path(name), name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise InputError(
            f"'{name}' cannot name a package. Use lower-case letters, digits and hyphens, "
            "as in my-game."
        )
    if re.search(r"-v\d+$", name):
        raise InputError(f"Gymnasium reads the end of '{name}' as a version. Drop its last hyphen.")
    if folder.exists() or folder.is_symlink():
        raise InputError(f"{folder} exists already. Choose another name, or move it away.")
    if name in installed_environments() or name in gymnasium.registry:
        raise InputError(f"An environment called {name} is installed. Choose another name.")
    if keyword.iskeyword(module) or importlib.util.find_spec(module) is not None:
        raise InputError(
            f"Python already uses the name {module}. Choose another, such as {name}-env."
        )
    class_name = "".join(word.capitalize() for word in module.split("_"))
    class_name += "Env" if keyword.iskeyword(class_name) else ""
    files = {Path(path.format(module=module)): source for path, source in _FILES.items()}
    with atomic.replacing(folder) as partial:
        for path, source in files.items():
            text = (_TEMPLATES / source).read_text(encoding="utf-8")
            template = Template(text, undefined=StrictUndefined, keep_trailing_newline=True)
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            (partial / path).write_text(
                template.render(name=name, module=module, class_name=class_name), encoding="utf-8"
            )
    return [folder / path for path in files]
