"""A conversation without a model or tokens, for the AgentLoop to play with written replies."""

from collections.abc import Callable, Sequence

from agentrl.engines.protocol import Completion
from agentrl.env.running import RunningEnv
from agentrl.episode import Episode, Message
from agentrl.rollout.agent import Agent
from agentrl.rollout.conversations import Move, action_for
from agentrl.rollout.formats.reply_format import THINK_TAGS
from agentrl.rollout.transcript import Context


class TextConversation:
    def __init__(
        self,
        write: Callable[["TextConversation"], str],
        episode: Episode,
        agent: Agent,
        env: RunningEnv | None,
    ) -> None:
        self.messages: list[Message] = []
        self.episode, self.agent, self._write = episode, agent, write
        self.answered: list[Message] = []
        """The history as it was after the last reply."""

    def rewrite(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)

    async def next_move(self, seed: int, *, aside: bool = False) -> Move:
        move = await written_move(self.agent, self._write(self), aside)
        kept = move.reply.text if self.agent.keep_reasoning else move.reply.answer
        self.messages.append(Message("assistant", kept))
        self.answered = list(self.messages)
        return move


async def written_move(agent: Agent, text: str, aside: bool = False) -> Move:
    reply = THINK_TAGS.parse(text, agent.call_format)
    action = await action_for(agent, reply, 0, False, aside)
    return Move(Context([], 0), Completion([], [], "stop", []), reply, action)
