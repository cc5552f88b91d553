"""Plugins that hang, exit, wander or leak."""

import asyncio
import multiprocessing
import os
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import agentrl
from agentrl import ToolCall


def sleeps():
    time.sleep(3600)


def matches():
    re.match(r"(a*)*b", "a" * 80)  # it holds the GIL


def swallows():
    while True:
        try:  # noqa: SIM105
            time.sleep(1)
        except:  # noqa: E722
            pass


def exits():
    sys.exit(0)


def shouts():
    raise ValueError("x" * 2_000_000)


async def ignores_its_cancellation():
    while True:
        try:  # noqa: SIM105
            await asyncio.sleep(1)
        except:  # noqa: E722
            pass


async def gathers_a_stubborn_task():
    await asyncio.gather(ignores_its_cancellation())


async def gathers_an_exit():
    async def inner():
        exits()

    await asyncio.gather(inner())


async def gathers_a_sleeper():
    async def inner():
        sleeps()

    await asyncio.gather(inner())


async def hangs_in_a_thread():
    await asyncio.to_thread(sleeps)


def computes_natively():
    sum(range(10**15))


class Once(agentrl.Env):
    """The episode of this number does as its function does."""

    played = 0

    def __init__(self, does, at=2):
        self.does, self.at = globals()[does], at

    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, action):
        type(self).played += 1
        pending = self.does() if self.played == self.at else None
        return pending or ("Done.", len(action) % 3, True, False, {})


class Slow(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    async def step(self, action):
        await asyncio.sleep(0)
        time.sleep(0.4)
        await asyncio.sleep(0.01)
        return "Done.", 1, True, False, {"success": True}


class Stuck(agentrl.Env):
    @agentrl.tool
    def spin(self) -> str:
        """Never returns."""
        while True:
            pass

    @agentrl.tool
    async def wait(self) -> str:
        """Nor does this."""
        await asyncio.Event().wait()

    def reset(self, *, seed=None, options=None):
        self.names = iter(["spin", "wait"])
        return "Go.", {}

    async def step(self, action):
        calls = [ToolCall("1", next(self.names), {})] * 2
        results = await agentrl.Toolbox([self.spin, self.wait]).run(calls)
        return results, -sum(result.failed for result in results), False, False, {}


class Leaves(agentrl.Agent):
    def act(self, reply):
        exits()


class Hangs(agentrl.Agent):
    def act(self, reply):
        sleeps()


class Errs(agentrl.Agent):
    def act(self, reply):
        return {}["move"]


class Wanders(agentrl.Env):
    def __init__(self, sandbox):
        self.sandbox = sandbox

    def reset(self, *, seed=None, options=None):
        os.chdir(self.sandbox)
        return "Go.", {}

    def step(self, action):
        return "Done.", len(action) % 3, True, False, {"success": Path.cwd().name == "sandbox"}


def starts_a_thread():
    threading.Thread(target=sleeps).start()
    multiprocessing.Process(target=sleeps).start()


def terminates_and_sleeps():
    os.kill(os.getpid(), 15)
    sleeps()


class Leaks(agentrl.Env):
    episodes = 0

    def reset(self, *, seed=None, options=None):
        Leaks.episodes += 1
        if Leaks.episodes > 5:
            bytes(2**60)
        return "Go.", {}

    def step(self, action):
        return "Done.", 1, True, False, {}


class Odd(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        parameters = {"type": "object", "maxProperties": np.int64(8)}
        return "Go.", {"tools": [{"name": "f", "parameters": parameters}], "most": np.int64(8)}

    def step(self, action):
        return "Done.", np.array(1.0), np.array(True), False, {"metrics": {"f\udce9": 1}}


class Polls(agentrl.Env):
    """Its task in the background outlives `reset`, and has timeouts of its own."""

    async def reset(self, *, seed=None, options=None):
        self.poller = asyncio.create_task(self.poll())
        return "Go.", {}

    async def poll(self):
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(0.02):
                    try:
                        await asyncio.sleep(1)
                    finally:
                        await asyncio.sleep(0.01)

    async def step(self, action):
        await asyncio.sleep(1.3)
        return "Done.", float(not self.poller.done()), True, False, {}
