import json

import pytest
from agentrl_recipes.tiny_model import write_tiny_model
from support import PLUGINS, command
from tokenizers import Tokenizer

import agentrl
from agentrl.authoring import sample_chats

GAME = """
import agentrl

class Game(agentrl.Env):
    def __init__(self, word="quokka"):
        self.word = word

    def reset(self, *, seed=None, options=None):
        return self.word, {}

    def step(self, action):
        return "marmalade", 0.0, True, False, {}
"""


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sample_chats, "_TASKS", 4)
    (tmp_path / "game.py").write_text(GAME)


def lengths(folder, *texts):
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    return [len(tokenizer.encode(text)) for text in texts]


def test_a_users_words_become_tokens_and_the_seed_changes_only_the_weights(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        command("tiny-model", "game.py:Game", name, "env.options.word=wombat", "--seed", seed)
    assert lengths("a", "wombat", "marmalade", "\N{GAME DIE}") == [1, 1, 4]
    a, b, c = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in "abc")
    assert a == b and [name for name in a if a[name] != c[name]] == ["model.safetensors"]


def test_a_mix_without_a_model_gives_every_members_words_and_its_context(tmp_path):
    mix = {"game": {"env": {"id": "game.py:Game"}}, "errand": {"env": {"id": "errand"}}}
    (tmp_path / "mix.yaml").write_text(json.dumps({"mix": mix, "rollout": {"max_context": 6000}}))
    assert "a window of 6,000" in command("tiny-model", "mix.yaml", "model")
    assert lengths("model", "quokka", "north") == [1, 1]


def test_a_model_for_an_agent_that_calls_tools_trains():
    command("tiny-model", "search/tiny", "model", "agent.id=tool_calling")
    brief = {"eval.tasks": 0, "sft.batch_size": 2, "run": {"dir": "run", "steps": 1}}
    agentrl.sft("search/tiny-sft", model={"path": "model"}, agent={"id": "tool_calling"}, **brief)
    (episode, _) = agentrl.read_episodes("run")
    assert episode.error is None


def test_a_folder_in_use_is_left_alone(tmp_path):
    with pytest.raises(agentrl.InputError, match="new or an empty folder"):
        command("tiny-model", "game.py:Game", tmp_path)


def test_a_broken_environment_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(agentrl.InputError, match=r"(?s)the simulator is down.*check-env"):
        command("tiny-model", f"{PLUGINS}:Broken", "model")
    assert not (tmp_path / "model").exists()


def test_the_recipes_script_refuses_a_task_that_it_does_not_know(tmp_path):
    with pytest.raises(agentrl.InputError, match="agentrl tiny-model"):
        write_tiny_model("chess", tmp_path / "model")
