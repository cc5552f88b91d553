"""An export gives the trainer's log-probs, and stops alike, in transformers 4 and 5."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from exports import TEXT, trained_export
from support import MOE

PROBE, OLD = (
    Path(__file__).with_name("export_probe.py"),
    Path(__file__).parents[2] / ".venv/transformers-4",
)


@pytest.mark.parametrize(
    ("kind", "fields"), [("qwen3", {}), ("qwen3_moe", MOE)], ids=["dense", "experts"]
)
def test_both_major_versions_agree_with_the_run(kind, fields, recipe, tiny_model, tmp_path):
    export = trained_export(recipe, tiny_model, tmp_path, kind, **fields)
    for major, path in {"4": [str(OLD)], "5": []}.items():
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([*path, os.environ["PYTHONPATH"]])}
        asked = json.dumps([TEXT, export.ids, export.stop])
        result = subprocess.run(
            [sys.executable, PROBE, export.folder, asked],
            env=variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        found = json.loads(result.stdout.splitlines()[-1])
        assert found["version"].startswith(major)
        assert found["logprobs"][-len(export.logprobs) :] == pytest.approx(
            export.logprobs, abs=1e-4
        )
        assert (found["ids"], found["generated"]) == (export.text_ids, [export.stop])
