"""On-policy distillation: a token is credited by how much likelier the teacher finds it."""

from collections.abc import Iterator

from agentrl.episode import Episode
from agentrl.rollout.prompts import Prompt
from agentrl.scorers import Models, Probe

HINT_VARIABLES = ("task", "info", "feedback")


async def distill(
    groups: list[list[Episode]],
    models: Models,
    weight: float,
    hint: Prompt | None,
    needs_hint: bool,
) -> None:
    probes = [probe for group in groups for episode in group for probe in _probes(episode, hint)]
    if needs_hint:  # without one, the policy would be credited for its gap to the engine
        probes = [probe for probe in probes if probe.hint]
    for probe, teacher in zip(probes, await models.score("teacher", probes), strict=True):
        log_ratios = probe.turn.logprobs - teacher.logprobs
        probe.turn.columns["advantage/distill"] = (-weight * log_ratios).tolist()
        probe.turn.scores["teacher_kl"] = float(log_ratios.mean())


def _probes(episode: Episode, hint: Prompt | None) -> Iterator[Probe]:
    later = (turn.observation for turn in episode.acted_turns[1:])
    for turn in episode.turns:
        seen = "" if turn.aside else next(later, episode.final_observation or "")
        feedback = seen if isinstance(seen, str) else "\n".join(each.text for each in seen)
        known = {"task": episode.task, "info": episode.info | turn.info, "feedback": feedback}
        yield Probe(turn, hint=None if hint is None else hint.render(**known).strip())
