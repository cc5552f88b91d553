"""Judges of turns and of groups, behind a stand-in endpoint."""

import asyncio
import re

import pytest
from plugins import Counted
from support import command

import agentrl
from agentrl import EndpointError, InputError, RunError
from agentrl.rollout.judging.asking import AskedOnce
from agentrl.rollout.judging.verdicts import ranking_in


@pytest.fixture
def judged(recipe, endpoint):
    recipe["rollout"] |= {"max_turns": 4, "max_refills": 0}
    recipe |= {"env": {"id": Counted}, "eval": {"tasks": 0}}
    recipe["judge"], recipe["run"]["steps"] = {"url": endpoint.url, "model": "j", "weight": 2}, 1
    return recipe


def totals(body):
    """The environment's count at the end of each chat in a question."""
    chats = re.split(r"(?m)^# Attempt \d+$", body["messages"][0]["content"])
    return [int(re.findall(r"\[user\]\n> (\d+)\n", chat)[-1]) for chat in chats if "[user]" in chat]


def by_turn(body):
    return f"It stands at {totals(body)[0]}.\nScore: {totals(body)[0] % 5 / 4}"


def by_rank(body):
    found = totals(body)
    tiers = ([n + 1 for n, own in enumerate(found) if own == of] for of in sorted(set(found)))
    return "**Ranking:** " + " > ".join(" = ".join(map(str, tier)) for tier in tiers)


def test_each_turn_is_judged_with_its_result_and_a_shared_one_once(judged, endpoint):
    endpoint.answer = by_turn
    agentrl.train(judged, **{"judge.scope": "turn", "rollout.branching.roots": 2})
    episodes = agentrl.read_episodes(judged["run"]["dir"])
    for episode in episodes:
        results = [*(turn.observation for turn in episode.turns[1:]), episode.final_observation]
        for turn, result in zip(episode.turns, map(int, results), strict=True):
            assert turn.verdict.startswith(f"It stands at {result}.")
            assert turn.scores["judge"] == result % 5 / 4
            assert turn.rewards["judge"] == 2 * turn.scores["judge"] / 4
    own = sum(not episode.inherits(turn) for episode in episodes for turn in range(4))
    assert len(endpoint.requests) == own < 4 * len(episodes)


def test_a_group_is_ranked_in_one_request_and_not_in_evaluation(judged, endpoint):
    endpoint.answer = by_rank
    agentrl.train(judged, judge={"scope": "group"}, eval={"tasks": 2})
    episodes = [ep for ep in agentrl.read_episodes(judged["run"]["dir"]) if ep.split == "train"]
    assert len(endpoint.requests) == 2
    for episode in episodes:
        own = int(episode.final_observation)
        others = [ep for ep in episodes if ep.group == episode.group and ep is not episode]
        wins = [
            (int(ep.final_observation) > own) + (ep.final_observation == str(own)) / 2
            for ep in others
        ]
        assert episode.turns[-1].rewards["judge"] == pytest.approx(2 * sum(wins) / 3)
        assert "Ranking" in episode.turns[-1].verdict


def test_a_group_without_a_ranking_is_no_reward(judged, endpoint):
    endpoint.answer = lambda body: "Ranking: 1 > 2"
    with pytest.raises(RunError, match="8 judge_error: The judge: no single ranking of 1 to 4"):
        agentrl.train(judged, judge={"scope": "group"})


@pytest.mark.parametrize(
    ("verdict", "ranks"),
    [
        ("Hm.\nRanking: 2 > 1 = 3", [1, 0, 1]),
        ("## Final ranking: Attempt 3 > Attempt 1 > Attempt 2.", [1, 2, 0]),
        ("> Ranking: 1 > 2 > 3\nIt says 'Ranking: 1 > 2 > 3'.\nRanking: 3 > 2 > 1", [2, 1, 0]),
        ("Ranking: 1 > 2 > 3\nRanking: 3 > 2 > 1", None),
        ("Ranking: 1 > 1 > 2 > 3", None),
        ("Ranking: 1 < 2 < 3", None),
        ("1 > 2 > 3", None),
    ],
)
def test_rankings(verdict, ranks):
    if ranks is None:
        with pytest.raises(EndpointError):
            ranking_in(verdict, 3)
    else:
        assert ranking_in(verdict, 3) == ranks


def test_a_question_outlives_its_first_asker_and_an_error_is_not_remembered():
    once, answers = AskedOnce(), [None, EndpointError("down"), 7]

    async def ask():
        answer = answers.pop(0)
        await asyncio.sleep(0.01 if answer else 60)
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def main():
        first, *others = [asyncio.create_task(once.answer("q", ask)) for _ in range(3)]
        await asyncio.sleep(0)
        first.cancel()
        errors = await asyncio.gather(*others, return_exceptions=True)
        return list(map(str, errors)), [await once.answer("q", ask) for _ in range(2)]

    assert asyncio.run(main()) == (["down", "down"], [7, 7])


def test_saved_episodes_are_judged_again_and_the_run_stays(judged, endpoint, tmp_path):
    endpoint.answer, run, again = lambda body: "Score: 1", tmp_path / "run", tmp_path / "again"
    agentrl.train(judged)
    before = agentrl.read_episodes(run)
    endpoint.answer = by_turn
    assert "Judged 8 episodes" in command("judge", run, "judge.scope=turn", "--to", again)
    assert agentrl.read_episodes(run) == before
    for old, new in zip(before, agentrl.read_episodes(again), strict=True):
        paid = sum(turn.scores["judge"] for turn in new.turns) / 2
        assert new.reward == pytest.approx(old.reward - 2 + paid)
        assert all(turn.advantage is None and "stands" in turn.verdict for turn in new.turns)
    assert "grpo" in command("advantages", again)
    with pytest.raises(InputError, match="Choose another run"):
        agentrl.train(again / "recipe.yaml", env={"id": Counted})

    with pytest.raises(InputError, match="exists already"):
        command("judge", run, "--to", again)
    endpoint.answer = lambda body: "No idea."
    with pytest.raises(RunError, match="failed on every episode"):
        command("judge", run, "--to", tmp_path / "third")
    assert not (tmp_path / "third").exists()


def test_an_episode_too_long_for_the_judge_forfeits(judged, endpoint):
    answers = iter([(400, "past the context length"), (400, "no such model")])
    endpoint.answer = lambda body: next(answers, "Score: 1")
    with agentrl.Session(judged, rollout={"concurrency": 1}) as session:
        group = session.rollout()[0]
    assert [(ep.ending, ep.reward > 0) for ep in group[:2]] == [
        ("forfeited", False),
        ("terminated", True),
    ]


def test_a_verdict_that_speaks_of_a_context_window_is_no_overflow(judged, endpoint):
    answers = iter(["It explains what a context window is."])
    endpoint.answer = lambda body: next(answers, "Score: 1")
    with agentrl.Session(judged, rollout={"concurrency": 1}) as session:
        group = session.rollout()[0]
    assert {episode.ending for episode in group} == {"terminated"}


def test_a_forfeit_stays_the_worst_of_its_group_under_another_judge(judged, endpoint, tmp_path):
    answers = iter([(400, "past the context length")])
    endpoint.answer = lambda body: next(answers, "Score: 1")
    agentrl.train(judged, rollout={"concurrency": 1})
    command("judge", tmp_path / "run", "judge.weight=9", "--to", tmp_path / "again")
    first, *others = agentrl.read_episodes(tmp_path / "again")
    assert (first.ending, first.reward) == ("forfeited", pytest.approx(0))
    assert others[0].reward >= 9
