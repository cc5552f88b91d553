"""A person plays one episode, and sees what the model would see."""

import json
import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from agentrl.authoring.trial import Trial, make_trials
from agentrl.env.outcomes import Outcome, as_message
from agentrl.env.running import RunningEnv
from agentrl.episode import Ending, EpisodeError, Message
from agentrl.errors import InputError, RunError
from agentrl.rollout.agent import Reply
from agentrl.rollout.conversations import action_for
from agentrl.rollout.reasoning import strip_reasoning
from agentrl.run.display import Display


async def play_by_hand(name: str, overrides: Mapping[str, Any]) -> None:
    trial, *others = await make_trials(name, overrides)
    if others:
        raise InputError(f"{name} mixes several environments. Name one, as in {trial.env.id}.")
    try:
        with closing(trial):
            async with trial.instance() as env:
                await _play_turns(trial, env, Display())
    except EpisodeError as error:
        raise RunError(str(error)) from error


async def _play_turns(trial: Trial, env: RunningEnv, display: Display) -> None:
    (task,) = trial.tasks.peek(1)
    seen = await env.reset(task)
    agent = trial.suited_to(seen).make_agent()
    display.say("End a line with \\ to add another. Ctrl-D stops.\n", "dim")
    opening = agent.start(seen.observation, seen.info, task.row)
    _show(display, [*(Message("tool", json.dumps(tool)) for tool in agent.tools), *opening])
    rewards: list[float] = []
    ending, success = Ending.MAX_TURNS.value, seen.success
    for _ in range(trial.recipe.rollout.max_turns):
        if (text := _read_reply()) is None:
            ending = "stopped"
            break
        seen = await env.step(action_for(agent, Reply(text, strip_reasoning(text)), tokens=0))
        rewards.append(seen.reward)
        success = success if seen.success is None else seen.success
        _show(display, agent.observe(seen.observation, seen.info))
        display.say(_reward_line(seen), "green")
        if seen.terminated or seen.truncated:
            ending = Ending.TERMINATED if seen.terminated else Ending.TRUNCATED
            break
    verdict = {True: ", success", False: ", no success", None: ""}[success]
    display.say(f"\nTotal reward {math.fsum(rewards):g} ({ending}{verdict})", "bold")


def _show(display: Display, messages: Sequence[Message]) -> None:
    for message in map(as_message, messages):
        for number, line in enumerate(message.content.splitlines()):
            display.say(f"{'' if number else message.role:>9} | {line}")


def _reward_line(seen: Outcome) -> str:
    parts = ", ".join(f"{name} {value:g}" for name, value in seen.rewards.items())
    return f"{'reward':>9} | {seen.reward:g}{f' ({parts})' if parts else ''}"


def _read_reply() -> str | None:
    lines: list[str] = []
    while True:
        try:
            line = input(f"{'' if lines else 'you':>9} > ")
        except EOFError:
            print()
            return None
        if not sys.stdin.isatty():  # as a terminal would echo it
            print(line)
        lines.append(line.removesuffix("\r").removesuffix("\\"))
        if not line.removesuffix("\r").endswith("\\"):
            return "\n".join(lines)
