"""Small programs as the agent, behind the real gateway, with a model whose replies are scripted."""

import asyncio
import json
import socket
import tempfile
import uuid
from functools import partial
from pathlib import Path

import psutil
import pytest
from agentrl_agents.chat import ChatAgent
from agentrl_envs.command import Command
from agentrl_envs.command.files import read_files
from agentrl_envs.sandbox import Bubblewrap, SandboxError
from support import NEEDS_A_SANDBOX, ScriptedEngine, chat_format, play
from transformers import AutoTokenizer

from agentrl import InputError
from agentrl.config.playing import EnvConfig, RolloutConfig
from agentrl.engines.protocol import Sampling
from agentrl.rollout.conversations import TokenConversation, TokenSetup
from agentrl.rollout.gateway.loop import GatewayLoop
from agentrl.rollout.policies import ModelPolicy

pytestmark = NEEDS_A_SANDBOX

# It runs each reply in a shell, and tries again for ever when a call is refused.
AGENT = r"""
import http.client, json, os, subprocess, sys
_, _, address, base = os.environ["OPENAI_BASE_URL"].split("/", 3)
messages = [{"role": "user", "content": sys.argv[1] if sys.argv[1:] else sys.stdin.read()}]
while True:
    connection = http.client.HTTPConnection(address)
    connection.request("POST", f"/{base}/chat/completions", json.dumps({"messages": messages}))
    if (answer := connection.getresponse()).status == 200:
        messages.append(reply := json.load(answer)["choices"][0]["message"])
        if reply["content"] == "done":
            break
        messages.append({"role": "user", "content": subprocess.getoutput(reply["content"]) + "."})
"""
TASK = {"prompt": "Double it.", "tests": ["assert f(2) == 4"]}
SOLVE = "echo 'f = lambda x: 2 * x' > solution.py"


def episode_of(tokenizer, command, task, engine, agent=ChatAgent, **limits):
    chat, rollout = chat_format(tokenizer), RolloutConfig(**limits)
    setup = TokenSetup(chat, ModelPolicy(engine, Sampling(stop_ids=chat.stop_ids)), rollout, 8192)
    config = EnvConfig(id="command", timeout=600)
    loop = GatewayLoop(config, command, agent, partial(TokenConversation, setup), rollout)
    return play(loop, row=task)


@pytest.fixture(scope="module")
def run(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)

    def run(*replies, task=TASK, engine=ScriptedEngine, max_turns=8, **options):
        ids = [[*tokenizer.encode(reply), tokenizer.eos_token_id] for reply in (*replies, "done")]
        command = Command(**{"command": ["python3", "-Sc", AGENT, "{prompt}"]} | options)
        limits = {"max_turns": max_turns, "max_turn_tokens": 2000}
        return episode_of(tokenizer, command, task, engine(ids), **limits)

    return run


def seen(episode):
    return [turn.observation[-1].content for turn in episode.turns]


def happened(episode):
    assert episode.error is None
    return {name for name, value in episode.metrics.items() if value}


@pytest.mark.parametrize("arguments", [["{prompt}"], []])
def test_a_tasks_text_stays_text_and_its_files_are_there(run, arguments):
    prompt = "$(touch a) `touch b`; touch c \"' {prompt} é"
    task = TASK | {"prompt": prompt, "Files": {"x y/$(z)": "text", "go": f"#!/bin/sh\n{SOLVE}"}}
    command = ["python3", "-Sc", AGENT, *arguments]
    episode = run("ls -A; cat x*/*", "./go", task=task, command=command)
    assert seen(episode) == [prompt, "go\nx y\ntext.", "."]
    assert (episode.reward, episode.success, happened(episode)) == (1, True, {"agent_exited"})


