"""A person plays one episode, and sees what the model would see."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

from agentrl.advantages.shaping import charge_cuts
from agentrl.authoring.env_setup import EnvSetup, make_env_setups
from agentrl.authoring.single_role import role_setups
from agentrl.authoring.text_conversation import TextConversation
from agentrl.env.tasks.source import Task
from agentrl.episode import Ending, Episode, EpisodeError, Group, Message
from agentrl.errors import InputError, RunError
from agentrl.metrics.terminal import Display
from agentrl.rollout.formats.family_calls import format_written_in
from agentrl.rollout.games import play_game
from agentrl.rollout.loop import AgentLoop
from agentrl.run.setup.fixed_players import loaded

_STOPPED = "stopped"


async def play_by_hand(name: str, overrides: Mapping[str, Any]) -> None:
    setup, *others = await make_env_setups(name, overrides)
    if others:
        raise InputError(f"{name} mixes several environments. Name one, as in {setup.env.id}.")
    (task,), recipe, display = setup.tasks.peek(1), setup.recipe, Display()
    with closing(setup):
        try:
            async with (await role_setups(setup))[0].instance() as env:
                make_agent = setup.suited_to(await env.reset(task)).make_agent
        except EpisodeError as error:
            raise RunError(str(error)) from error
        display.say("End a line with \\ to add another. Ctrl-D stops.\n", "dim")
        typed = partial(TextConversation, _typed_reply)
        loop = AgentLoop(setup.env, setup.pool, make_agent, typed, recipe.rollout, setup.judge)
        episodes = await _played(setup, loop, task)
    for episode in episodes:
        if episode.error not in (None, _STOPPED):
            raise RunError(str(episode.error))
        if not episode.failed:
            charge_cuts([episode], recipe.rollout.max_turns)
            seen = episode.final_observation or []
            _show(episode, [Message("user", seen)] if isinstance(seen, str) else seen)
        verdict = {True: ", success", False: ", no success", None: ""}[episode.success]
        ending, of = episode.error or episode.ending, f" of {episode.role}" * bool(episode.role)
        display.say(f"\nTotal reward{of} {episode.reward:g} ({ending}{verdict})", "bold")


async def _played(setup: EnvSetup, loop: AgentLoop, task: Task) -> Group:
    """The person takes the policy's place. Against an opponent, `run.seed` picks the role."""
    if setup.players is None:
        return [await loop.play(task, index=0, step=0)]
    matchups = setup.players.matchups(task.split)
    fixed = matchups[setup.recipe.run.seed % len(matchups)]
    async with loaded(setup.local_models):
        return await play_game(loop, setup.players, fixed, task, index=0, step=0)


def _typed_reply(chat: TextConversation) -> str:
    if not chat.episode.turns:
        _print([Message("tool", json.dumps(tool)) for tool in chat.agent.tools])
    is_rewritten = chat.messages[: len(chat.answered)] != chat.answered
    if is_rewritten:
        Display().say("The agent has rewritten the history:", "dim")
    _show(chat.episode, chat.messages[0 if is_rewritten else len(chat.answered) :])
    if (text := _read_reply()) is None:
        raise EpisodeError(Ending.AGENT_ERROR, _STOPPED)
    chat.agent.adopt(format_written_in(text))  # no model is loaded, so any will do
    return text


def _show(episode: Episode, messages: Sequence[Message]) -> None:
    """And what the last turn earned."""
    if episode.role is not None:
        Display().say(f"As {episode.role}:", "bold")
    _print(messages)
    for turn in episode.turns[-1:]:
        parts = ", ".join(f"{name} {value:g}" for name, value in turn.rewards.items())
        Display().say(f"{'reward':>9} | {turn.reward:g}{f' ({parts})' if parts else ''}", "green")


def _print(messages: Sequence[Message]) -> None:
    display = Display()
    for message in messages:
        for number, line in enumerate(message.text.splitlines()):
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
