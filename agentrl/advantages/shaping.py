"""Changes to the rewards, made before an estimator sees them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agentrl.episode import Ending, Episode, Turn


@dataclass(frozen=True)
class OverlongPenalty:
    """DAPO's: nothing until the last `buffer` tokens of a reply's room, then down to `-factor`."""

    limit: int
    buffer: int
    factor: float

    def charge(self, turn: Turn) -> None:
        room = turn.room or self.limit
        buffer = min(self.buffer, room)
        excess = max(0, len(turn.sampled_ids) - (room - buffer))
        turn.charge("overlong", 0.0 - self.factor * excess / buffer)


@dataclass(frozen=True)
class CutPenalty:
    """What a limit would let an episode escape, judged by the episodes that it is compared with."""

    lowest_finished: float
    worst_turn: float

    @classmethod
    def among(cls, finished: Iterable[float], turn_rewards: Iterable[float]) -> "CutPenalty":
        return cls(min([0.0, *finished]), min([0.0, *turn_rewards]))

    def owed(self, rewards: Sequence[float], total: float, forfeited_turns: int) -> float:
        """`rewards` are the environment's. Where it has paid, as for survival, they stand."""
        unpaid = 0.0 if max(rewards, default=0) > 0 else self.lowest_finished - total
        return min(0.0, unpaid, self.worst_turn * forfeited_turns)


def charge_cuts(peers: Sequence[Episode], max_turns: int) -> None:
    """Settle each episode that a limit cut without its environment knowing, and each forfeit."""

    def paid(episode: Episode) -> list[float]:
        return [turn.reward - turn.rewards.get("judge", 0.0) for turn in episode.turns]

    played = [episode for episode in peers if not episode.failed]
    finished = [episode.reward for episode in played if not episode.unsettled]
    penalty = CutPenalty.among(finished, (reward for each in played for reward in paid(each)))
    for episode in (episode for episode in played if episode.unsettled):
        is_full = episode.ending is Ending.CONTEXT_FULL
        forfeited = max_turns - len(episode.acted_turns) if is_full else 0
        if owed := penalty.owed(paid(episode), episode.reward, forfeited):
            episode.turns[-1].add_reward(owed, {"cut": owed})
        episode.unsettled = False
    # Only a peer that finished shows that the system works, and so that the replies were to blame.
    for episode in peers if finished else ():
        if episode.provoked and episode.failed and episode.acted_turns:
            forfeit(episode, played)


def forfeit(episode: Episode, played: Sequence[Episode]) -> None:
    owed = min(0.0, min([0.0, *(peer.reward for peer in played)]) - episode.reward)
    episode.turns[-1].add_reward(owed, {"forfeit": owed})
    episode.ending, episode.unsettled = Ending.FORFEITED, False
    if any(each.success is not None for each in (episode, *played)):
        episode.success = False
