"""What is given under a secret's name, or read from a variable, is stored nowhere."""

import json
from pathlib import Path

import pytest
from support import PLUGINS, command
from transformers import AutoTokenizer

import agentrl
from agentrl import InputError, ToolCall, redaction
from agentrl.config.loading import load_recipe

KEY = "sk-live-0123456789abcdef"


def all_that_is_stored(folder):
    files = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return files.decode(errors="replace") + repr(agentrl.read_episodes(folder))


@pytest.fixture(autouse=True)
def none_known(monkeypatch):
    monkeypatch.setattr(redaction, "_seen", set())


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ([f"Authorization: Bearer {KEY}"], ["Authorization: Bearer <secret>"]),
        (
            [f"--api-key={KEY}", "API_KEY=short", "-v"],
            ["--api-key=<secret>", "API_KEY=<secret>", "-v"],
        ),
        (f"serve --token {KEY} --port 80", "serve --token <secret> --port 80"),
        ("host=db password=hunter user=me", "host=db password=<secret> user=me"),
        (f'{{"api_key": "{KEY}"}}', '{"api_key": "<secret>"}'),
        ([["X-Api-Key", KEY]], [["X-Api-Key", "<secret>"]]),
        ({"serper_key": KEY, "key": "C major"}, {"serper_key": "<secret>", "key": "C major"}),
        (
            {"password": "postgres", "db": "postgres", "note": "use postgres here"},
            {"password": "<secret>", "db": "postgres", "note": "use postgres here"},
        ),
        (f"API_KEY = {KEY}", "API_KEY = <secret>"),
        (f'{{"api_key" : "{KEY}"}}', '{"api_key" : "<secret>"}'),
        ("run --password  'two words' now", "run --password  '<secret>' now"),
        (f"Server=a;Pwd=short;AccountKey={KEY}==;", "Server=a;Pwd=<secret>;AccountKey=<secret>;"),
        (f"session={KEY}; theme=dark", "session=<secret>; theme=dark"),
        ([{"name": "API_KEY", "value": "short"}], [{"name": "API_KEY", "value": "<secret>"}]),
        (
            {"secrets": {"openai": KEY, "word": "crane"}},
            {"secrets": {"openai": "<secret>", "word": "crane"}},
        ),
        (
            {"auth": ["bob", "pw"], "api_key_2": "x"},
            {"auth": ["bob", "<secret>"], "api_key_2": "<secret>"},
        ),
        *(
            (same, same)
            for same in (
                "Log in by writing password=YOUR_GUESS and stop.",
                "password='{{ task }}'",
                "The key 'OPENAI_API_KEY' not found",
                {"answer_key": "data/answers_2024.json"},
                {"system_prompt": "Use password=hunter2024"},
            )
        ),
        ("Reply with password: and a word.", "Reply with password: and a word."),
        ({"secret": "crane", "max_tokens": 5}, {"secret": "crane", "max_tokens": 5}),
    ],
)
def test_a_secret_is_what_follows_a_secrets_name(given, stored, recipe):
    assert load_recipe(recipe, {"env.options.x": given}).storable()["env"]["options"]["x"] == stored


def test_a_reference_is_stored_and_never_its_value(recipe, tmp_path, monkeypatch):
    values = {"SERPER": "an-unnamed-value", "SEARCH_API_KEY": KEY, "BASE": recipe["model"]["path"]}
    for name, value in (values | {"STEPS": "2"}).items():
        monkeypatch.setenv(name, value)
    options = {
        "key": "${oc.env:SERPER}",
        "copy": "at ${env.options.key}",
        "api_key": "${oc.env:SEARCH_API_KEY,a-literal-default}",
    }
    recipe["env"] = {"id": f"{PLUGINS}:Discreet", "options": options}
    agentrl.train(recipe, model={"path": "${oc.env:BASE}"}, run={"steps": "${oc.env:STEPS}"})
    run = tmp_path / "run"
    stored = all_that_is_stored(run)
    assert not any(value in stored for value in (*values.values(), "a-literal-default"))
    assert agentrl.read_episodes(run)[0].env_options["key"] == "${oc.env:SERPER}"

    monkeypatch.setenv("SEARCH_API_KEY", f"{KEY}-rotated")
    agentrl.train(run / "recipe.yaml", run={"steps": 3})
    monkeypatch.setenv("SERPER", "another")
    with pytest.raises(InputError, match=r"env\.options\.key: .* changed"):
        agentrl.train(run / "recipe.yaml", run={"steps": 4})
    for name in ("SERPER", "SEARCH_API_KEY", "STEPS"):
        monkeypatch.delenv(name)
    assert Path(command("export", run).strip(), "config.json").exists()


def test_a_sweep_over_secrets_is_refused(recipe, tmp_path):
    (file := tmp_path / "r.yaml").write_text(json.dumps(recipe))
    for values in (f"api_key={KEY},{KEY}0", f"args=[--token={KEY}],[]"):
        with pytest.raises(InputError, match="none may be a secret") as refusal:
            command("sweep", file, f"env.options.{values}")
        assert KEY not in str(refusal.value)


class Searches(agentrl.Env):
    @agentrl.tool
    def search(self) -> str:
        """Fails."""
        raise agentrl.ToolError(f"401 for https://serp.example/?api_key={KEY}-serp&q=a")

    def reset(self, *, seed=None, options=None):
        return f"Go, {KEY}-serp.", {"state": [f"{KEY}-serp"]}

    async def step(self, action):
        results = await agentrl.Toolbox([self.search]).run([ToolCall("1", "search", {})])
        return results, len(action), False, False, {}


def test_the_model_never_sees_a_known_secret(recipe, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("SERP_API_KEY", f"{KEY}-serp")
    agentrl.train(recipe, env={"id": Searches}, run={"steps": 1})
    ids = agentrl.read_episodes(tmp_path / "run")[0].turns[-1].context_ids
    seen = AutoTokenizer.from_pretrained(tiny_model).decode(ids)
    assert "Go, <secret>." in seen and "?api_key=<secret>&q=a" in seen
    assert KEY not in seen + all_that_is_stored(tmp_path / "run")


def test_a_key_from_any_variable_is_blanked_in_errors(recipe, endpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "ghp_A1b2C3d4E5f6G7h8\r")
    endpoint.answer = lambda body: "Score: 1"
    env = {"id": f"{PLUGINS}:Indiscreet", "options": {"serp": "${oc.env:MINE}"}}
    agentrl.train(
        recipe, env=env, judge={"url": endpoint.url, "model": "j", "api_key": "${oc.env:MINE}"}
    )
    stored = all_that_is_stored(tmp_path / "run")
    assert "refused: ['<secret>" in stored and "A1b2" not in stored
    assert endpoint.requests[0][1] == "Bearer ghp_A1b2C3d4E5f6G7h8"
