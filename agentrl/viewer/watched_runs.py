"""The runs under some paths, read again only where they have changed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agentrl.config.schema import Recipe
from agentrl.errors import InputError, suggest
from agentrl.metrics.curves import Curve, curves_of
from agentrl.metrics.warning_signs import WarningSigns
from agentrl.store.folder import RunFolder
from agentrl.store.saved_run import SavedRun, runs_under
from agentrl.viewer.episode_index import EpisodeIndex, Stamp, stamp

_COLOURS = 12


@dataclass
class Overview:
    command: str | None = None
    recipe: Recipe | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    problem: str | None = None
    """Why something here is missing."""


class WatchedRun:
    def __init__(self, name: str, path: Path, colours: dict[str, int]) -> None:
        """A new arm is added to `colours`, so that it takes no other's."""
        self.name, self.saved = name, SavedRun(RunFolder(path))
        self.colour = colours.setdefault(self.arm, len(colours) % _COLOURS)
        self.index = EpisodeIndex(self.saved.folder.episodes)
        self._overview: tuple[list[Stamp | None], Overview] = [], Overview()

    @property
    def seed(self) -> int | None:
        """In a sweep."""
        match = re.fullmatch(r"seed-(\d+)", self.saved.folder.path.name)
        return int(match[1]) if match else None

    @property
    def arm(self) -> str:
        """Shared by a sweep's runs that differ only in their seed."""
        if self.seed is None:
            return self.name
        return self.name.rpartition("/")[0] or self.saved.folder.path.parent.name

    def stamps(self) -> list[Stamp | None]:
        folder = self.saved.folder
        return list(map(stamp, (folder.recipe, folder.metrics, folder.episodes, folder.summary)))

    def overview(self) -> Overview:
        if (stamps := self.stamps()) != self._overview[0]:
            self._overview = stamps, self._read()
        return self._overview[1]

    def _read(self) -> Overview:
        found = Overview()
        try:
            found.curves = curves_of(self.saved)
            found.recipe = self.saved.folder.stored_recipe()
            found.command = self.saved.folder.lineage().command
            signs = WarningSigns(found.recipe)
            for step, metrics in self.saved.metrics().items():
                found.warnings += signs.after(step, metrics)
        except InputError as error:
            found.problem = str(error)
        return found


class WatchedRuns:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._roots = [path.expanduser().resolve() for path in paths]
        self._runs: dict[Path, WatchedRun] = {}
        self._colours: dict[str, int] = {}
        self._ever_named: set[str] = set()
        for path, root in zip(paths, self._roots, strict=True):
            if not runs_under(root):
                cause = "is no run folder, and holds none" if root.exists() else "does not exist"
                raise InputError(f"{path} {cause}.")
        # Names are paths from the nearest folder that holds all the runs.
        above = [root.parent if runs_under(root, 0) else root for root in self._roots]
        candidates = (above[0], *above[0].parents)
        self._base = next(up for up in candidates if all(p.is_relative_to(up) for p in above))

    def all(self) -> list[WatchedRun]:
        """A sweep gains runs as it goes."""
        self._runs = {
            path: self._runs.get(path) or self._new(path)
            for root in self._roots
            for path in runs_under(root)
        }
        return list(self._runs.values())

    def named(self, name: str | None) -> WatchedRun:
        """By default the first."""
        runs = {run.name: run for run in self.all()}
        name = name or next(iter(runs), "")
        if name not in runs and (name in self._ever_named or not runs):
            raise InputError("This run is gone: its folder was moved or deleted.")
        if name not in runs:
            raise InputError(f"There is no run '{name}'. {suggest(name, runs)}")
        return runs[name]

    def _new(self, path: Path) -> WatchedRun:
        self._ever_named.add(name := path.relative_to(self._base).as_posix())
        return WatchedRun(name, path, self._colours)
