"""An environment of the `verifiers` package, which plays its own rollouts through the gateway."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any

if "agentrl" in sys.modules or importlib.util.find_spec("verifiers") is None:
    # Also where both are installed: its environments replace their process's signal handlers.
    raise ImportError(
        "verifiers runs in a Python of its own. Run `make verifiers`, or install verifiers==0.3.1 "
        "in a new virtual environment. Then set env.runs_in=process and "
        "env.python=.venv-verifiers/bin/python."
    )

import verifiers as vf
from pydantic import validate_call

from .rubrics import Scores, watch_rubrics

# The model's own mistakes. The package ends the rollout on them, and scores what came before.
_MISTAKES = ("EmptyModelResponseError", "ToolParseError")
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


class Verifiers:
    """An environment of the verifiers package, with its datasets and its rubric."""

    @validate_call
    def __init__(self, *, name: str, args: dict[str, Any] | None = None) -> None:
        if not hasattr(vf, "MultiTurnEnv"):
            raise ImportError(
                f"verifiers {vf.__version__} has no SingleTurnEnv, MultiTurnEnv or ToolEnv. "
                "Install verifiers==0.3.1, the last release that has them."
            )
        import openai

        self._env = _load(name, args or {})
        watch_rubrics(self._env)
        http_client = openai.DefaultAsyncHttpxClient(trust_env=False)  # no proxy, for loopback
        self._client = openai.AsyncOpenAI(api_key="unused", timeout=None, http_client=http_client)

    def tasks(self, split: str) -> list[dict[str, Any]] | None:
        train = _rows(self._env.build_dataset())
        if split == "train":
            return train
        evaluation = _rows(self._env.build_eval_dataset())
        return None if evaluation == train else evaluation  # AgentRL then holds some out

    async def __call__(self, task: dict[str, Any], base_url: str) -> dict[str, Any]:
        try:
            return await self._play(task, base_url)
        except _PARSING as error:
            problem = ActionError(f"{type(error).__name__}: {error}")
            raise problem.with_traceback(error.__traceback__) from error

    async def _play(self, task: dict[str, Any], base_url: str) -> dict[str, Any]:
        env, scores = self._env, Scores.of_this_episode()
        client = vf.OpenAIChatCompletionsClient(self._client.with_options(base_url=base_url))
        output = await env.run_rollout(task, client, "policy", env.sampling_args)
        if output["stop_condition"] == "timeout_reached":
            raise TimeoutError("the rollout took longer than the environment's timeout_seconds")
        # After a mistake, a reward function may well fail on the reply that is missing.
        if (error := output["error"]) is None and scores.errors:
            raise scores.errors[0]
        if error is not None and error["error"] not in _MISTAKES:
            raise RuntimeError(f"the rollout stopped on {error['error_chain_repr']}")
        reward = output["reward"]
        return {
            "reward": reward,
            "rewards": scores.parts,
            "success": bool(reward >= env.pass_threshold),
            "metrics": scores.metrics,
        }


def _load(name: str, args: dict[str, Any]) -> Any:
    if ":" in name:
        env = pkgutil.resolve_name(name)(**args)
    else:
        if name.endswith(".py"):
            path = Path(name).expanduser().resolve(strict=True)
            sys.path.insert(0, str(path.parent))
            name = path.stem
        try:
            env = vf.load_environment(name.partition("@")[0], **args)
        except ValueError as error:  # which does not say what could not be imported
            raise ImportError(f"{error.__cause__}. Install it in {sys.executable}.") from error
    if not isinstance(env, vf.Environment):
        raise TypeError(f"{name} gives a {type(env).__name__}, and not a verifiers Environment.")
    return env


def _rows(dataset: Any) -> list[dict[str, Any]] | None:
    return None if dataset is None else list(dataset.to_list())
