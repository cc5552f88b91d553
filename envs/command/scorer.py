"""The user's scoring command, in a sandbox that none of the agent's files or code enters."""

import asyncio
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from aiohttp import web

from agentrl import ActionError

from ..sandbox import SandboxError, SandboxOptions, TimeBudget
from .bridge import bridge
from .files import write_files

TASK_FILE, _REWARD_FILE = "task.json", "reward.json"
_WORKSPACE = Path(__file__).with_name("workspace.py").read_text()
# It may repeat what the agent's code prints, and that must not take it past the cap on output.
_WITH_SHORT_OUTPUT = ("bash", "-o", "pipefail", "-c", '"$@" 2>&1 | tail -c 1000', "scorer")


@dataclass(frozen=True)
class Scorer:
    command: Sequence[str]
    files: Mapping[str, str]
    options: SandboxOptions

    async def score(self, task: Mapping[str, Any], workspace: TimeBudget) -> dict[str, Any]:
        """As a gateway function returns it."""
        one_at_a_time, faults = asyncio.Lock(), list[Exception]()

        async def run_in_workspace(request: web.BaseRequest) -> web.Response:
            try:
                asked = json.loads(await request.content.read())
                async with one_at_a_time:
                    return web.json_response(asdict(await workspace.run(**asked)))
            except Exception as error:  # the scorer would take it for a wrong answer
                faults.append(error)
                return web.Response(status=500)

        async with bridge(run_in_workspace) as socket, self.options.make() as sandbox:
            (program := socket.parent / "bin/workspace").parent.mkdir()
            program.write_text(_WORKSPACE)
            for each in (program, program.parent):
                each.chmod(0o755)
            sandbox.show(socket.parent)
            await write_files(sandbox, {**self.files, TASK_FILE: json.dumps(task)})
            # It waits for the agent's code, which has its own cap. env.timeout ends one that hangs.
            ended = await sandbox.run([*_WITH_SHORT_OUTPUT, *self.command], seconds=math.inf)
            written = await sandbox.run(["cat", _REWARD_FILE])
        if faults:
            raise SandboxError(f"`workspace` failed: {faults[0]}") from faults[0]
        # With no network, only what the agent left can make it fail for some episodes of a task.
        if not ended.ok:
            how = f"the limit on {ended.limit}" if ended.limit else f"status {ended.status}"
            raise ActionError(f"the scorer ended with {how}: {ended.stdout.strip()}")
        if not written.ok:
            raise ActionError(f"the scorer wrote no {_REWARD_FILE}: {ended.stdout.strip()}")
        return _read_reward(written.stdout)


def _read_reward(text: str) -> dict[str, Any]:
    """The gateway checks the rest."""
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    match value:
        case int() | float():
            return {"reward": value}
        case {"reward": int() | float()} if isinstance(value.get("metrics", {}), dict):
            return dict(value)
    raise ActionError(
        f"{_REWARD_FILE} must hold a number, or an object with one as `reward`; got {text!r:.200}"
    )
