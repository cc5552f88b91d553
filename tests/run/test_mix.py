import json
from collections import Counter
from fractions import Fraction
from statistics import fmean

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from saved_runs import written_group
from support import PLUGINS, command, read_metrics, same_weights, write_lines, write_model
from transformers import AutoTokenizer

import agentrl
from agentrl.advantages import estimate
from agentrl.config.loading import load_recipe
from agentrl.env.tasks.source import MixedStream, TaskStream
from agentrl.metrics.statistics import step_metrics

VOWELS = f"{PLUGINS}:Vowels"


@pytest.fixture
def mix(recipe, tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"n": n} for n in range(3)])
    recipe["env"] = None
    recipe["rollout"] |= {"tasks_per_step": 3, "max_context": 200}
    recipe["mix"] = {
        "plain": {"weight": 3, "env": {"id": VOWELS}, "tasks": {"train": rows}},
        "own": {
            "weight": 2,
            "env": {"id": VOWELS, "options": {"scale": 10}},
            "agent": {"options": {"system_prompt": "Own."}},
            "rollout": {"max_turns": 2, "max_turn_tokens": 8},
            "advantage": {"estimator": "per_step", "normalize": False},
        },
    }
    return recipe


@settings(max_examples=40)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 150))
def test_the_stream_is_a_merge_by_due_time_from_any_point(tenths, start):
    weights = {f"m{i}": tenth / 10 for i, tenth in enumerate(tenths)}
    due = [(Fraction(2 * k + 1, w), f"m{i}", k) for i, w in enumerate(tenths) for k in range(200)]
    alone = TaskStream(None, 5, None).take(200)
    stream = MixedStream({name: TaskStream(None, 5, None) for name in weights}, weights)
    stream.taken = start
    assert [(task.number, task.member, task.seed) for task in stream.take(30)] == [
        (number, name, alone[k].seed) for number, (_, name, k) in enumerate(sorted(due))
    ][start : start + 30]


def test_each_member_has_its_own_share_tasks_agent_limits_and_estimator(mix, tiny_model):
    agentrl.train(mix, run={"steps": 5})
    groups = {}
    for episode in agentrl.read_episodes(mix["run"]["dir"]):
        if episode.split == "train":
            groups.setdefault(episode.group, []).append(episode)
    assert Counter(group[0].member for group in groups.values()) == {"plain": 9, "own": 6}
    rows = [group[0].task["n"] for group in groups.values() if group[0].member == "plain"]
    assert [sorted(rows[start : start + 3]) for start in (0, 3, 6)] == [[0, 1, 2]] * 3

    tokenizer, longest = AutoTokenizer.from_pretrained(tiny_model), {"plain": (0, 0), "own": (0, 0)}
    for group in groups.values():
        member, rewards = group[0].member, [[t.reward for t in ep.turns] for ep in group]
        own = member == "own"
        expected = (
            estimate("per_step", rewards, normalize=False) if own else estimate("grpo", rewards)
        )
        for episode, advantages in zip(group, expected, strict=True):
            assert [turn.advantage for turn in episode.turns] == pytest.approx(advantages)
            assert ("Own." in tokenizer.decode(episode.turns[0].context_ids)) == own
            size = len(episode.turns), max(len(turn.sampled_ids) for turn in episode.turns)
            longest[member] = max(longest[member], size)
    assert longest == {"plain": (3, 5), "own": (2, 8)}


