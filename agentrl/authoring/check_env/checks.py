"""From what happened in traces to findings."""

import json
import reprlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from agentrl.authoring.check_env.findings import Check, Finding
from agentrl.authoring.env_setup import EnvSetup
from agentrl.authoring.text_conversation import TextConversation
from agentrl.authoring.traces import Trace
from agentrl.env.outcomes import ContractError, NumberError
from agentrl.env.registry import env_creator
from agentrl.episode import Action, Ending
from agentrl.rollout.formats.encoder import ContextFullError
from agentrl.rollout.loop import AgentLoop

_COMPARED = ("observation", "reward", "terminated", "truncated", "success", "state")
_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxstring = _BRIEFLY.maxother = 100


def timed_out(trace: Trace) -> bool:
    return trace.error is not None and trace.error.ending is Ending.ENV_TIMEOUT


def failure(trace: Trace) -> Finding | None:
    if trace.error is None:
        return None
    cause = trace.error.__cause__
    given = f"Given {spelled(trace.actions[-1])}, " if trace.failed_in_step else ""
    if timed_out(trace):
        return Finding(
            Check.BLOCKING,
            f"{given}a call did not return within env.timeout.",
            "Bound its work, whatever the action. If it needs the time, raise env.timeout; "
            "with env.runs_in=process, a call that overruns can be killed.",
        )
    problem = f"{given}{trace.error}"
    if trace.error.provoked:
        fix = "Pay a low reward for it. A group in which every episode forfeits fails."
        return Finding(Check.ACTIONS, problem, fix)
    if trace.error.ending is Ending.JUDGE_ERROR:
        return Finding(Check.FINITE, problem, "Start the judge, or leave it out with judge=null.")
    if isinstance(cause, NumberError):
        fix = "Return an int or a float on every path, and guard divisions and logarithms."
        return Finding(Check.FINITE, problem, fix)
    if trace.error.ending is Ending.AGENT_ERROR:  # of a gateway function
        if isinstance(cause, ContractError) or not trace.failed_in_step:
            fix = "Call the base URL at least once, and return a number, a list or a dict."
            return Finding(Check.CONTRACT, problem, fix)
        fix = (
            "Catch what a bad reply causes, and return a low reward. An exception discards the "
            "episode, and teaches nothing."
        )
        return Finding(Check.ACTIONS, problem, fix)
    if isinstance(cause, ContractError):
        fix = (
            "reset returns (observation, info), and step (observation, reward, terminated, "
            "truncated, info). An observation is text or a list of messages, and info is a dict."
        )
        return Finding(Check.CONTRACT, problem, fix)
    if trace.failed_in_step and not trace.by_teacher:
        fix = (
            "Answer a bad action with an observation and a low reward; in a tool, raise "
            "agentrl.ToolError. Any other exception discards the episode, and teaches nothing."
        )
        return Finding(Check.ACTIONS, problem, fix)
    fix = (
        "Mend it there. reset is called as reset(seed=..., options=...), and options['task'] is "
        "None unless tasks.train names a file."
    )
    return Finding(Check.CONTRACT, problem, fix)


def difference(first: Trace, second: Trace) -> str | None:
    for number, (was, now) in enumerate(zip(first.seen, second.seen, strict=False)):
        pairs = {name: (getattr(was, name), getattr(now, name)) for name in _COMPARED}
        pairs["tools"] = was.info.get("tools"), now.info.get("tools")
        for name, (before, after) in pairs.items():
            if before != after:
                when = f"in turn {number}" if number else "from reset"
                return f"{name} {when} was {_contrasted(before, after)}"
    return None if second.error is None else str(second.error)


def shared_values(setup: EnvSetup) -> dict[str, str]:
    """The plain data in the environment's classes and their modules, by name."""
    creator = None if setup.env.python else env_creator(setup.env)
    owners = [*getattr(creator, "__mro__", ()), sys.modules.get(getattr(creator, "__module__", ""))]
    return {
        f"{owner.__name__}.{name}" if isinstance(owner, type) else name: repr(value)
        for owner in filter(None, owners)
        for name, value in vars(owner).items()
        if isinstance(value, list | dict | set | int | float | str) and not name.startswith("__")
    }


def no_ending(traces: Sequence[Trace], max_turns: int) -> Finding | None:
    if any(trace.ended for trace in traces):
        return None
    taught = any(trace.by_teacher for trace in traces)
    return Finding(
        Check.ENDINGS,
        f"None of {len(traces)} episodes ended within rollout.max_turns ({max_turns})"
        + (", not even the teacher's." if taught else ", though better play might."),
        "Return terminated=True when the task is won or lost, or raise rollout.max_turns. "
        "An episode that is cut off never gets a reward that is paid at the end.",
        fails=taught,
    )


def no_signal(traces: Sequence[Trace]) -> Finding | None:
    """Estimators compare the episodes of one task, so only those are compared here."""
    by_task = defaultdict(list)
    for trace in traces:
        by_task[trace.task.number].append(trace)
    for group in by_task.values():
        if max(trace.reward for trace in group) - min(trace.reward for trace in group) > 1e-9:
            return None
    # Made-up actions often miss a sparse reward. It is a fault only if good play was among them.
    played_well = any(trace.by_teacher or trace.seen[-1].success for trace in traces)
    return Finding(
        Check.SIGNAL,
        f"In {len(traces)} episodes, no action changed a task's total reward, such as "
        f"{traces[0].reward:g}. A model learns only from episodes that earn different totals.",
        "Pay more for better play."
        if played_well
        else "If only good play pays, add a `demonstrate` method, so that the check can see it.",
        fails=played_well,
    )


async def agent_failure(setup: EnvSetup, trace: Trace) -> Finding | None:
    def repeat(chat: TextConversation) -> str:
        if (number := len(chat.episode.acted_turns)) == len(trace.actions):
            raise ContextFullError
        return chat.agent.spell(trace.actions[number])

    conversations = partial(TextConversation, repeat)
    loop = AgentLoop(setup.env, setup.pool, setup.make_agent, conversations, setup.recipe.rollout)
    episode = await loop.play(trace.task, index=0, step=0)
    if episode.ending is not Ending.AGENT_ERROR:
        return None
    return Finding(
        Check.AGENT, str(episode.error), "Choose another agent.id, or mend agent.options."
    )


def _contrasted(before: object, after: object) -> str:
    """Long values are shown from just before the place where they part."""
    first, second = repr(before), repr(after)
    same = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
    start = max(0, same - 40)
    return " and then ".join(
        f"{'...' if start else ''}{text[start : start + 100]}" for text in (first, second)
    )


def spelled(action: Action) -> str:
    if action.tool_calls:
        call = action.tool_calls[0]
        what = "a malformed call" if call.error else f"the call {call.name}"
        return f"{what} {json.dumps(call.arguments)[:100]}"
    size = f" ({len(action):,} characters)" if len(action) > _BRIEFLY.maxstring else ""
    return f"the action {_BRIEFLY.repr(str(action))}{size}"
