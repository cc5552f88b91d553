"""Signs in the metrics that training is going wrong, each with what to try."""

from collections.abc import Callable, Sequence
from statistics import fmean, median

from agentrl.config.schema import Recipe
from agentrl.store.saved_run import Metrics

_WINDOW = 5  # steps; fewer would warn about one unlucky batch
_MOSTLY = 0.5
_MOSTLY_FLAT = 0.75
_SOLVED = 0.9
_ENTROPY_LEFT = 0.2
_KL_JUMP, _KL_FLOOR = 5.0, 0.05

History = Sequence[Metrics]


class WarningSigns:
    """Reports each sign once, at the step where it first shows."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._history: list[Metrics] = []
        self._unseen = list(_SIGNS)

    def after(self, step: int, metrics: Metrics) -> list[str]:
        if "groups_with_signal" not in metrics:  # SFT, whose replies are not the model's
            return []
        self._history.append(metrics)
        del self._history[_WINDOW : -2 * _WINDOW]  # the first steps stay, to compare with
        found = {sign: sign(self._history, self._recipe) for sign in self._unseen}
        self._unseen = [sign for sign, text in found.items() if text is None]
        return [f"Step {step}: {text}" for text in found.values() if text is not None]


def _entropy_collapse(history: History, recipe: Recipe) -> str | None:
    first, now = _mean(history[:_WINDOW], "entropy"), _lately(history, "entropy")
    if first is None or now is None or now >= _ENTROPY_LEFT * first or _solved(history):
        return None
    return (
        f"entropy has collapsed from {first:.2f} to {now:.2f}, so the model hardly explores. "
        "Try a lower trainer.lr, or a loss.entropy of 0.001 or more."
    )


def _kl_spike(history: History, recipe: Recipe) -> str | None:
    before, now = _values(history[-_WINDOW - 1 : -1], "kl"), history[-1].get("kl")
    if now is None or len(before) < _WINDOW or now <= max(_KL_FLOOR, _KL_JUMP * median(before)):
        return None
    return (
        f"the KL divergence from the starting model jumped from {median(before):.3f} to {now:.3f}. "
        "Try a lower trainer.lr or a higher loss.kl, and look for outliers among the rewards."
    )


def _length_at_its_cap(history: History, recipe: Recipe) -> str | None:
    if (cut := _lately(history, "replies_cut") or 0) <= _MOSTLY:
        return None
    return (
        f"{cut:.0%} of the replies are cut off at a length limit. Try a higher "
        f"rollout.max_turn_tokens (now {recipe.rollout.max_turn_tokens}) or rollout.max_context, "
        "a rollout.stop string, or advantage.overlong_buffer to charge for length."
    )


def _no_signal(history: History, recipe: Recipe) -> str | None:
    useful, episodes = _lately(history, "groups_with_signal"), _lately(history, "episodes")
    if useful is None or not episodes:
        return None
    # Of the groups played, since `groups` leaves out those that were dropped.
    played = _lately(history, "groups_played") or episodes / recipe.rollout.group_size
    if (flat := 1 - useful / played) <= _MOSTLY_FLAT:
        return None
    advice = (
        "The model solves these tasks: stop here, or try harder ones."
        if _solved(history)
        else "Try easier tasks, SFT first, a reward with partial credit, or a higher "
        "rollout.group_size or rollout.temperature."
    )
    return f"{flat:.0%} of the groups have no signal: every advantage is 0. {advice}"


def _malformed_actions(history: History, recipe: Recipe) -> str | None:
    names = [name for name in history[-1] if name.endswith(("malformed_calls", "env/malformed"))]
    share = max((_lately(history, name) or 0 for name in names), default=0)
    if share <= _MOSTLY:
        return None
    return (
        f"{share:.0%} of the actions are malformed. Read some in `agentrl view`, then try an "
        "example in the prompt, SFT first, or an agent.id that suits the model's template."
    )


def _routing_not_replayed(history: History, recipe: Recipe) -> str | None:
    if (share := history[-1].get("trainer/routing_replayed")) is None or share > _MOSTLY:
        return None
    return (
        f"the engine's choice of experts is known for only {share:.0%} of the tokens, so the "
        "trainer chooses its own. vLLM needs --enable-return-routed-experts, and a kernel for "
        "experts that reports them. trainer.replay_routing=false goes without."
    )


_SIGNS: tuple[Callable[[History, Recipe], str | None], ...] = (
    _entropy_collapse,
    _kl_spike,
    _length_at_its_cap,
    _no_signal,
    _malformed_actions,
    _routing_not_replayed,
)


def _solved(history: History) -> bool:
    return (_lately(history, "success") or 0) >= _SOLVED


def _lately(history: History, name: str) -> float | None:
    return _mean(history[-_WINDOW:], name) if len(history) >= _WINDOW else None


def _mean(history: History, name: str) -> float | None:
    return fmean(values) if (values := _values(history, name)) else None


def _values(history: History, name: str) -> list[float]:
    return [value for metrics in history if (value := metrics.get(name)) is not None]