def test_a_mix_resumes_exactly_whatever_the_order_of_its_lines(mix, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    agentrl.train(mix, run={"dir": whole, "steps": 3})
    for steps in (1, 2, 3):
        agentrl.train(mix, run={"dir": broken, "steps": steps})
        mix["mix"] = dict(reversed(mix["mix"].items()))
        mix["mix"]["own"]["env"]["timeout"] = 60 + steps
    trained = [
        [episode for episode in agentrl.read_episodes(run) if episode.split == "train"]
        for run in (whole, broken)
    ]
    assert trained[0] == trained[1] and same_weights(whole, broken)
    with pytest.raises(agentrl.InputError, match=r"mix.own.weight: 2.0 there, 1.0 here"):
        agentrl.train(mix, run={"dir": broken, "steps": 4}, **{"mix.own.weight": 1})


def test_wordle_search_and_math_are_each_reported(tiny_model, tmp_path):
    model = write_model(tmp_path / "model", tiny_model, max_position_embeddings=2048)
    run = tmp_path / "run"
    small = ["rollout.group_size=2", "eval.tasks=2", "run.steps=1", f"run.dir={run}"]
    shown = command("train", "mix/quickstart", f"model.path={model}", *small)
    (metrics,), episodes = read_metrics(run), agentrl.read_episodes(run)
    summary = json.loads((run / "summary.json").read_text())["after"]
    for name, count in {"wordle": 4, "search": 2, "math": 2}.items():
        own = [episode for episode in episodes if episode.env_id == name and episode.step == 1]
        trained, evaluated = ([ep.reward for ep in own if ep.split == s] for s in ("train", "eval"))
        assert metrics[f"mix/{name}/episodes"] == count
        assert metrics[f"mix/{name}/reward"] == pytest.approx(fmean(trained))
        assert summary["mix"][name]["reward"] == pytest.approx(fmean(evaluated))
        assert summary["mix"][name]["tasks"] == 2 and f"\n  {name}: success " in shown
    assert summary["tasks"] == 6 and summary["failed"] == 0
    assert "mix/wordle/env/fouls" in metrics and "env/fouls" not in metrics


def test_a_members_own_context_stop_strings_and_filter(mix):
    mix["mix"]["plain"] |= {"rollout": {"max_context": 40}}
    mix["mix"]["own"] |= {"rollout": {"stop": list("abcdefghijklmnopqrstuvwxyz")}}
    flat = {"env": {"id": VOWELS, "options": {"scale": 0}}, "weight": 5}
    mix["mix"]["flat"] = flat | {"advantage": {"drop_flat_groups": True}}
    agentrl.train(mix, run={"steps": 1}, eval={"tasks": 8})
    (metrics,) = read_metrics(mix["run"]["dir"])
    assert metrics["groups"] == 3 == (metrics["episodes"] - metrics["mix/flat/episodes"]) / 4
    full = {
        ep.member for ep in agentrl.read_episodes(mix["run"]["dir"]) if ep.ending == "context_full"
    }
    assert full == {"plain"}
    for episode in agentrl.read_episodes(mix["run"]["dir"]):
        if episode.member == "own":
            assert not any(c.isascii() and c.islower() for t in episode.turns for c in t.reply[:-1])


def test_teachers_and_a_gateway_function_mix_too(mix):
    agentrl.sft(mix, run={"dir": mix["run"]["dir"] + "-sft"}, sft={"batch_size": 5})
    assert read_metrics(mix["run"]["dir"] + "-sft")[0]["mix/own/episodes"] == 2
    del mix["mix"]["plain"]  # its file is too small to spare a task
    mix["mix"]["client"] = {"env": {"id": "test_gateway:chatter"}}
    assert agentrl.evaluate(mix)["mix"]["client"]["endings"] == {"terminated": 4}


def test_a_mixed_run_can_be_compared_and_replayed(mix):
    agentrl.train(mix, run={"steps": 1}, eval={"tasks": 0})
    command("ground-truth", mix["run"]["dir"], "--turns", 30, "--samples", 2)
    compared = json.loads(command("advantages", mix["run"]["dir"], "--json"))
    assert compared["ground_truth"]["groups"] == 3


def test_one_member_can_use_a_critic(mix):
    mix["mix"]["own"]["advantage"] = {"estimator": "turn_gae"}
    agentrl.train(mix, eval={"tasks": 0})
    groups = {}
    for episode in agentrl.read_episodes(mix["run"]["dir"]):
        groups.setdefault((episode.member, episode.step), []).append(episode)
    own = groups["own", 2]
    values = [[turn.value for turn in episode.turns] for episode in own]
    ends = [episode.final_value * (episode.ending == "truncated") for episode in own]
    rewards = [[turn.reward for turn in episode.turns] for episode in own]
    tokens = [[len(turn.sampled_ids) for turn in episode.turns] for episode in own]
    expected = estimate("turn_gae", rewards, values=values, final_values=ends, tokens=tokens)
    assert [[t.advantage for t in ep.turns] for ep in own] == [pytest.approx(e) for e in expected]
    assert all(len({turn.advantage for turn in ep.turns}) == 1 for ep in groups["plain", 2])


def test_a_member_that_always_fails_stops_the_run(mix):
    mix["mix"]["down"] = {"env": {"id": f"{PLUGINS}:Broken"}}
    with pytest.raises(agentrl.RunError, match=r"episode of mix.down failed:\n  4 env_error"):
        agentrl.train(mix)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"env": {"id": "wordle"}}, "^mix: set env or mix, not both"),
        ({"run.steps": None, "run.epochs": 1}, "a mix has no epochs"),
        ({"mix.own.weight": 0}, "mix.own.weight: Input should be greater than 0"),
        ({"mix.own.wieght": 1}, "Did you mean 'mix.own.weight'"),
        ({"mix.own.max_turns": 1}, "Did you mean 'mix.own.rollout.max_turns'"),
        ({"mix.own.rollout.temperature": 1}, "Choose from: mix.own.rollout.max_turns"),
        ({"mix.new": "wordle"}, "mix.new: a section, not a value.* mix.new.env"),
        ({"mix.new.weight": 1}, "mix.new.env: required"),
        ({"mix.own.rollout.max_context": 201}, "set rollout.max_context to 201 or more"),
        ({"mix.own.env.options.scael": 1}, "In mix.own, env.options.scael: .* 'scale'"),
        ({"mix.plain.tasks.train": "absent.jsonl"}, "In mix.plain, .*absent.jsonl"),
    ],
)
def test_a_mistake_is_named_with_its_member(mix, overrides, message):
    with pytest.raises(agentrl.InputError, match=message):
        agentrl.train(mix, **overrides)


