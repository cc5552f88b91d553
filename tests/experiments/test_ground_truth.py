"""Monte Carlo advantages, against exact ones from transformers' probabilities."""

import json
import math
from pathlib import Path

import pytest
import torch
from support import command, load_oracle
from transformers import AutoTokenizer

import agentrl
from agentrl import InputError

ENVS = Path(__file__).with_name("ground_truth_envs.py")
FEW = ["--turns", 4, "--samples", 4]


@pytest.fixture
def train(recipe, tmp_path):
    def train(**overrides):
        recipe["env"] = {"id": f"{ENVS}:Stakes"}
        recipe["rollout"] |= {"max_turn_tokens": 1, "tasks_per_step": 3}
        agentrl.train(recipe, **{"run.steps": 1, "eval.tasks": 0} | overrides)
        return tmp_path / "run"

    return train


def measured(run):
    return json.loads((run / "ground_truth.json").read_text())


@torch.no_grad()
def exact_values(model, episode):
    """At the start, after the first turn and after the second: by summing over every token."""
    oracle, tokenizer = load_oracle(model), AutoTokenizer.from_pretrained(model)
    tokens = range(len(tokenizer))
    is_ascii = torch.tensor([float(tokenizer.decode([token]).isascii()) for token in tokens])
    first, second = episode.turns
    assert first.finish_reason == "length"  # so that any other token would be followed alike
    contexts = torch.tensor([[*first.context_ids, token, *second.added_ids] for token in tokens])
    probabilities = oracle(contexts).logits.softmax(-1)
    after_each = (1 + 2 * is_ascii) * (probabilities[:, -1] @ is_ascii)
    start = probabilities[0, first.context_length - 1] @ after_each
    return [float(start), float(after_each[first.sampled_ids[0]]), episode.reward]


def test_measured_advantages_are_the_exact_ones_within_their_errors(train, tiny_model):
    run = train()
    said = command("ground-truth", run, "--turns", 8, "--samples", 150)
    episodes = {(ep.group, ep.index): ep for ep in agentrl.read_episodes(run)}
    turns, misses = measured(run)["turns"], []
    for turn in turns:
        values = exact_values(tiny_model, episodes[turn["group"], turn["index"]])
        exact = values[turn["turn"] + 1] - values[turn["turn"]]
        assert 0 < turn["error"] < 0.2 < abs(exact)
        misses.append((turn["after"] - turn["before"] - exact) / turn["error"])
    assert len(turns) == 8 and max(map(abs, misses)) < 3.5
    assert math.hypot(*misses) / 8**0.5 > 0.2  # nor are the errors overstated

    # What was measured stays with the run, to score a new estimator without a model.
    ranking = said[said.index("Against the ground truth of 8 turns") :]
    assert command("advantages", run).endswith(ranking)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"env.options.drifts": "observation"}, "the observation before turn 1 was 'Go "),
        ({"env.options.drifts": "reward"}, "the reward after turn 2 was"),
        ({"agent.id": f"{ENVS}:Restless"}, "turn 1 does not replay with the context"),
    ],
)
def test_what_does_not_replay_is_refused_with_the_reason(change, reason, train):
    run = train(**change)
    with pytest.raises(InputError, match=reason):
        command("ground-truth", run, *FEW)
    assert not (run / "ground_truth.json").exists()


def test_the_checkpoint_that_played_goes_on_and_measurements_add_up(train, tiny_model):
    run = train(**{"run.steps": 4, "run.save_every": 1, "advantage.overlong_buffer": 1})
    command("ground-truth", run, *FEW)
    first = measured(run)
    assert first["model"] == str(tiny_model)
    with pytest.raises(InputError, match=r"step 1 played .* among steps 1, 4, 5"):
        command("ground-truth", run, "--steps", 2, *FEW)
    command("ground-truth", run, "--steps", 4, *FEW)
    assert measured(run)["model"] == str(run / "checkpoints/000003")
    assert measured(run)["turns"][:4] == first["turns"] and len(measured(run)["turns"]) == 8
    # Each of the two replies is charged 1, in the continuations too.
    assert all(-2 <= turn["before"] <= 1 for turn in measured(run)["turns"])
    assert {turn["after"] for turn in measured(run)["turns"] if turn["turn"]} <= {-2, -1, 1}
    assert "ground truth" not in command("advantages", run, "--steps", 2)


def test_a_secret_that_the_run_did_not_store_is_asked_for(train):
    run = train(**{"env.options.api_key": "right"})
    with pytest.raises(InputError, match=r"env\.options\.api_key=\.\.\."):
        command("ground-truth", run, *FEW)
    assert "of 4 turns" in command("ground-truth", run, "env.options.api_key=right", *FEW)


def test_a_teachers_turns_and_a_damaged_file_are_refused(recipe, tmp_path):
    agentrl.sft(recipe, run={"steps": 1}, eval={"tasks": 0}, rollout={"max_turn_tokens": 8})
    with pytest.raises(InputError, match="no turns that a model sampled"):
        command("ground-truth", tmp_path / "run")
    (tmp_path / "run/ground_truth.json").write_text('{"format": 1}')
    with pytest.raises(InputError, match="is damaged"):
        command("advantages", tmp_path / "run")


def test_a_greedy_evaluation_is_continued_greedily(recipe, tmp_path):
    recipe["env"] = {"id": f"{ENVS}:Stakes"}
    agentrl.evaluate(recipe, eval={"temperature": 0, "samples": 2}, rollout={"max_turn_tokens": 1})
    command("ground-truth", tmp_path / "run/evals/1", *FEW)
    turns = measured(tmp_path / "run/evals/1")["turns"]
    assert {(turn["after"] - turn["before"], turn["error"]) for turn in turns} == {(0, 0)}


CUT = """
class Game:
    def reset(self, seed, options):
        return "Go.", {}
    def step(self, action):
        return "On.", -action.isascii(), action.isascii(), False, {}
"""


def test_a_cut_costs_in_the_continuations_what_it_costs_in_training(recipe, tmp_path):
    (tmp_path / "game.py").write_text(CUT)
    recipe["env"] = {"id": f"{tmp_path}/game.py:Game"}
    recipe["rollout"] |= {"max_turn_tokens": 1, "max_turns": 2, "group_size": 16}
    agentrl.train(recipe, run={"steps": 1}, eval={"tasks": 0})
    assert "max_turns" in {episode.ending for episode in agentrl.read_episodes(tmp_path / "run")}
    command("ground-truth", tmp_path / "run", "--samples", 16)
    turns = measured(tmp_path / "run")["turns"]
    assert {(turn["before"], turn["after"]) for turn in turns} == {(-1, -1)}


def test_forfeited_episodes_have_a_ground_truth(train):
    run = train(**{"env.id": f"{ENVS}:Picky", "rollout.tasks_per_step": 1, "eval.tasks": 8})
    endings = [(ep.split, ep.ending) for ep in agentrl.read_episodes(run)]
    assert {("train", "forfeited"), ("eval", "forfeited")} <= set(endings)
    command("ground-truth", run, "--turns", 8, "--samples", 12)
    assert len(measured(run)["turns"]) == 8
