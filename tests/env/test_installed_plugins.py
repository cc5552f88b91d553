import os

from support import install

from agentrl.plugins import installed_plugins


def test_a_package_that_is_installed_while_python_runs_is_found(tmp_path, monkeypatch):
    os.utime(tmp_path, (0, 0))  # a folder's time is coarser than this test is long
    monkeypatch.syspath_prepend(tmp_path)
    assert "late" not in installed_plugins("agentrl.envs").names
    install(tmp_path, {"late": "plugins:Vowels"})
    assert {"late", "wordle"} <= installed_plugins("agentrl.envs").names
    monkeypatch.undo()
    assert "late" not in installed_plugins("agentrl.envs").names