def test_files_are_found_beside_the_recipe_and_null_drops_a_member(tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "1 + 1", "answer": "2"}])
    members = {"search": None, "math": {"tasks": {"train": "rows.jsonl"}}}
    (tmp_path / "mine.yaml").write_text(yaml.dump({"extends": "mix/quickstart", "mix": members}))
    mix = load_recipe(tmp_path / "mine.yaml").mix
    assert list(mix) == ["math", "wordle"] and mix["math"].tasks.train == f"{tmp_path}/rows.jsonl"


def test_check_env_checks_every_member(mix, tmp_path):
    mix["mix"]["own"]["env"] = {"id": f"{PLUGINS}:Broken"}
    (tmp_path / "mix.yaml").write_text(yaml.dump(mix))
    with pytest.raises(AssertionError, match=r"mix.own fails") as raised:
        agentrl.check_env(tmp_path / "mix.yaml", skip=["exploits"])  # Vowels pays for length
    assert "mix.plain" not in str(raised.value)


def test_a_member_that_reports_no_success_has_not_lost():
    won = written_group([[1], [1]], member="a", success=True)
    assert step_metrics([*won, *written_group([[1], [1]], group=1, member="b")])["success"] == 1


def test_a_section_that_every_member_replaces_is_refused(mix):
    mix["mix"]["plain"]["advantage"] = {"estimator": "grpo"}
    with pytest.raises(agentrl.InputError, match="advantage: every member has its own"):
        load_recipe(mix, {"advantage.estimator": "gigpo"})
