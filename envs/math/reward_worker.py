"""What runs in a reward process: a user's function, called as its own framework would call it."""

import asyncio
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypedDict


class Sample(TypedDict):
    row: dict[str, Any]
    golds: list[str]
    response: str
    tokens: int
    ids: list[int] | None


class Score(TypedDict):
    reward: float | None
    """None where a function of TRL's does not apply."""
    parts: dict[str, float]
    metrics: dict[str, float]
    notes: dict[str, Any]


_TRL = {"prompts", "completions", "completion_ids"}
_FORMS = "verl's solution_str, TRL's completions, or a sample"
_NOT_TRL_COLUMNS = ("prompt", "completion", "completion_ids")
# What code that parses a reply raises on text that it did not expect.
_PARSING = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)


class ActionError(Exception):
    """AgentRL knows it by its name, so this process need not import that package."""


def score(target: str, options: dict[str, Any], sample: Sample) -> Score:
    """The names of its parameters tell whose it is. TRL's must also take any keyword."""
    source, _, name = target.rpartition(":")
    if not callable(function := _names_in(source).get(name)):
        raise ValueError(f"{source} has no function '{name}'")
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    call = partial(_called, function, options)
    if "solution_str" in parameters or "solution_strs" in parameters:
        return _verl(name, call, sample, is_batch="solution_strs" in parameters)
    if takes_any and _TRL & parameters.keys():
        return _trl(name, call, sample)
    if all(each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) for each in parameters.values()):
        raise ValueError(f"{name} must take {_FORMS}")
    usual = (each for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD)
    if sum(each.default is each.empty and each.name not in options for each in usual) > 1:
        raise ValueError(f"{name} must take {_FORMS}; it takes {', '.join(parameters)}")
    return _easyr1(name, call, sample, _names_in(source).get("REWARD_TYPE", "batch"))


def _easyr1(name: str, call: Callable[..., Any], sample: Sample, kind: str) -> Score:
    if kind not in ("batch", "sequential"):
        raise ValueError(f"REWARD_TYPE must be batch or sequential, got {kind!r}")
    if not sample["golds"]:
        raise ValueError(f"{name} is taken for EasyR1's, and needs an `answer` that is text")
    found = []
    for gold in sample["golds"]:
        own = {"response": sample["response"], "response_length": sample["tokens"]}
        own["ground_truth"] = gold
        result = _only(name, call([own])) if kind == "batch" else call(own)
        found.append(_from_dict(name, result, "overall"))
    return max(found, key=lambda each: each["reward"] or 0)


def _verl(name: str, call: Callable[..., Any], sample: Sample, is_batch: bool) -> Score:
    row = sample["row"]
    # Or each reply would be graded against None.
    if "answer" not in row and "ground_truth" not in (row.get("reward_model") or {}):
        problem = "needs a column `answer` or `reward_model.ground_truth`"
        raise ValueError(f"{name} {problem}, but the task has {', '.join(row)}")
    arguments: dict[str, Any] = {
        "data_source": row.get("data_source"),
        "solution_str": sample["response"],
        "ground_truth": (row.get("reward_model") or {}).get("ground_truth", row.get("answer")),
        "extra_info": (row.get("extra_info") or {})
        | {"num_turns": None, "rollout_reward_scores": {}},
    }
    if is_batch:
        result = _only(name, call(**{f"{key}s": [value] for key, value in arguments.items()}))
    else:
        result = call(**arguments)
    if isinstance(result, Mapping):
        return _from_dict(name, result, "score")
    return Score(reward=_finite(name, result), parts={}, metrics={}, notes={})


def _trl(name: str, call: Callable[..., Any], sample: Sample) -> Score:
    row, text = sample["row"], sample["response"]
    # TRL passes GSM8K's column whole, and functions split it at ####
    if str(row.get("raw_answer")).rstrip().endswith(f"\n#### {row.get('answer')}"):
        row = row | {"answer": row["raw_answer"]}
    found = Score(reward=None, parts={}, metrics={}, notes={})
    arguments = {key: [value] for key, value in row.items() if key not in _NOT_TRL_COLUMNS}
    is_chat = not isinstance(row["prompt"], str)
    rewards = call(
        **arguments,
        prompts=[row["prompt"]],
        completions=[[{"role": "assistant", "content": text}] if is_chat else text],
        completion_ids=[sample["ids"]],
        log_metric=lambda name, value: found["metrics"].update({name: float(value)}),
        log_extra=lambda column, values: found["notes"].update({column: _only(name, values)}),
    )
    reward = _only(name, rewards)
    if reward is not None and reward == reward:  # to TRL, NaN is None
        found["reward"] = _finite(name, reward)
    return found


def _from_dict(name: str, result: Any, key: str) -> Score:
    if not isinstance(result, Mapping) or not _is_finite(result.get(key)):
        raise ValueError(f"{name} must give a dict with a finite `{key}`, got {result!r}")
    rest = {each: value for each, value in result.items() if each != key and value is not None}
    parts = {each: float(value) for each, value in rest.items() if _is_finite(value)}
    notes = {each: str(value) for each, value in rest.items() if each not in parts}
    return Score(reward=float(result[key]), parts=parts, metrics={}, notes=notes)


def _only(name: str, results: Any) -> Any:
    if isinstance(results, Mapping) or not hasattr(results, "__len__") or len(results) != 1:
        raise ValueError(f"{name} must give a list with one entry for each reply, got {results!r}")
    return results[0]


def _finite(name: str, reward: Any) -> float:
    if not _is_finite(reward):
        raise ValueError(f"{name} must give a finite number, got {reward!r}")
    return float(reward)


def _is_finite(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError):
        return False


def _called(function: Any, options: dict[str, Any], /, *given: Any, **named: Any) -> Any:
    def call() -> Any:
        result = function(*given, **named | options)
        return _loop().run_until_complete(result) if inspect.isawaitable(result) else result

    with suppress(*_PARSING):  # a service's bad answer raises these too, but need not repeat
        return call()
    try:
        return call()
    except _PARSING as error:
        problem = ActionError(f"{type(error).__name__}: {error}")
        raise problem.with_traceback(error.__traceback__) from error


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since a client that the function keeps is bound to it."""
    return asyncio.new_event_loop()


@cache
def _names_in(source: str) -> dict[str, Any]:
    """A real module, so that its functions can be pickled. It may import the files beside it."""
    ours = str(Path(__file__).parent)  # whose rewards.py or grading.py would come before the user's
    sys.path[:] = [*(entry for entry in sys.path if entry != ours), str(Path(source).parent)]
    name = f"_reward_file_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, source)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)
