"""Python and a shell, as tools."""

from typing import Any

from agentrl import tool

from .interface import Result, Sandbox

_SHOWN_CHARACTERS = 3000  # of each stream, so that both fit in a Toolbox's result


def python_tool(sandbox: Sandbox) -> Any:
    """Returns the tool `python`, which runs the model's code in `sandbox`."""

    @tool
    async def python(code: str) -> str:
        """Run Python code, and see what it prints. Files last between calls; variables do not."""
        return _shown(await sandbox.run(["python3", "-u", "-"], stdin=code))

    return python


def shell_tool(sandbox: Sandbox) -> Any:
    """Returns the tool `shell`, which runs the model's bash commands in `sandbox`."""

    @tool
    async def shell(command: str) -> str:
        """Run a bash command, offline. Files last between calls; processes do not."""
        return _shown(await sandbox.run(["bash", "-c", command]))

    return shell


def _shown(result: Result) -> str:
    parts = [_shortened(text.rstrip()) for text in (result.stdout, result.stderr)]
    if result.limit:
        parts.append(f"[stopped at the limit on {result.limit}]")
    elif result.status:
        parts.append(f"[exit status {result.status}]")
    return "\n".join(filter(None, parts)) or "[no output]"


def _shortened(text: str) -> str:
    """The end stays, since a result or an error comes last."""
    if (extra := len(text) - _SHOWN_CHARACTERS) <= 0:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]}\n[cut: {extra} characters]\n{text[-half:]}"
