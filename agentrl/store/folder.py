"""The run folder: who may write in it, and going back to its last checkpoint."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from agentrl.config.loading import load_recipe
from agentrl.config.plain_data import outside_mix
from agentrl.config.schema import Recipe
from agentrl.errors import InputError, describe
from agentrl.objects import is_object_name
from agentrl.store import atomic
from agentrl.store.checkpoints import Checkpoints, Progress
from agentrl.store.episode_files import episode_files

FORMAT = 1
_log = logging.getLogger(__name__)

# A run's length, its housekeeping, its hardware, and what is there for speed or memory.
_MAY_CHANGE = (
    "run.dir",
    "run.steps",
    "run.epochs",
    "run.save_every",
    "run.keep_checkpoints",
    "run.keep_episodes",
    "run.wandb",
    "run.swanlab",
    "run.project",
    "eval.every",
    "env.timeout",
    "env.runs_in",
    "env.workers",
    "env.python",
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


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.episodes = path / "episodes"
        self.model = path / "model"
        self.adapter = path / "adapter"
        self.summary = path / "summary.json"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._marker = path / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.path / ".lock", thread_local=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Choose another run.dir, or if that is a "
                "Session of yours, close() it."
            ) from None
        except OSError as error:
            raise InputError(f"run.dir: cannot write in {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def command(self) -> str:
        """The one that wrote the folder. A newer format is refused."""
        try:
            marker = json.loads(self._marker.read_bytes())
            if marker["format"] <= FORMAT:
                return str(marker["command"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"Cannot read {self._marker}. {describe(error)}") from error
        raise InputError(f"{self.path} has run format {marker['format']}. Upgrade AgentRL.")

    def task_order(self) -> int | None:
        """The rules by which its run picks tasks: under 1, none are held out. None if it is new."""
        if not (self._marker.is_file() and self.checkpoints.steps()):
            return None
        self.command()
        return int(json.loads(self._marker.read_bytes()).get("task_order", 1))

    def stored_recipe(self) -> Recipe:
        return load_recipe(yaml.safe_load(self.recipe.read_bytes()))

    def resume_point(self, recipe: Recipe, command: str) -> Progress:
        """Where this recipe goes on in this folder. It changes nothing."""
        if not self._marker.exists():
            self._refuse_foreign_files()
            return Progress()
        held = self.command()  # nothing of a newer format may be read, or written over
        progress = self.checkpoints.latest()
        if progress is None and not (self.metrics.exists() and self.metrics.stat().st_size):
            return Progress()  # no step was ever trained, so a corrected recipe may start over
        if held != command:
            raise InputError(
                f"{self.path} holds a run of `agentrl {held}`. Choose another run.dir."
            )
        self._refuse_another_recipe(recipe)
        if progress is None and self.summary.exists():
            raise InputError(
                f"{self.path} holds a finished run without its checkpoints, so it cannot go on. "
                "Choose another run.dir."
            )
        if progress is None:
            _log.warning("%s stopped before its first checkpoint: starting at step 1.", self.path)
        return progress or Progress()

    def begin(self, recipe: Recipe, command: str, step: int) -> None:
        """Record the recipe, and drop what was written after `step`, since it is played again."""
        if not step:
            marker = {"format": FORMAT, "command": command, "task_order": 2}
            atomic.write_text(self._marker, json.dumps(marker) + "\n")
        text = yaml.safe_dump(recipe.storable(), sort_keys=False, allow_unicode=True)
        atomic.write_text(self.recipe, text.replace("${", r"\${"))
        for folder in (self.path, self.episodes, self.checkpoints.folder):
            atomic.remove_leftovers(folder)
        self.summary.unlink(missing_ok=True)
        for file_step, file in episode_files(self.episodes):
            if file_step > step or step == 0:
                file.unlink()
        if self.metrics.exists():
            lines = self.metrics.read_text().splitlines(keepends=True)
            atomic.write_text(self.metrics, "".join(lines[:step]))

    def prune_episodes(self, saved_step: int, keep: int) -> None:
        """Step 1 stays for ground truth, and the evaluations for the summary and the curves."""
        for step, file in episode_files(self.episodes):
            if 1 < step <= saved_step - keep and file.stem.endswith("train"):
                file.unlink()

    def _refuse_foreign_files(self) -> None:
        ours = (self.recipe, self.metrics, self.summary, self.episodes, self.model, self.adapter)
        for path in (*ours, self.checkpoints.folder):
            if path.exists():
                raise InputError(
                    f"run.dir: {self.path} is not a run folder, and a run would overwrite "
                    f"{path.name} in it. Choose another."
                )

    def _refuse_another_recipe(self, recipe: Recipe) -> None:
        old, new = dict(_flat(self.stored_recipe().storable())), dict(_flat(recipe.storable()))
        differences = [
            f"  {key}: {old.get(key)!r} there, {new.get(key)!r} here"
            for key in old | new
            if old.get(key) != new.get(key) and not _may_change(key, old.get(key), new.get(key))
        ]
        if differences:
            heading = (
                f"{self.path} holds a run of another recipe. Choose another run.dir, or match:"
            )
            if any("'object:" in difference for difference in differences):
                differences.append("An object: is passed from Python. Pass the same one again.")
            raise InputError("\n".join([heading, *differences]))


def _may_change(key: str, old: object, new: object) -> bool:
    is_namesake = str(old).rpartition(":")[1:] == str(new).rpartition(":")[1:]
    has_moved_to_a_file = is_object_name(old) and is_namesake
    return has_moved_to_a_file or outside_mix(key).startswith(_MAY_CHANGE)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
