"""The manual's index, API reference and tables of fields, against the code as Python sees it."""

import importlib
import re
import runpy
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import agentrl
from agentrl.experiments.turn_table import _COLUMNS
from agentrl.store.episode_files import write_episodes

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
WRITER = runpy.run_path(str(ROOT / "scripts/write_api.py"))
API = (DOCS / "api.md").read_text(encoding="utf-8")


def section(page, heading):
    text = (DOCS / page).read_text(encoding="utf-8")
    return text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def public_fields(name):
    members = WRITER["public_members"](WRITER["find"](f"agentrl.{name}").node)
    return {member.name for member in members if member.is_field}


def test_the_index_lists_every_page_once():
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (DOCS / "README.md").read_text(encoding="utf-8"))
    assert sorted([*listed, "README.md"]) == sorted(page.name for page in DOCS.glob("*.md"))


def test_the_api_page_is_what_the_code_gives():
    assert WRITER["api"]() == API, "Run: python scripts/write_api.py"


def test_every_public_name_and_member_has_a_docstring():
    assert [line for line in API.splitlines() if "Undocumented." in line] == []


@pytest.mark.parametrize("module", WRITER["PUBLIC_MODULES"])
def test_the_api_page_has_each_exported_name(module):
    names = {f"{module}.{name}" for name in importlib.import_module(module).__all__}
    assert names <= set(re.findall(r"^##+ (.*)", API, re.M))


def test_the_table_of_endings_has_each_one():
    rows = re.findall(r"^\| (`.*?) \| (yes|no) \|", section("environments.md", "Endings"), re.M)
    said = {name: failed == "yes" for names, failed in rows for name in re.findall(r"\w+", names)}
    assert said == {ending.value: ending.failed for ending in agentrl.Ending}


def spelled(kind):
    if pa.types.is_dictionary(kind):
        return spelled(kind.value_type)
    if pa.types.is_map(kind):
        return f"map<{spelled(kind.key_type)}, {spelled(kind.item_type)}>"
    if pa.types.is_list(kind):
        return f"list<{spelled(kind.value_type)}>"
    return str(kind)


@pytest.mark.parametrize("name", ["Episode", "Turn"])
def test_the_page_on_episodes_has_each_field_and_parquet_column(name, tmp_path):
    episode = agentrl.Episode(env_id="wordle", seed=0, split="train", step=1, group=0)
    write_episodes(tmp_path / "episodes.parquet", [episode])
    schema = pq.read_schema(tmp_path / "episodes.parquet")
    turn = schema.field("turns").type.value_type
    stored = {each.name: spelled(each.type) for each in {"Episode": schema, "Turn": turn}[name]}

    rows = dict(re.findall(r"^\| `([\w.]+)` \| `?(.*?)`? \|", section("episodes.md", name), re.M))
    assert {field for field in rows if "." not in field} == public_fields(name)
    assert stored == {
        field.rpartition(".")[2]: kind.replace("JSON", "string").replace("Turn", str(turn))
        for field, kind in rows.items()
        if kind != "-"
    }


def test_the_page_on_episodes_has_each_column_of_the_table_of_turns():
    cells = re.findall(r"^\| (`.*?) \|", section("episodes.md", "The table of turns"), re.M)
    said = {name for name in re.findall(r"`(.*?)`", "".join(cells)) if "/" not in name}
    assert said == set(_COLUMNS)
