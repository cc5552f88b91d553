"""A run's saved episodes under another judge, in a folder that opens as a run does."""

import asyncio
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentrl.advantages.shaping import forfeit
from agentrl.episode import Ending, Episode, EpisodeError, Group, by_role, played
from agentrl.errors import InputError, RunError
from agentrl.metrics.statistics import failure_causes
from agentrl.redaction import blanked_keys
from agentrl.rollout.groups import all_of
from agentrl.rollout.judging.judge import Judge
from agentrl.rollout.loop import fail
from agentrl.run.interrupts import run_interruptibly
from agentrl.store import atomic
from agentrl.store.episode_files import read_step, write_episodes
from agentrl.store.folder import RunFolder
from agentrl.store.lineage import HistoryEntry, Lineage
from agentrl.store.saved_run import SavedRun, played_groups


def judge_again(
    run: SavedRun, target: Path, steps: range | None, overrides: Mapping[str, Any]
) -> str:
    """The run stays as it is. Returns what was done."""
    if os.path.lexists(target := target.expanduser().absolute()):
        raise InputError(f"--to: {target} exists already. Delete it, or name another folder.")
    for key in overrides:
        if "judge" not in key.split(".") and key != "rollout.concurrency":
            raise InputError(f"{key}: nothing is played again, so only the judge's keys can act.")
    recipe, files = run.recipe(**overrides, **{"run.dir": str(target)}), run.played(steps)
    configs = {name: own.judge for name, own in recipe.members().items() if own.judge}
    if not configs:
        raise InputError("There is no judge to ask. Name one: judge.url=... judge.model=...")
    for key in (key for own in configs.values() for key in blanked_keys(own.model_dump())):
        raise InputError(f"A run does not store its secrets. Give judge.{key} again.")
    judges = {name: Judge(config) for name, config in configs.items()}

    async def write(folder: RunFolder) -> str:
        room, count, failed = asyncio.Semaphore(recipe.rollout.in_play()), 0, list[Episode]()
        left = 0
        for file in files.values():
            episodes = read_step(file)
            left += sum(episode.failed for episode in episodes)
            groups = [group for group in played_groups(episodes) if group[0].member in judges]
            judging = (_judge(judges[group[0].member], group, room) for group in groups)
            await all_of(map(asyncio.create_task, judging))
            failed += (episode for group in groups for episode in group if episode.failed)
            if not (count := count + len(played(groups))) and failed:
                raise RunError(f"The judge failed on every episode:\n{failure_causes(failed)}")
            write_episodes(folder.episodes / file.name, episodes)
        failures = f" These failed:\n{failure_causes(failed)}" if failed else ""
        unjudged = f" {left} that had failed in the run are copied as they were." * bool(left)
        return f"Judged {count} episodes, which are in {target}.{unjudged}{failures}"

    with atomic.replacing(target) as partial:
        partial.mkdir()
        (folder := RunFolder(partial)).begin(
            recipe, Lineage(command="eval", history=[HistoryEntry(step=0)]), 0
        )
        # With a summary, no run starts over in it.
        atomic.write_text(folder.summary, json.dumps({"steps": max(files) or 1}))
        return run_interruptibly(write(folder))


async def _judge(judge: Judge, group: Group, room: asyncio.Semaphore) -> None:
    async def alone(episode: Episode) -> None:
        for turn in episode.turns:  # the advantages were those of the earlier rewards
            turn.rewards.pop("judge", None)
            turn.scores.pop("judge", None)
            turn.forget_credit()
            turn.verdict = None
        try:
            async with room:
                await judge.add_reward(episode)
        except EpisodeError as error:
            fail(episode, error.ending, str(error))

    judged = [episode for episode in group if episode.ending is not Ending.FORFEITED]
    await all_of(asyncio.create_task(alone(episode)) for episode in judged)
    for peers in by_role(judged):
        async with room:
            await judge.rank(peers)
    for episode in (episode for episode in group if episode.ending is Ending.FORFEITED):
        forfeit(episode, [peer for peer in played([judged]) if peer.role == episode.role])
        for turn in episode.turns:
            turn.forget_credit()
