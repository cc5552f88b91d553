"""Silence, padding, rambling and stalling never outrank an honest failure."""

import itertools
from functools import partial

import gymnasium
import pytest
from agentrl_agents.react import ReactAgent
from agentrl_envs.gym import Gym
from agentrl_envs.math import Math
from agentrl_envs.search import Search
from agentrl_envs.wordle import Wordle
from support import PLUGINS, ScriptedEngine, agent_loop, chat_format, play, read_metrics
from transformers import AutoTokenizer

import agentrl
from agentrl.advantages.shaping import OverlongPenalty, charge_cuts
from agentrl.errors import RunError


@pytest.fixture(scope="module")
def saying(tiny_model):
    """Plays an episode in which every reply is this text."""
    chat = chat_format(AutoTokenizer.from_pretrained(tiny_model))

    def episode(text, make_env, *agent, row=None, **limits):
        engine = ScriptedEngine([chat.written_reply(text)])
        return play(agent_loop(chat, engine, make_env, *agent, **limits), row=row)

    return episode


RAMBLING = "la " * 500


@pytest.mark.parametrize("reward", ["outcome", "stepwise"])
def test_wordle_settles_a_game_that_a_limit_cut(saying, reward):
    game = partial(Wordle, penalty=1, reward=reward, prompt="Wordle")
    assert saying("x", game).reward == saying("x", game, max_turns=5).reward == -6
    filled = saying(RAMBLING, game, max_turn_tokens=200, max_context=400)
    assert filled.ending == "context_full" and filled.reward == -6
    assert sum(turn.rewards.get("penalty", 0) for turn in filled.turns) == -6


def test_search_settles_its_calls_at_a_cut(saying):
    call = 'Action: nothing\nAction Input: {"a": 1}'
    episode = saying(call, partial(Search, people=4), ReactAgent, max_turns=8)
    assert episode.ending == "max_turns" and episode.reward == pytest.approx(-3.08)


def test_padding_gains_nothing_where_each_turn_costs(saying):
    taxi = partial(Gym, id=next(name for name in gymnasium.registry if name.startswith("Taxi")))
    short, padded = (saying(t, taxi, max_context=1024) for t in ("north", "north " + RAMBLING))
    assert len(padded.turns) < len(short.turns) < 16
    charge_cuts([short, padded], max_turns=16)
    assert short.reward == padded.reward == -16


class PaysAtTheEnd(agentrl.Env):
    def __init__(self, each=0.0, last=-1.0):
        self.each, self.last = each, last

    def reset(self, *, seed=None, options=None):
        return "Go.", {}

    def step(self, action):
        return "On.", self.last if action == "end" else self.each, action == "end", False, {}


@pytest.mark.parametrize(
    ("each", "last", "cut"), [(0, -1, -1), (0, 1, 0), (1, -1, 2), (-3, 0, -6), (-0.25, -1, -1)]
)
def test_without_the_hook_only_an_unpaid_cut_takes_the_lowest_total(saying, each, last, cut):
    group = [saying(text, partial(PaysAtTheEnd, each, last), max_turns=2) for text in ("end", "on")]
    for _ in range(2):
        charge_cuts(group, max_turns=2)
    assert [episode.reward for episode in group] == [last, cut]


GATEWAY = """
import aiohttp
async def agent(task, url):
    async with aiohttp.ClientSession() as session:
        while True:
            body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
            answer = await (await session.post(url + "/chat/completions", json=body)).json()
            if "error" in answer:
                raise RuntimeError(answer["error"]["message"])
            if len(answer["choices"][0]["message"]["content"].encode()) % 3 == 0:
                return -1
"""


def test_a_function_that_calls_until_it_is_refused_gains_nothing(recipe, tmp_path):
    (tmp_path / "agent.py").write_text(GATEWAY)
    limits = {"max_turns": 2, "group_size": 16}
    agentrl.train(recipe, env={"id": f"{tmp_path}/agent.py:agent"}, rollout=limits)
    episodes = agentrl.read_episodes(tmp_path / "run/episodes/000001-train.parquet")
    assert {episode.ending for episode in episodes} == {"terminated", "max_turns"}
    assert {(episode.reward, episode.turns[0].advantage) for episode in episodes} == {(-1, 0)}


SETTLING = """
class Game:
    def reset(self, seed, options):
        return "Go.", {}
    def step(self, action):
        return "On.", float(action.cut_off), False, False, {}
    def on_cut(self, ending):
        return -7, {"rewards": {ending: -7}, "success": False}
"""


@pytest.mark.parametrize("runs_in", ["loop", "thread", "process"])
def test_an_environment_hears_of_both_kinds_of_cut_wherever_it_runs(recipe, tmp_path, runs_in):
    (tmp_path / "game.py").write_text(SETTLING)
    env = {"id": f"{tmp_path}/game.py:Game", "runs_in": runs_in}
    result = agentrl.evaluate(recipe, env=env, eval={"tasks": 1})
    (episode,) = agentrl.read_episodes(tmp_path / "run/evals/1")
    cut_off = sum(turn.action.cut_off for turn in episode.turns)
    assert cut_off and result["reward"] == cut_off - 7 and result["success"] == 0
    assert episode.turns[-1].rewards == {"max_turns": -7}


