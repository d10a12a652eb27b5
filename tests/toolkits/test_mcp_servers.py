"""MCP servers and `mcpServers` entries as they are found in the wild."""

import json
import sys

import anyio
import httpx2
import pytest

from espy import EspyError
from espy.toolkits import MCP
from tests.toolkits import mcp_server
from tests.toolkits.test_mcp import HEADERS, serving

# A server on no SDK, which lists the tools in its first argument and echoes a call's `result`.
LAX_SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    answers = {
        "initialize": {
            "protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
            "serverInfo": {"name": "lax", "version": "1"},
        },
        "tools/list": {"tools": json.loads(sys.argv[1])},
        "tools/call": request.get("params", {}).get("arguments", {}).get("result"),
    }
    if "id" in request:
        answer = answers.get(request["method"])
        outcome = {"result": answer} if answer else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)
"""


def lax(*tools):
    return MCP(type="stdio", command=sys.executable, args=["-S", "-c", LAX_SERVER, json.dumps(tools)])


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


async def test_a_faulty_tool_never_loses_the_others(caplog):
    mendable = [
        {"name": "untyped", "inputSchema": {"properties": {"a": {"type": "string"}}}},
        {"name": "bare"},
        {"name": "nulls", "inputSchema": {"type": None, "properties": None, "required": None}},
        {"name": "anything", "inputSchema": {"properties": {"a": True}, "required": True}},
        {"name": "output", "inputSchema": {}, "outputSchema": {"properties": {}}},
    ]
    async with lax(*mendable, {"name": "broken", "inputSchema": "text"}, {"inputSchema": {}}) as kit:
        assert [each.name for each in kit.tools] == [each["name"] for each in mendable]
        assert kit.tools[0].parameters == {"type": "object", "properties": {"a": {"type": "string"}}}
    assert "'broken' is left out" in caplog.text


async def test_structured_content_is_shown_unless_there_is_text():
    async with lax({"name": "echo", "inputSchema": {"type": "object"}}) as kit:
        for text, shown in [("", '{"n": 1}'), (" \n", '{"n": 1}'), ("One.", "One.")]:
            result = {"content": [{"type": "text", "text": text}], "structuredContent": {"n": 1}}
            assert await kit.tools[0].run({"result": result}) == shown


async def test_an_entry_is_read_as_other_clients_write_it(url):
    entry = {"type": "streamable-http", "serverUrl": url, "headers": HEADERS, "autoApprove": [], "env": {}}
    async with MCP(**entry, includeTools=["add", "fail"], disabledTools=["fail"], disabled=False) as kit:
        assert [each.name for each in kit.tools] == ["add"]
    async with MCP(command="no-such-program", disabled=True) as kit:
        assert kit.tools == []


async def test_the_older_sse_transport_works():
    with serving(sse=True) as url:
        async with MCP(type="sse", url=url, headers=HEADERS) as kit:
            assert await kit.tools[0].run({"a": 1}) == "2"


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"command": "x", "type": "pigeon"}, "pigeon"),
        ({"command": "x", "type": "http"}, "needs a url"),
        ({"command": "x", "envFile": ".env"}, "envFile"),
        ({"command": "x", "excludeTools": "add"}, "excludeTools is a list"),
        ({"url": "http://127.0.0.1", "auth": "a token"}, "auth= goes with"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_refused(options, reason):
    with pytest.raises((TypeError, ValueError), match=reason):
        MCP(**options)


class SignIn(httpx2.Auth):
    """As OAuth does, it gets its token only after a 401."""

    def __init__(self, token):
        self.token = token

    def auth_flow(self, request):
        response = yield request
        if response.status_code == 401:
            request.headers["authorization"] = f"Bearer {self.token}"
            yield request


async def test_auth_sees_the_401_and_its_token_is_hidden(url):
    async with MCP(url, auth=SignIn("test-key")) as kit:
        assert await kit.tools[1].run({"text": "test-key"}) == "[hidden]"
    with pytest.raises(EspyError, match="401"):
        await MCP(url, auth=SignIn("wrong-key")).connect()


async def test_it_is_opened_used_and_closed_in_different_tasks():
    kit = MCP(mcp_server.make_server())

    async def use():
        assert await kit.tools[0].run({"a": 1}) == "2"

    for cell in (kit.connect, use, kit.aclose, kit.aclose):
        async with anyio.create_task_group() as group:
            group.start_soon(cell)
    with pytest.raises(ValueError, match="not connected"):
        await use()
