"""The measured advantages that a run folder keeps."""

import json
from dataclasses import asdict, dataclass

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from agentrl.episode import Episode
from agentrl.errors import InputError
from agentrl.seeds import derive_seed
from agentrl.store import atomic
from agentrl.store.saved_run import SavedRun
from agentrl.textfiles import read_text

FORMAT = 1
_FILE = "ground_truth.json"


@dataclass(frozen=True)
class MeasuredTurn:
    step: int
    group: int
    index: int
    turn: int
    """Counted from 0."""
    fingerprint: str
    before: FiniteFloat
    after: FiniteFloat
    error: FiniteFloat
    """The standard error of the advantage."""

    @property
    def advantage(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class GroundTruth:
    format: int
    model: str
    samples: int
    """Both are those of the latest measurement."""
    turns: list[MeasuredTurn]

    def by_fingerprint(self) -> dict[str, MeasuredTurn]:
        return {turn.fingerprint: turn for turn in self.turns}


def fingerprint(episode: Episode, turn: int) -> str:
    """Finds a measured turn again, unless its step has since been played in another way."""
    place = episode.split, episode.step, episode.group, episode.index, episode.seed
    return f"{derive_seed(*place, history_of(episode, turn + 1)):x}"


def read_ground_truth(run: SavedRun) -> GroundTruth | None:
    path = run.folder.path / _FILE
    if not path.exists():
        return None
    try:
        truth = TypeAdapter(GroundTruth).validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"{path} is damaged. Delete it, and measure again.") from error
    if truth.format > FORMAT:
        raise InputError(f"{path} has format {truth.format}. Upgrade AgentRL to read it.")
    return truth


def write_ground_truth(run: SavedRun, truth: GroundTruth) -> None:
    atomic.write_text(run.folder.path / _FILE, json.dumps(asdict(truth)) + "\n")


def history_of(episode: Episode, turns: int) -> str:
    return repr([turn.sampled_ids for turn in episode.turns[:turns]])
