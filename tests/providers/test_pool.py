import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import trio

from espy import Agent, ProviderError, stream_completion
from espy.providers import pool
from tests.loopback import STALL, Reply
from tests.providers.driving import HI


def test_one_agent_serves_one_loop_after_another_and_each_closes_its_connections(server, wire):
    server.respond = lambda request: request.text.upper()
    agent = Agent(None, server.model(wire))
    assert [asyncio.run(agent.ask("a")), trio.run(agent.ask, "b"), asyncio.run(agent.ask("c"))] == [
        "A",
        "B",
        "C",
    ]
    assert len(server.requests) == 3
    anyio.run(server.wait_for_connections, 0)


def test_one_model_serves_several_threads_at_once(server):
    together = threading.Barrier(4, timeout=30)

    def respond(request):
        together.wait()
        return request.text.upper()

    server.respond, model = respond, server.model()
    with ThreadPoolExecutor(4) as threads:
        assert "".join(threads.map(lambda text: Agent(None, model).ask_sync(text), "abcdefgh")) == "ABCDEFGH"
    anyio.run(server.wait_for_connections, 0)


async def test_breaking_out_of_a_stream_blocks_nothing(server, wire):
    server.reply("one two three")
    server.reply("ok")
    agent = Agent(None, server.model(wire))
    async for _ in await agent.do_action(stream_completion, prompt="a"):
        break
    assert await agent.ask("b") == "ok"
    assert server.connections == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stream_can_be_advanced_and_closed_from_other_tasks(server, wire):
    server.reply(["one", STALL])
    stream = await Agent(None, server.model(wire)).do_action(stream_completion, prompt="a")
    assert await asyncio.create_task(anext(stream)) == "one"
    await asyncio.create_task(stream.aclose())
    await server.wait_for_connections(0)


@pytest.mark.parametrize("script", ["stall", "events"])
async def test_cancelling_closes_the_request(server, wire, script):
    server.stall() if script == "stall" else server.events(STALL)
    async with anyio.create_task_group() as group:
        group.start_soon(anext, server.model(wire).stream(HI))
        while not server.requests:
            await anyio.sleep(0.01)
        await anyio.sleep(0.02)
        group.cancel_scope.cancel()
    await server.wait_for_connections(0)


async def test_closing_a_model_closes_its_connections_and_leaves_it_usable(server):
    server.respond = lambda request: "ok"
    model = server.model()
    await model.complete(HI)
    await model.aclose()
    await server.wait_for_connections(0)
    assert (await model.complete(HI)).text == "ok"


async def test_connections_close_once_idle_or_once_their_model_is_gone(server, monkeypatch):
    monkeypatch.setattr(pool, "_SWEEP_SECONDS", 0.02)
    server.respond = lambda request: "ok"
    await server.model().complete(HI)
    gc.collect()
    await server.wait_for_connections(0)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.1)
    model = server.model()
    await model.complete(HI)
    await server.wait_for_connections(0)


async def test_requests_past_the_cap_queue_for_longer_than_the_timeout(server, monkeypatch):
    server.respond = lambda request: Reply("ok", delay=0.1)
    server.validate = False
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 3)
    async with anyio.create_task_group() as group:
        for model in [server.model(timeout=1), server.model("openai", timeout=1)] * 18:
            group.start_soon(model.complete, HI)
    assert (len(server.requests), server.connections) == (36, 3)


async def test_streams_that_nobody_reads_cannot_block_a_request_for_ever(server, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 1)
    server.reply(["one", STALL])
    server.reply("ok")
    unread = server.model().stream(HI)
    await anext(unread)
    with pytest.raises(ProviderError, match="close streams that nobody reads"):
        await server.model(timeout=0.1).complete(HI)
    await unread.aclose()
    assert (await server.model().complete(HI)).text == "ok"


async def test_a_proxy_in_the_environment_is_used_unless_the_host_is_exempt(server, monkeypatch):
    server.respond = lambda request: request.path
    monkeypatch.setenv("http_proxy", server.root)
    monkeypatch.setenv("no_proxy", "127.0.1")
    # Short spellings of the server's own address, which is never proxied under its usual names.
    proxied, exempt = (server.url.replace("127.0.0.1", host) for host in ("127.1", "127.0.1"))
    assert (await server.model(base_url=proxied).complete(HI)).text == f"{proxied}/chat/completions"
    assert (await server.model(base_url=exempt).complete(HI)).text == "/v1/chat/completions"
    assert (await server.model().complete(HI)).text == "/v1/chat/completions"
