import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from pathlib import Path

import pytest
from agentrl_recipes.tiny_model import write_tiny_model
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Qwen3 with a byte-level tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("tiny") / "model"
    write_tiny_model("wordle", folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("AGENTRL_TEST_DATA"):
        pytest.skip("AGENTRL_TEST_DATA does not name a folder of real templates and tokenizers")
    return Path(os.environ["AGENTRL_TEST_DATA"])


@pytest.fixture
def recipe(tiny_model, tmp_path):
    """A run of a second or two, in which even a random model's episodes differ in reward."""
    return {
        "model": {"path": str(tiny_model)},
        "env": {"id": f"{Path(__file__).with_name('plugins.py')}:Vowels"},
        "rollout": {"tasks_per_step": 2, "group_size": 4, "max_turns": 3, "max_turn_tokens": 5},
        "trainer": {"lr": 1e-3},
        "eval": {"tasks": 4},
        "run": {"dir": str(tmp_path / "run"), "steps": 2},
    }
