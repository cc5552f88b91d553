"""What playing and planning cost without a model, as they grow. python -m benchmarks.overheads"""

import asyncio
import time
import tracemalloc
from contextlib import closing
from functools import partial
from typing import Any

from agentrl import Env
from agentrl.config.loading import load_recipe
from agentrl.config.loss import LossConfig
from agentrl.config.training import ModelConfig
from agentrl.engines.protocol import Completion
from agentrl.episode import Group, VersionSpan
from agentrl.model.hf.files import open_model
from agentrl.rollout.conversations import TokenConversation, TokenSetup
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.rollout.groups import independently
from agentrl.rollout.policies import TurnRequest
from agentrl.rollout.scheduler import Scheduler
from agentrl.run.setup.run_setup import make_setup
from agentrl.trainer.balancing import in_rounds
from agentrl.trainer.packing import expand, plan_trees
from agentrl.trainer.rows import mini_batch
from benchmarks.machine import MODEL, describe_machine, seconds_of, with_spread
from benchmarks.made_up_episodes import Shape, made_up_groups

GROUP, RANKS, WIDTH, REPEATS = 8, 16, 4096, 5


class Endless(Env):
    def reset(self, **_: Any) -> tuple[str, dict[str, Any]]:
        return "Guess my word.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return (
            "C R A N E\nX Y X X G\nThat was not it. You have many guesses left.",
            0,
            False,
            False,
            {},
        )


class InstantPolicy:
    """Answers on the event loop's next pass, so that all episodes are in play together."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids

    async def reply(self, turn: TurnRequest) -> Completion:
        await asyncio.sleep(0)
        count = len(self._ids)
        return Completion(list(self._ids), [-1.0] * count, "stop", [VersionSpan(count, 0)])


async def seconds_per_turn(chat: ChatFormat, episodes: int, turns: int) -> float:
    env = {"id": "benchmarks.overheads:Endless"}
    recipe = load_recipe({"model": {"path": MODEL}, "env": env, "rollout": {"max_turns": turns}})
    policy = InstantPolicy(chat.written_reply("I will try this one: <guess>[crane]</guess>"))
    conversations = partial(TokenConversation, TokenSetup(chat, policy, recipe.rollout, 10**6))
    with closing(await make_setup("train", recipe, "overheads")) as setup:
        play = setup.player(lambda _: conversations, lambda: None)
        scheduler = Scheduler(play, independently(GROUP), episodes)
        started = time.perf_counter()
        groups = await scheduler.play(setup.tasks.take(episodes // GROUP), step=1)
        seconds = time.perf_counter() - started
    assert all(len(episode.turns) == turns for group in groups for episode in group)
    return seconds / (episodes * turns)


def compare_playing(chat: ChatFormat, *sizes: tuple[int, int]) -> None:
    runs = [[asyncio.run(seconds_per_turn(chat, *size)) for size in sizes] for _ in range(REPEATS)]
    for (episodes, turns), costs in zip(sizes, zip(*runs, strict=True), strict=True):
        micros = with_spread([1e6 * cost for cost in costs], ".0f")
        print(f"{episodes:5} episodes of {turns:3} turns: {micros} microseconds a turn")
    print(f"  ratio {with_spread([large / small for small, large in runs], '.2f')}", flush=True)


def plan_step(groups: list[Group], longest: int) -> None:
    """All that one rank does for a step, but the model's work."""
    rows = mini_batch(groups, LossConfig()).rows
    trees = plan_trees(rows, max(4096, 2 * longest), share=True)
    for tree in in_rounds(trees, RANKS, WIDTH)[::RANKS]:
        expand(tree).layout.positions()


def measure_planning(shape: Shape) -> None:
    groups = made_up_groups(shape, vocabulary=150_000)
    seconds = seconds_of(partial(plan_step, groups, shape.tokens))
    tracemalloc.start()
    plan_step(groups, shape.tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    episodes = shape.groups * shape.group_size
    print(
        f"{episodes:5} episodes of {shape.tokens:,} tokens, {shape.turns} turns, a row per "
        f"{'turn' if shape.dropped else 'episode'}: {seconds:.1f} s, {peak / 1e6:,.0f} MB, "
        f"{peak / (episodes * shape.tokens):.0f} bytes a token",
        flush=True,
    )


def main() -> None:
    print(f"On {describe_machine()}\nPlaying, with replies that take no time")
    files = open_model(ModelConfig(path=MODEL))
    chat = ChatFormat(files.tokenizer, files.eos_ids, {})
    compare_playing(chat, (GROUP, 40), (GROUP, 400))
    compare_playing(chat, (200, 6), (2048, 6))
    print(f"Planning a step for {RANKS} ranks")
    for dropped in (0, 250):
        for groups, turns in ((16, 38), (64, 8), (64, 38)):
            measure_planning(Shape(groups, GROUP, turns, 2000, 500, 500, dropped))


if __name__ == "__main__":
    main()
