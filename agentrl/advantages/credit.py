"""Finding an estimator by name, and applying it to episodes."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pydantic import ValidationError

from agentrl.advantages.estimators import (
    gae,
    gigpo,
    grpo,
    none,
    per_step,
    reinforce_pp,
    rloo,
    turn_gae,
)
from agentrl.advantages.graph import graph
from agentrl.advantages.igpo import igpo
from agentrl.advantages.results import Credit, Credits, by_turn, checked_credits
from agentrl.advantages.shaping import OverlongPenalty
from agentrl.advantages.trajectory import (
    EQUAL_WITHIN,
    Advantages,
    Floats,
    Groups,
    is_flat,
    trajectory_of,
)
from agentrl.advantages.tree import tree
from agentrl.config.credit import SHARED_OPTIONS, AdvantageConfig
from agentrl.config.problems import explain
from agentrl.config.schema import Recipe
from agentrl.episode import Episode, Group, by_role, played, played_turns
from agentrl.errors import InputError
from agentrl.plugins import check_option_names, load_plugin
from agentrl.tracebacks import raised

_BUILT_IN = grpo, rloo, reinforce_pp, per_step, gigpo, graph, turn_gae, tree, igpo, none
ESTIMATORS: dict[str, Callable[..., Any]] = {each.__name__: each for each in _BUILT_IN}


@dataclass(frozen=True)
class Estimator:
    name: str
    function: Callable[..., Any]
    options: Mapping[str, Any]
    overlong: OverlongPenalty | None = None
    kl_weight: float = 0.0

    @property
    def needs_values(self) -> bool:
        """Whether a critic must first fill each `Turn.value` and `Episode.final_value`."""
        return bool(getattr(self.function, "needs_values", False))

    @property
    def needs_groups(self) -> bool:
        """Whether it is known to give a task's only episode no advantage."""
        compares = getattr(self.function, "needs_groups", False)
        return bool(compares or self.options.get("group_baseline"))

    @property
    def scorer(self) -> Callable[..., Any] | None:
        """What writes on the turns the scores that it reads."""
        return getattr(self.function, "scorer", None)

    def __call__(self, groups: Groups) -> Credits:
        """The function is never shown an empty group, or an empty step."""
        filled = [group for group in groups if group]
        if self.needs_values and any(ep.values is None for group in filled for ep in group):
            raise InputError(f"{self.name} needs a critic's values, and these episodes have none.")
        try:
            with chdir(os.curdir):
                result = self.function(filled, **self.options) if filled else []
        except (Exception, SystemExit) as error:
            is_saved = any(ep.episode and not ep.episode.is_scored for g in filled for ep in g)
            hint = "\nIts scorer runs only in training." * bool(self.scorer and is_saved)
            raise InputError(f"The estimator {self.name} {raised(error)}{hint}") from error
        checked = iter(checked_credits(self.name, result, filled))
        return [next(checked) if group else [] for group in groups]

    def shape(self, episodes: Sequence[Episode]) -> None:
        """Add the recipe's charges to the turns' rewards. Doing it again replaces them."""
        for turn in (turn for episode in episodes for turn in episode.turns):
            if self.overlong is not None:
                self.overlong.charge(turn)
            if self.kl_weight and "kl" in turn.scores:
                turn.charge("kl", -self.kl_weight * turn.scores["kl"])

    def finds_flat(self, group: Group) -> bool:
        """Whether each role's episodes earned alike from the environment and the judge."""
        return all(map(self._earned_alike, by_role(played([group]))))

    def _earned_alike(self, peers: Sequence[Episode]) -> bool:
        own = [trajectory_of(episode).uncharged() for episode in peers]
        rewards = [episode.rewards for episode in own]
        if len(set(map(len, rewards))) == 1 and all(map(is_flat, np.transpose(rewards))):
            return True
        credits = (credit for episode in self([own])[0] for credit in episode)
        return not any(np.abs(credit).max() > EQUAL_WITHIN for credit in credits)

    def value_targets(self, episode: Episode) -> list[float]:
        """For the critic to regress on: each turn's value plus its GAE, before any whitening."""
        trajectory = trajectory_of(episode)
        assert trajectory.values is not None
        settings = _defaults(turn_gae) | _defaults(self.function) | dict(self.options)
        targets = trajectory.values + gae(trajectory, settings["gamma"], settings["gae_lambda"])
        return list(targets.tolist())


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
    estimator = replace(estimator, kl_weight=recipe.loss.kl * (recipe.loss.kl_in == "reward"))
    if config.overlong_buffer is None:
        return estimator
    if config.overlong_buffer > limit:
        raise InputError(
            f"advantage.overlong_buffer: {config.overlong_buffer} is more than "
            f"rollout.max_turn_tokens ({limit})."
        )
    penalty = OverlongPenalty(limit, config.overlong_buffer, config.overlong_factor)
    return replace(estimator, overlong=penalty)


Estimators = Estimator | Mapping[str | None, Estimator]
"""One for all, or one for each member of a mix."""


def assign_advantages(groups: Sequence[Group], estimators: Estimators) -> None:
    """Shape the rewards, and set each turn's advantage. Failed episodes are left out of both."""
    whole = [episodes for group in groups if (episodes := played([group]))]
    for group in whole:
        _own(estimators, group).shape(group)
    credits = (each for group in credited(whole, estimators) for own in group for each in own)
    for turn, credit in zip(played_turns(whole), credits, strict=True):
        turn.columns.pop("advantage", None)
        turn.estimated_mean = None
        if not isinstance(credit, float):
            turn.columns["advantage"], credit = credit.tolist(), float(credit.mean())
            turn.estimated_mean = credit
        turn.advantage = credit
    for episode in played(whole):
        if all(turn.value is not None for turn in episode.turns):
            targets = _own(estimators, [episode]).value_targets(episode)
            for turn, target in zip(episode.turns, targets, strict=True):
                turn.scores["value_target"] = target


def estimated(groups: Sequence[Group], estimators: Estimators) -> Advantages:
    """A turn that is credited by token counts with its mean."""
    return [list(map(by_turn, group)) for group in credited(groups, estimators)]


def credited(groups: Sequence[Group], estimators: Estimators) -> Credits:
    """Each member of a mix is estimated alone, and so is each role. It changes no episode."""
    alone = defaultdict[object, dict[int, Group]](dict)
    for number, group in enumerate(groups):
        for peers in by_role(group):
            alone[peers[0].member, peers[0].role][number] = peers
    found: dict[tuple[int, str | None], Iterator[list[Credit]]] = {}
    for own in alone.values():
        trajectories = [[trajectory_of(episode) for episode in peers] for peers in own.values()]
        credits = _own(estimators, next(iter(own.values())))(trajectories)
        for (number, peers), of_peers in zip(own.items(), credits, strict=True):
            found[number, peers[0].role] = iter(of_peers)
    return [[next(found[n, episode.role]) for episode in group] for n, group in enumerate(groups)]


def _own(estimators: Estimators, group: Group) -> Estimator:
    return estimators if isinstance(estimators, Estimator) else estimators[group[0].member]


def flattened(advantages: Advantages) -> Floats:
    return np.concatenate([[], *(episode for group in advantages for episode in group)])


def has_signal(group: Group) -> bool:
    """Equal totals can still differ turn by turn, so this looks at the advantages."""
    return any(turn.has_advantage for episode in group for turn in episode.turns)


def _defaults(function: Callable[..., object]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}
