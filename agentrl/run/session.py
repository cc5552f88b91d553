"""A training run, one stage at a time. RL and SFT differ only in who plays, and in the loss."""

import os
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from agentrl.config.loading import RecipeSource, load_recipe, recipe_name
from agentrl.episode import Episode, Group
from agentrl.errors import InputError
from agentrl.metrics.statistics import Evaluation
from agentrl.metrics.terminal import Display
from agentrl.run.interrupts import InterruptibleLoop
from agentrl.run.record import RunRecord, Summary
from agentrl.run.setup.run_setup import make_setup
from agentrl.run.stages import credit
from agentrl.run.stages.arguments import GivenTasks, checked_groups
from agentrl.store.saved_run import Metrics

if TYPE_CHECKING:  # it imports torch
    from agentrl.run.stages.runner import StageRunner

T = TypeVar("T")

Groups = Iterable[Iterable[Episode]]


class Session:
    """A run whose loop you write: call `rollout`, `score`, `credit` and `update` until `finished`.

    It takes the same recipe and overrides as `agentrl.train`, and resumes in the same way.
    `Session(recipe, "sft")` runs SFT. Use it in a `with` block, or call `close`.
    """

    def __init__(
        self, recipe: RecipeSource, command: Literal["train", "sft"] = "train", /, **overrides: Any
    ) -> None:
        if command not in ("train", "sft") or "command" in overrides:
            raise InputError(
                'Write Session(recipe, key=value) or Session(recipe, "sft", key=value).'
            )
        self._loop, self._opened, self._display = InterruptibleLoop(), AsyncExitStack(), Display()
        self._stages: StageRunner | None = None  # a finished run loads no model
        self._summary: Summary | None = None
        self._is_closed = False
        try:
            self._loop.run(self._open(recipe, command, overrides))
        except BaseException:
            self.close()
            raise
        _OPEN.add(self)

    @property
    def step(self) -> int:
        """The number of steps that have been trained."""
        return self._record.progress.step

    @property
    def finished(self) -> bool:
        """Whether the run has no more steps to train."""
        return self._summary is not None or (self._record.at_end and not self._step_has_begun)

    @property
    def state(self) -> dict[str, Any]:
        """A dict for your own JSON data. Checkpoints store it."""
        return self._record.state

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self._record.state = dict(state)

    @property
    def tasks(self) -> Any:
        """Copies of the training rows, or None if tasks are seeds. A mix gives a dict by member."""
        rows = {name: table and list(table) for name, table in self._setup.training_rows.items()}
        return rows if self._setup.recipe.mix else rows.get(None)

    def rollout(
        self, *, tasks: GivenTasks | None = None, keep: Callable[[Group], bool] | None = None
    ) -> list[Group]:
        """Play the next tasks, or `tasks`. Return a list of episodes for each task.

        Failed episodes are left out. A group that is then empty, or for which `keep` returns false,
        is replaced by a new task's group, unless you gave `tasks`.
        """
        if self.finished:
            raise InputError(
                "rollout: the run is finished. Raise run.steps or run.epochs to go on."
            )
        stages = self._running("rollout", within_a_step=False)
        self._note_between_steps()
        return self._call(stages.rollout(tasks, keep))

    def score(self, groups: Groups) -> None:
        """Run the models that `credit` needs: the critic, teacher model, scorer and reference.

        A critic sets `turn.value`, and `loss.kl_in=reward` sets `turn.scores["kl"]`. A second call
        replaces the results of the first.
        """
        self._call(self._running("score").score(checked_groups("score", groups)))

    def credit(self, groups: Groups) -> None:
        """Charge for length and KL, and set each `turn.advantage` with the recipe's estimator.

        With a critic, it also sets `turn.scores["value_target"]`. A second call replaces the
        results of the first.
        """
        played = self._running("credit").rollouts.played
        credit.assign(self._setup, checked_groups("credit", groups), played)

    def update(self, groups: Groups) -> Metrics:
        """Train on exactly these groups, and end the step. Return its metrics as a dict.

        It stores the step's episodes, and starts a checkpoint in the background if one is due. An
        interrupt is raised by the session's next call, so the rest of your loop's body runs too.
        """
        stages = self._running("update")
        return self._call(stages.update(checked_groups("update", groups)), to_its_end=True)

    def evaluate(self) -> Evaluation:
        """Evaluate the current weights, and return a dict with `success`, `reward` and more.

        Each step is evaluated at most once. The recipe's own evaluations happen without this call.
        """
        if not self._setup.eval_tasks:
            raise InputError(
                "evaluate: there are no evaluation tasks. Set eval.tasks or tasks.eval."
            )
        if (stored := self._record.evaluation(self.step)) is not None:
            return stored
        return self._call(self._running("evaluate", within_a_step=False).evaluate())

    def log(self, **numbers: float) -> None:
        """Add numbers to the next `update`'s metrics, or after the last step to the summary."""
        self._require_open("log")
        self._record.log(numbers)

    def save(self) -> None:
        """Checkpoint the last finished step, and return once the checkpoint is on disk."""
        self._require_open("save")
        self._note_between_steps()
        if self._stages is not None:
            self._call(self._stages.save(), to_its_end=True)

    def finish(self) -> Summary:
        """Save, export and evaluate, even before the last step. Return the summary."""
        if self._summary is None:
            self.save()
            if self._stages is not None:
                self._call(self._running("finish", within_a_step=False).finish())
            self._summary = self._record.summarize()
        return self._summary

    def close(self) -> None:
        """Stop the engine, save the last finished step and unlock the folder. `with` calls it."""
        if not self._is_closed:
            self._is_closed = True
            _OPEN.discard(self)
            with self._display.live():
                self._loop.close(self._opened.aclose())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def _open(
        self, source: RecipeSource, command: Literal["train", "sft"], overrides: Mapping[str, Any]
    ) -> None:
        setup = await make_setup(command, load_recipe(source, overrides), recipe_name(source))
        self._opened.callback(setup.close)
        with self._display.live():
            self._record = self._opened.enter_context(RunRecord.opened(setup, self._display))
            self._setup = self._record.setup
            if not self._record.start.is_complete:
                from agentrl.run.stages.runner import open_stages

                self._stages = await self._opened.enter_async_context(open_stages(self._record))
        self._opened.callback(self._note_between_steps)

    def _call(self, work: Coroutine[Any, Any, T], to_its_end: bool = False) -> T:
        with self._display.live():
            return self._loop.run(work, to_its_end)

    @property
    def _step_has_begun(self) -> bool:
        return self._stages is not None and self._stages.rollouts.has_begun

    def _note_between_steps(self) -> None:
        """A step that has begun is played again on resuming, so what it changed must not stay."""
        if not self._step_has_begun:
            self._record.note_users_part()

    def _require_open(self, call: str) -> None:
        if self._is_closed:
            raise InputError(f"{call}: the session is closed. A new Session resumes the run.")

    def _running(self, call: str, within_a_step: bool = True) -> "StageRunner":
        self._require_open(call)
        if self._stages is None or self._summary is not None:
            raise InputError(f"{call}: the run is finished.")
        if self._stages.updater.broke_off:
            raise InputError(f"{call}: an update broke off. Close the session; a new one resumes.")
        if within_a_step and not self._step_has_begun:
            raise InputError(
                f"{call}: step {self.step + 1} has no rollout yet. A step is rollout, score, "
                "credit and one update. To train on it several times, set trainer.passes."
            )
        return self._stages


def _close_the_rest() -> None:
    for session in list(_OPEN):
        session.close()


_OPEN: set[Session] = set()
# With `atexit` it would be too late: the threads that save have been shut down by then.
threading._register_atexit(_close_the_rest)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_OPEN.clear)  # a forked child runs that hook too
