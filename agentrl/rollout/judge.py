"""A model's opinion of a whole episode, as one more term of its reward."""

import math
import re
from functools import partial
from pathlib import Path

from agentrl.config.playing import JudgeConfig
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.episode import Ending, Episode, EpisodeError, Message, Observation
from agentrl.errors import InputError
from agentrl.rollout.prompts import Prompt
from agentrl.rollout.reply_format import strip_reasoning
from agentrl.watchdog.alarm import Overdue
from agentrl.watchdog.calls import call_within

_PROMPT = str(Path(__file__).with_name("judge.jinja"))
_CONTROL_TOKEN = re.compile(r"<(?=[|\uff5c])")
_FINISHED = (None, "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_SCORE = re.compile(
    r"(?<![a-z])(?:(?P<label>score)|rating|grade|verdict|(?:give|rate) it)(?![a-z])"
    r"(?P<link>(?:[\s*_`\"':=$\[]|[-\u2013\u2014] |\b(?:is|of|it|a|should|be)\b){0,40})"
    r"(?:(?P<number>-?\d*[.,]?\d+|zero)(?: ?(?:/|out of) ?(?P<scale>[1-9]\d*(?:\.\d+)?))?)?",
    re.IGNORECASE,
)
# What stands before the judge's own score in its sentence. Any other may be the reply's claim.
_OWN_LEAD = re.compile(
    r"(?:(?:\A|\n|[.!?]\s)[^\w>\n\"'`]*(?:\w+[,:* _]+)?(?:(?:my|the) )?(?:final |overall )?"
    r"|\bI (?:would )?(?:give|assign|rate) [\w ]*)\**\Z",
    re.IGNORECASE,
)
_AFTER_A_SCORE = re.compile(r"[*_`\"'$\]]*(?:[.,;}]?(?:\s|\Z)|[,}]\"|\()")
_LIST_ITEM = re.compile(r"[.)] +\S")


class Judge:
    def __init__(self, config: JudgeConfig) -> None:
        self._config = config
        self._endpoint = Endpoint(config.url, config.model, config.api_key, config.timeout)
        self._prompt = Prompt(config.prompt or _PROMPT, ["messages", "task"])

    async def add_reward(self, episode: Episode) -> None:
        """To the last turn, under the name `judge`."""
        try:
            score = await self._score(episode)
            if not math.isfinite(score):
                raise EndpointError(f"its score is {score}")
        except (EndpointError, InputError) as error:
            raise EpisodeError(Ending.JUDGE_ERROR, f"The judge: {error}") from error
        reward = self._config.weight * score
        episode.turns[-1].add_reward(reward, {"judge": reward})

    async def _score(self, episode: Episode) -> float:
        played, is_chat = _as_played(episode), self._config.kind == "chat"
        if is_chat and episode.final_observation:  # a reward model scores a chat's last reply
            played += _messages(episode.final_observation)
        # The judge's server would read such text as the end of a turn.
        messages = [
            {"role": each.role, "content": _CONTROL_TOKEN.sub("<\u200b", each.text)}
            for each in played
        ]
        if not is_chat:
            return await self._endpoint.reward(messages)
        try:
            render = partial(self._prompt.render, messages=messages, task=episode.task)
            question = call_within(self._config.timeout, render)
        except Overdue:
            raise InputError("judge.prompt took over judge.timeout") from None
        choice = await self._endpoint.chat([{"role": "user", "content": question}], temperature=0)
        verdict = strip_reasoning(str(choice["message"].get("content") or ""))
        if choice.get("finish_reason") not in _FINISHED:
            raise EndpointError(f"its verdict was cut off at {verdict[-200:]!r}")
        return _score_in(verdict)


def _score_in(verdict: str) -> float:
    """The lowest that it states. One that may be a quotation can lower a score, but give none."""
    stated, readable = [], []
    for found in _SCORE.finditer(verdict):
        number, after = found["number"], verdict[found.end() : found.end() + 20]
        if "\n" in found["link"] and _LIST_ITEM.match(after):
            number = None
        scale, score = float(found["scale"] or 1), math.inf
        if number:
            score = float(number.lower().replace("zero", "0").replace(",", ".")) / scale
            stated.append(max(score, 0.0))
        # 1/10 and 0,8 are refused, since the judge has not followed its prompt.
        is_plain = scale == 1 and "," not in str(number) and _AFTER_A_SCORE.match(after)
        is_readable = bool(is_plain) and 0 <= score <= 1
        lead = _OWN_LEAD.search(verdict, max(0, found.start() - 60), found.start())
        is_own = found["label"] and (lead or found["link"].startswith('":'))  # as in JSON
        if is_own and (is_readable or ":" in found["link"]):
            readable.append(is_readable)
    # Nothing is below 0, so it needs no more proof. An error would let the reply escape training.
    if 0 not in stated and not (readable and all(readable)):
        raise EndpointError(f"no score from 0 to 1 in {verdict[-200:]!r}")
    return min(stated)


def _messages(seen: Observation) -> list[Message]:
    return [Message("user", seen)] if isinstance(seen, str) else list(seen)


def _as_played(episode: Episode) -> list[Message]:
    """Reasoning is left out, so that it is not trained to please."""
    messages: list[Message] = []
    for turn in episode.turns:
        messages += [
            *_messages(turn.observation),
            Message("assistant", turn.answer),
        ]
    return messages
