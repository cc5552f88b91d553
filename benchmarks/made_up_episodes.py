"""Episodes of random tokens, in a given shape."""

from typing import NamedTuple

import numpy as np

from agentrl.episode import Action, Episode, Group, Turn
from agentrl.trainer.packing import max_keys


class Shape(NamedTuple):
    """In tokens, but for the first three."""

    groups: int
    group_size: int
    turns: int
    prompt: int
    reply: int
    feedback: int
    dropped: int = 0
    """Of each reply, what later contexts lack. Above 0, each turn is a row of its own."""

    @property
    def tokens(self) -> int:
        return self.prompt + self.turns * (self.reply + self.feedback)


def made_up_groups(shape: Shape, vocabulary: int) -> list[Group]:
    rng = np.random.default_rng(0)

    one_object_each = np.arange(vocabulary).astype(object)  # new ints would take 32 bytes a token

    def ids(count: int) -> list[int]:
        return list(rng.choice(one_object_each, count))

    def episode(prompt: list[int], group: int) -> Episode:
        turns: list[Turn] = []
        kept, added = 0, prompt
        for _ in range(shape.turns):
            turn = Turn(
                observation="",
                kept=kept,
                added_ids=added,
                sampled_ids=ids(shape.reply),
                logprobs=[],
                versions=[],
                finish_reason="length",
                reply="",
                action=Action(""),
                advantage=rng.normal(),
                previous=turns[-1] if turns else None,
            )
            turns.append(turn)
            kept, added = turn.context_length + shape.reply, ids(shape.feedback)
            if shape.dropped:
                kept, added = turn.context_length, turn.sampled_ids[shape.dropped :] + added
        return Episode(env_id=None, seed=0, split="train", step=1, group=group, turns=turns)

    prompts = [ids(shape.prompt) for _ in range(shape.groups)]
    return [[episode(p, n) for _ in range(shape.group_size)] for n, p in enumerate(prompts)]


def full_micro_batches(count: int, tokens: int, context: int, vocabulary: int) -> list[Group]:
    """The worst for memory: rows that fill the context, and share so as to gather the most keys."""
    rows = max_keys(tokens) // context
    reply = (tokens - context) // (rows - 1)
    if reply < 1:  # there is room for one row
        return made_up_groups(Shape(count, 1, 1, 1, context - 1, 0), vocabulary)
    return made_up_groups(Shape(count, rows, 1, context - reply, reply, 0), vocabulary)
