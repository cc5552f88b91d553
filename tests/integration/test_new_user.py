"""The tutorial's first commands, unedited, in a new venv outside the checkout."""

import json
import shutil
import sys

from support import read_metrics
from test_docs import BLOCK, ROOT
from test_installing import copy_of_the_checkout, run


def test_a_new_package_installs_passes_its_checks_and_trains(tmp_path):
    source, home = copy_of_the_checkout(tmp_path / "source"), tmp_path / "home"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    run(tmp_path / "venv/bin/pip", "install", "--no-deps", source, cwd=tmp_path)
    shutil.rmtree(source)
    # It borrows the dependencies, which are gigabytes, but not the editable AgentRL.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    borrowed = (path for path in sys.path if path.endswith("site-packages"))
    (packages / "dependencies.pth").write_text("\n".join(borrowed))
    home.mkdir()

    _, _, commands = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())[0]
    script = [
        ". ../venv/bin/activate",
        'pytest() { python -m pytest "$@"; }',  # borrowed packages bring no scripts
        "exec < /dev/null",
        "python -c 'import agentrl; print(agentrl.__file__)'",
        commands,
    ]
    shown = run("bash", "-ec", "\n".join(script), cwd=home)
    assert shown.startswith(str(packages))
    assert "my-game: Guess a number" in shown and "my-game passes." in shown
    assert "2 passed" in shown
    metrics = read_metrics(home / "runs/my-game")
    assert len(metrics) == 3 and all(line["grad_norm"] > 0 for line in metrics)
    summary = json.loads((home / "runs/my-game/summary.json").read_text())
    assert (summary["after"]["episodes"], summary["after"]["failed"]) == (16, 0)
    shutil.rmtree(home / "runs")  # gigabytes
