"""A person plays one episode, and sees what the model would see."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from agentrl.advantages.shaping import charge_cuts
from agentrl.authoring.env_setup import make_env_setups
from agentrl.engines.protocol import Completion
from agentrl.env.running import RunningEnv
from agentrl.episode import Ending, Episode, EpisodeError, Message
from agentrl.errors import InputError, RunError
from agentrl.metrics.terminal import Display
from agentrl.rollout.agent import Agent, Reply
from agentrl.rollout.conversations import Move, action_for
from agentrl.rollout.judge import Judge
from agentrl.rollout.loop import AgentLoop
from agentrl.rollout.reasoning import strip_reasoning
from agentrl.rollout.transcript import Context

_STOPPED = "stopped"


async def play_by_hand(name: str, overrides: Mapping[str, Any]) -> None:
    setup, *others = await make_env_setups(name, overrides)
    if others:
        raise InputError(f"{name} mixes several environments. Name one, as in {setup.env.id}.")
    (task,), recipe, display = setup.tasks.peek(1), setup.recipe, Display()
    judge = None if recipe.judge is None else Judge(recipe.judge)
    with closing(setup):
        try:
            async with setup.instance() as env:
                make_agent = setup.suited_to(await env.reset(task)).make_agent
        except EpisodeError as error:
            raise RunError(str(error)) from error
        display.say("End a line with \\ to add another. Ctrl-D stops.\n", "dim")
        loop = AgentLoop(setup.env, setup.pool, make_agent, _AtTheTerminal, recipe.rollout, judge)
        episode = await loop.play(task, index=0, step=0)
    if episode.error not in (None, _STOPPED):
        raise RunError(str(episode.error))
    if not episode.failed:
        charge_cuts([episode], recipe.rollout.max_turns)
        seen = episode.final_observation or []
        _show(episode, [Message("user", seen)] if isinstance(seen, str) else seen)
    verdict = {True: ", success", False: ", no success", None: ""}[episode.success]
    ending = episode.error or episode.ending
    display.say(f"\nTotal reward {episode.reward:g} ({ending}{verdict})", "bold")


class _AtTheTerminal:
    """A conversation whose replies are typed."""

    def __init__(self, episode: Episode, agent: Agent, env: RunningEnv | None) -> None:
        self.messages: list[Message] = []
        self._episode, self._agent = episode, agent
        self._shown: list[Message] = []
        _print([Message("tool", json.dumps(tool)) for tool in agent.tools])

    def rewrite(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)

    async def next_move(self, seed: int) -> Move:
        if self.messages[: len(self._shown)] != self._shown:
            Display().say("The agent has rewritten the history:", "dim")
            self._shown = []
        _show(self._episode, self.messages[len(self._shown) :])
        if (text := _read_reply()) is None:
            raise EpisodeError(Ending.AGENT_ERROR, _STOPPED)
        reply = Reply(text, strip_reasoning(text))
        kept = reply.text if self._agent.keep_reasoning else reply.answer
        self.messages.append(Message("assistant", kept))
        self._shown = list(self.messages)
        action = action_for(self._agent, reply, tokens=0)
        return Move(Context([], 0), Completion([], [], "stop", []), reply, action)


def _show(episode: Episode, messages: Sequence[Message]) -> None:
    """And what the last turn earned."""
    _print(messages)
    for turn in episode.turns[-1:]:
        parts = ", ".join(f"{name} {value:g}" for name, value in turn.rewards.items())
        Display().say(f"{'reward':>9} | {turn.reward:g}{f' ({parts})' if parts else ''}", "green")


def _print(messages: Sequence[Message]) -> None:
    display = Display()
    for message in messages:
        for number, line in enumerate(message.content.splitlines()):
            display.say(f"{'' if number else message.role:>9} | {line}")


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
