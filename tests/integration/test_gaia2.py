"""The real ARE library, on made-up scenarios in GAIA2's format, with a scripted judge model."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_metrics, write_lines, write_model
from test_shipped_recipes import run_one_step
from transformers import AutoTokenizer

import agentrl

ARE_PYTHON = Path(__file__).parents[2] / ".venv-are/bin/python"
APPS = ["EmailClientV2", "MessagingAppV2", "CalendarApp", "ShoppingApp", "CabApp", "CityApp"]
ADA = {
    "first_name": "Ada",
    "last_name": "Berg",
    "contact_id": "c1",
    "age": 41,
    "city_living": "Oslo",
}
ME = {"first_name": "Milo", "last_name": "Lund", "contact_id": "me", "age": 30, "is_user": True}
PARAPHRASE = "She has her home in Oslo."


def scenario(gold, question="Where does Ada Berg live?", more_apps=()):
    def event(name, class_name, event_type, function, content, after):
        argument = {"name": "content", "value": content, "value_type": "str"}
        action = {"action_id": name, "app": "AgentUserInterface", "function": function}
        return {
            "class_name": class_name,
            "event_type": event_type,
            "event_id": name,
            "event_time": None,
            "event_relative_time": 0.0 if after else 5.0,
            "dependencies": after,
            "action": action | {"args": [argument]},
        }

    contacts = {"contacts": {"c1": ADA, "me": ME}, "view_limit": 10}
    return json.dumps(
        {
            "version": "are_simulation_v1",
            "metadata": {"definition": {"scenario_id": "made-up", "start_time": 1728982800.0}},
            "apps": [
                {"name": "AgentUserInterface", "app_state": {"messages": []}},
                {"name": "Contacts", "class_name": "Contacts", "app_state": contacts},
                *({"name": app, "app_state": state} for app, state in more_apps),
            ],
            "events": [
                event("ask", "Event", "USER", "send_message_to_agent", question, []),
                event("tell", "OracleEvent", "AGENT", "send_message_to_user", gold, ["ask"]),
            ],
        }
    )


def empty_apps():
    """Each app's name, and the state that ARE itself saves for it when new."""
    code = f"""
import json
from are.simulation.apps import ALL_APPS
print(json.dumps([(app.__name__, app().get_state()) for app in ALL_APPS if app.__name__ in {APPS}]))
"""
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DEMO_FS_PATH": os.devnull}
    return json.loads(subprocess.check_output([ARE_PYTHON, "-c", code], env=offline))


def judge_model(body):
    """Finds every answer sane, and only the paraphrase right."""
    rules, case = body["messages"][0]["content"], body["messages"][-1]["content"]
    if "[[True]]" in rules:
        return "It is sane. [[True]]"
    if "[[Success]]" in rules:
        return "[[Success]]" if PARAPHRASE in case else "No [[Success]] here. [[Failure]]"
    return "<subtask>Say where Ada lives.</subtask>"