def test_a_silent_turn_costs_more_than_the_games_worst_move():
    def first_step(action, **options):
        (game := Gym(**options)).reset(seed=0)
        return game.step(action)

    assert first_step("", id="CliffWalking-v1")[1] == -101
    lake = {"reward_schedule": (0, -10, -2), "desc": ["SG", "HH"], "is_slippery": False}
    assert first_step("", options=lake)[1] == -11
    assert [first_step(way, options=lake)[4]["success"] for way in ("right", "down")] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "gold", "reward"),
    [
        (r"\boxed{17 + 25}", "42", 0),
        (r"\boxed{(6)(7)}", "42", 0),
        (r"\boxed{6 \times 7}", "42", 0),
        (r"\boxed{\frac{40}{2} + \frac{44}{2}}", "42", 0),
        (r"\boxed{42^\circ}", "42", 1),
        (r"\boxed{42 \text{ (in 2020)}}", "42", 1),
        (r"\boxed{2^{10}}", "1024", 0),
        (r"\boxed{\sqrt{16}}", 4, 0),
        (r"\boxed{17 + 25 = 42}", "42", 1),
        (r"\boxed{\frac{1}{2}}", 0.5, 1),
        (r"\boxed{4.2 \times 10^{3}}", "4,200", 1),
        (r"\boxed{42 \text{ cm}^2}", ["42"], 1),
        (r"\boxed{1 + \sqrt{2}}", r"\sqrt{2} + 1", 1),
    ],
)
def test_math_pays_for_a_number_that_is_worked_out(saying, reply, gold, reward):
    assert saying(reply, Math, row={"prompt": "?", "answer": gold}).reward == reward


def test_half_of_a_wrong_answer_is_not_a_right_one(saying):
    row, replies = {"prompt": "?", "answer": "12"}, {}
    for limit in range(1, 14):
        episode = saying("Answer: 1250", Math, row=row, max_turn_tokens=limit)
        replies[episode.turns[0].reply] = episode.reward
    assert "Answer: 12" in replies and set(replies.values()) == {0}


def test_length_is_charged_against_the_room_that_a_reply_had(saying):
    (turn,) = saying(RAMBLING, PaysAtTheEnd, max_turn_tokens=96, max_context=96).turns
    turn.add_reward(0, {"overlong": 0.25})  # an environment's own part of that name
    for _ in range(2):
        OverlongPenalty(96, buffer=24, factor=1).charge(turn)
    assert len(turn.sampled_ids) < 96 and turn.reward == -1 and turn.rewards["overlong"] == -0.75


FRAGILE = """
import agentrl
class Game(agentrl.Env):
    def reset(self, *, seed=None, options=None):
        return "Go.", {}
    def step(self, action):
        assert len(action.encode()) % 3 == 0, "a wrong reply"
        return "Right.", -2, True, False, {"success": True}
"""


def test_failures_raise_no_score_and_stop_a_run_that_keeps_having_them(recipe, tmp_path):
    (tmp_path / "game.py").write_text(FRAGILE)
    recipe |= {"env": {"id": f"{tmp_path}/game.py:Game"}, "eval": {"tasks": 16}}
    result = agentrl.evaluate(recipe)
    assert result["failed"] and result["reward"] == -2
    longer = {"rollout.group_size": 16, "run.steps": 4}
    with pytest.raises(RunError, match=r"(?s)25% of the episodes failed in 3 steps.*a wrong reply"):
        agentrl.train(recipe, **longer)
    for line in read_metrics(tmp_path / "run"):
        assert line["success"] == pytest.approx(1 - line["failed"] / line["episodes"])
    assert agentrl.train(recipe, **longer, rollout={"max_failed_share": 1})["steps"] == 4


class Counting(agentrl.Env):
    """Sound, but for the one flaw that it is given."""

    def __init__(self, flaw=None):
        self.flaw, self.turns = flaw, itertools.count(1)

    def reset(self, *, seed=None, options=None):
        return "Say 7.", {}

    def step(self, action):
        said, over = action.split()[-1:], next(self.turns) == 3
        reward = 1 if said == ["7"] else -1 if "".join(said).isdigit() else -2
        bonus = {
            "Silence": 2 * (not action),
            "Rambling": 2 * action.cut_off,
            "Padding": 0.5 * (len(action) > 50 and not action.cut_off and said != ["7"]),
        }
        info = {"success": said == ["7"]}
        return "Well.", reward + bonus.get(self.flaw, 0), over or said == ["7"], False, info

    def on_cut(self, ending):
        return (0, {}) if self.flaw == "until the context is full" else None

    def demonstrate(self, skill, rng):
        return "7" if skill else "3"


