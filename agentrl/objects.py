"""Python objects that a recipe was given in place of names. The recipe itself stays plain data."""

import json
import re
import sys
import zlib
from collections.abc import Mapping
from functools import partial

from agentrl.errors import InputError

_PREFIX = "object:"
OBJECTS: dict[str, object] = {}
"""By the name that stands in the recipe. A class that is defined again takes its name over."""


def is_object_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith(_PREFIX)


def name_for(value: object, neighbours: dict[str, object], label: str | None = None) -> str:
    """The same in every process, so that a run resumes. `neighbours` are the recipe's others."""
    module, own = getattr(value, "__module__", ""), getattr(value, "__name__", None)
    is_importable = isinstance(module, str) and not module.startswith(("__main__", "_agentrl"))
    if own and is_importable and getattr(sys.modules.get(module), own, None) is value:
        return f"{module}:{own}"
    if isinstance(value, partial):  # its arguments are part of the recipe
        arguments = json.dumps([value.args, value.keywords], default=lambda of: type(of).__name__)
        own = f"{getattr(value.func, '__name__', '')}_{zlib.crc32(arguments.encode()):x}"
    name = _PREFIX + re.sub(r"\W", "", label or own or type(value).__name__)
    while neighbours.setdefault(name, value) is not value:
        name += "_"
    OBJECTS[name] = value
    return name


def object_named(key: str, name: str, is_code: bool = True) -> object:
    if name not in OBJECTS:
        own = name.removeprefix(_PREFIX)
        other_way = f", or save it in a file and set {key}=file.py:{own}" if is_code else "."
        raise InputError(
            f"{key}: the run was given {own} as a Python object, which is not stored. "
            f"Pass it again from Python{other_way}"
        )
    return OBJECTS[name]


def objects_among(*names: str) -> Mapping[str, object]:
    return {name: OBJECTS[name] for name in names if name in OBJECTS}
