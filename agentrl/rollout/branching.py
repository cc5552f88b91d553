"""Groups that are trees: some episodes are played whole, and the rest go on from their turns."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from random import Random
from statistics import fmean

from agentrl.config.playing import BranchingConfig
from agentrl.env.tasks.source import Task
from agentrl.episode import Episode, Group, Parent
from agentrl.errors import InputError
from agentrl.rollout.groups import PlayEpisode, PlayGroup, all_of
from agentrl.rollout.loop import AgentLoop
from agentrl.rollout.replay import Replay
from agentrl.rollout.restoring import RecordedEnv, RestoredEnv, Trail
from agentrl.seeds import derive_seed


def branched(
    config: BranchingConfig, size: int, loops: Mapping[str | None, AgentLoop]
) -> PlayGroup:
    roots = config.roots or size // 2

    async def play_tree(loop: AgentLoop, play: PlayEpisode, index: int) -> Group:
        trail, others = Trail(), range(index + roots, size, roots)
        root = await play(index, replace(loop, run_env=partial(RecordedEnv, trail)).play)
        if root.failed:
            return [root, *await all_of(asyncio.create_task(play(other)) for other in others)]
        turns = _by_preference(root, config, is_alone=roots == 1)
        starts = zip(others, islice(cycle(turns), len(others)), strict=True)
        branches = (_branch(loop, play, root, trail, *start) for start in starts)
        return [root, *await all_of(map(asyncio.create_task, branches))]

    async def play_group(task: Task, play: PlayEpisode) -> Group:
        playing = (play_tree(loops[task.member], play, index) for index in range(roots))
        trees = await all_of(map(asyncio.create_task, playing))
        return sorted((episode for tree in trees for episode in tree), key=lambda ep: ep.index)

    return play_group


def _by_preference(root: Episode, config: BranchingConfig, is_alone: bool) -> list[int]:
    """The turns to sample again. The first shares nothing, but a lone root's has no other rival."""
    turns = list(range(0 if is_alone else 1, len(root.turns))) or [0]
    Random(derive_seed(root.seed, root.group, root.index, "branches")).shuffle(turns)
    if config.at == "surprise":
        turns.sort(key=lambda turn: fmean(root.turns[turn].logprobs))
    return turns


async def _branch(
    loop: AgentLoop, play: PlayEpisode, root: Episode, trail: Trail, index: int, turns: int
) -> Episode:
    replay, differences = Replay(root, turns, loop.open_conversation), list[str]()
    steps = sum(not turn.aside for turn in root.turns[:turns])
    restored = partial(RestoredEnv, trail[: steps + 1], differences)
    episode = await play(index, replace(loop, open_conversation=replay, run_env=restored).play)
    if differences:
        raise InputError(
            f"rollout.branching: {root.env_id} replays differently. In group {root.group}, "
            f"{differences[0]}\nTake all its randomness from reset's seed, or give it `snapshot` "
            "and `restore`."
        )
    if replay.strayed_at:
        raise InputError(
            f"rollout.branching: in group {root.group}, turn {replay.strayed_at[0] + 1} has "
            "another context on replay. The agent, and the info that it shows, must repeat."
        )
    episode.parent = Parent(root.index, turns)
    return episode
