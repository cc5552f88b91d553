import json
import re

import numpy as np
import pytest
from agentrl_envs.hops import Hops
from agentrl_envs.hops.trail import KINDS


def play(seed, choose, **options):
    """`choose` sees the environment, and the observations so far."""
    env = Hops(rules=False, **options)
    seen, rewards, over = [env.reset(seed=seed)[0]], [], False
    while not over:
        observation, reward, over, _, info = env.step(choose(env, seen))
        assert "state" not in info
        seen.append(observation)
        rewards.append(reward)
    return seen, rewards


def fork(seen):
    kind, links = re.findall(r"(\w+): (\w+ \w+ \w+)", "\n".join(seen))[-1]
    return kind, links.split()


def reader(pick):
    def choose(env, seen):
        if seen[-1].endswith(("end", "answer")):
            words = re.findall(r"^(?!nothing)(\w+);", "\n".join(seen), re.M)
            return " ".join(["the", *dict.fromkeys(words)])
        return pick(*fork(seen))

    return choose


def of_its_kind(kind, links):
    return next(link for link in links if link in KINDS[kind])


def test_the_observations_are_enough_and_it_takes_six_calls():
    for seed in range(20):
        assert play(seed, reader(of_its_kind))[1] == [0] * 6 + [1]


def test_the_teacher_gives_the_gold_reply():
    env, rng = Hops(), np.random.default_rng(0)
    observation, info = env.reset(seed=0)
    assert info.keys() == {"gold_reply"} and info["gold_reply"] not in observation
    for _ in range(7):
        _, reward, over, *_ = env.step(reply := env.demonstrate(1, rng))
    assert (reply, reward, over) == (info["gold_reply"], 1, True)


@pytest.mark.parametrize(
    "pick", [lambda kind, links: links[0], lambda kind, links: of_its_kind("fruit", links)]
)
def test_a_fixed_choice_of_link_loses(pick):
    assert sum(play(seed, reader(pick))[1][-1] for seed in range(100)) <= 2


def test_no_page_opens_before_its_link_was_shown():
    names = []
    play(0, reader(lambda *shown: names.append(of_its_kind(*shown)) or names[-1]))
    env = Hops()
    env.reset(seed=0)
    assert env.step(names[1])[0] == "nothing"
    page = env.step(names[0])[0]
    assert env.step(names[1])[0] != "nothing" and env.step(names[0])[0] == page


def test_the_last_call_is_announced_and_then_any_reply_is_the_answer():
    seen, rewards = play(0, lambda env, seen: "zebra", calls=6)
    assert seen[1:] == ["nothing"] * 5 + ["nothing; answer", "wrong"] and not any(rewards)


def test_evaluation_has_other_trails():
    assert Hops().reset(seed=0) != Hops().reset(seed=0, options={"split": "eval"})


def test_a_restored_search_goes_on_alike():
    first, second, rng = Hops(), Hops(), np.random.default_rng(0)
    first.reset(seed=1), second.reset(seed=1)
    first.step(first.demonstrate(1, rng)), first.step("zebra"), first.step("zebra")
    second.restore(json.loads(json.dumps(first.snapshot())))
    for _ in range(6):
        assert (step := first.step(reply := first.demonstrate(1, rng))) == second.step(reply)
    assert step[1] == 1


def test_too_few_calls_to_win_are_refused():
    with pytest.raises(ValueError, match="greater than or equal to 6"):
        Hops(calls=5)
