"""Whether an environment that is restored goes on as the one that gave the snapshot."""

from dataclasses import replace

from agentrl.authoring.check_env.checks import difference
from agentrl.authoring.check_env.findings import Check, Finding
from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.plays import Play
from agentrl.episode import EpisodeError

_FIX = "Return from snapshot all that step changes, and put all of it back in restore."


async def bad_snapshot(setup: EnvSetup, play: Play) -> Finding | None:
    """It is taken halfway through a play that is known to repeat."""
    turns = len(play.actions) // 2
    again = replace(play, seen=play.seen[: turns + 1])
    try:
        async with setup.instance() as env:
            await env.reset(play.task)
            if await env.snapshot() is None:
                return None
            for action in play.actions[:turns]:
                await env.step(action)
            if (snapshot := await env.snapshot()) is None:
                return None
        async with setup.instance() as env:
            await env.reset(play.task)
            await env.restore(snapshot)
            again.seen += [await env.step(action) for action in play.actions[turns:]]
    except EpisodeError as error:
        return Finding(Check.SNAPSHOTS, str(error), _FIX)
    if (changed := difference(play, again)) is None:
        return None
    return Finding(Check.SNAPSHOTS, f"Restored after turn {turns}, {changed}.", _FIX)
