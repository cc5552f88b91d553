"""Run folders that releases wrote. Never write these again: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import command, exported_weights, load_oracle, oracle_logprobs, read_metrics
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import agentrl
from agentrl.store.episode_files import read_table


@pytest.fixture(
    params=sorted((Path(__file__).parents[1] / "stored").iterdir()), ids=lambda p: p.name
)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return Path("run")


def test_its_episodes_read_whole(run):
    episodes = agentrl.read_episodes(run)
    steps = [(0, "eval")] * 2 + [(1, "train")] * 4 + [(2, "train")] * 4 + [(2, "eval")] * 2
    assert [(episode.step, episode.split) for episode in episodes] == steps
    start = load_oracle(Path("start"))
    for turn in (turn for episode in episodes[:6] for turn in episode.turns):
        expected = oracle_logprobs(start, turn.context_ids, turn.sampled_ids).tolist()
        assert turn.logprobs == pytest.approx(expected, abs=1e-4)
        assert turn.reward == pytest.approx(turn.rewards["vowels"] + len(turn.action) / 100)
    assert json.loads(command("advantages", run, "--json"))["turns"] == 16


def test_a_column_that_its_format_lacks_is_null(run):
    file = run / "episodes/000001-train.parquet"
    rows = [{"role": None, "reward": episode.reward} for episode in agentrl.read_episodes(file)]
    assert read_table(file, ["role", "reward"]).to_pylist() == rows


def test_its_checkpoint_holds_its_model(run):
    command("export", run, "--to", "exported")
    stored, again = exported_weights(run), load_file("exported/model.safetensors")
    assert stored.keys() == again.keys() and all(stored[name].equal(again[name]) for name in stored)


def test_it_resumes(run):
    before, trained = read_metrics(run), load_oracle(run / "model")
    summary = json.loads((run / "summary.json").read_text())
    assert agentrl.train(run / "recipe.yaml") == summary
    assert agentrl.train(run / "recipe.yaml", run={"steps": 3})["before"] == summary["before"]
    assert read_metrics(run)[:-1] == before
    new = [ep for ep in agentrl.read_episodes(run) if (ep.step, ep.split) == (3, "train")]
    assert {episode.group for episode in new} == {4, 5}
    for turn in new[0].turns:
        expected = oracle_logprobs(trained, turn.context_ids, turn.sampled_ids).tolist()
        assert turn.logprobs == pytest.approx(expected, abs=1e-4)
    dcp_to_torch_save(run / "checkpoints/000003", "state.pt")
    assert torch.load("state.pt")["steps"] == 3  # AdamW went on from its stored state


def test_its_earlier_steps_count_against_a_budget_of_tokens(run):
    spent = sum(line["engine/sampled_tokens"] for line in read_metrics(run))
    longer = {"steps": 9, "sampled_tokens": spent + 1}
    assert agentrl.train(run / "recipe.yaml", run=longer)["steps"] == 3


@pytest.mark.parametrize("run", [Path(__file__).parents[1] / "stored/format2"], indirect=True)
def test_what_a_users_loop_added_is_still_there(run):
    turn = agentrl.read_episodes(run / "episodes/000001-train.parquet")[0].turns[0]
    assert turn.scores == {"mine": 0.5} and turn.columns == {"weight": [2] * len(turn.sampled_ids)}
    with agentrl.Session(run / "recipe.yaml") as session:
        assert session.state == {"steps": [1, 2]}


def test_it_gains_its_hashes(run):
    agentrl.train(run / "recipe.yaml")
    (plugin,) = Path().glob("*.py")
    plugin.write_text(plugin.read_text() + "\nEDITED = True\n")
    with pytest.raises(agentrl.InputError, match=r"env\.id: .* changed"):
        agentrl.train(run / "recipe.yaml", run={"steps": 3})
