"""A model's opinion, as one more term of the reward. An episode gets `weight` at most."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from agentrl.config.playing import JudgeConfig
from agentrl.digests import digest_of
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.episode import Ending, Episode, EpisodeError, Group, Message, Turn, played
from agentrl.errors import InputError
from agentrl.redaction import for_the_model
from agentrl.rollout.formats.reply_format import strip_reasoning
from agentrl.rollout.groups import all_of
from agentrl.rollout.judging.asking import AskedOnce
from agentrl.rollout.judging.verdicts import VerdictError, ranking_in, score_in
from agentrl.rollout.prompts import Prompt
from agentrl.rollout.served import PAST_THE_WINDOW
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import call_within

_CONTROL_TOKEN = re.compile(r"<(?=[|\uff5c])")
_FINISHED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_TURNS_AT_ONCE = 4
_MAX_VERDICT = 2**14

_Chat = list[dict[str, str]]


class Judge:
    def __init__(self, config: JudgeConfig) -> None:
        self._config, self._once = config, AskedOnce[tuple[Any, str | None]]()
        self._endpoint = Endpoint(config.url, config.model, config.api_key, config.timeout)
        prompt = config.prompt or str(Path(__file__).with_name(f"{config.scope}.jinja"))
        judged = "episodes" if config.scope == "group" else "messages"
        self._prompt = Prompt(prompt, [judged, "task"])
        if judged not in self._prompt.used:
            raise InputError(
                f"judge.prompt is all that the judge sees, and never shows it {{{{ {judged} }}}}."
            )

    async def add_reward(self, episode: Episode) -> None:
        """Turns share the weight, or a judge of turns would pay for dragging an episode out."""
        count, room = len(episode.turns), asyncio.Semaphore(_TURNS_AT_ONCE)
        acted = [number for number, turn in enumerate(episode.turns, 1) if not turn.aside]
        ends = {"episode": [count], "turn": acted, "group": []}[self._config.scope]

        async def judged(turns: int) -> tuple[float, str | None]:
            async with room:
                return await self._score(episode, turns)

        with _failing_the_episode():
            found = await all_of(asyncio.create_task(judged(turns)) for turns in ends)
        for turns, (score, verdict) in zip(ends, found, strict=True):
            self._pay(episode.turns[turns - 1], score, verdict, share=1 / len(ends))

    async def rank(self, group: Group) -> None:
        """An episode scores the share of the others that it beats, where a tie counts half."""
        if self._config.scope != "group" or not (episodes := played([group])):
            return
        chats = [_chat(episode, len(episode.turns), sees_result=True) for episode in episodes]
        # Equal episodes are shown once, and in an order that says nothing about them.
        names = [digest_of([json.dumps(chat)]) for chat in chats]
        shown = dict(sorted(zip(names, chats, strict=True), key=lambda pair: pair[0]))
        read, task = partial(ranking_in, count=len(shown)), episodes[0].task
        ranks, verdict = [0], None
        try:
            with _failing_the_episode():
                if len(shown) > 1:
                    ranks, verdict = await self._ask(read, episodes=[*shown.values()], task=task)
        except EpisodeError as error:
            for episode in episodes:
                episode.ending, episode.error = error.ending, str(error)
            return
        own = list(map(dict(zip(shown, ranks, strict=True)).__getitem__, names))
        attempts = {name: number for number, name in enumerate(shown, 1)}
        for episode, name, rank in zip(episodes, names, own, strict=True):
            told = verdict and f"{verdict}\n\n(This episode is attempt {attempts[name]}.)"
            beaten = sum(other > rank for other in own) + (own.count(rank) - 1) / 2
            self._pay(episode.turns[-1], beaten / (len(own) - 1) if own[1:] else 0.5, told)

    def _pay(self, turn: Turn, score: float, verdict: str | None, share: float = 1) -> None:
        reward = self._config.weight * share * score
        turn.add_reward(reward, {"judge": reward})
        turn.scores["judge"], turn.verdict = score, verdict

    async def _score(self, episode: Episode, turns: int) -> tuple[float, str | None]:
        is_chat = self._config.kind == "chat"  # a reward model scores a chat's last reply
        messages = _chat(episode, turns, sees_result=is_chat)
        if is_chat:
            return await self._ask(score_in, messages=messages, task=episode.task)

        async def ask() -> tuple[float, None]:
            if not math.isfinite(score := await self._endpoint.reward(messages)):
                raise EndpointError(f"its score is {score}")
            return score, None

        return await self._once.answer(json.dumps(messages), ask)

    async def _ask(self, read: Callable[[str], Any], **known: object) -> tuple[Any, str | None]:
        try:
            question = call_within(self._config.timeout, partial(self._prompt.render, **known))
        except Overdue:
            raise InputError("judge.prompt took over judge.timeout") from None

        async def ask() -> tuple[Any, str]:
            messages = [{"role": "user", "content": question}]
            choice = await self._endpoint.chat(messages, temperature=0)
            verdict = strip_reasoning(str(choice["message"].get("content") or ""))
            if choice.get("finish_reason") not in _FINISHED:
                raise VerdictError(f"its verdict was cut off at {verdict[-200:]!r}")
            return read(verdict), for_the_model(verdict)[-_MAX_VERDICT:]

        return await self._once.answer(question, ask)


@contextmanager
def _failing_the_episode() -> Iterator[None]:
    try:
        yield
    except (EndpointError, InputError) as error:
        is_too_long = not isinstance(error, VerdictError) and bool(
            PAST_THE_WINDOW.search(str(error))
        )
        raise EpisodeError(Ending.JUDGE_ERROR, f"The judge: {error}", is_too_long) from error


def _chat(episode: Episode, turns: int, sees_result: bool) -> _Chat:
    """Through so many turns. Reasoning and asides are left out, or they would learn to please."""

    def as_messages(seen: str | Sequence[Message]) -> Sequence[Message]:
        return [Message("user", seen)] if isinstance(seen, str) else seen

    messages: list[Message] = []
    for turn in (turn for turn in episode.turns[:turns] if not turn.aside):
        messages += [*as_messages(turn.observation), Message("assistant", turn.answer)]
    rest = [turn for turn in episode.turns[turns:] if not turn.aside]
    if sees_result and (result := rest[0].observation if rest else episode.final_observation):
        messages += as_messages(result)
    # The judge's server would read such text as the end of a turn.
    return [{"role": m.role, "content": _CONTROL_TOKEN.sub("<\u200b", m.text)} for m in messages]
