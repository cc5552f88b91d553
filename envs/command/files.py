"""Text files for a sandbox: checking a task's, and putting them there."""

import json
from collections.abc import Mapping
from pathlib import PurePosixPath

from ..sandbox import Sandbox, SandboxError

_WRITE = """
import json, os, sys
for name, text in json.load(sys.stdin).items():
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w", encoding="utf-8", newline="") as file:
        file.write(text)
    if text.startswith("#!"):
        os.chmod(name, 0o755)
"""


def read_files(given: object) -> dict[str, str]:
    """From a task's `files`."""
    if isinstance(given, str):
        try:
            given = json.loads(given.strip() or "null")
        except json.JSONDecodeError as error:
            raise ValueError(f"`files` as text must be JSON: {error}") from None
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise ValueError(f"`files` must map paths to texts, got {given!r:.200}")
    # Parquet gives each row the paths of all the others too, with null.
    files = {name: text for name, text in given.items() if text is not None}
    for name, text in files.items():
        if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError(f"`files` needs paths inside the working folder, got {name!r}")
        if not isinstance(text, str):
            raise ValueError(f"`files` must map paths to texts, but {name} is {text!r:.200}")
    return files


async def write_files(sandbox: Sandbox, files: Mapping[str, str]) -> None:
    result = await sandbox.run(["python3", "-I", "-S", "-c", _WRITE], json.dumps(files))
    if not result.ok:
        cause = result.limit or result.stderr.strip().rpartition("\n")[2]
        raise SandboxError(f"could not write the files of a sandbox: {cause}")
