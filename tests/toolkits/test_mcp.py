import logging
import os
import shlex
import signal
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager

import anyio
import pytest
import uvicorn
from mcp import StdioServerParameters, types
from mcp.server import Server

from espy import Agent, EspyError, Image, ToolCall, ToolError
from espy.testing import ScriptedModel
from espy.toolkits import MCP
from tests.toolkits import mcp_server
from tests.toolkits.servers import named

SCRIPT = mcp_server.__file__
HEADERS = {"Authorization": "Bearer test-key"}


@contextmanager
def serving(sse=False, **options):
    tools = mcp_server.make_server()
    app = tools.sse_app(sse_path="/mcp") if sse else tools.streamable_http_app(**options)

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"authorization", b"Bearer test-key") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})

    server = uvicorn.Server(uvicorn.Config(guarded, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url():
    with serving() as url:
        yield url


@pytest.mark.parametrize("transport", ["stdio", "http", "in process"])
async def test_tools_errors_and_images_over_each_transport(transport, url):
    kit = {
        "stdio": lambda: MCP(sys.executable, args=[SCRIPT], max_chars=100),
        "http": lambda: MCP(url, headers=HEADERS, max_chars=100),
        "in process": lambda: MCP(mcp_server.make_server(), max_chars=100),
    }[transport]()
    async with kit:
        add, repeat, fail, chart, *_ = kit.tools
        assert (add.description, add.parameters["required"]) == ("Add two numbers.", ["a"])
        assert (add.repeatable, repeat.repeatable, repeat.name) == (True, False, "text_repeat")
        assert "[Cut after 100 of 2,000,000" in await repeat.run({"text": "ab", "times": 10**6})
        text, image = await chart.run({})
        assert (text, image) == ("Sales\n[audio/wav content, which cannot be shown]", Image(mcp_server.PNG))
        with pytest.raises(ToolError, match="out of paper"):
            await fail.run({})
        with pytest.raises(ToolError, match="valid integer"):
            await add.run({"a": "one"})

        agent = Agent("", ScriptedModel([ToolCall("1", "add", {"a": 2, "b": 3}), "Five."]), tools=[kit])
        assert await agent.ask("2 + 3?") == "Five."
        assert agent.messages[2].text == "5"


def paged(pages):
    async def list_tools(context, params):
        names, cursor = pages[params and params.cursor]
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in names]
        return types.ListToolsResult(tools=tools, next_cursor=cursor)

    return Server("paged", on_list_tools=list_tools)


async def test_every_page_of_tools_is_read_and_an_endless_list_is_refused():
    async with MCP(paged({None: (["a", "b"], "2"), "2": ([], "3"), "3": (["c"], None)}), prefix="x_") as kit:
        assert [each.name for each in kit.tools] == ["x_a", "x_b", "x_c"]
    with pytest.raises(EspyError, match="does not end"):
        async with MCP(paged({None: (["a"], "2"), "2": (["b"], "2")})):
            pass


async def test_outside_the_block_it_says_how_to_connect():
    kit = MCP(mcp_server.make_server())
    with pytest.raises(ValueError, match="async with MCP"):
        Agent("", ScriptedModel([]), tools=[kit])
    async with kit:
        add = kit.tools[0]
    with pytest.raises(ToolError, match="async with MCP"):
        await add.run({"a": 1})
    async with kit:
        assert await add.run({"a": 1}) == "2"


async def test_errors_and_cancellation_leave_the_block_as_themselves(url):
    with pytest.raises(KeyError, match="mine"):
        async with MCP(url, headers=HEADERS):
            raise KeyError("mine")
    with anyio.CancelScope() as scope:
        async with MCP(url, headers=HEADERS) as kit:
            scope.cancel()
            await named(kit.tools, "wait").run({})
    assert scope.cancelled_caught


async def test_a_call_times_out_and_the_next_one_works():
    async with MCP(mcp_server.make_server(), timeout=0.5) as kit:
        with pytest.raises(ToolError, match=r"timed out after 0\.5 s.*may have taken effect"):
            await named(kit.tools, "wait").run({})
        assert await kit.tools[0].run({"a": 1}) == "2"


async def test_a_command_gets_its_own_variables_and_its_death_is_an_error_result(monkeypatch):
    monkeypatch.setenv("PARENT_ONLY", "leaked")
    async with MCP(command=shlex.join([sys.executable, SCRIPT]), env={"SERVICE_TOKEN": "test-key"}) as kit:
        pid, *variables = (await named(kit.tools, "process").run({})).split()
        assert variables == ["[hidden]", "None"]
        os.kill(int(pid), signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(ToolError, match=r"failed|has gone"):
                await kit.tools[0].run({"a": 1})


@pytest.fixture
def mortal():
    with ExitStack() as stack:
        yield stack.enter_context(serving(json_response=True)), stack.close


async def test_an_http_answer_is_bounded_and_a_lost_server_is_an_error_result(monkeypatch, mortal):
    monkeypatch.setattr("espy.toolkits.mcp.MAX_MESSAGE_BYTES", 2**20)
    url, stop = mortal
    async with MCP(url, headers=HEADERS) as kit:
        with pytest.raises(ToolError, match="over the limit of 1 MiB"):
            await kit.tools[1].run({"text": "ab", "times": 10**6})
        assert await kit.tools[0].run({"a": 1}) == "2"
        await anyio.to_thread.run_sync(stop)
        with pytest.raises(ToolError, match="failed"):
            await kit.tools[0].run({"a": 1})


async def test_keys_are_in_no_result_or_log(url, caplog):
    caplog.set_level(logging.DEBUG, "httpx2")
    caplog.set_level(logging.DEBUG, "mcp.client")
    async with MCP(url=f"{url}?key=url-secret", headers=HEADERS) as kit:
        assert await kit.tools[1].run({"text": "test-key url-secret"}) == "[hidden] [hidden]"
    assert "key=[hidden]" in caplog.text
    assert "url-secret" not in caplog.text


async def test_a_server_that_cannot_be_used_is_one_clear_error(url, tmp_path):
    (tmp_path / "silent.py").write_text("import sys; sys.stdin.read()")
    cases = {
        "401": MCP(url, headers={"Authorization": "Bearer wrong-key"}),
        "No such file": MCP(StdioServerParameters(command=str(tmp_path / "missing"))),
        "closed": MCP([sys.executable, "-c", "pass"]),
        "timed out": MCP(tmp_path / "silent.py", timeout=0.2),
    }
    for reason, kit in cases.items():
        with pytest.raises(EspyError, match=f"Could not connect.*{reason}"):
            async with kit:
                pass


@pytest.mark.parametrize(
    "options", [{}, {"command": "x", "headers": HEADERS}, {"url": "http://127.0.0.1", "args": ["a"]}]
)
def test_options_that_do_not_fit_are_refused(options):
    with pytest.raises(TypeError):
        MCP(**options)
