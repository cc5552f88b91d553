"""Several roles in one environment: who sees what, who is paid what, and against which baseline."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
from saved_runs import add_step, start_run, written_episode
from support import assert_same_as_unbroken, command, read_metrics, write_lines

import agentrl
from agentrl import InputError, RunError
from agentrl.advantages.credit import ESTIMATORS, assign_advantages, load_estimator
from agentrl.config.loading import load_recipe
from agentrl.episode import Action, Episode, Turn

HERE = Path(__file__)


class Duel(agentrl.Env):
    """a, b, a, b. Each move pays the other role its length, and b is paid 100 before it moves."""

    turn_roles = ("a", "b")

    def __init__(self, moves=4, fault=None, settles=False):
        self.limit, self.fault, self.settles = moves, fault or {}, settles

    def reset(self, *, seed=None, options=None):
        self.moves = 0
        return "secret of a", {"role": "a", "hand": "a's"}

    def step(self, action):
        self.moves += 1
        role, over = self.turn_roles[self.moves % 2], self.moves == self.limit
        reward = {role: len(action) + 100 * (self.moves == 1)}
        info = {"role": role, "hand": f"{role}'s", "rewards": {role: {"length": len(action)}}}
        info |= {"success": {"a": True, "b": False}} if over else {}
        reward = self.fault.get("reward", reward)
        return "Over." if over else f"secret of {role}", reward, over, False, info | self.fault

    def on_cut(self, ending):
        return ({"a": -1000}, {}) if self.settles else None


def counting(messages, info, rng):
    assert info["hand"][0] == messages[-1].content[-1]
    return "x" * len(messages)


def broken(messages, info, rng):
    raise OSError("no move")


async def sleepy(messages, info, rng):
    await asyncio.Event().wait()


def silent(messages, info, rng):
    return None


@pytest.fixture
def duel(recipe):
    return recipe | {"env": {"id": f"{HERE}:Duel"}, "eval": {"tasks": 0}}


@pytest.fixture
def served(endpoint, tmp_path):
    """Evaluates a policy at an endpoint, which needs no model. It always says `abc`."""
    endpoint.answer = lambda body: "abc" if body["model"] == "policy" else "fixed"

    def evaluate(**overrides):
        recipe = {
            "model": {"path": "policy"},
            "env": {"id": f"{HERE}:Duel"},
            "eval": {"tasks": 1, "url": endpoint.url},
            "run": {"dir": tmp_path},
        }
        result = agentrl.evaluate(recipe, **overrides)
        return result, agentrl.read_episodes(max((tmp_path / "evals").iterdir()))

    return evaluate


def rewards(episode):
    return [turn.reward for turn in episode.turns]


def test_each_role_sees_only_its_own_and_is_paid_on_its_last_turn(served, endpoint, capsys):
    result, (a, b) = served()
    assert (a.role, a.index, b.role, b.index) == ("a", 0, "b", 1)
    assert (rewards(a), rewards(b)) == ([3, 3], [103 + 3, 0])
    assert b.turns[0].rewards == {"length": 6} and b.turns[0].env_reward == 106
    assert (a.success, b.success, a.final_observation) == (True, False, "Over.")
    assert (a.info["hand"], a.turns[0].info["hand"], b.info["hand"]) == ("a's", "a's", "b's")
    chats = [[each["content"] for each in body["messages"]] for *_, body in endpoint.requests]
    assert chats[2:] == [[f"secret of {role}", "abc", f"secret of {role}"] for role in "ab"]
    assert {role: of["reward"] for role, of in result["roles"].items()} == {"a": 6, "b": 106}
    assert "against itself" in capsys.readouterr().out


def test_against_an_opponent_the_policy_takes_each_role_in_a_game_of_its_own(served, capsys):
    opponents = {"opponent": {"function": broken}, "eval_opponent": {"function": counting}}
    _, episodes = served(env=opponents, eval={"samples": 2})
    assert [(ep.role, ep.index) for ep in episodes] == list(zip("abab", range(4), strict=True))
    assert list(map(rewards, episodes)) == [[1, 3], [101 + 3, 0]] * 2
    assert {turn.reply for episode in episodes for turn in episode.turns} == {"abc"}
    assert "against itself" not in capsys.readouterr().out


def test_a_simulated_user_has_its_own_prompt_and_sampling(served, endpoint, tmp_path):
    user = {"model": "user", "url": endpoint.url, "api_key": "sk-users", "temperature": 0}
    agent = {"options": {"system_prompt": "Help."}}
    _, (episode,) = served(env={"players": {"b": user}}, agent=agent, rollout={"stop": ["i"]})
    assert (episode.role, rewards(episode)) == ("a", [5, 5])
    _, key, body = endpoint.requests[1]
    assert (key, body["temperature"]) == ("Bearer sk-users", 0)
    assert body["messages"] == [{"role": "user", "content": "secret of b"}]
    assert "sk-users" not in (tmp_path / "evals/1/recipe.yaml").read_text()


CUT_OFF = {"choices": [{"message": {"content": "fi"}, "finish_reason": "length"}]}


@pytest.mark.parametrize(
    ("player", "cause"),
    [
        ((400, "no such model"), "no such model"),
        ((400, "past the context length"), "context length"),
        (CUT_OFF, "cut off"),
        (broken, "raised OSError: no move"),
        (sleepy, "took over env.timeout"),
        (silent, "an action must be text"),
    ],
)
def test_a_fixed_players_failure_fails_the_episode(served, endpoint, player, cause):
    endpoint.answer = lambda body: "abc" if body["model"] == "policy" else player
    fixed = {"function": player} if callable(player) else {"model": "m", "url": endpoint.url}
    with pytest.raises(RunError, match=f"1 player_error: The player of b: .*{cause}"):
        served(env={"players": {"b": fixed}, "timeout": 1 if player is sleepy else 60})


@pytest.mark.parametrize(
    ("refusal", "ending"), [("past the context length", "forfeited"), ("no model", "player_error")]
)
def test_filling_a_fixed_players_context_is_no_way_out(served, endpoint, refusal, ending):
    answers = iter([(400, refusal)] * (1 + (ending == "forfeited")) + ["x"] * 2)  # it asks twice
    endpoint.answer = lambda body: "abc" if body["model"] == "policy" else next(answers)
    env = {"players": {"b": {"model": "m", "url": endpoint.url}}}
    _, (first, second) = served(env=env, eval={"samples": 2}, rollout={"concurrency": 1})
    assert (first.ending, first.reward, second.ending) == (ending, 0, "terminated")


def test_a_judge_ranks_each_roles_episodes_apart(duel, endpoint):
    endpoint.answer = lambda body: "Ranking: 1 > 2"
    judge = {"url": endpoint.url, "model": "m", "scope": "group"}
    with agentrl.Session(duel, judge=judge, rollout={"group_size": 2}) as session:
        group = session.rollout()[0]
    scores = sorted((episode.role, episode.turns[-1].scores["judge"]) for episode in group)
    assert scores == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


def test_saved_episodes_are_ranked_again_by_role(endpoint, tmp_path):
    endpoint.answer, run = lambda body: "Ranking: 1 > 2", start_run(tmp_path / "run")
    roles = enumerate("abab")
    add_step(run, [written_episode([0], reply=str(n), index=n, role=role) for n, role in roles])
    judge = f"judge.url={endpoint.url}", "judge.model=m", "judge.scope=group"
    command("judge", run, *judge, "--to", tmp_path / "again")
    scores = sorted((ep.role, ep.reward) for ep in agentrl.read_episodes(tmp_path / "again"))
    assert scores == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]


@pytest.mark.parametrize(("players", "count"), [([], 30), (["env.players.first.skill=1"], 15)])
def test_a_dry_run_counts_the_episodes_of_each_of_the_policys_roles(players, count):
    sizes = "rollout.tasks_per_step=3", "rollout.group_size=5", "env.eval_opponent=null"
    said = command("train", "nim/tiny", *sizes, *players, "--dry-run")
    assert f" {count} episodes a step" in said


def test_a_role_that_never_has_a_turn_has_no_episode_to_judge(served):
    assert [episode.role for episode in served(env={"options": {"moves": 1}})[1]] == ["a"]
    _, (_, b) = served(env={"options": {"moves": 1}, "opponent": {"function": counting}})
    assert b.ending == "player_error" and "ended before the policy's turn 8 times" in b.error


def test_an_opponent_that_forfeits_at_once_costs_the_policy_nothing(served, endpoint):
    moves = iter(["pass", "pass", "1", "pass"])
    endpoint.answer = lambda body: "1" if body["model"] == "policy" else next(moves)
    first = {"model": "m", "url": endpoint.url}
    result, (episode,) = served(env={"id": "nim", "players": {"first": first}})
    assert (result["failed"], result["success"], rewards(episode)) == (0, 1, [1])
    assert len({body["seed"] for *_, body in endpoint.requests[:3]}) == 3


class Office(agentrl.Env):
    roles = ("clerk", "manager")

    def reset(self, *, seed=None, options=None):
        return "Who signs?", {}

    def step(self, action):
        return "Done.", 1.0, True, False, {}


def test_an_attribute_named_roles_declares_nothing(served):
    _, (episode,) = served(env={"id": f"{HERE}:Office"})
    assert (episode.role, episode.reward) == (None, 1)


def test_a_limit_cuts_every_role_and_the_environment_settles(served):
    _, (a, b) = served(env={"options": {"moves": 9, "settles": True}}, rollout={"max_turns": 2})
    assert (a.ending, b.ending) == ("max_turns", "max_turns")
    assert (rewards(a), rewards(b)) == ([3, 3 - 1000], [106, 0])
    assert (a.final_observation, b.final_observation) == ("secret of a", "")


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"role": "c"}, r"info\['role'\] must be one of a, b"),
        ({"reward": 1.0}, "the reward must be a dict by role"),
        ({"reward": {"c": 1.0}}, "the reward must be a dict by role"),
        ({"reward": {"a": "1"}}, "finite number"),
        ({"success": True}, r"info\['success'\] must be a dict by role"),
    ],
)
def test_what_names_no_role_is_refused(served, fault, problem):
    with pytest.raises(RunError, match=f"2 env_error: .*{problem}"):
        served(env={"options": {"fault": fault}})


class Alone(Duel):
    turn_roles = ("a",)


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        ({"env.players.c.function": counting}, "env.players.c: .* has no such role"),
        ({"env.players": {role: {"function": counting} for role in "ab"}}, "no role for the"),
        ({"env.players.b.model": "m", "env.opponent.model": "m"}, "has no role to play"),
        ({"env.id": "errand", "env.opponent.skill": 1}, "errand has no `turn_roles`"),
        ({"env.id": Alone}, "two or more different names"),
        ({"env.opponent.skill": 1}, "has no `demonstrate`"),
        ({"env.opponent.function": rewards}, r"called as \(messages, info, rng\)"),
        ({"env.opponent": {"skill": 1, "model": "m"}}, "exactly one of"),
        ({"env.opponent": {"skill": 1, "temperature": 0}}, "temperature needs model"),
        ({"env.players.b.modle": "m"}, "Did you mean 'env.players.b.model'"),
        ({"env.opponent.model": "/no/such/model"}, "env.opponent.model: "),
        ({"rollout.branching": {}}, "has several roles, and cannot branch"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(duel, overrides, problem):
    with pytest.raises(InputError, match=problem):
        agentrl.train(duel, **overrides)


def test_a_players_files_are_found_beside_the_recipe(tmp_path):
    for name in ("bot.py", "m"):
        (tmp_path / name).touch()
    players = {"a": {"function": "bot.py:f"}, "b": {"model": "m", "url": "http://127.0.0.1/v1"}}
    env = {"id": "nim", "players": players, "eval_opponent": {"model": "m"}}
    (tmp_path / "r.yaml").write_text(json.dumps({"model": {"path": "p"}, "env": env}))
    env = load_recipe(tmp_path / "r.yaml").env
    assert env.players["a"].function == f"{tmp_path}/bot.py:f"
    assert (env.eval_opponent.model, env.players["b"].model) == (f"{tmp_path}/m", "m")


def episode_earning(role, earned):
    episode = Episode(env_id="duel", seed=0, split="train", step=1, group=0, role=role)
    ids = {"kept": 0, "added_ids": [1], "sampled_ids": [2], "logprobs": [0.0], "versions": []}
    said = {"observation": "", "reply": "", "action": Action(""), "finish_reason": "stop"}
    episode.turns = [Turn(**ids, **said, reward=each, value=0.5, state="s") for each in earned]
    return episode


def less_the_steps_mean(groups):
    mean = np.mean([episode.rewards.sum() for group in groups for episode in group])
    return [[episode.rewards - mean for episode in group] for group in groups]


@pytest.mark.parametrize(
    "name", [*sorted(ESTIMATORS.keys() - {"igpo"}), f"{HERE}:less_the_steps_mean"]
)
def test_every_estimator_credits_a_role_as_if_the_others_were_not_there(name):
    def step(roles):
        earned = np.random.default_rng(0).normal(size=(2, 6, 2)) + np.tile([[0], [50]], (3, 1))
        groups = [list(map(episode_earning, "ababab", group)) for group in earned]
        groups = [[episode for episode in group if episode.role in roles] for group in groups]
        assign_advantages(groups, load_estimator(name, {}))
        return [(ep.role, [t.advantage for t in ep.turns]) for group in groups for ep in group]

    for role in "ab":
        assert [each for each in step("ab") if each[0] == role] == step(role)


def test_a_group_is_flat_if_each_role_earned_alike():
    def is_flat(*earned):
        group = [episode_earning(role, [each]) for role, each in zip("abab", earned, strict=True)]
        return load_estimator("grpo", {}).finds_flat(group)

    assert is_flat(1, -1, 1, -1) and not is_flat(1, -1, 1, 0)


def test_self_play_trains_by_role_and_resumes_exactly(duel, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": str(n)} for n in range(4)])
    duel["tasks"] = {"train": rows, "curriculum": {}}
    agentrl.train(duel, run={"steps": 1})
    agentrl.train(duel)
    assert_same_as_unbroken(duel, tmp_path)
    episodes, line = agentrl.read_episodes(run := tmp_path / "run"), read_metrics(run)[0]
    assert (line["episodes"], line["groups_played"], line["roles/b/episodes"]) == (16, 2, 8)
    for role in "ab":
        own = [ep for ep in episodes if (ep.step, ep.role) == (1, role)]
        assert line[f"roles/{role}/reward"] == pytest.approx(np.mean([ep.reward for ep in own]))
        totals = np.array([ep.reward for ep in own[:4]])
        expected = (totals - totals.mean()) / (totals.std(ddof=1) + 1e-6)
        assert [ep.turns[0].advantage for ep in own[:4]] == pytest.approx(expected)
    # a always succeeds and b never does, so every row that was played is flat.
    state = json.loads(next(run.glob("checkpoints/*2/checkpoint.json")).read_text())["progress"]
    assert max(state["tasks"]["curriculum"]["chances"].values()) == 0.25


def test_a_fixed_players_own_mistake_is_not_the_policys(served):
    errors = [agentrl.ActionError("no move")]

    def errs_once(messages, info, rng):
        if errors:
            raise errors.pop()
        return "x"

    env = {"players": {"b": {"function": errs_once}}}
    _, episodes = served(env=env, eval={"samples": 2}, rollout={"concurrency": 1})
    assert [episode.ending for episode in episodes] == ["player_error", "terminated"]


def test_only_the_role_that_overflows_the_judge_forfeits(served, endpoint):
    verdicts = iter(["Score: 1", (400, "past the context length")])
    endpoint.answer = lambda body: (
        "abc" if body["model"] == "policy" else next(verdicts, "Score: 1")
    )
    judge = {"url": endpoint.url, "model": "j"}
    _, episodes = served(judge=judge, eval={"samples": 2}, rollout={"concurrency": 1})
    assert [episode.ending for episode in episodes[:2]] == ["judge_error", "forfeited"]
