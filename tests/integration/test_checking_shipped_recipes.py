"""`check-env` with real tokenizers, real tasks and worker processes."""

import pytest
from support import PLUGINS, SMOLLM, real_template

import agentrl
from agentrl.config.loading import shipped_recipes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("task", ["wordle", "math", "search", "mix"])
def test_the_quickstarts_pass_with_their_own_tokenizer(task):
    agentrl.check_env(f"{task}/quickstart", tokenizer=SMOLLM)


def test_a_limit_that_would_cut_the_teachers_search_is_found():
    with pytest.raises(AssertionError, match="budget: A reply of the teacher has 24 tokens"):
        agentrl.check_env("search/quickstart", tokenizer=SMOLLM, rollout={"max_turn_tokens": 20})


def test_shipped_environments_pass_with_real_tasks_and_a_real_tokenizer(real_data):
    qwen3 = {
        "tokenizer": real_data / "qwen3_tokenizer",
        "model": {"chat_template": real_template("qwen3")},
    }
    agentrl.check_env("wordle", **qwen3)
    agentrl.check_env(
        "search/tiny", agent={"id": "tool_calling"}, rollout={"max_turn_tokens": 64}, **qwen3
    )
    agentrl.check_env("math", tasks={"train": real_data / "math/gsm8k_test.jsonl"}, **qwen3)


def test_an_environment_in_a_process_is_checked_there():
    with pytest.raises(AssertionError, match="Padding the winning reply") as found:
        agentrl.check_env(f"{PLUGINS}:Vowels", env={"runs_in": "process"})  # it pays for length
    assert str(found.value).count("FAILED") == 1
    with pytest.raises(AssertionError, match="the simulator is down"):
        agentrl.check_env(f"{PLUGINS}:Broken", env={"runs_in": "process"})


def test_verifiers_passes_though_its_right_answers_are_hidden():
    with pytest.warns(UserWarning, match="no action changed a task's total reward") as warned:
        agentrl.check_env("verifiers/quickstart")
    assert [each.category for each in warned].count(UserWarning) == 1


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in shipped_recipes()
        if not n.startswith(("command", "gaia2", "openenv", "verifiers"))
    ],
)
def test_no_shipped_recipe_pays_for_misbehaviour(name):
    agentrl.check_env(name, tasks=None)


@pytest.mark.parametrize("game", ["FrozenLake-v1", "CliffWalking-v1"])
def test_nor_does_a_gymnasium_game(game):
    agentrl.check_env("gym", env={"options": {"id": game}}, skip=["endings"])
