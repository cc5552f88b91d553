import re

from support import read_metrics

import agentrl


def test_a_run_says_where_its_time_went(recipe, tmp_path, capsys):
    agentrl.train(recipe, run={"save_every": 1})
    first, second = read_metrics(tmp_path / "run")
    assert first["time/evaluating"] > 0 == first["time/saving"]
    assert second["time/saving"] > 0 == second["time/evaluating"]
    assert 0 < second["trainer/mfu"] < 1 and second["trainer/tflops"] > 0

    (line,) = re.findall(
        r"Of [\d.]+ s: (.*)\. Training reached an MFU of [\d.]+%", capsys.readouterr().out
    )
    shares = {name: int(share) for share, name in re.findall(r"(\d+)% ([^,]+)", line)}
    assert shares.keys() == {"waiting for episodes", "training", "syncing", "saving", "evaluating"}
    assert abs(sum(shares.values()) - 100) <= 3
