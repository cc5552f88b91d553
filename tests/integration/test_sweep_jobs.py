"""`agentrl sweep --jobs`, in real processes."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
from support import same_weights

import agentrl


def test_runs_at_once_save_on_ctrl_c_and_outlast_a_killed_neighbour(recipe, tmp_path):
    (source := tmp_path / "r.yaml").write_text(json.dumps(recipe))
    root = tmp_path / "run-sweep"

    def under_way(steps):
        arguments = [source, "run.seed=0,1,2", f"run.steps={steps}", "--jobs", "2"]
        logged = {path: path.stat().st_size for path in root.glob("*/metrics.jsonl")}
        sweep = subprocess.Popen(
            [sys.executable, "-m", "agentrl", "sweep", *arguments],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        files = [root / f"seed-{seed}/metrics.jsonl" for seed in (0, 1)]
        while not any(f.exists() and f.stat().st_size > logged.get(f, 0) for f in files):
            assert sweep.poll() is None, sweep.stderr.read()
            time.sleep(0.02)
        children = psutil.Process(sweep.pid).children()
        return sweep, [child for child in children if "spawn_main" in " ".join(child.cmdline())]

    sweep, workers = under_way(steps=500)
    os.killpg(sweep.pid, signal.SIGINT)
    assert "Interrupted" in sweep.communicate()[1]
    assert list(root.glob("*/checkpoints/*")) and not any(each.is_running() for each in workers)

    steps = 8 + max(len(path.read_text().splitlines()) for path in root.glob("*/metrics.jsonl"))
    sweep, workers = under_way(steps)
    workers[0].kill()
    assert "1 of 3 runs failed" in sweep.communicate()[1]
    (record,) = json.loads((root / "sweep.json").read_text())
    assert len(record["seeds"]) == 2
    seed = record["seeds"][0]
    agentrl.train(recipe, run={"seed": seed, "steps": steps})
    assert same_weights(tmp_path / "run", root / f"seed-{seed}")