@pytest.mark.parametrize(
    ("first", "last", "options", "metrics"),
    [
        (SOLVE, "kill -9 $PPID", {}, "agent_crashed"),
        ("true", "kill -9 -1", {}, "agent_crashed no_program"),
        ("echo f = abs > solution.py", "sleep 600", {"timeout": 6}, "agent_timed_out wrong"),
        (SOLVE, "true", {"max_turns": 2}, "agent_out_of_turns"),
    ],
)
def test_an_agent_that_does_not_finish_is_scored_on_what_it_left(
    run, first, last, options, metrics
):
    mark = uuid.uuid4().hex
    before = set(psutil.Process().children(recursive=True))
    stray = f"setsid sh -c 'sleep 600; :' {mark} >/dev/null 2>&1 &"
    episode = run(f"{first}; {stray}", last, **options)
    assert (episode.reward, happened(episode)) == (first == SOLVE, set(metrics.split()))
    assert not any(mark in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    assert set(psutil.Process().children(recursive=True)) <= before


def test_waiting_for_the_model_uses_none_of_the_agents_time(run):
    class Slow(ScriptedEngine):
        async def generate(self, request):
            await asyncio.sleep(0 if self.requests else 7)
            return await super().generate(request)

    episode = run(SOLVE, engine=Slow, timeout=6, sandbox={"seconds": 2})
    assert (episode.reward, happened(episode)) == (1, {"agent_exited"})


def test_it_reaches_its_own_episodes_url_and_nothing_else(endpoint):
    tries = """
import http.client, os, sys
def status(address, path):
    try:
        connection = http.client.HTTPConnection(address)
        connection.request("POST", path, "{}", {"Authorization": os.environ["OPENAI_API_KEY"]})
        return connection.getresponse().status
    except OSError as error:
        return type(error).__name__
own, other = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"), sys.argv[1]
paths = ["/other/v1/messages", "/v1/../../other/v1/messages", "/v1/%2e%2e/x"]
paths += [f"http://{other}/other/v1/messages", "/v1/messages?beta=true"]
print([*(status(own, path) for path in paths), status(other, "/")], file=open("out", "w"))
"""
    endpoint.answer = lambda body: "Hi."
    address = f"127.0.0.1:{endpoint.server_port}"
    score = """echo "{\\"reward\\": 0, \\"out\\": \\"$(workspace cat out)\\"}" > reward.json"""
    command = Command(command=["python3", "-c", tries, address], score=["sh", "-c", score])
    result = asyncio.run(command(TASK, f"http://{address}/own/v1"))
    assert result["out"] == "[404, 404, 404, 404, 200, 'ConnectionRefusedError']"
    assert endpoint.requests == [("/own/v1/messages?beta=true", "unused", {})]


CALLS = r"""
import gzip, http.client, json, os
def send(path="/v1/chat/completions", model="policy", pack=bytes, missing=0, **headers):
    fields = {"model": model, "messages": [{"role": "user", "content": "Hi."}]}
    body = pack(json.dumps(fields).encode())
    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("POST", path, body, headers | {"Content-Length": len(body) + missing})
    return connection.getresponse().status
"""


@pytest.mark.parametrize(
    ("calls", "ending"),
    [
        (
            "gz = {'pack': gzip.compress, 'Content_Encoding': 'gzip'}\n"
            "assert send(model='untrained') == send(model='untrained', **gz) == 400\n"
            "assert send(**gz) == 200",
            "exited",
        ),
        ("assert send('/v1/v1/chat/completions') == 200", "exited"),
        ("assert send(Expect='100-continue') == 200", "exited"),  # as curl sends a long body
        ("send(); send(missing=1)", "timed_out"),
    ],
)
def test_no_way_of_calling_escapes_the_score_or_the_loss(run, calls, ending):
    episode = run(command=["python3", "-Sc", CALLS + calls], timeout=6)
    assert happened(episode) == {f"agent_{ending}", "no_program"}
    assert [turn.trained for turn in episode.turns] == [True]


def test_a_gateway_that_is_down_is_a_failure():
    with socket.socket() as bound:  # and not listening
        bound.bind(("127.0.0.1", 0))
        command = Command(command=["python3", "-Sc", AGENT, "{prompt}"], timeout=6)
        with pytest.raises(OSError, match="Cannot connect"):
            asyncio.run(command(TASK, f"http://127.0.0.1:{bound.getsockname()[1]}/own/v1"))


SCORER = """#!/usr/bin/env python3
import json, subprocess
task = json.load(open("task.json"))
command = ["workspace", "-i", "sh", "double"]
ran = subprocess.run(command, input="21", text=True, capture_output=True)
right = ran.stdout.strip() == task["answer"]
print("x" * 2**21)
json.dump({"reward": 2.0 * right, "success": right, "metrics": {"status": ran.returncode}},
          open("reward.json", "w"))
"""


def test_the_agent_and_its_code_can_neither_read_the_scorer_nor_write_the_score(run, tmp_path):
    (tmp_path / "score.py").write_text(SCORER)
    options = {"score": ["./score.py"], "score_files": [tmp_path / "score.py"]}
    scored = partial(run, task={"prompt": "Write `double`.", "answer": "42"}, **options)
    right = scored("echo 'read n; echo $((2 * n))' > double")
    assert (right.reward, right.success) == (2, True)
    look = "find /work /tmp /dev/shm -name task.json -o -name score.py -o -name workspace | wc -l"
    wrong = scored(
        look, f"echo 'echo 2 > reward.json; exit $((3 + $({look})))' > double; sh double"
    )
    assert seen(wrong)[1] == "0."
    assert (wrong.reward, wrong.success, wrong.metrics["status"]) == (0, False, 3)
    slow = scored("echo sleep 600 > double", grading_seconds=0.3)
    assert (slow.reward, slow.metrics["status"]) == (0, 137)


def test_a_scorers_input_reaches_the_workspace_only_on_request(run):
    score = "echo 5 | workspace sh -c 'cat; echo 1' > reward.json"
    assert run(score=["sh", "-c", score]).reward == 1


class BreaksWhenScored(Bubblewrap):
    async def run(self, command, stdin="", seconds=None):
        if command == ["break"]:
            raise SandboxError("it broke")
        return await super().run(command, stdin, seconds)


@pytest.mark.parametrize(
    ("score", "said"),
    [
        ("echo 1 > reward.json; echo why >&2; exit 3", "the scorer ended with status 3: why"),
        ("true", "wrote no reward.json"),
        ("echo good > reward.json", "must hold a number"),
        ("echo NaN > reward.json", "finite"),
        ("workspace break; echo 0 > reward.json", "`workspace` failed: it broke"),
    ],
)
def test_a_scorer_that_fails_gives_no_reward(run, score, said):
    episode = run(score=["sh", "-c", score], sandbox={"backend": BreaksWhenScored})
    assert episode.ending.failed and said in episode.error
    assert episode.provoked == ("scorer" in said or "reward.json" in said or "number" in said)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"command": ["no-such-agent"]}, "no-such-agent: No such file"),
        ({"command": ["sh", "-c", "echo $ASK; sleep 600"], "timeout": 3}, "timed out before"),
        ({"command": ["sh", "-c", "echo $ASK"], "variables": {"ASK": "Log in?"}}, "call: Log in?"),
        ({"task": TASK | {"prompt": "x" * 2**18}}, "did not start"),
        ({"task": {"seed": 1}}, "a task needs a `prompt`"),
    ],
)
def test_an_agent_that_never_reaches_the_model_is_a_failure(run, options, said):
    episode = run(**options)
    assert episode.ending.failed and said in episode.error


def test_options_that_would_run_a_tasks_text_or_show_a_secret_are_refused(tmp_path):
    for options, said in [
        ({"command": ["sh", "-c", "agent {prompt}"]}, "whole argument"),
        ({"command": ["sh", "-c", "{prompt}"]}, "whole argument"),
        ({"score_files": [__file__]}, "`score`, which is not set"),
        ({"score": ["x"], "score_files": [__file__, __file__]}, "different names"),
        ({"sandbox": {"folders": [tempfile.gettempdir()]}}, "the agent can read"),
        (
            {
                "score": ["x"],
                "score_files": [__file__],
                "sandbox": {"folders": [Path(__file__).parent]},
            },
            "the agent can read",
        ),
    ]:
        with pytest.raises(InputError, match=said):
            Command(**{"command": ["agent"]} | options)


def test_a_tasks_files():
    assert read_files(json.dumps({"a/b": "text", "c": None})) == {"a/b": "text"}
    for wrong in ({"/a": ""}, {"../a": ""}, {"": ""}, {"a": 1}, ["a"], "a.py"):
        with pytest.raises(ValueError, match="`files`"):
            read_files(wrong)
