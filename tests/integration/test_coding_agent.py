"""mini-swe-agent as its makers publish it, trained by the shipped recipe."""

import json
import os
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from support import (
    NEEDS_A_SANDBOX,
    load_oracle,
    oracle_logprobs,
    read_metrics,
    real_template,
    write_lines,
    write_model,
)
from transformers import AutoTokenizer

import agentrl
from agentrl.engines.embedded import EmbeddedEngine
from agentrl.engines.protocol import Completion
from agentrl.episode import VersionSpan

pytestmark = NEEDS_A_SANDBOX

TASK = {
    "prompt": "Make `double` in solution.py right; $(touch oops)",
    "files": {"solution.py": "def double(x):\n    return x + 2\n"},
    "tests": ["assert double(5) == 10"],
}
EDITS = {"sed -i 's/+/*/' solution.py": 1, "sed -i 's/+/-/' solution.py": 0}


@pytest.fixture
def installed():
    """Under root the sandbox runs as `nobody`, who may not be let into the checkout."""
    own = Path(__file__).parents[2] / ".venv-mini"
    if os.geteuid() or all(folder.stat().st_mode & stat.S_IXOTH for folder in own.parents):
        yield own
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        shutil.copytree(own, folder, symlinks=True, dirs_exist_ok=True)
        script = Path(folder, "bin/mini")
        script.write_text(script.read_text().replace(str(own), folder))
        yield folder


def test_its_edits_decide_the_reward_and_its_replies_are_trained(
    installed, tiny_model, tmp_path, monkeypatch
):
    model = write_model(tmp_path / "model", tiny_model, max_position_embeddings=8192)
    tokenizer, oracle = AutoTokenizer.from_pretrained(model), load_oracle(model)
    edits, sampled = list(EDITS), {}

    async def scripted(engine, request):
        """With the model's own log-probs, and a token for each letter, as no encoder would."""
        is_first = "<tool_response>" not in tokenizer.decode(request.prompt_ids)
        command = (
            f"{edits.pop()}; ls; cat *.py"
            if is_first
            else "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
        )
        call = json.dumps({"name": "bash", "arguments": {"command": command}})
        ids = [
            id for letter in f"<tool_call>\n{call}\n</tool_call>" for id in tokenizer.encode(letter)
        ]
        assert ids != tokenizer.encode(tokenizer.decode(ids))
        ids.append(tokenizer.eos_token_id)
        sampled[(*request.prompt_ids, *ids)] = len(ids)
        logprobs = oracle_logprobs(oracle, request.prompt_ids, ids).tolist()
        return Completion(ids, logprobs, "stop", [VersionSpan(len(ids), 0)])

    monkeypatch.setattr(EmbeddedEngine, "generate", scripted)
    monkeypatch.setenv("MINI_SWE_AGENT", str(installed))
    run = tmp_path / "run"
    agentrl.train(
        "command/mini-swe-agent",
        model={"path": model, "chat_template": real_template("qwen3")},
        env={"options": {"generate_tasks": False}},
        tasks={"train": write_lines(tmp_path / "tasks.jsonl", [TASK])},
        rollout={"tasks_per_step": 1, "group_size": 2},
        eval={"tasks": 0},
        run={"dir": run, "steps": 1},
    )

    episodes = agentrl.read_episodes(run)
    assert sorted(episode.reward for episode in episodes) == [0, 1]
    for episode in episodes:
        edit, submit = episode.turns
        command = edit.action.tool_calls[0].arguments["command"].partition(";")[0]
        assert episode.reward == EDITS[command] and episode.metrics["agent_exited"] == 1
        assert TASK["prompt"] in edit.observation[-1].content
        shown = json.loads(submit.observation[-1].content)["output"]
        assert shown.endswith(f"return x {'-*'[EDITS[command]]} 2\n") and "oops" not in shown
        row = edit.context_ids + edit.sampled_ids
        assert submit.context_ids[: len(row)] == row and not submit.opens_row
    turns = [turn for episode in episodes for turn in episode.turns]
    assert {(*t.context_ids, *t.sampled_ids): len(t.sampled_ids) for t in turns} == sampled
    (metrics,) = read_metrics(run)
    assert metrics["trainer/trained_tokens"] == sum(sampled.values())
    assert metrics["grad_norm"] > 0 and metrics["logprob_gap_max"] < 1e-4
