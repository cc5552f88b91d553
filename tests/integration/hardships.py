"""Runs `agentrl train` again and again under a hardship: hardships.py NAME RECIPE ARGUMENTS.

Each life is a real process, forked from this one so that torch is imported only once.
"""

import gc
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas  # noqa: F401  pyarrow imports it at its first table
import transformers.models.qwen3.configuration_qwen3  # noqa: F401

import agentrl.run.stages.runner  # noqa: F401
from agentrl.cli import run_command
from agentrl.config.loading import load_recipe

RECIPE = sys.argv[2]
RUN = Path(load_recipe(RECIPE).run.dir)
gc.freeze()  # or each life would copy the pages that it walks


def start(waits_for_its_kill=False):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    sys.argv = ["agentrl", "train", RECIPE]
    try:
        run_command()
    except SystemExit as ending:
        if waits_for_its_kill and not ending.code:  # a fast machine may finish first
            signal.pause()
        raise


def status(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def steps_done():
    file = RUN / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def is_over(pid):
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def kills(count, steps):
    """Soon after a random step, or for one in five while the run starts."""
    rng = random.Random(0)
    for step in sorted(rng.randint(1, steps) for _ in range(count)):
        pid, at_start, before = start(True), rng.random() < 0.2, steps_done()
        while not at_start and steps_done() < min(max(step, before + 1), steps):
            if is_over(pid):
                break
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 1 if at_start else 0.2))
        os.kill(pid, signal.SIGKILL)
        print(f"\nended with {status(pid)} after step {steps_done()}")
    sys.exit(status(start()))


def full_disk(percent):
    """On a file system that grows by so much after each failure. It needs a mount namespace."""
    RUN.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "none", RUN], check=True)
    size = 4
    while (size := max(size + 4, size * (100 + percent) // 100)) < 100_000:
        code = status(start())
        print(f"\nended with {code} after step {steps_done()}")
        if code != 1:
            break
        subprocess.run(["mount", "-o", f"remount,size={size}k", RUN], check=True)
    subprocess.run(["cp", "-r", RUN, f"{RUN}-copy"], check=True)


{"kills": kills, "full_disk": full_disk}[sys.argv[1]](*map(int, sys.argv[3:]))
