"""Who writes the replies: the model, or an environment's teacher."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from agentrl.engines.protocol import Completion, Engine, Request, Sampling
from agentrl.env.running import RunningEnv
from agentrl.episode import Ending, EpisodeError
from agentrl.errors import describe
from agentrl.rollout.agent import Agent
from agentrl.rollout.formats.chat_format import ChatFormat


@dataclass(frozen=True)
class TurnRequest:
    """A turn to be played."""

    context: Sequence[int]
    max_tokens: int
    seed: int
    stop: tuple[str, ...]
    env: RunningEnv | None
    """None where it will not see the reply: behind the gateway, or when the agent asks."""
    agent: Agent
    group: Hashable
    asked: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `Sampling` that replace the recipe's."""


class Policy(Protocol):
    async def reply(self, turn: TurnRequest) -> Completion: ...


@dataclass(frozen=True)
class ModelPolicy:
    engine: Engine
    sampling: Sampling
    wants_drawn: bool = False
    wants_routing: bool = False

    async def reply(self, turn: TurnRequest) -> Completion:
        sampling = replace(self.sampling, stop_strings=turn.stop, **turn.asked)
        wanted = self.wants_drawn, self.wants_routing
        try:
            return await self.engine.generate(
                Request(turn.context, turn.max_tokens, turn.seed, sampling, turn.group, *wanted)
            )
        except Exception as error:
            raise EpisodeError(Ending.ENGINE_ERROR, f"The engine: {describe(error)}") from error


@dataclass(frozen=True)
class TeacherPolicy:
    chat: ChatFormat
    skill: float

    async def reply(self, turn: TurnRequest) -> Completion:
        if turn.env is None:
            problem = "The agent asked the policy, but a teacher knows only actions. Set agent.id"
            raise EpisodeError(Ending.AGENT_ERROR, f"{problem} to one that does not ask, for SFT")
        action = await turn.env.demonstrate(self.skill, turn.seed)
        ids = self.chat.written_reply(turn.agent.spell(action), turn.context)
        if len(ids) > turn.max_tokens:  # a cut reply would teach the model to stop halfway
            raise EpisodeError(
                Ending.AGENT_ERROR,
                f"The teacher's reply has {len(ids)} tokens, but rollout.max_turn_tokens and "
                f"rollout.max_context leave room for {turn.max_tokens}",
            )
        return Completion(ids, [], "stop", [])
