"""A model's opinion of a whole episode, as one more term of its reward."""

import math
import re
from pathlib import Path

from agentrl.config.playing import JudgeConfig
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.episode import Ending, Episode, EpisodeError, Message, Observation
from agentrl.errors import InputError
from agentrl.rollout.prompts import Prompt
from agentrl.rollout.reply_format import strip_reasoning

_PROMPT = str(Path(__file__).with_name("judge.jinja"))
_SCORE = re.compile(r"score\**:[\s*]*", re.IGNORECASE)
_CONTROL_TOKEN = re.compile(r"<(?=[|\uff5c])")
# Whole, so that 1/10 and 0,8 are refused and not misread.
_NUMBER = re.compile(r"(\d*\.?\d+)\**\.?(\s+(?!out of)[^\W\d].*)?")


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
        question = self._prompt.render(messages=messages, task=episode.task)
        choice = await self._endpoint.chat([{"role": "user", "content": question}], temperature=0)
        verdict = strip_reasoning(str(choice["message"].get("content") or ""))
        if choice.get("finish_reason") == "length":
            raise EndpointError(f"its verdict was cut off at {verdict[-200:]!r}")
        return _score_in(verdict)


def _score_in(verdict: str) -> float:
    """The lowest that it gives, since it may quote the reply's own claim."""
    given = []
    for line in _SCORE.sub("Score: ", verdict).splitlines():
        before, *scores = _SCORE.split(line)
        for text in scores:
            number = _NUMBER.fullmatch(text.strip())
            if not (number and number[2] and re.search(r"\w\s+\w", before)):  # in mid-sentence
                given.append(float(number[1]) if number else math.inf)
    if not given or given[-1] > 1:
        raise EndpointError(f"no score from 0 to 1 in {verdict[-200:]!r}")
    return min(given)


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
