"""`espy serve`."""

import os
import re
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import httpx2
import openai
import pytest
import uvicorn
from mcp import Client, StdioServerParameters

from tests.cli.driving import detached, espy, home  # noqa: F401  They are fixtures.
from tests.loopback import Reply
from tests.serve.driving import HI, http, post, text_of
from tests.serve.test_port import wait_until
from tests.serve.threads import Caller

AGENTS = """
from contextlib import asynccontextmanager

from espy import Agent
from espy.testing import ScriptedModel

print("loading")
plain = Agent(None, ScriptedModel(lambda messages: print("thinking") or "Plain."))
plain.on(7, lambda agent: None)
many = {"a": plain, "b": plain}


async def build():
    return Agent(None, plain.model, name="built")


@asynccontextmanager
async def held():
    yield Agent(None, "openai-chat:test")
    print("closed")
"""
pytestmark = pytest.mark.usefixtures("agents_file")


@pytest.fixture
def agents_file(home, monkeypatch):  # noqa: F811
    (home / "agents.py").write_text(AGENTS)
    monkeypatch.delenv("ESPY_API_KEY", raising=False)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    yield
    sys.modules.pop("agents", None)


@pytest.fixture
def serve(espy, monkeypatch):  # noqa: F811
    """Run the command in this process, with `use(app)` in place of the server. It binds only to loopback."""
    bind = socket.create_server

    def run(*argv, use=None):
        async def instead(server, sockets):
            await use(server.config.app)

        with monkeypatch.context() as patch:
            patch.setattr(uvicorn.Server, "serve", instead)
            patch.setattr(socket, "create_server", lambda address, **_: bind(("127.0.0.1", address[1])))
            return espy("serve", *([] if "--port" in argv else ["--port", "0"]), *argv)

    return run


def test_it_serves_agents_dicts_and_functions_with_their_triggers(serve):
    async def use(app):
        listed = (await http(app).get("/v1/models")).json()["data"]
        assert [each["id"] for each in listed] == ["plain", "plain+7", "a", "a+7", "b", "b+7", "built"]
        assert text_of(await post(app, model="a+7")) == "Plain."

    done = serve("agents.py:plain", "agents.py:many", "agents.py:build", "--trigger", "7", use=use)
    assert done.status == 0, done.err
    assert "serving plain, a, b, built at http://127.0.0.1:" in done.err


def test_with_no_file_it_serves_a_model_with_a_vote(serve, server):
    async def use(app):
        assert text_of(await post(app, model="espy+vote")) == "Hello"

    server.respond = lambda request: "Hello"
    done = serve("--vote", "3", "-s", "Be terse.", use=use)
    assert done.status == 0, done.err
    assert [request.messages[0]["content"] for request in server.requests] == ["Be terse."] * 3


def test_another_address_needs_a_key_or_a_flag(serve, monkeypatch):
    async def use(app):
        headers = {"host": "chat.example", "origin": "https://app.example"}
        seen.append((await post(app, model="plain", headers=headers)).status_code)

    seen = []
    for host in ("0.0.0.0", "::", "", "192.0.2.1", "chat.example"):
        done = serve("agents.py:plain", "--host", host)
        assert done.status == 1
        assert "Set ESPY_API_KEY, or pass --no-key" in done.err
    everywhere = ["agents.py:plain", "--host", "0.0.0.0"]
    allowed = ["--allow-host", "chat.example", "--allow-origin", "https://app.example"]
    assert "--allow-host" in serve(*everywhere, "--no-key", use=use).err
    serve(*everywhere, *allowed, "--no-key", use=use)
    monkeypatch.setenv("ESPY_API_KEY", "k3y")
    serve(*everywhere, *allowed, use=use)
    assert seen == [421, 200, 401]
    monkeypatch.setenv("ESPY_API_KEY", "")
    assert "key is empty" in serve(*everywhere).err


def test_a_mistake_is_one_line(serve, server):
    cases = {
        "must be an Agent": ["tools.py:number"],
        "Two agents are named 'plain'": ["agents.py:plain", "agents.py:plain"],
        "trigger 'rag'": ["--trigger", "rag"],
        "--vote would run pay": ["tools.py:clerk", "--vote", "3"],
        "--port takes": ["--port", "70000"],
        "Address already in use": ["--port", str(server.server_address[1])],
    }
    for said, argv in cases.items():
        done = serve(*argv)
        assert done.status == 1
        assert said in done.said[-1]


def test_sigterm_lets_running_requests_finish_until_the_drain_ends(server, monkeypatch):
    go_on = threading.Event()
    server.respond = lambda request: Reply(["One", go_on if request.text == "Hi" else 600, " two"])
    monkeypatch.setenv("ESPY_API_KEY", "k3y")
    params = {"name": "held", "arguments": {"prompt": "Hi"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) != 0

    with (
        detached("serve", "agents.py:held", "--port", "0", "--drain", "3") as process,
        ThreadPoolExecutor() as pool,
    ):
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            with openai.OpenAI(base_url=f"{url}/v1", api_key="k3y") as sdk:
                stream = sdk.chat.completions.create(model="held", messages=HI, stream=True)
                slow = [{"role": "user", "content": "Slowly"}]
                endless = sdk.chat.completions.create(model="held", messages=slow, stream=True)
                mcp = pool.submit(
                    httpx2.post, f"{url}/mcp", json=call, headers={"authorization": "Bearer k3y"}
                )
                wait_until(lambda: len(server.requests) == 3)
                process.terminate()
                wait_until(refuses_connections)
                go_on.set()
                assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "One two"
                assert mcp.result().json()["result"]["content"][0]["text"] == "One two"
                with pytest.raises((httpx.RemoteProtocolError, httpx2.RemoteProtocolError, openai.APIError)):
                    list(endless)
            process.wait(timeout=30)
            out, err = process.communicate()
            assert (process.returncode, out) == (0, "closed\n"), err
        finally:
            process.kill()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_stdio_speaks_mcp_even_if_the_agent_prints(anyio_backend, caplog):
    arguments = ["-m", "espy", "serve", "agents.py:plain", "--stdio"]
    async with Client(
        StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    ) as client:
        assert (await client.call_tool("plain", {"prompt": "Hi"})).content[0].text == "Plain."
    assert caplog.records == []


@pytest.mark.parametrize("options", [[], ["--store", "chat.db"]])
def test_threads_outlast_the_server_only_in_a_store(serve, home, monkeypatch, options):  # noqa: F811
    (home / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(home / "temporary"))
    lengths = []

    async def use(app):
        caller = Caller(app, model="plain")
        await caller.run("Hi")
        lengths.append(len(await caller.said()))

    for _ in range(2):
        assert "to chat, open http://127.0.0.1:" in serve("agents.py:plain", *options, use=use).err
    assert lengths == [2, 4 if options else 2]
    assert list((home / "temporary").iterdir()) == []


def test_a_store_that_cannot_be_used_is_reported_at_the_start(serve):
    done = serve("agents.py:plain", "--store", "agents.py")
    assert (done.status, "cannot be used" in done.err) == (1, True)
