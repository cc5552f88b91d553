"""Who writes the replies: the model, or an environment's teacher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from agentrl.engines.protocol import Completion, Engine, Request, Sampling
from agentrl.env.running import RunningEnv
from agentrl.episode import Ending, EpisodeError
from agentrl.errors import describe
from agentrl.rollout.chat_format import ChatFormat


class Player(Protocol):
    async def reply(
        self, context: Sequence[int], max_tokens: int, seed: int, env: RunningEnv
    ) -> Completion: ...


@dataclass(frozen=True)
class ModelPlayer:
    engine: Engine
    sampling: Sampling

    async def reply(
        self, context: Sequence[int], max_tokens: int, seed: int, env: RunningEnv
    ) -> Completion:
        try:
            return await self.engine.generate(Request(context, max_tokens, seed, self.sampling))
        except Exception as error:
            raise EpisodeError(Ending.ENGINE_ERROR, f"The engine: {describe(error)}") from error


@dataclass(frozen=True)
class TeacherPlayer:
    chat: ChatFormat
    skill: float

    async def reply(
        self, context: Sequence[int], max_tokens: int, seed: int, env: RunningEnv
    ) -> Completion:
        text = await env.demonstrate(self.skill, np.random.default_rng(seed))
        ids = self.chat.written_reply(text)
        if len(ids) > max_tokens:  # a cut reply would teach the model to stop halfway
            raise EpisodeError(
                Ending.AGENT_ERROR,
                f"The teacher's reply has {len(ids)} tokens, but rollout.max_turn_tokens and "
                f"rollout.max_context leave room for {max_tokens}",
            )
        return Completion(ids, [], "stop", [])
