"""The agents as MCP tools, through the MCP SDK's client, in the present protocol and the older one."""

from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from starlette.exceptions import HTTPException

from espy import Agent, ToolCall
from espy.flows import SelfConsistency
from espy.serve import create_app
from espy.toolkits import MCP
from tests.helpers import echoing, scripted
from tests.serve.driving import Stuck, http, raw_call

both_protocols = pytest.mark.parametrize("mode", ["auto", "legacy"])


@asynccontextmanager
async def connect(app, mode, **options):
    transport = streamable_http_client("http://localhost/mcp", http_client=http(app, **options))
    async with Client(transport, mode=mode) as client:
        yield client


@both_protocols
async def test_each_agent_is_a_tool_that_takes_a_prompt_and_its_listed_triggers(mode):
    voter = scripted("no", "yes", "yes", listeners=[("admin", print)])
    voter.around("vote", SelfConsistency(3))
    app = create_app({"voter": voter, "help desk": echoing()}, triggers=["vote"])
    async with connect(app, mode) as client:
        first, second = (await client.list_tools()).tools
        assert first.input_schema["properties"]["triggers"]["items"]["enum"] == ["vote"]
        assert (second.name, list(second.input_schema["properties"])) == ("help_desk", ["prompt"])
        assert (await client.call_tool("help_desk", {"prompt": "Hi"})).content[0].text == "re Hi"
        assert (await client.call_tool("voter", {"prompt": "?", "triggers": ["vote"]})).content[
            0
        ].text == "yes"
        for wrong in (
            {},
            {"prompt": 5},
            {"prompt": "?", "triggers": ["admin"]},
            {"prompt": "", "triggers": [[]]},
        ):
            assert (await client.call_tool("voter", wrong)).is_error
        with pytest.raises(MCPError, match="The tools are: voter, help_desk"):
            await client.call_tool("other", {"prompt": "Hi"})
    assert len(voter.model.requests) == 3


@both_protocols
async def test_prepare_sees_the_request_and_no_exception_reaches_the_client(mode, caplog):
    def prepare(request, fork):
        if request.headers["x-user"] != "ann":
            raise HTTPException(403, "Sign in first.")

    app = create_app(scripted(KeyError("SECRET"), "odd \ud800"), prepare=prepare)
    told = []
    for user in ("bob", "ann", "ann"):
        async with connect(app, mode, headers={"x-user": user}) as client:
            result = await client.call_tool("espy", {"prompt": "Hi"})
            told.append((result.is_error, result.content[0].text.partition(" The server's log")[0]))
    assert told == [(True, "Sign in first."), (True, "The agent failed."), (False, "odd \\ud800")]
    assert "SECRET" in caplog.text


@both_protocols
async def test_cancelling_a_call_cancels_its_forks_and_no_other_clients(port, mode):
    stuck = Stuck()
    url = port.serve(create_app(stuck.agent, triggers=["vote"])) + "/mcp"
    async with httpx2.AsyncClient(verify=False) as web, anyio.create_task_group() as others:
        ours = Client(streamable_http_client(url, http_client=web), mode=mode)
        theirs = Client(streamable_http_client(url, http_client=web), mode=mode)
        async with ours, theirs:
            others.start_soon(theirs.call_tool, "espy", {"prompt": "Hi"})
            async with anyio.create_task_group() as group:
                group.start_soon(ours.call_tool, "espy", {"prompt": "Hi", "triggers": ["vote"]})
                await stuck.until(4)
                group.cancel_scope.cancel()
            await stuck.until(1)
            assert (await ours.list_tools()).tools
            assert stuck.waiting == 1
            others.cancel_scope.cancel()
    await stuck.until(0)


async def test_a_hangup_cancels_an_older_clients_call():
    stuck = Stuck()
    params = {"name": "espy", "arguments": {"prompt": "Hi"}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    async with raw_call(create_app(stuck.agent), body, path="/mcp"):
        await stuck.until(1)
    assert stuck.waiting == 0


async def test_another_agent_uses_a_served_one_as_a_tool(port):
    url = port.serve(create_app(echoing(name="desk"), api_key="k3y"))
    async with MCP(f"{url}/mcp", headers={"authorization": "Bearer k3y"}) as toolkit:
        model = scripted(ToolCall("1", "desk", {"prompt": "Hi"}), "Done.").model
        await Agent(None, model, tools=[toolkit]).ask("Ask the desk.")
    assert model.requests[1].messages[-1].text == "re Hi"
