"""Running the agent's program in its sandbox, until it ends or has to stop."""

import asyncio
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl import InputError

from ..sandbox import Sandbox
from .relay import Relay

ENDINGS = ("exited", "crashed", "timed_out", "out_of_turns")
_LAUNCH = Path(__file__).with_name("launch.py").read_text()
_PORT = 28000  # of the sandbox's own loopback, so every episode can have the same
_LOG = "/tmp/agent.log"
_VARIABLES = {
    "OPENAI_BASE_URL": f"http://127.0.0.1:{_PORT}/v1",
    "OPENAI_API_BASE": f"http://127.0.0.1:{_PORT}/v1",
    "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{_PORT}",
    "OPENAI_API_KEY": "unused",
    "ANTHROPIC_API_KEY": "unused",
    "HOME": "/tmp",  # so that its settings and caches are not among the task's files
}
_PROMPT = "{prompt}"
_PROMPT_WORD = re.compile(r"(--?[\w-]+=)?\{prompt\}")


@dataclass(frozen=True)
class Program:
    command: Sequence[str]
    variables: Mapping[str, str]
    timeout: float

    def __post_init__(self) -> None:
        for place, word in enumerate(self.command):
            is_script = place > 0 and self.command[place - 1] == "-c"
            if _PROMPT in word and (not place or is_script or not _PROMPT_WORD.fullmatch(word)):
                raise InputError(
                    f"in `command`, {_PROMPT} must be a whole argument, or follow `--name=`, so "
                    f"that a task's text is never run. For a shell: [sh, -c, 'agent \"$1\"', sh, "
                    f"'{_PROMPT}']."
                )

    async def run(self, prompt: str, sandbox: Sandbox, relay: Relay, socket: Path) -> str:
        """Returns one of ENDINGS. None of its processes is left for the sandbox's next command."""
        words = [word.replace(_PROMPT, prompt) for word in self.command]
        stdin = "" if any(_PROMPT in word for word in self.command) else prompt
        setup = {"variables": _VARIABLES | dict(self.variables), "port": _PORT, "log": _LOG}
        launch = ["python3", "-I", "-S", "-c", _LAUNCH, json.dumps(setup | {"path": str(socket)})]
        running = asyncio.create_task(sandbox.run([*launch, *words], stdin, math.inf))
        stop = asyncio.create_task(relay.until_it_must_stop(self.timeout))
        try:
            await asyncio.wait([running, stop], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (running, stop):
                task.cancel()
            await asyncio.wait([running, stop])
        result = None if running.cancelled() else running.result()
        if result is not None and result.stderr and not relay.answered:  # before it had a log
            raise RuntimeError(f"the agent did not start: {result.stderr.strip()}")
        if relay.is_out_of_turns:
            return "out_of_turns"
        return "timed_out" if result is None else "exited" if result.ok else "crashed"


async def last_output(sandbox: Sandbox) -> str:
    """The end of what the program printed."""
    return (await sandbox.run(["tail", "-c", "1000", _LOG], seconds=1)).stdout.strip()
