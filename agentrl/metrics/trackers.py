"""Weights & Biases and SwanLab, each imported only if the recipe asks for it."""

import logging
import os
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.config.run import RunConfig, TrackerMode
from agentrl.config.schema import Recipe
from agentrl.errors import InputError, describe
from agentrl.metrics.curves import curves_of
from agentrl.store import atomic
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import SavedRun

_log = logging.getLogger(__name__)


class _Client(NamedTuple):
    log: Callable[[int, Mapping[str, float]], None]
    finish: Callable[[], None]


@dataclass(frozen=True)
class _Identity:
    folder: Path
    project: str
    name: str
    id: str
    config: dict[str, Any]


def check_trackers(run: RunConfig) -> None:
    for name in run.trackers():
        if find_spec(name) is None:
            raise InputError(f"run.{name}: the client is not installed. Run: pip install {name}")


class Trackers:
    """Once they have started, none of them can stop the run."""

    def __init__(self, recipe: Recipe, run_folder: RunFolder, resumed: bool) -> None:
        self._clients: dict[str, _Client] = {}
        self._failed: set[str] = set()
        if not (modes := recipe.run.trackers()):
            return
        name, folder = str(run_folder).removeprefix("runs/")[-128:], run_folder.path
        run_id = _run_id(folder, resumed)
        run = _Identity(folder, recipe.run.project, name, run_id, recipe.storable())
        for tracker, mode in modes.items():
            try:
                self._clients[tracker] = _STARTERS[tracker](run, mode)
            except Exception as error:
                self.close()
                raise InputError(
                    f"run.{tracker}: the client did not start. {describe(error)}\n"
                    f"Log in with `{tracker} login`, or set run.{tracker}=offline."
                ) from error

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, client in self._clients.items():
            if name not in self._failed:
                with self._surviving(name):
                    client.log(step, metrics)

    def close(self) -> None:
        for name, client in self._clients.items():
            with self._surviving(name):
                client.finish()

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed.add(name)
            _log.warning("%s failed, and gets no more metrics. %s", name, describe(error))


def _run_id(folder: Path, resumed: bool) -> str:
    """Kept in the folder, so that a resumed run goes on with the same curves."""
    file = folder / "tracker_id"
    if not (resumed and file.exists()):
        atomic.write_text(file, uuid.uuid4().hex[:21])
    return file.read_text().strip()


def _start_wandb(run: _Identity, mode: TrackerMode) -> _Client:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    client = wandb.init(
        dir=run.folder,
        project=run.project,
        name=run.name,
        id=run.id,
        config=run.config,
        mode=mode,
        resume="allow" if mode == "online" else None,
        reinit="create_new",  # a notebook may have a run of its own
        # The command line and the console may hold secrets that the stored recipe does not.
        settings=wandb.Settings(console="off", x_disable_meta=True, quiet=True),
    )
    # W&B's own step cannot go back, as a run does to its last checkpoint.
    client.define_metric("*", step_metric="step")
    return _Client(lambda step, metrics: client.log({**metrics, "step": step}), client.finish)


def _start_swanlab(run: _Identity, mode: TrackerMode) -> _Client:
    import swanlab

    on_interrupt = signal.getsignal(signal.SIGINT)
    # It ignores a step that it has had, so each time that steps are dropped takes a new run there.
    saved = SavedRun(RunFolder(run.folder))
    rewinds = sum(entry.dropped_steps > 0 for entry in saved.folder.lineage().history)
    run_id = f"{run.id[:16]}{rewinds:05d}" if rewinds else run.id
    client = swanlab.init(
        log_dir=str(run.folder / "swanlab"),
        project=run.project,
        name=run.name,
        id=run_id,
        config=run.config,
        mode=mode,
        resume="allow",
        settings=swanlab.Settings(
            interactive=False, terminal={"proxy_type": "none"}, probe={"runtime": False}
        ),
    )
    # SwanLab's handler would end its log at Ctrl-C, before the step under way is recorded.
    if signal.getsignal(signal.SIGINT) is not on_interrupt:
        signal.signal(signal.SIGINT, on_interrupt)
    if rewinds and not (filled := run.folder / "swanlab" / f".{run_id}").exists():
        curves = curves_of(saved)
        for step in sorted({step for curve in curves.values() for step in curve}):
            client.log({name: curve[step] for name, curve in curves.items() if step in curve}, step)
        filled.touch()
    return _Client(lambda step, metrics: client.log(metrics, step), client.finish)


_STARTERS = {"wandb": _start_wandb, "swanlab": _start_swanlab}
