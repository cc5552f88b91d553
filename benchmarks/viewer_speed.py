"""How long the viewer takes to make each page of a run of 100,000 episodes, and of long episodes.

    python -m benchmarks.viewer_speed [RUN]

The run's first training step is repeated, in a temporary folder, until there are that many. Without
a run, a step is eight made-up groups of eight episodes of 48 turns.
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

from agentrl.config.loading import load_recipe
from agentrl.episode import Action, Episode, Turn
from agentrl.store.episode_files import episode_file, write_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.lineage import Lineage
from agentrl.store.saved_run import SavedRun
from agentrl.viewer.queries import CurvesQuery, EpisodeQuery, EpisodesQuery, GroupQuery
from agentrl.viewer.site import Site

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


def measure_long_episodes(folder: Path) -> None:
    for turns in (24, 240):
        site = Site([_made_up(folder / str(turns), groups=1, turns=turns).folder.path], None)
        page = partial(site.episode, EpisodeQuery(step=1, group=0, index=0))
        page()  # compiles the templates
        _time(f"an episode of {turns} turns, each of which rewrites its context", page)


def _made_up(path: Path, groups: int, turns: int) -> SavedRun:
    folder, episodes = RunFolder(path), []
    recipe = load_recipe({"model": {"path": "/no/model"}, "env": {"id": "made-up"}}, {})
    folder.begin(recipe, Lineage(command="train"), 0)
    for number in range(8 * groups):
        group, index = divmod(number, 8)
        episode = Episode(env_id="made-up", seed=0, split="train", step=1, group=group, index=index)
        for at in range(turns):
            turn = Turn(
                observation="A room.",
                state=f"room {at * (index + 1) % 25}",
                kept=20 * max(0, at - 2),  # as with keep_observations=2
                added_ids=[40] * (16 + 20 * min(at, 2)),
                sampled_ids=[50] * 4,
                logprobs=[-1.0] * 4,
                versions=[],
                finish_reason="stop",
                reply="north",
                action=Action("north"),
                reward=index % 2 * (at == turns - 1),
                advantage=index % 2 - 0.5,
            )
            episode.turns.append(turn)
        episodes.append(episode)
    write_episodes(episode_file(folder.episodes, 1, "train"), episodes)
    folder.metrics.write_text(json.dumps({"step": 1, "reward": 0.5, "turns": turns}) + "\n")
    return SavedRun(folder)


def _time(label: str, page: Callable[[], str]) -> None:
    wall, processor = time.perf_counter(), time.process_time()
    size = len(page())
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    print(f"{wall:6.2f} s, {processor:5.2f} s of CPU, {size / 1e6:5.2f} MB  {label}")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (repeated := Path(scratch, "repeated")).mkdir()
        given = SavedRun.at(sys.argv[1]) if sys.argv[1:] else _made_up(Path(scratch, "step"), 8, 48)
        measure(given, repeated)
        measure_long_episodes(Path(scratch))


if __name__ == "__main__":
    main()
