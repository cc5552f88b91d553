"""Real OpenEnv servers. The oracle is the package's own client."""

import asyncio
import json
import random
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from agentrl_envs.openenv import OpenEnv
from agentrl_envs.openenv.session import ServerError
from aiohttp import web
from aiohttp.test_utils import TestServer as Stage
from openenv_servers import serving

import agentrl
from agentrl import Action, ToolCall


@pytest.fixture(scope="module")
def url():
    with serving("openenv_games:app", Path(__file__).parent) as url:
        yield url


@asynccontextmanager
async def opened(url, seed=0, given=None, **options):
    env = OpenEnv(url=url, **options)
    try:
        yield env, *await env.reset(seed=seed, options=given)
    finally:
        await env.close()


def play(url, replies=(), **options):
    async def episode():
        async with opened(url, **options) as (env, opening, info):
            return opening, info, [await env.step(reply) for reply in replies]

    return asyncio.run(episode())


def calling(*amounts):
    return Action("", [ToolCall(f"c{n}", "add", {"amount": a}) for n, a in enumerate(amounts)])


def walk(rng):
    move = {"direction": rng.choice(["left", "right"]), "steps": rng.randint(1, 3)}
    return f"I go:\n```json\n{json.dumps(move)}\n```", move


def spell(rng):
    return (word := str(rng.randrange(10))), {"word": word}


def adder(rng):
    arguments = {"amount": rng.choice([1, 2, 3, "many"])}
    typed = {"type": "call_tool", "tool_name": "add", "arguments": arguments}
    return calling(arguments["amount"]), typed


@pytest.mark.parametrize("game", [walk, spell, adder])
def test_rewards_and_endings_equal_those_of_the_packages_client(url, game):
    seen = set()
    for seed in range(6):
        rng = random.Random(seed)
        replies, actions = zip(*(game(rng) for _ in range(12)), strict=True)
        _, _, steps = play(f"{url}/{game.__name__}", replies, seed=seed)
        asked = {"seed": seed, "actions": actions}
        expected = httpx2.post(f"{url}/oracle/{game.__name__}", json=asked, timeout=60).json()
        assert [[reward, is_over] for _, reward, is_over, _, _ in steps] == expected
        seen |= {reward for reward, _ in expected}
    assert len(seen) > 1


def test_the_model_sees_the_actions_schema_and_the_fields_but_no_metadata(url):
    opening, info, _ = play(f"{url}/walk", seed=1)
    assert '"enum": ["left", "right"]' in opening and opening.endswith("position: 0\nhint: left")
    assert "goal" not in opening and "metadata" not in opening and info["metadata"]["goal"] < 0
    assert play(f"{url}/walk", seed=1, show=["hint"], prompt="{{ observation }}")[0] == "left"
    assert play(f"{url}/spell/")[0] == "Say 6."
    with pytest.raises(agentrl.InputError, match="Did you mean 'hint'"):
        play(f"{url}/walk", show=["hints"])


def test_reset_gets_the_options_of_its_split_and_the_tasks_row(url):
    options = {"options": {"start": 1}, "eval_options": {"start": 2}}
    given = ({"split": "train"}, {"split": "eval"}, {"split": "eval", "task": {"start": 9}})
    openings = [play(f"{url}/walk", given=each, **options)[0] for each in given]
    assert [text.splitlines()[-2] for text in openings] == [f"position: {n}" for n in (1, 2, 9)]


def test_an_action_that_does_not_fit_is_explained_and_the_session_goes_on(url):
    wrong = {
        "Left!": "no JSON object",
        '{"direction": left}': "not valid JSON",
        '{"direction": "left", "steps": 9}': "steps: Input should be less than or equal to 3",
        '{"direction": "left", "steps": 1, "fast": 1}': "fast: Extra inputs",
        "{}": "direction: Field required",
    }
    _, _, (*refused, last) = play(f"{url}/walk", [*wrong, '{"direction": "left", "steps": 1}'])
    for (text, *rest), said in zip(refused, wrong.values(), strict=True):
        assert said in text and rest[:3] == [0, False, False]
    assert last[0].startswith("position: -1")


def test_an_mcp_environment_gives_its_tools(url):
    _, info, steps = play(f"{url}/adder", [calling(1, "many", 2), calling(5, 1), Action("Bye.")])
    (tool,) = info["tools"]
    assert tool["function"]["parameters"]["required"] == ["amount"]
    first, second = ([message.content for message in step[0]] for step in steps[:2])
    assert first[::2] == ["The total is 1.", "The total is 3."] and "valid integer" in first[1]
    assert second == ["The total is 8.", "Not run, since the episode is over."]
    assert [step[1:3] for step in steps] == [(5 / 8, False), (1, True), (0, True)]


@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        ("once", ServerError, "the disk is full"),
        ("raise", agentrl.ActionError, "invalid literal"),
        ("observation", agentrl.ActionError, "VALIDATION_ERROR.*text"),
    ],
)
def test_only_an_error_that_a_replay_repeats_can_be_the_models(url, fault, error, said):
    with pytest.raises(error, match=said):
        play(f"{url}/spell", ["one"], options={"fault": fault})


def test_episodes_take_turns_on_a_server_with_one_session(url, recipe):
    recipe["env"] = {"id": "openenv", "options": {"url": f"{url}/single"}}
    with agentrl.Session(recipe) as session:
        episodes = [episode for group in session.rollout() for episode in group]
    assert [episode.ending for episode in episodes] == ["terminated"] * 8

    async def one_too_many():
        async with opened(f"{url}/single"), opened(f"{url}/single", wait=0):
            pass

    with pytest.raises(ServerError, match=r"no free session.*rollout\.concurrency=1"):
        asyncio.run(one_too_many())
    play(f"{url}/single", wait=0)  # neither has kept the session


def test_a_server_that_is_down_stops_the_run_with_the_cause(url, recipe):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        recipe["env"] = {"id": "openenv", "options": {"url": down}}
        with pytest.raises(agentrl.RunError, match=f"no OpenEnv server answers at {down}"):
            agentrl.train(recipe, run={"steps": 5})
    with pytest.raises(ServerError, match=r"no OpenEnv server answers.*404"):
        play(f"{url}/nothing")


def test_pings_are_answered_between_turns_and_a_dropped_connection_is_named():
    async def scene():
        ponged = asyncio.Event()

        async def schema(_):
            return web.json_response({"action": {"properties": {"word": {"type": "string"}}}})

        async def session(request):
            connection = web.WebSocketResponse(autoping=False)
            await connection.prepare(request)
            await connection.receive()
            seen = {"observation": {"text": "Hi."}, "reward": None, "done": False}
            await connection.send_json({"type": "observation", "data": seen})
            await connection.ping()
            if (await connection.receive()).type is web.WSMsgType.PONG:
                ponged.set()
            await connection.receive()
            request.transport.abort()
            return connection

        app = web.Application()
        app.add_routes([web.get("/schema", schema), web.get("/ws", session)])
        async with Stage(app) as server, opened(str(server.make_url(""))) as (env, _, _):
            await asyncio.wait_for(ponged.wait(), 60)
            with pytest.raises(ServerError, match="closed the connection"):
                await env.step("Hello.")

    asyncio.run(scene())


@pytest.mark.filterwarnings("ignore:.*(signal|endings)")  # made-up actions are rarely valid
@pytest.mark.parametrize("game", ["walk", "spell"])
def test_check_env_passes(url, game):
    agentrl.check_env(
        "openenv", env={"options": {"url": f"{url}/{game}"}}, rollout={"max_turns": 3}
    )
