"""Who writes the replies: the model, or an environment's teacher."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from agentrl.engines.protocol import Completion, Engine, Request, Sampling
from agentrl.env.running import RunningEnv
from agentrl.episode import Ending, EpisodeError
from agentrl.errors import describe
from agentrl.rollout.agent import Agent
from agentrl.rollout.chat_format import ChatFormat


@dataclass(frozen=True)
class Cue:
    """A turn to be played."""

    context: Sequence[int]
    max_tokens: int
    seed: int
    stop: tuple[str, ...]
    env: RunningEnv | None
    """None behind the gateway."""
    agent: Agent
    group: Hashable
    asked: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Sampling` that replace the recipe's."""


class Player(Protocol):
    async def reply(self, cue: Cue) -> Completion: ...


@dataclass(frozen=True)
class ModelPlayer:
    engine: Engine
    sampling: Sampling
    wants_drawn: bool = False

    async def reply(self, cue: Cue) -> Completion:
        sampling = replace(self.sampling, stop_strings=cue.stop, **cue.asked)
        try:
            return await self.engine.generate(
                Request(
                    cue.context, cue.max_tokens, cue.seed, sampling, cue.group, self.wants_drawn
                )
            )
        except Exception as error:
            raise EpisodeError(Ending.ENGINE_ERROR, f"The engine: {describe(error)}") from error


@dataclass(frozen=True)
class TeacherPlayer:
    chat: ChatFormat
    skill: float

    async def reply(self, cue: Cue) -> Completion:
        assert cue.env is not None
        action = await cue.env.demonstrate(self.skill, cue.seed)
        ids = self.chat.written_reply(cue.agent.spell(action))
        if len(ids) > cue.max_tokens:  # a cut reply would teach the model to stop halfway
            raise EpisodeError(
                Ending.AGENT_ERROR,
                f"The teacher's reply has {len(ids)} tokens, but rollout.max_turn_tokens and "
                f"rollout.max_context leave room for {cue.max_tokens}",
            )
        return Completion(ids, [], "stop", [])
