"""What a person sees: live bars on a terminal, and in a log the same lines without them."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.text import Text

from agentrl.episode import Episode, Observation
from agentrl.metrics.statistics import Evaluation, Results
from agentrl.redaction import redacted
from agentrl.store.saved_run import Metrics

_SHOWN = {
    "reward": ".3f",
    "success": ".2f",
    "loss": ".3f",
    "entropy": ".2f",
    "kl": ".4f",
    "grad_norm": ".2f",
    "logprob_gap": ".0e",
    "seconds": ".1f",
}
_SAMPLE_CHARACTERS = 600
# Model text must not be able to move the cursor or restyle the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    """A pipe or a terminal that has gone away must not keep a run from saving."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError:
            self.on_broken_pipe()


class Display(logging.Handler):
    """Also shows what AgentRL's modules log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = _Console(highlight=False, soft_wrap=True)
        self._bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._steps = self._bars.add_task("Steps", visible=False)
        self._phase = self._bars.add_task("Starting", total=None)

    @contextmanager
    def live(self) -> Iterator[None]:
        logger = logging.getLogger("agentrl")
        logger.addHandler(self)
        if self._console.is_interactive:
            self._bars.start()
        try:
            yield
        finally:
            if self._console.is_interactive:
                self._bars.stop()
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(f"Warning: {record.getMessage()}", "yellow")

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(_CONTROL_CHARACTERS.sub("?", redacted(text)), style))

    def phase(self, name: str, total: int = 1) -> None:
        self._bars.reset(self._phase, description=name, total=total)

    def advance(self) -> None:
        self._bars.advance(self._phase)

    def step(self, step: int, steps: int, metrics: Metrics) -> None:
        self._bars.update(self._steps, completed=step, total=steps, visible=True)
        shown = {key: metrics[key] for key in _SHOWN if metrics.get(key) is not None}
        numbers = "  ".join(f"{key} {value:{_SHOWN[key]}}" for key, value in shown.items())
        for key, value in metrics.items():
            if value is not None and (member := re.fullmatch(r"(?:mix|roles)/([^/]+)/reward", key)):
                numbers += f"  {member[1]} {value:.3f}"
        self.say(f"step {step:>{len(str(steps))}}/{steps}  {numbers}")

    def evaluations(self, results: Mapping[str, Evaluation | None]) -> None:
        for name, result in results.items():
            if result is not None:
                self.say(f"{name:<6} {_score_line(result)}", "bold")
                sources = result["sources"] if len(result["sources"]) > 1 else {}
                roles = result.get("roles", {}).items()
                for part, scores in [*sorted((result["mix"] | sources).items()), *roles]:
                    self.say(f"  {part}: {_score_line(scores)}")

    def by_k(self, result: Evaluation) -> None:
        """For the powers of two, and the last."""
        most = len(result["by_k"])
        for row in result["by_k"] if most > 1 else ():
            if (k := row["k"]) == most or k.bit_count() == 1:
                form = "{:.2f} ({:.2f} to {:.2f})"
                any_wins = form.format(row["pass_at_k"], *row["pass_at_k_interval"])
                all_win = form.format(row["pass_hat_k"], *row["pass_hat_k_interval"])
                shown = str(k).ljust(len(str(most)))
                self.say(f"  pass@{shown} {any_wins}  pass^{shown} {all_win}")

    def sample(self, episode: Episode) -> None:
        self.say(f"\nThe first episode: reward {episode.reward:.3f}, {episode.ending}", "bold")
        for turn in episode.turns:
            self._speaker("env", turn.observation, "dim")
            self._speaker("model", turn.reply, "cyan")
        self._speaker("env", episode.final_observation or "", "dim")
        self.say("")

    def _speaker(self, name: str, said: Observation, style: str) -> None:
        text = said if isinstance(said, str) else "".join(last.content for last in said[-1:])
        if len(text) > _SAMPLE_CHARACTERS:
            text = f"{text[: _SAMPLE_CHARACTERS // 2]} [...] {text[-_SAMPLE_CHARACTERS // 2 :]}"
        for number, line in enumerate(text.splitlines()):
            self.say(f"{'' if number else name:>7} | {line}", style)


def _score_line(scores: Results) -> str:
    parts, samples = [], scores["episodes"] // scores["tasks"]
    if interval := scores["success_interval"]:
        parts.append(f"success {scores['success']:.2f} ({interval[0]:.2f} to {interval[1]:.2f})")
        if samples > 1:
            parts.append(f"pass@{samples} {scores['pass_at_k']:.2f}")
    endings = ", ".join(f"{count} {ending}" for ending, count in scores["endings"].items())
    return "  ".join([*parts, f"reward {scores['reward']:.3f}", f"({endings})"])
