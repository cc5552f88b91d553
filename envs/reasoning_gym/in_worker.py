"""What runs in a worker process. A generator or a scorer has no bound but to be killed."""

import base64
import dataclasses
import json
import pickle
import random
import resource
import sys
import warnings
from functools import cache, lru_cache
from typing import Any

import numpy as np
import psutil
from pydantic import TypeAdapter, ValidationError

from ..extras import refuse_unknown
from .inert import replace_eval

warnings.simplefilter("ignore")  # the scorers would warn of every odd answer
import reasoning_gym
from reasoning_gym.factory import DATASETS
from reasoning_gym.utils import extract_answer

_MEMORY = 2 * 2**30  # for an answer such as [0] * 10**10

replace_eval()
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MEMORY,) * 2)


def serve(method: str, *arguments: Any) -> Any:
    return _METHODS[method](*arguments)


def _problem_with(name: str, options: str) -> str | None:
    try:
        _generate(name, options, 0)
    except ValidationError as error:
        return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    except (AssertionError, ValueError) as error:
        return str(error) or f"{name} refuses these options."
    return None


@lru_cache(maxsize=1024)  # a group's episodes ask for the same task
def _generate(name: str, options: str, seed: int) -> tuple[str, Any, str]:
    """The question, its answer, and the whole entry, which JSON would not carry unchanged."""
    random.seed(seed)  # a few generators draw from the global ones
    np.random.seed(seed)
    entry = _dataset(name, options, seed)[0]
    return entry["question"], entry["answer"], base64.b64encode(pickle.dumps(entry)).decode()


def _score(name: str, options: str, entry: str, reply: str | None, tag: str | None) -> float:
    answer = reply and (extract_answer(reply, tag) if tag else reply.strip())
    unpacked = pickle.loads(base64.b64decode(entry))
    if unpacked["metadata"].get("source_dataset") == "game_of_life_halting":
        # Its own scorer takes `bool` of both texts, and so pays in full for any answer.
        return float((answer or "").casefold() == unpacked["answer"].casefold())
    return float(_scorer(name, options).score_answer(answer or None, unpacked))


@cache
def _scorer(name: str, options: str) -> Any:
    return _dataset(name, options, 0)


def _dataset(name: str, options: str, seed: int) -> Any:
    refuse_unknown("Reasoning Gym", "dataset", [name], DATASETS)
    given, config_class = json.loads(options), DATASETS[name][1]
    defaults = {field.name: field.default for field in dataclasses.fields(config_class)}
    refuse_unknown(name, "option", given, defaults)
    # A recipe has no tuples, dates, enums or dataclasses, which some options are. The default's
    # type counts first, since a few annotations would refuse their own defaults.
    for key, value in given.items():
        if isinstance(value, list) and isinstance(defaults[key], tuple):
            given[key] = tuple(value)
    odd = {key: value for key, value in given.items() if type(value) is not type(defaults[key])}
    config = TypeAdapter(config_class).validate_python(odd) if odd else None
    typed = given | {key: getattr(config, key) for key in odd}
    return reasoning_gym.create_dataset(name, seed=seed, size=1, **typed)


_METHODS: dict[str, Any] = {"problem_with": _problem_with, "generate": _generate, "score": _score}