@pytest.fixture(autouse=True)
def temporary_folders_stay_here(tmp_path, monkeypatch):
    """ARE makes one in each process that imports it, and never removes it."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def gaia2(endpoint):
    options = {"judge_url": endpoint.url, "judge_model": "judge"}
    return {
        "id": "gaia2",
        "runs_in": "process",
        "python": ARE_PYTHON,
        "workers": 1,
        "options": options,
    }


def evaluate(gaia2, endpoint, tasks, replies, judge=judge_model):
    """The stand-in plays the policy too, from a list of replies."""
    replies = iter(replies)
    endpoint.answer = lambda body: judge(body) if body["model"] == "judge" else next(replies)
    run = Path(tasks).with_name("run")
    recipe = {"model": {"path": "policy"}, "env": gaia2, "agent": {"id": "tool_calling"}}
    agentrl.evaluate(recipe, tasks={"eval": tasks}, eval={"url": endpoint.url}, run={"dir": run})
    return agentrl.read_episodes(run / "evals/1")


def test_right_paraphrased_and_wrong_answers(gaia2, endpoint, tmp_path):
    cases = [
        ("Oslo", "oslo.", True),
        ("Oslo", PARAPHRASE, True),
        ("Oslo", "Bergen", False),
        ("Oslo", "Oslo or Bergen", False),
        ("3.5", "3.5", True),
        ("3.5", "35", False),
        ("-5", "5", False),
    ]
    tasks = write_lines(
        tmp_path / "search.jsonl", [{"data": scenario(gold)} for gold, _, _ in cases]
    )
    episodes = evaluate(gaia2, endpoint, tasks, [answer for _, answer, _ in cases])
    assert [(ep.error, ep.success) for ep in episodes] == [(None, right) for _, _, right in cases]
    assert [episode.reward for episode in episodes[1:3]] == [4 - 1, -2 - 1]
    assert episodes[0].turns[0].observation == "Where does Ada Berg live?"


def test_tools_have_valid_schemas_and_mistakes_are_observations(gaia2, endpoint, tmp_path):
    calls = [
        ("Contacts__search_contacts", {"query": "Ada"}),
        ("Contacts__search_contacts", {"query": 7}),
        ("Contacts__get_contact", {"contact_id": "nobody"}),
        ("AgentUserInterface__send_message_to_user", {"content": "Oslo"}),
    ]
    reply = "".join(
        f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in calls
    )
    rows = [{"id": "1", "scenario_id": "made-up", "data": scenario("Oslo", more_apps=empty_apps())}]
    pq.write_table(pa.Table.from_pylist(rows), tasks := tmp_path / "validation.parquet")
    (episode,) = evaluate(gaia2, endpoint, tasks, [reply, "Oslo"])
    found, *errors = (message.content for message in episode.turns[1].observation)
    assert "Oslo" in found and [error[:6] for error in errors] == ["Error:"] * 3
    assert episode.reward == pytest.approx(4 + (1 - 3) / 4 - 0.04)
    tools = endpoint.requests[0][2]["tools"]
    assert len(tools) > 60
    for tool in tools:
        jsonschema.Draft202012Validator.check_schema(tool["function"]["parameters"])


@pytest.mark.parametrize("verdict", [(400, "No such model"), "I cannot say."])
def test_a_judge_that_fails_is_an_error_and_not_a_wrong_answer(verdict, gaia2, endpoint, tmp_path):
    tasks = write_lines(tmp_path / "search.jsonl", [{"data": scenario("Oslo")}])
    with pytest.raises(agentrl.RunError, match="The judge gave no verdict"):
        evaluate(gaia2, endpoint, tasks, [PARAPHRASE], judge=lambda body: verdict)


def test_an_app_that_does_not_load_is_an_error(gaia2, endpoint, tmp_path):
    tasks = write_lines(
        tmp_path / "t.jsonl", [{"data": scenario("Oslo", more_apps=[("CabApp", {})])}]
    )
    with pytest.raises(agentrl.RunError, match="could not load the scenario's CabApp"):
        evaluate(gaia2, endpoint, tasks, ["Oslo"])


def test_a_training_step_runs(gaia2, endpoint, recipe, tmp_path):
    def coin_toss(body):  # so that a random model's answers differ in reward
        verdict = judge_model(body)
        lucky = "[[Failure]]" in verdict and len(body["messages"][-1]["content"]) % 2
        return "[[Success]]" if lucky else verdict

    endpoint.answer = coin_toss
    config = shutil.copytree(recipe["model"]["path"], tmp_path / "model") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 4096})
    )
    gaia2["options"]["apps"] = ["SystemApp"]
    tasks = write_lines(tmp_path / "search.jsonl", [{"data": scenario("Oslo")}])
    recipe |= {"model": {"path": config.parent}, "env": gaia2, "agent": {"id": "react"}}
    agentrl.train(recipe, tasks={"train": tasks}, rollout={"group_size": 8}, run={"steps": 1})
    (metrics,) = read_metrics(tmp_path / "run")
    assert metrics["failed"] == 0 and metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-4


def test_the_shipped_recipe_runs_a_step(endpoint, real_data, tiny_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(real_data / "qwen3_tokenizer")
    tokenizer.chat_template = (real_data / "templates/qwen3.jinja").read_text()
    sizes = {"head_dim": 8, "vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    tokenizer.save_pretrained(model := write_model(tmp_path / "qwen", tiny_model, **sizes))
    endpoint.answer = judge_model
    small = {
        "model.path": model,
        "env": {"python": ARE_PYTHON, "workers": 1},
        "env.options": {"judge_url": endpoint.url, "apps": ["SystemApp"]},
        "tasks.train": write_lines(tmp_path / "search.jsonl", [{"data": scenario("Oslo")}]),
        "rollout.tasks_per_step": 1,
        "rollout.max_turn_tokens": 4,
    }
    assert run_one_step("gaia2/qwen3-4b", tiny_model, tmp_path, **small)["grad_norm"] > 0


def test_it_passes_check_env(gaia2, endpoint, tmp_path):
    endpoint.answer = judge_model
    tasks = write_lines(tmp_path / "search.jsonl", [{"data": scenario("Oslo")}])
    agentrl.check_env("gaia2", env=gaia2 | {"workers": 2}, tasks={"train": tasks})


def test_without_its_own_python_it_says_what_to_do(recipe):
    with pytest.raises(agentrl.InputError, match="make are"):
        agentrl.train(recipe, env={"id": "gaia2"})
