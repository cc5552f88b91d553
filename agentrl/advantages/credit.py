"""Finding an estimator by name, and applying it to episodes."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from agentrl.advantages.estimators import ESTIMATORS, gae, turn_gae
from agentrl.advantages.shaping import OverlongPenalty
from agentrl.advantages.trajectory import (
    EQUAL_WITHIN,
    Advantages,
    Floats,
    Groups,
    is_flat,
    trajectory_of,
)
from agentrl.config.credit import SHARED_OPTIONS, AdvantageConfig
from agentrl.config.problems import explain
from agentrl.config.schema import Recipe
from agentrl.episode import Episode, Group
from agentrl.errors import InputError, describe
from agentrl.plugins import check_option_names, load_plugin


@dataclass(frozen=True)
class Estimator:
    name: str
    function: Callable[..., Any]
    options: Mapping[str, Any]
    overlong: OverlongPenalty | None = None

    @property
    def needs_values(self) -> bool:
        """Whether a critic must first fill each `Turn.value` and `Episode.final_value`."""
        return bool(getattr(self.function, "needs_values", False))

    @property
    def needs_groups(self) -> bool:
        """Whether it is known to give a task's only episode no advantage."""
        compares = self.name in ("grpo", "rloo", "per_step", "gigpo")
        return compares or bool(self.options.get("group_baseline"))

    def __call__(self, groups: Groups) -> Advantages:
        """The function is never shown an empty group, or an empty step."""
        filled = [group for group in groups if group]
        if self.needs_values and any(ep.values is None for group in filled for ep in group):
            raise InputError(f"{self.name} needs a critic's values, and these episodes have none.")
        try:
            result = self.function(filled, **self.options) if filled else []
        except Exception as error:
            raise InputError(f"The estimator {self.name} raised {describe(error)}") from error
        checked = iter(self._checked(result, filled))
        return [next(checked) if group else [] for group in groups]

    def shape(self, episodes: Sequence[Episode]) -> None:
        """Add the recipe's shaping to the turns' rewards. Doing it again changes nothing."""
        if self.overlong is not None:
            for turn in (turn for episode in episodes for turn in episode.turns):
                self.overlong.charge(turn)

    def finds_flat(self, group: Group) -> bool:
        """Whether its episodes earned alike from the environment and the judge."""
        played = [trajectory_of(episode).uncharged() for episode in group if not episode.failed]
        rewards = [episode.rewards for episode in played]
        if len(set(map(len, rewards))) == 1 and all(map(is_flat, np.transpose(rewards))):
            return True
        return not np.abs(flattened(self([played]))).max(initial=0) > EQUAL_WITHIN

    def value_targets(self, episode: Episode) -> list[float]:
        """For the critic to regress on: each turn's value plus its GAE, before any whitening."""
        trajectory = trajectory_of(episode)
        assert trajectory.values is not None
        settings = _defaults(turn_gae) | _defaults(self.function) | dict(self.options)
        targets = trajectory.values + gae(trajectory, settings["gamma"], settings["gae_lambda"])
        return list(targets.tolist())

    def _checked(self, result: Any, groups: Groups) -> Advantages:
        try:
            arrays = [[np.array(ep, dtype=np.float64) for ep in group] for group in result]
        except (TypeError, ValueError):
            arrays = []
        shapes = [[episode.rewards.shape for episode in group] for group in groups]
        if [[array.shape for array in group] for group in arrays] != shapes:
            raise InputError(
                f"The estimator {self.name} must return, for each group and each of its episodes, "
                f"a number for each turn. It returned {reprlib.repr(result)}."
            )
        if not all(np.isfinite(array).all() for group in arrays for array in group):
            raise InputError(f"The estimator {self.name} returned an advantage that is not finite.")
        return arrays


def load_estimator(name: str, options: Mapping[str, Any]) -> Estimator:
    key = "advantage.estimator"
    function: Any = ESTIMATORS.get(name) or load_plugin(key, name, "agentrl.estimators", ESTIMATORS)
    if not callable(function) or not inspect.signature(function).parameters:
        raise InputError(f"{key}: {name} is not a function that takes the step's groups.")
    shared = {option: options[option] for option in options if option in SHARED_OPTIONS}
    own = {option: options[option] for option in options if option not in shared}
    check_option_names("advantage", name, function, shared, skip=1)
    check_option_names("advantage.options", name, function, own, skip=1)
    try:
        own |= AdvantageConfig(**shared).estimator_options()
        inspect.signature(function).bind([], **own)
    except ValidationError as error:
        raise InputError(explain(error, prefix="advantage.")) from error
    except TypeError as error:
        raise InputError(f"advantage.options: {name} is {error}.") from error
    return Estimator(name, function, own)


def recipe_estimator(recipe: Recipe) -> Estimator:
    """With the recipe's reward shaping, which `assign_advantages` then applies."""
    config, limit = recipe.advantage, recipe.rollout.max_turn_tokens
    estimator = load_estimator(config.estimator, config.estimator_options())
    if config.overlong_buffer is None:
        return estimator
    if config.overlong_buffer > limit:
        raise InputError(
            f"advantage.overlong_buffer: {config.overlong_buffer} is more than "
            f"rollout.max_turn_tokens ({limit})."
        )
    penalty = OverlongPenalty(limit, config.overlong_buffer, config.overlong_factor)
    return replace(estimator, overlong=penalty)


def assign_advantages(groups: Sequence[Group], estimator: Estimator) -> None:
    """Set each turn's advantage. Failed episodes get none, and stay out of the baselines."""
    played = [[episode for episode in group if not episode.failed] for group in groups]
    turns = [turn for group in played for episode in group for turn in episode.turns]
    for group in played:
        estimator.shape(group)
    advantages = estimator([[trajectory_of(episode) for episode in group] for group in played])
    for turn, advantage in zip(turns, flattened(advantages).tolist(), strict=True):
        turn.advantage = advantage


def recomputed(played: Sequence[Group], estimator: Estimator) -> Advantages:
    """For a saved step's groups. As in training, each member of a mix is estimated alone."""
    found: dict[int, list[Floats]] = {}
    for member in {group[0].member for group in played}:
        own = {n: group for n, group in enumerate(played) if group[0].member == member}
        trajectories = [[trajectory_of(episode) for episode in group] for group in own.values()]
        found |= dict(zip(own, estimator(trajectories), strict=True))
    return [found[number] for number in range(len(played))]


def flattened(advantages: Advantages) -> Floats:
    return np.concatenate([[], *(episode for group in advantages for episode in group)])


def has_signal(group: Group) -> bool:
    """Equal totals can still differ turn by turn, so this looks at the advantages."""
    return any(turn.advantage for episode in group for turn in episode.turns)


def _defaults(function: Callable[..., object]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}
