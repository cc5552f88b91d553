"""A training command in a process of its own, to be watched and hurt from outside."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import yaml

VLLM_PYTHON = str(Path(__file__).parents[1] / ".venv-vllm/bin/python")


class Run:
    def __init__(self, recipe):
        self.folder = Path(recipe["run"]["dir"])
        file, self._log = self.folder.with_suffix(".yaml"), self.folder.with_suffix(".log")
        file.write_text(yaml.safe_dump(recipe))
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "agentrl", "train", file]
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        self.seen = set()

    @property
    def said(self):
        return self._log.read_text()

    @property
    def steps(self):
        metrics = self.folder / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def wait_for_step(self, step):
        deadline = time.monotonic() + 900
        while self.steps < step:
            assert self.process.poll() is None and time.monotonic() < deadline, self.said
            time.sleep(0.1)
        self.seen |= set(self.process.children(recursive=True))

    def named(self, text):
        """Its living descendants with that in their command line, the oldest first."""
        found = []
        for process in self.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] * (text in " ".join(process.cmdline()))
        return sorted(found, key=psutil.Process.create_time)

    def survivors(self, seconds=10):
        _, alive = psutil.wait_procs(self.seen, seconds)
        return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@contextmanager
def running(recipe):
    run = Run(recipe)
    try:
        yield run
    finally:
        with suppress(psutil.NoSuchProcess):
            run.process.kill()
        run.process.wait()
