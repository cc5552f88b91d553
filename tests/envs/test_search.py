import asyncio
import re
import sqlite3
from collections import Counter
from random import Random
from statistics import fmean

import numpy as np
import pytest
from agentrl_envs.search import Search
from agentrl_envs.search.questions import KINDS, ask
from agentrl_envs.search.world import make_world

from agentrl import Action, InputError, ToolCall

APPS = ["contacts", "chats", "mail", "calendar", "orders", "rides"]
SENDER = "(select c.{} from mail m join contacts c on c.email = m.`from` where subject = :s)"
GUESTS = "(select c.* from contacts c join calendar e on instr(e.`with`, c.name) where title = :s)"
CHATTIEST = "order by (select count(*) from chats where `from` = name) desc, name limit 1"
SQL = {
    "city": "select city from contacts where name = :s",
    "job": "select job from contacts where name = :s",
    "age": "select age from contacts where name = :s",
    "event_date": "select date from calendar where title = :s",
    "chat_count": "select count(*) from chats where `from` = :s",
    "last_chat": "select max(date) from chats where `from` = :s",
    "sender_city": f"select {SENDER.format('city')}",
    "event_day_orders": "select sum(dollars) from orders join calendar using (date) "
    "where title = :s",
    "oldest_guest": f"select name from {GUESTS} order by age desc, name limit 1",
    "chattiest_neighbour": f"select name from contacts where city = :s {CHATTIEST}",
    "rides_to_sender": f"select sum(dollars) from rides where `to` = {SENDER.format('city')}",
    "orders_when_last_met": "select sum(dollars) from orders where date = "
    f"(select max(date) from calendar where instr(`with`, {SENDER.format('name')}))",
    "rides_to_chattiest_guest": "select sum(dollars) from rides where `to` = "
    f"(select city from {GUESTS} {CHATTIEST})",
    "rides_when_last_heard": "select sum(dollars) from rides where date = "
    f"(select max(date) from chats where `from` = {SENDER.format('name')})",
}


def search(app, query="", **more):
    return ToolCall("", "search", {"app": app, "query": query, **more})


def teacher(env, turn):
    return env.demonstrate(1.0, np.random.default_rng(turn))


def play(policy, seed=0, split="eval", **options):
    """The actions, and the results of `step`."""

    async def episode():
        env, actions, steps = Search(**options), [], []
        env.reset(seed=seed, options={"split": split})
        while not (steps and steps[-1][2]):
            actions.append(policy(env, len(steps)))
            steps.append(await env.step(actions[-1]))
        return actions, steps

    return asyncio.run(episode())


def total(steps):
    return sum(step[1] for step in steps)


@pytest.mark.parametrize("people", [4, 30, 150])
def test_every_kinds_answer_equals_an_sql_querys(people):
    asked = set()
    for seed in range(10):
        world, database = make_world(bytes([seed]), people), sqlite3.connect(":memory:")
        for app, records in world.items():
            database.execute(
                f"create table {app} ({', '.join(f'`{name}`' for name in records[0])})"
            )
            marks = ", ".join("?" * len(records[0]))
            database.executemany(
                f"insert into {app} values ({marks})", [[*r.values()] for r in records]
            )
        for name, kind in KINDS.items():
            if (question := ask(world, kind, Random(seed))) is None:  # a small world may lack one
                continue
            asked.add(name)
            assert database.execute(SQL[name], {"s": question.subject}).fetchall() in (
                [(question.answer,)],
                [(int(question.answer) if question.answer.isdigit() else question.answer,)],
            ), name
    assert asked == set(KINDS)


@pytest.mark.parametrize("reward", ["outcome", "stepwise"])
@pytest.mark.slow
def test_over_2000_questions_the_teacher_wins_all_and_shortcuts_do_not(reward):
    def spammer(env, turn):
        return Action("", [search(app, page=turn + 1) for app in APPS]) if turn < 2 else "Oslo"

    answers, taught, spammed = Counter(), [], []
    for seed in range(1000):
        seed += 1000 * (reward == "stepwise")
        actions, steps = play(teacher, seed, reward=reward)
        assert steps[-1][4]["success"]
        answers[actions[-1]] += 1
        taught.append(total(steps))
        spammed.append(play(spammer, seed, reward=reward)[1])
    assert answers.most_common(1)[0][1] < 0.1 * 1000
    assert fmean(steps[-1][4]["success"] for steps in spammed) < 0.1
    assert fmean(map(total, spammed)) < 0 < 4 < min(taught)


def test_the_outcome_reward_follows_the_formula():
    right = play(teacher, kinds=["city"])[0][-1]
    calls = Action("", [search("mail"), search("rides"), search("nowhere")])
    _, steps = play(lambda env, turn: [calls, f" **{right.upper()}.**"][turn], kinds=["city"])
    assert [step[1] for step in steps] == [-2, pytest.approx(2 + 4 + 0 - 0.03)]
    assert total(play(lambda env, turn: f"{right} or Bergen", kinds=["city"])[1]) == -2 - 1
    assert total(play(lambda env, turn: calls, turns=3)[1]) == pytest.approx(-2 - 2 / 4 - 0.09)


def test_more_good_calls_do_not_hide_an_error():
    def earned(count):
        calls = Action("", [search("nowhere"), *(search("mail", page=n + 1) for n in range(count))])
        return total(play(lambda env, turn: [calls, "Nobody"][turn])[1])

    assert earned(1) > earned(2) > earned(9)


def test_a_needed_record_pays_once_and_changes_the_state():
    first, second, answer = play(teacher, kinds=["sender_city"])[0]
    moves = [first, first, Action("", [search("rides")]), second, answer]
    _, steps = play(lambda env, turn: moves[turn], kinds=["sender_city"], reward="stepwise")
    assert [step[1] for step in steps] == pytest.approx([-2 + 0.49, -0.01, -0.01, 0.49, 2 + 4])
    states = [step[4]["state"] for step in steps]
    moves[1:3] = moves[2], second
    others = [step[4]["state"] for step in play(lambda e, t: moves[t], kinds=["sender_city"])[1]]
    assert states[0] != states[1] == others[1] and states[2] != others[2]


def test_pages_cover_an_app_once():
    calls = Action("", [search("chats", page=page) for page in range(1, 152)])
    results = play(lambda env, turn: calls, turns=1)[1][0][0]
    ids = re.findall(r"id: (\w+)", "".join(result.content for result in results))
    assert len(ids) == len(set(ids)) == 1500
    assert results[-1].content == "Error: The last page is 150."


def test_worlds_and_some_kinds_are_held_out():
    def kinds(split):
        games = (play(lambda env, turn: "", seed, split, people=6)[1] for seed in range(200))
        return {next(iter(steps[0][4]["metrics"])).removeprefix("success/") for steps in games}

    assert kinds("eval") == set(KINDS) and len(kinds("train")) == 10
    looks = Action("", [search("contacts")])
    shown = [
        play(lambda env, turn: looks, 0, split, turns=1)[1][0][0] for split in ("train", "eval")
    ]
    assert shown[0] != shown[1]
    with pytest.raises(InputError, match="offer these kinds: city, job"):
        Search(levels=[1], kinds=["last_chat"])


def test_a_less_skilled_teacher_wins_less():
    def wins(skill):
        rng = np.random.default_rng(0)
        games = (play(lambda env, _: env.demonstrate(skill, rng), n, people=6) for n in range(200))
        return fmean(steps[-1][4]["success"] for _, steps in games)

    assert wins(0.0) < 0.1 < wins(0.7) < 0.7
