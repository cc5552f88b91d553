"""Checks that run in a child process, so that an abort becomes a message."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentrl.preflight.doctor.probe import MARK

_SECONDS = 600
_LAST_LINES = 6


class CheckResult(NamedTuple):
    passed: bool
    text: str


class Answer(NamedTuple):
    told: list[dict[str, Any]]
    """What it gave to `probe.tell`, up to its end."""
    death: str | None


def ask(command: Sequence[str], variables: Mapping[str, str]) -> Answer:
    try:
        child = subprocess.run(
            command,
            env=os.environ | dict(variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except OSError as error:
        return Answer([], f"It could not be started: {error.strerror}.")
    except subprocess.TimeoutExpired as error:
        return Answer(_told(error.stdout or b""), f"It hung for {_SECONDS} s.")
    if (status := child.returncode) == 0:
        return Answer(_told(child.stdout), None)
    how = f"a signal ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
    said = child.stderr.decode(errors="replace").splitlines()
    # torch's C++ errors end in a long stack.
    said = [line for line in said if line.strip() and not line.startswith("frame #")]
    lines = [f"The process ended with {how}.", *said[-_LAST_LINES:]]
    return Answer(_told(child.stdout), "\n      ".join(lines))


def ask_this_python(*arguments: str) -> Answer:
    return ask([sys.executable, "-P", *arguments], {"PYTHONPATH": os.pathsep.join(sys.path)})


def _told(output: bytes) -> list[dict[str, Any]]:
    lines = output.decode(errors="replace").splitlines()
    return [json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)]