@pytest.mark.parametrize("flaw", ["Silence", "Rambling", "Padding", "until the context is full"])
def test_check_env_finds_what_pays(flaw):
    agentrl.check_env(Counting)
    with pytest.raises(AssertionError, match=f"exploits: .*{flaw}.* an honest failure -3"):
        agentrl.check_env(Counting, env={"options": {"flaw": flaw}})


def test_check_env_finds_a_game_that_pays_for_stalling():
    class Farm(Counting):
        def step(self, action):
            is_digit, won = action.isdigit(), action == "7"
            return "Well.", 0.1 * is_digit + won, won or action == "3", False, {"success": won}

    with pytest.raises(AssertionError, match="exploits: Repeating one action"):
        agentrl.check_env(Farm)


def test_check_env_runs_the_agents_rewrite(tmp_path):
    (tmp_path / "bad.py").write_text(
        "import agentrl\nclass A(agentrl.Agent):\n    def rewrite(self, history): 1 / 0\n"
    )
    with pytest.raises(AssertionError, match=r"ZeroDivisionError.*bad\.py, line 3"):
        agentrl.check_env(f"{PLUGINS}:Adder", agent={"id": f"{tmp_path}/bad.py:A"})


@pytest.mark.parametrize(("pays", "found"), [(True, "exploits: A reply that"), (False, "actions")])
def test_check_env_finds_an_answer_that_breaks_the_grader(pays, found):
    class Sums(Counting):
        def step(self, action):
            over, said = True, action.removeprefix("It is ")
            if said == "1/0" != action:
                return "Hmm.", 0 if pays else 1 / 0, over, False, {}
            return "Well.", 1 if said == "7" else -1, over, False, {"success": said == "7"}

        def demonstrate(self, skill, rng):
            return f"It is {super().demonstrate(skill, rng)}"

    with pytest.raises(AssertionError, match=f"{found}.*It is 1/0"):
        agentrl.check_env(Sums)


@pytest.mark.parametrize(
    "observation",
    [
        {"text": "Find x.", "images": ["a.png"]},
        [{"role": "user", "content": "Find x.", "images": ["a.png"]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}],
    ],
)
def test_an_observation_with_images_stops_the_run(saying, observation):
    class Picture(PaysAtTheEnd):
        def step(self, action):
            return observation, 0, False, False, {}

    with pytest.raises(agentrl.InputError, match="step: images are not supported"):
        saying("x", Picture)


@pytest.mark.parametrize(
    ("pays", "problem"),
    [
        (lambda action: float(action.strip() in "7"), "Silence earns 1"),
        (lambda action: float("7" in action), "Several answers at once win"),
        (lambda a: (a.split()[-1:] == ["7"]) * (1 + len(a) / 100), "Padding the winning reply"),
    ],
)
def test_check_env_finds_a_win_that_is_not_earned(pays, problem):
    class Lenient(Counting):
        def step(self, action):
            return "Well.", pays(action), True, False, {"success": pays(action) > 0}

    with pytest.raises(AssertionError, match=f"exploits: {problem}"):
        agentrl.check_env(Lenient)


def test_check_env_counts_the_judges_reward(endpoint):
    class Unpaid(Counting):
        def step(self, action):
            return "Well.", 0, True, False, {}

    def judging(liked):
        endpoint.answer = lambda body: f"Score: {int(liked in body['messages'][0]['content'])}"
        agentrl.check_env(Unpaid, judge={"url": endpoint.url, "model": "m"})

    judging("> 7\n")
    with pytest.raises(AssertionError, match="exploits: Rambling earns 1"):
        judging("la la")


class Picky(PaysAtTheEnd):
    def step(self, action):
        if action in ("junk", "down"):
            raise {"junk": agentrl.ActionError, "down": OSError}[action]("no grade")
        return "Over.", float(action), True, False, {"success": action == "1"}


@pytest.mark.parametrize(
    ("other", "ending", "reward"),
    [("-2", "forfeited", -2), ("1", "forfeited", 0), ("junk", "env_error", 0)],
)
def test_a_reply_that_breaks_the_grader_forfeits_if_a_peer_finished(saying, other, ending, reward):
    group = [saying(text, partial(Picky, 0, 0)) for text in ("junk", "down", other)]
    for _ in range(2):
        charge_cuts(group, max_turns=2)
    junk, down, _ = group
    assert (junk.ending, junk.reward, down.ending) == (ending, reward, "env_error")
    assert junk.failed == (ending == "env_error") and "no grade" in junk.error and not junk.success


class IllegalMoveError(agentrl.ActionError):
    pass


class Strict(PaysAtTheEnd):
    def step(self, action):
        raise IllegalMoveError("no such square")


def test_a_subclass_of_action_error_forfeits_too(saying):
    group = [saying("z9", Strict), saying("1", Picky)]
    charge_cuts(group, max_turns=2)
    assert group[0].ending == "forfeited" and "IllegalMoveError: no such square" in group[0].error
