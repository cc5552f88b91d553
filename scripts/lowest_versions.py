"""Prints the lowest version of each dependency that pyproject.toml allows, for pip."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in (*project["dependencies"], *project["optional-dependencies"]["mcp"]):
        print(re.sub(r">=([^,]+).*", r"==\1", requirement))
