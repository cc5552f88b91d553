"""Views of an episode that refuse changes, since several estimators may read one."""

from types import MethodType
from typing import Any, NoReturn

import numpy as np

from agentrl.episode import Episode, Turn


def _refuse(*arguments: object, **named: object) -> NoReturn:
    raise TypeError("an estimator can only read an episode. A scorer or your loop may change it")


class _Record:
    """Its fields are copied when they are first read, so that what goes unread costs nothing."""

    def __init__(self, record: Episode | Turn) -> None:
        vars(self)["_record"] = record

    def __getattr__(self, name: str) -> Any:
        found = getattr(vars(self).get("_record"), name)
        if isinstance(found, MethodType):  # bound to the view, it can read and no more
            return MethodType(found.__func__, self)
        if name == "columns":  # a scorer writes arrays or lists, and a file gives lists
            found = {key: np.asarray(column, dtype=np.float64) for key, column in found.items()}
        return vars(self).setdefault(name, read_only(found))

    def __repr__(self) -> str:
        return repr(self._record)

    __setattr__ = __delattr__ = _refuse


class _Dict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy may be changed


class _List(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = clear = extend = _refuse
    insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(value: Any) -> Any:
    if isinstance(value, Episode | Turn):
        return _Record(value)
    if isinstance(value, dict):
        return _Dict((key, read_only(item)) for key, item in value.items())
    if isinstance(value, list):
        return _List(map(read_only, value))
    if isinstance(value, np.ndarray):
        (value := value.view()).setflags(write=False)
    return value
