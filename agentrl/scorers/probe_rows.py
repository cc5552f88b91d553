"""From probes to the fewest rows of tokens that hold them all."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from agentrl.episode import Action, Turn
from agentrl.errors import InputError
from agentrl.model.attention import Ints, shared_length
from agentrl.rollout.formats.chat_format import ChatFormat
from agentrl.scorers.probes import Probe
from agentrl.trainer.rows import Targets
from agentrl.trainer.token_ids import TokenIds


class Place(NamedTuple):
    """Of a probe's tokens among the targets of one row."""

    row: int
    targets: Ints


class ProbeRows:
    """For one call: it remembers turns by their identity."""

    def __init__(self, chat: ChatFormat, spell: Callable[[Action], str], limit: int) -> None:
        self._chat, self._spell, self._limit = chat, spell, limit
        self.cut_hints = 0
        self._through: dict[int, TokenIds] = {}
        self._written, self._text = cache(chat.written_reply), cache(chat.encode_text)

    def __call__(self, probes: Sequence[Probe]) -> tuple[list[Targets], list[Place]]:
        """A probe that begins another is read from that one's row."""
        own = list(map(self._row, probes))
        hosts: list[tuple[TokenIds, list[int]]] = []
        for number in sorted(range(len(own)), key=lambda n: own[n].ids.blocks, reverse=True):
            ids = own[number].ids
            if not hosts or hosts[-1][0].shared_with(ids) < len(ids):
                hosts.append((ids, []))
            hosts[-1][1].append(number)
        rows, places = list[Targets](), dict[int, Place]()
        for ids, guests in hosts:
            targets = np.unique(np.concatenate([own[n].targets for n in guests]))
            places |= {n: Place(len(rows), targets.searchsorted(own[n].targets)) for n in guests}
            rows.append(Targets(ids, targets))
        return rows, [places[number] for number in range(len(own))]

    def _row(self, probe: Probe) -> Targets:
        if not (isinstance(probe, Probe) and isinstance(probe.turn, Turn)):
            raise InputError("models.score takes a list of Probe(turn).")
        turn, text = probe.turn, probe.reply
        context = self._through_reply(turn)
        if probe.after is None:
            context = context.continued(turn.context_length)
        elif text is None:
            raise InputError("A Probe with `after` needs a `reply` to score.")
        else:
            context = context.continued(len(context), self._chat.ask(turn.sampled_ids, probe.after))
        text = self._spell(text) if isinstance(text, Action) else text
        reply = turn.sampled_ids if text is None else self._written(text)
        if probe.hint:
            context = self._hinted(context, probe.hint, self._limit - len(context) - len(reply))
        return Targets(context.continued(len(context), reply), len(context) + np.arange(len(reply)))

    def _hinted(self, context: TokenIds, hint: str, room: int) -> TokenIds:
        """A hint may quote an observation of any length, so one that has no room is cut."""
        backwards = context.array()[::-1]
        closing = backwards[: shared_length(backwards, np.array(self._chat.before_reply[::-1]))]
        ids = self._text(f"\n\n{hint}")
        self.cut_hints += len(ids) > room
        more = [*ids[: max(room, 0)], *closing[::-1]]
        return context.continued(len(context) - len(closing), more)

    def _through_reply(self, turn: Turn) -> TokenIds:
        unknown, earlier = list[Turn](), turn
        while id(earlier) not in self._through:
            unknown.append(earlier)
            if earlier.previous is None:
                break
            earlier = earlier.previous
        for each in reversed(unknown):
            before = self._through.get(id(each.previous), TokenIds())
            self._through[id(each)] = before.continued(each.kept, each.added_ids + each.sampled_ids)
        return self._through[id(turn)]
