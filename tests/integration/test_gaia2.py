"""The real ARE library, on made-up scenarios in GAIA2's format, with a scripted judge model."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import read_metrics, real_template, write_lines, write_model
from transformers import AutoTokenizer

import agentrl
from tests.recipes.test_shipped_recipes import run_one_step

ARE_PYTHON = Path(__file__).parents[2] / ".venv-are/bin/python"
APPS = ["EmailClientV2", "MessagingAppV2", "CalendarApp", "ShoppingApp", "CabApp", "CityApp"]
APPS += ["Mail", "ApartmentListingApp", "Files", "VirtualFileSystem"]
ADA = {
    "first_name": "Ada",
    "last_name": "Berg",
    "contact_id": "c1",
    "age": 41,
    "city_living": "Oslo",
}
ME = {"first_name": "Milo", "last_name": "Lund", "contact_id": "me", "age": 30, "is_user": True}
PARAPHRASE = "She has her home in Oslo."
OPENING = "Today's date in 'YYYY-MM-DD HH' format is 2024-10-15 09\n\nWhere does Ada Berg live?"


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


@cache
def empty_apps():
    """Each app's name, and the state that ARE itself saves for it when new."""
    code = f"""
import json
from are.simulation.apps import ALL_APPS
print(json.dumps([(app.__name__, app().get_state()) for app in ALL_APPS if app.__name__ in {APPS}]))
"""
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DEMO_FS_PATH": os.devnull}
    return json.loads(subprocess.check_output([ARE_PYTHON, "-c", code], env=offline))


def with_files(*names):
    """A scenario with these files in /Docs, and with mail."""
    files = [{"name": name, "type": "file"} for name in names]
    tree = {"files": {"children": [{"name": "Docs", "type": "directory", "children": files}]}}
    mail = [(app, dict(empty_apps())[app]) for app in ("EmailClientV2", "Mail")]
    return {"data": scenario("Oslo", more_apps=[("Files", tree), *mail])}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(episode):
    return [message.content for message in episode.turns[1].observation]


def judge_model(body):
    """Finds every answer sane, and only the paraphrase right."""
    rules, case = body["messages"][0]["content"], body["messages"][-1]["content"]
    if "[[True]]" in rules:
        return "It is sane. [[True]]"
    if "[[Success]]" in rules:
        failure = "No [[Success]] here. [[Failure]]\nI ignored its own line, [[Success]]"
        return "[[Success]]" if PARAPHRASE in case else failure
    return "<subtask>Say where Ada lives.</subtask>"


