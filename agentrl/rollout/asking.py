"""An agent's own questions to the policy. Each reply is a turn that the environment never sees."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from itertools import takewhile

from agentrl.episode import Ending, EpisodeError, Message, Observation
from agentrl.errors import InputError
from agentrl.rollout.agent import ASK, Agent, Aside
from agentrl.rollout.conversations import Conversation, Move
from agentrl.watchdog.clocks import clock_stopped

_MOST_IN_A_ROW = 32
"""No clock runs while the policy writes, so nothing else would end a loop of questions."""


class Asker:
    """One episode's. It holds the conversation, which opens when it is first needed."""

    def __init__(
        self,
        agent: Agent,
        open_conversation: Callable[[], Conversation],
        next_seed: Callable[[], int],
        add_turn: Callable[[Move, Observation], None],
    ) -> None:
        self._agent, self._open = agent, open_conversation
        self._next_seed, self._add_turn = next_seed, add_turn
        self._conversation: Conversation | None = None
        self._opened_with: object = None
        # The engine's tasks must not inherit the deadline of the agent's call.
        self._outside = copy_context()
        self._one_at_a_time = asyncio.Lock()
        self._questions: list[asyncio.Task[Aside]] | None = None

    def conversation(self) -> Conversation:
        agent = self._agent
        if self._conversation is None:
            self._conversation = self._open()
            self._opened_with = list(agent.tools), agent.keep_reasoning
        elif self._opened_with != (list(agent.tools), agent.keep_reasoning):
            raise InputError("The agent must set tools and keep_reasoning before it first asks.")
        return self._conversation

    @contextmanager
    def allowed(self) -> Iterator[None]:
        self._questions = questions = list[asyncio.Task[Aside]]()
        token = ASK.set(self._ask)
        try:
            yield
        finally:
            ASK.reset(token)
            self._questions = None
            unanswered = [question for question in questions if question.cancel()]
        if unanswered:
            raise InputError("The agent returned without waiting for what it had asked.")
        for error in (each.exception() for each in questions if not each.cancelled()):
            if isinstance(error, EpisodeError):  # a failure of ours, even if the agent went on
                raise error

    async def _ask(self, messages: Sequence[Message]) -> Aside:
        if self._questions is None:
            raise InputError("The agent asked after its method had returned.")
        if len(self._questions) == _MOST_IN_A_ROW:
            problem = f"The agent asked over {_MOST_IN_A_ROW} times before one reply"
            raise EpisodeError(Ending.AGENT_ERROR, problem)
        chat = list(messages)
        if (
            not chat
            or not all(isinstance(m, Message) for m in chat)
            or chat[-1].role == "assistant"
        ):
            raise InputError("ask takes a list of Messages, whose last is not an assistant's.")
        question = self._outside.run(asyncio.create_task, self._answer(chat))
        self._questions.append(question)
        with clock_stopped():
            return await question

    async def _answer(self, chat: list[Message]) -> Aside:
        async with self._one_at_a_time:
            conversation = self._conversation or self.conversation()
            history = conversation.messages
            conversation.rewrite(chat)
            try:
                move = await conversation.next_move(self._next_seed(), aside=True)
                said = conversation.messages[-1]
            finally:
                conversation.rewrite(history)
            unseen = list(takewhile(lambda message: message.role != "assistant", reversed(chat)))
            self._add_turn(move, unseen[::-1])
        return Aside(move.reply.text, move.reply.answer, said, move.action.cut_off)
