"""Code for worker processes. It imports no AgentRL, so that a bare Python can run it."""

import os
import subprocess
import sys
import time
from pathlib import Path


class Unruly:
    """Misbehaves as its task says."""

    def __init__(self, notes):
        self.notes = Path(notes)

    def reset(self, *, seed=None, options=None):
        self.fault = options["task"]["fault"]
        (self.notes / f"pid-{os.getpid()}").touch()
        print("chatter on stdout")
        if self.fault == "reset":
            raise KeyError("no such level")
        return sys.prefix, {}

    def step(self, action):
        if self.fault == "step":
            raise ValueError("bad move")
        if self.fault == "child":
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            (self.notes / f"pid-{child.pid}").touch()
            child.wait()
        while self.fault == "wait" and not (self.notes / "release").exists():
            time.sleep(0.05)
        while self.fault == "spin":
            (self.notes / "spinning").touch()
        if self.fault == "crash":
            os._exit(7)
        return "Done.", 1.0, True, False, {"success": not action.tool_calls}

    def close(self):
        (self.notes / f"closed-{self.fault}").touch()


def double(value):
    while value == "forever":
        pass
    return 2 * value
