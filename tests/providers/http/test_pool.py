import asyncio
import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

import anyio
import pytest
import trio

from espy import Agent, ProviderError, stream_completion
from espy.providers.http import pool
from tests.loopback import STALL, Raw, Reply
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


async def test_an_idle_connection_keeps_no_task_and_is_replaced_once_expired(server, monkeypatch):
    server.respond = lambda request: "ok"
    model, before = server.model(), len(anyio.get_running_tasks())
    await model.complete(HI)
    assert len(anyio.get_running_tasks()) <= before
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    await model.complete(HI)
    await server.wait_for_connections(1)
    assert server.connections == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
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


@pytest.mark.parametrize("how", ["scope", "task"])
async def test_cancelling_at_any_moment_leaks_no_connection_or_slot(
    server, wire, how, anyio_backend, monkeypatch
):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 2)
    server.validate = False
    server.respond = lambda request: Raw([b"{}"], 429) if len(server.requests) % 3 == 0 else "a b c"
    model = server.model(wire, timeout=5)

    async def read():
        with suppress(ProviderError):
            async with aclosing(model.stream(HI)) as pieces:
                return [piece async for piece in pieces]

    await read()
    for turns in range(50):
        async with anyio.create_task_group() as group:
            native = asyncio.create_task(read()) if (how, anyio_backend) == ("task", "asyncio") else None
            group.start_soon(anyio.sleep_forever if native else read)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
            if native:
                native.cancel()
        if native:
            await asyncio.wait([native])
    together = threading.Barrier(2, timeout=5)
    server.respond = lambda request: str(together.wait()) if request.text == "both" else "late"
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(Agent(None, model).ask, "both")
    await model.aclose()
    await server.wait_for_connections(0)


async def test_a_connection_that_the_server_closed_while_idle_is_replaced_without_a_retry(server):
    server.respond = lambda request: "ok"
    model = server.model()
    await model.complete(HI)
    next(iter(server.sockets)).shutdown(socket.SHUT_RDWR)
    await server.wait_for_connections(0)
    assert ((await model.complete(HI)).text, len(server.requests)) == ("ok", 2)
