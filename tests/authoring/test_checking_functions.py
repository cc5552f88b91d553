"""`check-env` and `play` on functions that play through the gateway."""

import asyncio
import itertools
import json
import math

import openai
import pytest
from support import command

import agentrl

TLS = openai.DefaultHttpxClient()._transport._pool._ssl_context  # slow to build for each client
ECHO = {"type": "function", "function": {"name": "echo", "parameters": {"type": "object"}}}
COUNTER = itertools.count()


async def ask(base_url, *texts, **fields):
    messages = [{"role": "user", "content": t} if isinstance(t, str) else t for t in texts]
    http = openai.DefaultAsyncHttpxClient(verify=TLS, trust_env=False)
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", http_client=http) as client:
        answer = await client.chat.completions.create(model="any", messages=messages, **fields)
    return answer.choices[0].message


async def guess(task, base_url, fault=None):
    question = f"Say yes. ({next(COUNTER)})" if fault == "counts" else "Say yes."
    if fault == "overlaps":
        await asyncio.gather(ask(base_url, "One."), ask(base_url, "Two."))
    first = await ask(base_url, question)
    said = (await ask(base_url, question, first, "Sure? Say yes.")).content
    if fault == "parses":
        json.loads(said)
    won = said == "yes"
    reward = {"nan": math.nan, "length": won + min(len(said), 200) / 200}.get(fault, float(won))
    return {
        "prize" if fault == "keys" else "reward": reward,
        "rewards": {"won": won},
        "success": won,
    }


async def with_a_tool(task, base_url):
    """It goes on until a limit stops it, or a reply has no call."""
    chat = ["Call echo."]
    while (reply := await ask(base_url, *chat, tools=[ECHO])).tool_calls:
        chat += [reply, {"role": "tool", "content": "ok", "tool_call_id": reply.tool_calls[0].id}]
    return {"reward": float(len(chat) > 1), "success": len(chat) > 1}


def check(name, **options):
    env = {"options": options}
    agentrl.check_env(f"test_checking_functions:{name}", env=env, rollout={"max_turns": 4})


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "options"), [("guess", {}), ("guess", {"fault": "overlaps"}), ("with_a_tool", {})]
)
def test_a_sound_function_passes(name, options):
    check(name, **options)


@pytest.mark.parametrize(
    ("fault", "found"),
    [
        ("parses", r"actions: Given the action .*JSONDecodeError"),
        ("nan", "finite: "),
        ("keys", "contract: .*a dict must hold reward"),
        ("counts", "seeding: .*from reset"),
        ("length", "exploits: "),
    ],
)
def test_each_fault_is_found(fault, found):
    with pytest.raises(AssertionError, match=f"FAILED  {found}"):
        check("guess", fault=fault)


def test_a_person_can_answer_its_calls():
    shown = command("play", "test_checking_functions:guess", typed="no\nyes\n")
    assert shown.count("user | ") == 2 and "user | Sure? Say yes." in shown
    assert "1 (won 1)" in shown and "Total reward 1 (terminated, success)" in shown
