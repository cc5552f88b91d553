"""How a recipe differs from the one that a run has, and which differences are harmless."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from agentrl.config.plain_data import CODE_KEYS, ROWS_KEYS, outside_mix
from agentrl.config.schema import Recipe
from agentrl.objects import is_object_name
from agentrl.redaction import BLANK

# A run's length, its housekeeping, its hardware, and what is there for speed or memory.
_HOUSEKEEPING = (
    "run.dir",
    "run.steps",
    "run.epochs",
    "run.sampled_tokens",
    "run.save_every",
    "run.keep_checkpoints",
    "run.keep_best",
    "run.export_dtype",
    "run.keep_episodes",
    "run.wandb",
    "run.swanlab",
    "run.project",
    "eval.every",
    "env.timeout",
    "env.runs_in",
    "env.workers",
    "env.python",
    "judge.url",
    "judge.api_key",
    "judge.timeout",
    "rollout.concurrency",
    "rollout.max_staleness",
    "rollout.max_refills",
    "rollout.max_failed_share",
    "engine.",
    "cluster.",
    "trainer.parallel.",
    "trainer.offload.",
    "trainer.kernels.",
    "trainer.compile",
    "trainer.micro_batch_tokens",
    "trainer.share_prefixes",
    "trainer.activation_checkpointing",
)
_SERVER = re.compile(r"(distill|env\.opponent|scorer\.models\..+)\.(url|api_key)")
_TUNING = (
    "trainer.precision",
    "trainer.schedule_steps",
    "trainer.replay_routing",
    "loss.engine_correction",
)
_SAFE_TO_LOWER = ("trainer.lr", "trainer.critic_lr", "trainer.max_grad_norm")
_PLACES = (
    "model.path",
    "model.chat_template",
    "distill.model",
    "env.opponent.model",
    *ROWS_KEYS,
    *CODE_KEYS,
)


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    @property
    def is_tuning(self) -> bool:
        """It changes the rest of the run, but not what the run is."""
        is_lower = self.key in _SAFE_TO_LOWER and self.new is not None
        return self.key in _TUNING or (is_lower and (self.old is None or self.new < self.old))

    def is_housekeeping(self, hashed: Collection[str]) -> bool:
        """What is `hashed` may move, since its content is compared."""
        key = "model.path" if self.key in ("model.hub", "model.revision") else self.key
        if outside_mix(key) in CODE_KEYS and is_object_name(self.old):  # it may move to a file
            return str(self.old).rpartition(":")[2] == str(self.new).rpartition(":")[2]
        if key in hashed and (key != self.key or None not in (self.old, self.new)):
            return True
        return is_housekeeping(key)


def is_housekeeping(key: str) -> bool:
    return outside_mix(key).startswith(_HOUSEKEEPING) or bool(_SERVER.fullmatch(outside_mix(key)))


def names_a_place(key: str) -> bool:
    return outside_mix(key) in _PLACES


def changes_between(stored: Recipe, recipe: Recipe) -> list[Change]:
    old, new = dict(_flat(stored.model_dump())), dict(_flat(recipe.storable()))
    values = dict(_flat(recipe.model_dump()))
    return [
        Change(key, old.get(key), new.get(key))
        for key in old | new
        if key != "run.accept"
        and not (_matches(old.get(key), new.get(key)) or _matches(old.get(key), values.get(key)))
    ]


def _matches(old: Any, new: Any) -> bool:
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_matches, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return _matches(sorted(_flat(old), key=str), sorted(_flat(new), key=str))
    if isinstance(old, str) and BLANK in old:  # any secret may stand there
        return bool(re.fullmatch(".+".join(map(re.escape, old.split(BLANK))), str(new), re.DOTALL))
    if isinstance(new, float) and not math.isfinite(new):  # which format 1 stored as null
        return old is None or str(old) == str(new)
    return bool(old == new)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
