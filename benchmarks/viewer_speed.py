"""How long the viewer takes to make each page of a run of 100,000 episodes.

    python -m benchmarks.viewer_speed RUN

The run's first training step is repeated, in a temporary folder, until there are that many.
"""

import json
import math
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from agentrl.store.episode_files import episode_file
from agentrl.store.saved_run import SavedRun
from agentrl.viewer.site import CurvesQuery, EpisodeQuery, EpisodesQuery, GroupQuery, Site

EPISODES = 100_000


def measure(run: SavedRun, folder: Path) -> None:
    for name in ("run.json", "recipe.yaml"):
        shutil.copy(run.folder.path / name, folder)
    (folder / "episodes").mkdir()
    table, metrics = pq.read_table(run.played()[1]), run.metrics()[1]

    def add(step: int) -> None:
        column = pa.array([step] * len(table), pa.int32())
        file = episode_file(folder / "episodes", step, "train")
        pq.write_table(table.set_column(0, "step", column), file, compression="zstd")
        with (folder / "metrics.jsonl").open("a") as lines:
            print(json.dumps({"step": step, **metrics}), file=lines)

    steps = math.ceil(EPISODES / len(table))
    for step in range(1, steps + 1):
        add(step)
    print(f"{steps * len(table):,} episodes in {steps:,} steps")
    site, group = Site([folder], None), table["group"][0].as_py()
    episodes = partial(site.episodes, EpisodesQuery(min_reward=0.5, order="best"))
    _time("episodes, the first time", episodes)
    _time("episodes, filtered and sorted", episodes)
    add(steps + 1)
    _time("episodes, after a new step", episodes)
    _time("curves, after a new step", partial(site.curves, CurvesQuery()))
    _time("a group", partial(site.group, GroupQuery(step=steps, group=group)))
    _time("an episode", partial(site.episode, EpisodeQuery(step=1, group=group, index=0)))


def _time(label: str, page: Callable[[], str]) -> None:
    started = time.perf_counter()
    page()
    print(f"{time.perf_counter() - started:6.2f} s  {label}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(SavedRun.at(sys.argv[1]), Path(scratch))