@pytest.fixture(autouse=True)
def temporary_folders_stay_here(tmp_path, monkeypatch):
    """ARE makes one in each process that imports it, and never removes it."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("DEMO_FS_PATH", raising=False)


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


def evaluate(gaia2, endpoint, tasks, replies, judge=judge_model, agent="tool_calling"):
    """The stand-in plays the policy too, from a list of replies."""
    replies = iter(replies)
    endpoint.answer = lambda body: judge(body) if body["model"] == "judge" else next(replies)
    run = Path(tasks).with_name("run")
    recipe = {"model": {"path": "policy"}, "env": gaia2, "agent": {"id": agent}}
    temporary = set(run.parent.glob("are_simulation_*"))
    agentrl.evaluate(recipe, tasks={"eval": tasks}, eval={"url": endpoint.url}, run={"dir": run})
    assert set(run.parent.glob("are_simulation_*")) == temporary
    return agentrl.read_episodes(run / "evals/1")


def test_right_paraphrased_and_wrong_answers(gaia2, endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TZ", "WEST+10")  # where it is still the day before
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
    assert endpoint.requests[0][2]["messages"] == [{"role": "user", "content": OPENING}]


def test_tools_have_valid_schemas_and_mistakes_are_observations(gaia2, endpoint, tmp_path):
    calls = [
        ("Contacts__search_contacts", {"query": "Ada"}),
        ("Contacts__search_contacts", {"query": 7}),
        ("Contacts__get_contact", {"contact_id": "nobody"}),
        ("AgentUserInterface__send_message_to_user", {"content": "Oslo"}),
    ]
    reply = "".join(call(name, **arguments) for name, arguments in calls)
    rows = [{"id": "1", "scenario_id": "made-up", "data": scenario("Oslo", more_apps=empty_apps())}]
    pq.write_table(pa.Table.from_pylist(rows), tasks := tmp_path / "validation.parquet")
    (episode,) = evaluate(gaia2, endpoint, tasks, [reply, "Oslo"])
    found, *errors = results(episode)
    assert "Oslo" in found and [error[:6] for error in errors] == ["Error:"] * 3
    assert episode.reward == pytest.approx(4 + (1 - 3) / 4 - 0.04)
    tools = endpoint.requests[0][2]["tools"]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    assert len(schemas) > 100
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
        assert not {"args", "kwargs"} & schema["properties"].keys()
    assert (
        list(schemas["Files__cat"]["properties"]) == schemas["Files__cat"]["required"] == ["path"]
    )
    # Mail is never connected to Files: it would write to the host's disk.
    assert "EmailClientV2__download_attachments" in schemas
    assert "Mail__download_attachments" not in schemas


def test_files_work_stay_in_the_sandbox_and_fail_without_content(
    gaia2, endpoint, tmp_path, monkeypatch
):
    (docs := tmp_path / "demo/Docs").mkdir(parents=True)
    contents = {"a[1].txt": "one", "b.txt": "two", "c.txt": "three", "empty.txt": ""}
    for name, text in contents.items():
        (docs / name).write_text(text)
    (private := tmp_path / "private.txt").write_text("private")
    monkeypatch.setenv("DEMO_FS_PATH", str(docs.parent))
    outside = "Error: ../../private.txt is outside the file system."
    script = [
        ("ls", {}, "['/Docs']"),
        ("info", {"path": "Docs/b.txt"}, "{'name': '/Docs/b.txt', 'size': 3, 'type': 'file'}"),
        (
            "ls",
            {"path": "Docs/gone.txt", "detail": True},
            "[{'name': '/Docs/gone.txt', 'size': None, 'type': 'file'}]",
        ),
        ("exists", {"path": "Docs/gone.txt"}, "True"),
        ("display", {"path": "Docs/b.txt"}, "True"),
        ("cat", {"path": "Docs/a[1].txt"}, "b'one'"),
        ("cat", {"path": "Docs/empty.txt"}, "b''"),
        ("cat", {"path": "typo"}, "Error: [Errno 2] No such file or directory: '/typo'"),
        ("read_document", {"file_path": "Docs/b.txt"}, "two"),
        (
            "open",
            {"path": "Docs/gone.txt", "mode": "w"},
            "Opened and closed. To see what a file holds, use cat.",
        ),
        ("cat", {"path": "Docs/gone.txt"}, "b''"),
        ("mkdir", {"path": "New"}, "None"),
        ("mv", {"path1": "Docs", "path2": "New"}, "None"),
        ("cat", {"path": "New/Docs/c.txt"}, "b'three'"),
        ("rm", {"path": "New", "recursive": True}, "None"),
        ("makedirs", {"path": "x/y"}, "None"),
        ("tree", {"path": "x"}, "x\n└── y\n"),
        ("cat", {"path": "../../private.txt"}, outside),
        ("rm", {"path": "../../private.txt"}, outside),
        ("mv", {"path1": "x", "path2": "../../private.txt"}, outside),
        ("exists", {"path": str(private)}, "False"),
    ]

    def replies():
        yield "".join(call(f"Files__{name}", **arguments) for name, arguments, _ in script)
        yield "Oslo"
        neighbours = [f"../{box.name}-2" for box in tmp_path.glob("are_simulation_sandbox_*/*")]
        yield call("Mail__send_email", attachment_paths=[str(private)]) + "".join(
            call("Files__mkdir", path=neighbour) for neighbour in neighbours
        )
        yield "Oslo"
        yield call("Files__cat", path="Docs/gone.txt")
        yield call("Files__read_document", file_path="Docs/gone.txt")
        yield call("Files__mv", path1="Docs", path2="New") + call("Files__cat", path="New/gone.txt")
        yield call("EmailClientV2__send_email", attachment_paths=["Docs/gone.txt"])

    tasks = write_lines(tmp_path / "t.jsonl", [with_files(*contents, "gone.txt")] * 6)
    played, strayed, *failed = evaluate(gaia2, endpoint, tasks, replies())
    assert results(played) == [expected for _, _, expected in script]
    assert not played.success  # ARE's judge allows no write that the oracle does not make
    mail, *folders = results(strayed)
    assert "'attachment_paths' was unexpected" in mail and private.read_text() == "private"
    assert folders and all(text.endswith("is outside the file system.") for text in folders)
    for episode in failed:
        assert episode.ending == "env_error"
        assert "/Docs/gone.txt has no content" in episode.error and "hf download" in episode.error


def test_reading_a_file_does_not_make_a_right_answer_wrong(gaia2, endpoint, tmp_path, monkeypatch):
    (docs := tmp_path / "demo/Docs").mkdir(parents=True)
    (docs / "a.txt").write_text("one")
    monkeypatch.setenv("DEMO_FS_PATH", str(docs.parent))
    row = with_files("a.txt")
    data = json.loads(row["data"])
    state = next(app for app in data["apps"] if app["name"] == "EmailClientV2")["app_state"]
    mail = {"sender": "ada@example.com", "email_id": "m", "attachments": {"b.txt": "dHdv"}}
    state["folders"] = {"INBOX": {"folder_name": "INBOX", "emails": [mail]}}
    calls = [
        call("Files__open", path="Docs/a.txt"),
        call("EmailClientV2__download_attachments", email_id="m", path_to_save="Docs"),
        call("Files__open", path="Docs/a.txt", mode="w"),
    ]
    tasks = write_lines(tmp_path / "t.jsonl", [{"data": json.dumps(data)}] * 3)
    episodes = evaluate(gaia2, endpoint, tasks, [each for c in calls for each in (c, "Oslo")])
    assert not [text for ep in episodes for text in results(ep) if text.startswith("Error")]
    assert [episode.success for episode in episodes] == [True, True, False]


@pytest.mark.parametrize(
    ("verdict", "agent"), [((400, "No such model"), "react"), ("I cannot say.", "tool_calling")]
)
def test_a_judge_that_fails_is_an_error_and_not_a_wrong_answer(
    verdict, agent, gaia2, endpoint, tmp_path
):
    tasks = write_lines(tmp_path / "search.jsonl", [{"data": scenario("Oslo")}])
    with pytest.raises(agentrl.RunError, match="The judge gave no verdict"):
        evaluate(gaia2, endpoint, tasks, [PARAPHRASE], judge=lambda body: verdict, agent=agent)
    assert endpoint.requests[0][2]["messages"][-1]["content"] == OPENING


def test_an_app_or_a_file_that_does_not_load_is_an_error(gaia2, endpoint, tmp_path):
    rows = [{"data": scenario("Oslo", more_apps=[("CabApp", {})])}, *[with_files("a.txt")] * 2]
    replies = [call("Files__cat", path="Docs/a.txt"), call("Files__tree"), "Oslo"]
    tasks = write_lines(tmp_path / "t.jsonl", rows)
    no_app, no_content, only_listed = evaluate(gaia2, endpoint, tasks, replies)
    assert no_app.failed and "could not load the scenario's CabApp" in no_app.error
    assert no_content.failed and "DEMO_FS_PATH is not set" in no_content.error
    assert only_listed.success and "a.txt" in results(only_listed)[0]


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
    rollout = {"group_size": 8, "stop": list("aeiou")}  # an answer that is cut off is not judged
    agentrl.train(recipe, tasks={"train": tasks}, rollout=rollout, run={"steps": 1})
    (metrics,) = read_metrics(tmp_path / "run")
    assert metrics["failed"] == 0 and metrics["grad_norm"] > 0 and metrics["logprob_gap"] < 1e-4


def test_the_shipped_recipe_runs_a_step(endpoint, real_data, tiny_model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(real_data / "qwen3_tokenizer")
    tokenizer.chat_template = real_template("qwen3").read_text()
    sizes = {"head_dim": 8, "vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    tokenizer.save_pretrained(model := write_model(tmp_path / "qwen", tiny_model, **sizes))
    endpoint.answer = judge_model
    small = {
        "model.path": model,
        "env": {"python": ARE_PYTHON, "workers": 1},
        "env.options": {"judge_url": endpoint.url, "apps": ["SystemApp"]},
        "tasks.train": write_lines(tmp_path / "search.jsonl", [{"data": scenario("Oslo")}]),
        "tasks.eval": write_lines(tmp_path / "held.jsonl", [{"data": scenario("Bergen")}]),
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
