import json

import pytest
from support import write_model

import agentrl

WORDLE = {"words": 12, "guesses": 3, "format": "bare", "prompt": "Wordle", "penalty": 0.3}


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(scope="session")
def player(tiny_model, tmp_path_factory):
    """A model that can just play Wordle, with heads of a size that the CPU vLLM is built for.

    Its output layer is wider than its tokenizer, and its own sampling settings are traps.
    """
    folder = tmp_path_factory.mktemp("player")
    sizes = {"hidden_size": 64, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    write_model(folder / "random", tiny_model, tie_word_embeddings=True, **sizes)
    recipe = {"model": {"path": folder / "random"}, "env": {"id": "wordle", "options": WORDLE}}
    run = {"dir": folder / "sft", "steps": 80, "save_every": 80}
    agentrl.sft(recipe, sft={"skill": 0.4}, trainer={"lr": 5e-3}, eval={"tasks": 0}, run=run)
    traps = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": 0}
    (folder / "sft/model/generation_config.json").write_text(json.dumps(traps))
    return folder / "sft/model"


@pytest.fixture
def wordle(player, tmp_path):
    return {
        "model": {"path": str(player)},
        "env": {"id": "wordle", "options": WORDLE},
        "rollout": {"tasks_per_step": 2, "group_size": 8, "max_turn_tokens": 6, "max_context": 128},
        "trainer": {"lr": 1e-3},
        "eval": {"tasks": 0},
        "run": {"dir": str(tmp_path / "run"), "steps": 3},
    }
