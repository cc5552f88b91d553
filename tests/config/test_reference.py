import re
import runpy
from pathlib import Path

from agentrl.config.problems import recipe_keys

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")


def test_the_page_is_what_the_code_gives():
    written = runpy.run_path(str(ROOT / "scripts/write_reference.py"))["reference"]()
    assert written == PAGE, "Run: python scripts/write_reference.py"


def test_every_key_and_argument_is_there_and_explained():
    rows = dict(re.findall(r"^\| `([^`]+)` \|.*?\| (.*) \|$", PAGE, re.M))
    assert {key for key in recipe_keys() if "." in key} <= {
        name for key in rows for name in (key, key.rpartition(".")[0])
    }
    assert [name for name, explanation in rows.items() if not explanation] == []
