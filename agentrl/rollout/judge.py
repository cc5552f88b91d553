"""A model's opinion of a whole episode, as one more term of its reward."""

import json
import math
import re
from pathlib import Path

from agentrl.config.playing import JudgeConfig
from agentrl.engines.endpoint import Endpoint, EndpointError
from agentrl.episode import Ending, Episode, EpisodeError, Message
from agentrl.errors import InputError
from agentrl.rollout.prompts import Prompt
from agentrl.rollout.reasoning import strip_reasoning

_PROMPT = str(Path(__file__).with_name("judge.jinja"))
_SCORE = re.compile(r"score\**:[\s*]*(.*)", re.IGNORECASE)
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
        last = episode.turns[-1]
        last.rewards["judge"] = self._config.weight * score
        last.reward += last.rewards["judge"]

    async def _score(self, episode: Episode) -> float:
        messages = [{"role": m.role, "content": m.content} for m in _as_played(episode)]
        if self._config.kind == "reward_model":
            return await self._endpoint.reward(messages)
        question = self._prompt.render(messages=messages, task=episode.task)
        choice = await self._endpoint.chat([{"role": "user", "content": question}], temperature=0)
        verdict = strip_reasoning(str(choice["message"].get("content") or ""))
        scores = _SCORE.findall(verdict)
        number = _NUMBER.fullmatch(scores[-1].strip()) if scores else None
        if not number or float(number[1]) > 1:
            raise EndpointError(f"no score from 0 to 1 in {verdict[-200:]!r}")
        return float(number[1])


def _as_played(episode: Episode) -> list[Message]:
    """Observations and actions. Reasoning is left out, so that it is not trained to please."""
    messages: list[Message] = []
    for turn in episode.turns:
        seen = turn.observation
        messages += [Message("user", seen)] if isinstance(seen, str) else seen
        calls = (f"{call.name}({json.dumps(call.arguments)})" for call in turn.action.tool_calls)
        messages.append(Message("assistant", "\n".join(filter(None, [turn.action, *calls]))))
    return messages
