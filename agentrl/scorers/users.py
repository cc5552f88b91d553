"""Finding a user's scorer, and calling it so that its mistakes read clearly."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from agentrl.config.scoring import ScorerConfig
from agentrl.episode import Group, played_turns
from agentrl.errors import InputError, RunError
from agentrl.plugins import check_option_names, load_plugin
from agentrl.scorers.probes import Models
from agentrl.tracebacks import raised

PublicScorer = Callable[[list[Group], Models], Awaitable[None]]


def load_scorer(config: ScorerConfig) -> PublicScorer:
    function = load_plugin("scorer.id", config.id, "agentrl.scorers")
    if not callable(function) or len(inspect.signature(function).parameters) < 2:
        raise InputError(f"scorer.id: {config.id} is not a function that takes (groups, models).")
    check_option_names("scorer.options", config.id, function, config.options, skip=2)
    try:
        inspect.signature(function).bind([], None, **config.options)
    except TypeError as error:
        raise InputError(f"scorer.options: {config.id} is {error}.") from error
    return guarded(config.id, function, config.options)


def guarded(name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> PublicScorer:
    async def scorer(groups: list[Group], models: Models) -> None:
        before = _advantages(groups)
        try:
            result = function([list(group) for group in groups], models, **options)
            result = await result if inspect.isawaitable(result) else result
        except RunError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"The scorer of {name} {raised(error)}") from error
        if result is not None:
            raise InputError(
                f"The scorer of {name} returned something, which nothing reads. Write it in "
                "turn.scores, turn.rewards or turn.columns."
            )
        if _advantages(groups) != before:
            raise InputError(
                f"The scorer of {name} set a turn's advantage, which the estimator would replace. "
                "Write turn.columns['advantage/NAME'], which is added to it."
            )

    return scorer


def _advantages(groups: list[Group]) -> list[tuple[float | None, int]]:
    return [(turn.advantage, id(turn.columns.get("advantage"))) for turn in played_turns(groups)]
