"""Environments as a user of verifiers writes them. This file runs in .venv-verifiers.

As a script it is the oracle: the package's own `evaluate`, against a server with scripted replies.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import verifiers as vf
from aiohttp import web
from datasets import Dataset


def rows(*answers):
    made = [{"question": f"Find {each}.", "answer": each, "info": {"top": 9}} for each in answers]
    return Dataset.from_list(made)


def single():
    parser = vf.XMLParser(["answer"])

    def exact(completion, answer, parser):
        return parser.parse_answer(completion) == answer

    async def length(completion, **kwargs):
        await asyncio.sleep(0.05)  # so that episodes are scored side by side
        return len(completion[-1]["content"])

    rubric = vf.Rubric([exact, parser.get_format_reward_func(), length], [1, 0.2, -0.01], parser)
    # AgentRL would shorten such an answer in a task file.
    train, evaluation = rows("a\n#### 1", "2"), rows("7")
    return vf.SingleTurnEnv(
        dataset=train,
        eval_dataset=evaluation,
        system_prompt="Tag it.",
        parser=parser,
        rubric=rubric,
    )


class Guess(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        guess, secret = messages[-1]["content"], state["answer"]
        hint = [vf.UserMessage(content="Higher." if guess < secret else "Lower.")]
        if guess == secret:
            state["final_env_response"], state["won"] = hint, True
        return hint


def multi():
    def quick(state, info):
        return state.get("won", False) * info["top"] / len(state["trajectory"])

    return Guess(dataset=rows("7"), eval_dataset=rows("7"), rubric=vf.Rubric([quick]), max_turns=3)


def tools():
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    def computed(completion, answer):
        return any(each["role"] == "tool" and each["content"] == answer for each in completion)

    def said(completion, answer):
        return answer in (completion[-1]["content"] or "")

    rubric = vf.Rubric([computed, said], [0.25, 1])
    return vf.ToolEnv(eval_dataset=rows("7"), tools=[add], rubric=rubric, max_turns=3)


class Faulty(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        if messages[-1]["content"] == "sandbox":
            raise vf.SandboxError from ConnectionError("no sandbox")
        if messages[-1]["content"] == "slow":
            raise TimeoutError  # what the package sees when timeout_seconds has passed
        return [vf.UserMessage(content="Go on.")]

    @vf.teardown
    async def leave(self):
        Path(os.environ["TORN_DOWN"]).touch()


def faulty():
    """In a group, whose rubric only routes to those of its members."""
    math = vf.MathRubric()

    def judged(completion):
        if completion[-1]["content"] == "lose":
            math.executor.shutdown()
        return {"raise": {}, "none": {"x": None}}.get(completion[-1]["content"], {"x": 1})["x"]

    def metric(completion):
        return 1 / (completion[-1]["content"] != "metric")

    rubric = vf.RubricGroup([vf.Rubric([judged, metric], [2, 0]), math])
    return vf.EnvGroup([Faulty(dataset=rows("7"), rubric=rubric, max_turns=2)])


def grouped():
    def ranked(completions):
        return list(range(len(completions)))

    return vf.EnvGroup([vf.SingleTurnEnv(dataset=rows("7"), rubric=vf.Rubric([ranked]))])


def load_environment(kind):
    return globals()[kind]()


async def evaluate(kind, replies):
    left = list(replies)

    async def complete(request):
        reply = left.pop(0)
        message = {"role": "assistant", "content": reply}
        if not isinstance(reply, str):
            function = {"name": reply["name"], "arguments": json.dumps(reply["arguments"])}
            call = {"id": "c", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        choice = {"index": 0, "finish_reason": "stop", "message": message}
        head = {"id": "c", "object": "chat.completion", "created": 0, "model": "scripted"}
        return web.json_response(head | {"choices": [choice]})

    runner = web.ServerRunner(web.Server(complete))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    client = vf.ClientConfig(api_base_url=url, api_key_var="NO_SUCH_KEY")
    (output,) = (await load_environment(kind).evaluate(client, "scripted"))["outputs"]
    await runner.cleanup()
    return {"reward": output["reward"], "metrics": output["metrics"], "left": left}


if __name__ == "__main__":
    plays = json.loads(sys.argv[1])
    found = {k: [asyncio.run(evaluate(k, each)) for each in of] for k, of in plays.items()}
    Path(sys.argv[2]).write_text(json.dumps(found))
