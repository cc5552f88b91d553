"""An episode of a command-line agent: lay out the task, run the program, and score its work."""

import logging
import tempfile
from pathlib import Path
from random import Random
from typing import Annotated, Any

from aiohttp import ClientSession, ClientTimeout
from pydantic import ConfigDict, Field, PositiveFloat, validate_call

from agentrl import InputError, read_text

from ..coding.hidden_tests import column, grade, read_tests
from ..coding.problems import generate
from ..sandbox import Sandbox, SandboxOptions, TimeBudget
from .bridge import bridge
from .files import read_files, write_files
from .program import ENDINGS, Program, last_output
from .relay import Relay
from .scorer import TASK_FILE, Scorer

_Words = Annotated[list[str], Field(min_length=1)]
_DRAWS = {"train": 2000, "eval": 200}  # enough to meet nearly every generated problem
_log = logging.getLogger(__name__)


class Command:
    """Any program as the agent, in a sandbox from which it can reach only the gateway."""

    @validate_call(config=ConfigDict(coerce_numbers_to_str=True))
    def __init__(
        self,
        *,
        command: _Words,
        variables: dict[str, str] | None = None,
        timeout: PositiveFloat = 20,
        score: _Words | None = None,
        score_files: tuple[Path, ...] = (),
        grading_seconds: PositiveFloat = 30,
        generate_tasks: bool = False,
        sandbox: SandboxOptions | None = None,
    ) -> None:
        self._generates_tasks = generate_tasks
        self._program = Program(command, variables or {}, timeout)
        self._options, self._grading_seconds = sandbox or SandboxOptions(), grading_seconds
        self.longest_pause = timeout + grading_seconds + self._options.seconds
        """`env.timeout` must be longer, or a model could sleep its way out of being scored."""
        if score_files and score is None:
            raise InputError("score_files are for the command `score`, which is not set.")
        for secret in (*score_files, Path(tempfile.gettempdir())):  # the sockets of all episodes
            if any(map(secret.expanduser().resolve().is_relative_to, self._options.folders)):
                raise InputError(f"{secret} is inside sandbox.folders, which the agent can read.")
        files = {path.name: read_text(path) for path in score_files}
        if len(files) < len(score_files) or TASK_FILE in files:
            raise InputError(f"score_files need different names, other than {TASK_FILE}.")
        self._scorer = Scorer(score, files, self._options) if score else None
        self._has_warned = False
        self._options.make()  # it refuses here if this machine cannot isolate

    def tasks(self, split: str) -> list[dict[str, Any]] | None:
        """The problems of `code`, to try an agent without task files."""
        if not self._generates_tasks:
            return None
        problems = (generate(Random(n), split) for n in range(_DRAWS[split]))
        return [
            {
                "prompt": f"{problem.question} Put it in solution.py.",
                "files": {"solution.py": "def solve(xs):\n    raise NotImplementedError\n"},
                "tests": problem.tests,
            }
            for problem in {each.question: each for each in problems}.values()
        ]

    async def __call__(self, task: dict[str, Any], base_url: str) -> dict[str, Any]:
        prompt, files = _read_prompt(task), read_files(column(task, "files"))
        tests = [] if self._scorer else read_tests(column(task, "tests"))
        async with self._options.make() as sandbox:
            ending = await self._play(prompt, files, sandbox, base_url)
            workspace = TimeBudget(sandbox, self._grading_seconds)
            if self._scorer:
                result = await self._scorer.score(task, workspace)
            else:
                read = await workspace.run(["cat", "solution.py"])
                program = read.stdout if read.ok else None
                result = await grade(program, tests, self._options, self._grading_seconds)
                result["reward"] = float(result["success"])
        endings = {f"agent_{name}": float(name == ending) for name in ENDINGS}
        return result | {"metrics": result.get("metrics", {}) | endings}

    async def _play(
        self, prompt: str, files: dict[str, str], sandbox: Sandbox, base_url: str
    ) -> str:
        """The way to the gateway is closed when it returns."""
        async with ClientSession(timeout=ClientTimeout()) as client:
            relay = Relay(base_url, client)
            async with bridge(relay.handle) as socket:
                sandbox.show(socket.parent)
                await write_files(sandbox, files)
                ending = await self._program.run(prompt, sandbox, relay, socket)
        if relay.fault:
            raise relay.fault
        if not relay.answered:  # so the model had no part in it
            how = ending.replace("_", " ")
            said = await last_output(sandbox)
            raise RuntimeError(f"the agent {how} before the model had answered a call: {said}")
        if ending == "crashed" and not self._has_warned:
            self._has_warned = True
            said = await last_output(sandbox)
            _log.warning("An agent crashed, and its work is scored. Its last output: %r", said)
        return ending


def _read_prompt(task: dict[str, Any]) -> str:
    match task.get("prompt"):
        case str(prompt) | [{"role": "user", "content": str(prompt)}] if prompt.strip():
            return prompt
    raise ValueError(
        f"a task needs a `prompt` that is text or one user message; this has {', '.join(task)}. "
        "Set tasks.train, or the option generate_tasks."
    )
