"""Training a sweep's runs: in turn here, or several at once in processes that are reused."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from agentrl.errors import InputError, RunError
from agentrl.experiments.sweep.grid import Trial
from agentrl.metrics.terminal import Display
from agentrl.redaction import redacted
from agentrl.run import api
from agentrl.run.interrupts import run_interruptibly

Failures = dict[Path, str]


def train_all(source: str, trials: Sequence[Trial], jobs: int, display: Display) -> Failures:
    """One that diverges must not cost the others."""
    if jobs > 1:
        return run_interruptibly(_train_at_once(source, trials, min(jobs, len(trials)), display))
    failures = {}
    for number, trial in enumerate(trials, start=1):
        display.say(f"\nRun {number} of {len(trials)}: {trial.folder}", "bold")
        if (problem := _train(source, trial.overrides)) is not None:
            failures[trial.folder] = problem
    return failures


def _train(source: str, overrides: dict[str, Any]) -> str | None:
    try:
        api.train(source, **overrides)
    except (InputError, RunError) as error:
        Display().say(f"Error: {error}", "red")
        return redacted(str(error)).partition("\n")[0]
    return None


async def _train_at_once(
    source: str, trials: Sequence[Trial], jobs: int, display: Display
) -> Failures:
    failures, workers = Failures(), list[_Worker]()

    async def work_off(waiting: Iterator[tuple[int, Trial]]) -> None:
        worker = None
        for number, trial in waiting:
            if worker is None or not worker.process.is_alive():
                workers.append(worker := _Worker(max(1, (os.cpu_count() or 1) // jobs)))
            display.say(f"Run {number} of {len(trials)}: {trial.folder}.log")
            if (problem := await worker.train(source, trial)) is not None:
                display.say(f"Error in {trial.folder}: {problem}", "red")
                failures[trial.folder] = problem

    waiting = enumerate(trials, start=1)
    try:
        await asyncio.gather(*(work_off(waiting) for _ in range(jobs)))
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            await asyncio.to_thread(worker.process.join)
    return failures


class _Worker:
    """It takes one run after another, since importing torch takes seconds."""

    def __init__(self, threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, threads))
        self.process.start()
        theirs.close()
        self._is_busy = False

    async def train(self, source: str, trial: Trial) -> str | None:
        self._is_busy, log = True, Path(f"{trial.folder}.log")
        try:
            self._pipe.send((source, trial.overrides, log))
            while not self._pipe.poll() and self.process.is_alive():
                await asyncio.sleep(0.05)
            if self._pipe.poll():
                problem: str | None = self._pipe.recv()
                self._is_busy = False
                return problem
        except (EOFError, OSError):
            await asyncio.to_thread(self.process.join)
        return f"Its process ended with status {self.process.exitcode}. See {log}."

    def stop(self) -> None:
        if self._is_busy:
            self.process.terminate()  # it saves first
        self._pipe.close()


def _serve(pipe: Connection, threads: int) -> None:
    os.setsid()  # Ctrl-C is for the sweep, which passes it on: a second signal would not save
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            source, overrides, log = pipe.recv()
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
                    os.dup2(file.fileno(), stream.fileno())
            pipe.send(_train(source, overrides))
    sys.stdout.flush()
    os._exit(0)  # Python would wait for any thread that a plugin has left running


def _stop_with_the_sweep() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
