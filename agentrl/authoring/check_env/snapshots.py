"""Whether an environment that is restored goes on as the one that gave the snapshot."""

from dataclasses import replace

from agentrl.authoring.check_env.checks import difference
from agentrl.authoring.check_env.findings import Check, Finding
from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.traces import Trace
from agentrl.episode import EpisodeError

_FIX = "Return from snapshot all that step changes, and put all of it back in restore."


async def bad_snapshot(setup: EnvSetup, trace: Trace) -> Finding | None:
    """It is taken halfway through a trace that is known to repeat."""
    turns = len(trace.actions) // 2
    again = replace(trace, seen=trace.seen[: turns + 1])
    try:
        async with setup.instance() as env:
            await env.reset(trace.task)
            if await env.snapshot() is None:
                return None
            for action in trace.actions[:turns]:
                await env.step(action)
            if (snapshot := await env.snapshot()) is None:
                return None
        async with setup.instance() as env:
            await env.reset(trace.task)
            await env.restore(snapshot)
            again.seen += [await env.step(action) for action in trace.actions[turns:]]
    except EpisodeError as error:
        return Finding(Check.SNAPSHOTS, str(error), _FIX)
    if (changed := difference(trace, again)) is None:
        return None
    return Finding(Check.SNAPSHOTS, f"Restored after turn {turns}, {changed}.", _FIX)
