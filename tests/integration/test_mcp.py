import asyncio
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from mcp_by_hand import RESULTS, serving
from support import read_metrics

import agentrl
from agentrl import Action, InputError, McpServer, Toolbox, ToolCall

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
SERVER = McpServer(COMMAND, env={"GREETING": "hello"})


@pytest.fixture(scope="module", autouse=True)
def closes_the_server():
    yield
    asyncio.run(SERVER.close())


class Letters(agentrl.Env):
    """Pays what the server answers."""

    async def reset(self, *, seed=None, options=None):
        self.toolbox = Toolbox(await SERVER.tools())
        return "Use many letters.", {"tools": self.toolbox.schemas}

    async def step(self, action):
        results = await self.toolbox.run(action.tool_calls)
        return results, float(results[0].content), False, False, {}


class AlwaysCalls(agentrl.Agent):
    """A random model cannot spell a call, so all that it says is an argument."""

    def act(self, reply):
        return Action("", [ToolCall("1", "distinct", {"text": reply.text})])


def call(server, name, **arguments):
    """Each in an event loop of its own."""

    async def run():
        return await Toolbox(await server.tools()).run([ToolCall("1", name, arguments)])

    return asyncio.run(run())[0]


def test_a_real_server_over_stdio_trains(recipe):
    recipe |= {"env": {"id": "test_mcp:Letters"}, "agent": {"id": "test_mcp:AlwaysCalls"}}
    agentrl.train(recipe, run={"steps": 3})
    assert [line["grad_norm"] > 0 for line in read_metrics(recipe["run"]["dir"])] == [True] * 3
    episodes = agentrl.read_episodes(recipe["run"]["dir"])
    assert {episode.ending for episode in episodes} == {"max_turns"}
    assert all(turn.reward == len(set(turn.reply)) for ep in episodes for turn in ep.turns)


def test_the_servers_schemas_are_offered_and_a_wrong_call_is_an_observation():
    schema = Toolbox(asyncio.run(SERVER.tools())).schemas[0]["function"]
    assert schema["description"] == "Count the different characters in a text."
    assert schema["parameters"]["required"] == ["text"]
    for wrong in (call(SERVER, "distinct"), call(SERVER, "distinct", text=[1])):
        assert wrong.failed and "text" in wrong.content


def test_a_crash_is_a_failure_and_the_next_episode_gets_a_new_server():
    first, greeting = call(SERVER, "about").content.split()
    assert greeting == "hello" and call(SERVER, "about").content.split()[0] == first
    with pytest.raises(Exception, match="Connection closed") as raised:
        call(SERVER, "crash")
    assert not isinstance(raised.value, agentrl.ToolError)
    second = call(SERVER, "about").content.split()[0]
    assert second != first and psutil.pid_exists(int(second))
    asyncio.run(SERVER.close())
    assert not psutil.pid_exists(int(second))


def test_a_server_at_a_url():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        process = subprocess.Popen(
            [*COMMAND, str(listening.fileno())], pass_fds=[listening.fileno()]
        )
        server = McpServer(f"http://127.0.0.1:{listening.getsockname()[1]}/mcp")
        try:
            assert call(server, "distinct", text="hello").content == "4"
        finally:
            asyncio.run(server.close())
            process.kill()
            process.wait()


def test_a_command_that_is_no_server_is_named(tmp_path):
    for command, cause in [
        ([str(tmp_path / "absent")], "No such file"),
        ([sys.executable, "-c", "pass"], "Connection closed"),
    ]:
        with pytest.raises(ConnectionError, match=f"no MCP server answers.*{cause}"):
            call(McpServer(command), "about")
    with pytest.raises(InputError, match="a command as a list"):
        McpServer("python server.py")


def test_a_token_every_page_all_content_and_a_restart():
    with serving() as served:
        with pytest.raises(ConnectionError, match="HTTP 401"):
            call(McpServer(served.url), "link")
        server = McpServer(served.url, headers={"Authorization": "Bearer a-token"})
        toolbox = Toolbox(asyncio.run(server.tools()))
        served.session = "second"
        link, plot = asyncio.run(toolbox.run([ToolCall("1", name, {}) for name in RESULTS]))
        asyncio.run(server.close())
    assert "file:///a.txt" in link.content and plot.content == '[image, not shown]\n{"peak": 7}'
