import sys
from pathlib import Path

from agentrl.cli import main

# `python -m` puts the working folder first. A checkout's agents/ would hide OpenAI's Agents SDK.
if Path(sys.path[0]) == Path(__file__).parents[1]:
    sys.path.append(sys.path.pop(0))

main()
