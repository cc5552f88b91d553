"""What backs ARE's Files app. ARE's own layer passes off a file that it lacks as an empty one."""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from are.simulation.apps import sandbox_file_system as sandbox
from fsspec.core import url_to_fs  # type: ignore[import-untyped]  # comes with ARE

from .tools import MissingDataError

# Until it is read, a file holds this and its first path, so that the model may move it.
_STUB = uuid.uuid4().bytes
_ARE_PATH_CHECK = sandbox.SandboxLocalFileSystem._validate_path


class _Store(sandbox.FallbackFileSystem):  # type: ignore[misc]
    """A scenario only names its files. Each is copied from DEMO_FS_PATH when first read."""

    cachable = False

    def set_fallback_root(self, fallback_root: str, expected_paths: set[str]) -> None:
        self._contents = fallback_root
        for name in expected_paths:
            Path(self.base_root + name).write_bytes(_STUB + os.fsencode(name))

    def cat(self, path: str, **_: Any) -> Any:
        return self.cat_file(path)  # or `a[1].txt` is taken for a pattern

    def ls(self, path: str, detail: bool = False) -> list[Any]:
        return [self.info(entry) if detail else entry for entry in sorted(self.fs.ls(path))]

    def info(self, path: str) -> dict[str, Any]:
        """Without times and owners, which are the host's and not the scenario's."""
        found = self.fs.info(path)
        size = found["size"] if found["type"] == "file" else 0
        if name := _stands_for(path):
            size = None
            with suppress(MissingDataError):
                size = self._ask("size", name)
        return {"name": found["name"], "size": size, "type": found["type"]}

    def _ensure_file_loaded(self, path: str) -> None:
        if name := _stands_for(path):
            Path(path).write_bytes(self._ask("cat_file", name))

    def _ask(self, method: str, name: str) -> Any:
        reason = "DEMO_FS_PATH is not set"
        if self._contents:
            try:
                source, root = url_to_fs(self._contents)
                return getattr(source, method)(root + name)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}"
        raise MissingDataError(
            f"The scenario's file {name} has no content here ({reason}). Run `hf download "
            "meta-agents-research-environments/gaia2_filesystem --repo-type dataset --local-dir "
            "DIR`, and set DEMO_FS_PATH to DIR/demo_filesystem."
        )


def _stands_for(path: str) -> str | None:
    if not Path(path).is_file():
        return None
    with Path(path).open("rb") as file:
        return os.fsdecode(file.read()) if file.read(len(_STUB)) == _STUB else None


def _path_inside(app: Any, path: str) -> str:
    """ARE compares text, so that it lets in a neighbour whose name starts with the sandbox's."""
    with suppress(PermissionError):
        if Path(real := _ARE_PATH_CHECK(app, path)).is_relative_to(app.tmpdir):
            return str(real)
    raise PermissionError(f"{path} is outside the file system.")


def mend_files_app() -> None:
    Path(sandbox.ARE_SIMULATION_SANDBOX_PATH).rmdir()  # importing ARE made it
    sandbox.FallbackFileSystem = _Store
    sandbox.SandboxLocalFileSystem._validate_path = _path_inside
