"""Responses, byte for byte."""

import asyncio
import gc
import json
import random
import socket
import time
import weakref
from contextlib import aclosing

import anyio
import pytest

from espy import Agent, IncompleteReplyError, Message, ProviderError, Request, stream_completion
from tests.loopback import STALL, Raw
from tests.providers.driving import HI
from tests.providers.rendering import delta, sse

BODY = json.dumps({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}]}).encode()
OK = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n"
LENGTH = b"content-length: %d\r\n" % len(BODY)
CHUNKED = b"transfer-encoding: chunked\r\n"
WHOLE = OK + LENGTH + b"\r\n" + BODY
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data, after_size=b""):
    return b"%x%b\r\n%b\r\n" % (len(data), after_size, data)


READABLE = {
    "a length": WHOLE,
    "the length twice": OK + LENGTH + LENGTH + b"\r\n" + BODY,
    "no reason": WHOLE.replace(b" OK", b""),
    "bare line feeds": WHOLE.replace(b"\r\n", b"\n"),
    "interim responses": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: </a>\r\n\r\n" + WHOLE,
    "a folded header": OK + b"x-note: one\r\n two\r\n" + LENGTH + b"\r\n" + BODY,
    "a header that is not ASCII": OK + b"x-note: caf\xe9\r\n" + LENGTH + b"\r\n" + BODY,
    "a chunk extension": OK + CHUNKED + b"\r\n" + chunk(BODY, b";a=b") + chunk(b""),
    "space after a size": OK + CHUNKED + b"\r\n" + chunk(BODY, b" ") + chunk(b""),
    "a trailer": OK + CHUNKED + b"\r\n" + chunk(BODY) + b"0\r\ncontent-encoding: gzip\r\n\r\n",
    "chunks and a length": OK + b"content-length: 1\r\n" + CHUNKED + b"\r\n" + chunk(BODY) + chunk(b""),
}
BROKEN = {
    "another protocol": b"SSH-2.0-OpenSSH_9.6\r\n\r\n",
    "half a head": OK,
    "a short body": WHOLE[:-1],
    "no last chunk": OK + CHUNKED + b"\r\n" + chunk(BODY),
    "a bad chunk size": OK + CHUNKED + b"\r\nxyz\r\n" + BODY,
    "two lengths": OK + LENGTH + b"content-length: 1\r\n\r\n" + BODY,
    "an upgrade": b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n",
}


@pytest.mark.parametrize("name", READABLE)
async def test_a_response_is_read_wherever_the_network_cuts_it(server, name):
    data = READABLE[name]
    model = server.model(timeout=30)
    for cut in [0, *random.Random(name).sample(range(1, len(data)), 4)]:
        server.raw(data[:cut], 0.002, data[cut:], status=None)
        assert (await model.complete(HI)).text == "ok"
        await model.aclose()


async def test_a_body_with_no_length_ends_when_the_server_hangs_up(server):
    server.raw(OK.replace(b"1.1", b"1.0") + b"\r\n" + BODY[:9], 0.01, BODY[9:], status=None)
    assert (await server.model().complete(HI)).text == "ok"


@pytest.mark.parametrize("name", BROKEN)
async def test_a_broken_response_is_worth_a_retry_and_its_connection_is_closed(server, name):
    server.raw(BROKEN[name], status=None)
    server.reply("ok")
    model = server.model()
    with pytest.raises(ProviderError, match=r"The connection to .* broke") as caught:
        await model.complete(HI)
    assert (caught.value.code, caught.value.retryable) == ("connection_error", True)
    assert ((await model.complete(HI)).text, server.connections) == ("ok", 2)


async def test_headers_without_end_are_refused(server):
    server.raw(OK, b"x-filler: %b\r\n" % (b"x" * 1000) * 300, STALL, status=None)
    with pytest.raises(ProviderError, match="broke before a reply came"):
        await server.model().complete(HI)


async def test_a_connection_that_the_server_means_to_close_is_not_used_again(server):
    server.raw(OK + b"connection: close\r\n" + LENGTH + b"\r\n" + BODY, STALL, status=None)
    server.reply("next")
    model = server.model()
    assert [(await model.complete(HI)).text for _ in range(2)] == ["ok", "next"]


@pytest.mark.parametrize("pause", [0, 0.01])
async def test_a_response_that_nobody_asked_for_is_not_the_next_reply(server, pause):
    extra = WHOLE.replace(b'"ok"', b'"no"')
    server.raw(*([WHOLE, pause, extra] if pause else [WHOLE + extra]), STALL, status=None)
    server.reply("next")
    model = server.model()
    assert (await model.complete(HI)).text == "ok"
    await anyio.sleep(20 * pause)
    assert (await model.complete(HI)).text == "next"


async def test_a_hang_up_is_noticed_even_if_the_loop_was_busy(server):
    server.respond = lambda request: "ok"
    model = server.model()
    await model.complete(HI)
    next(iter(server.sockets)).shutdown(socket.SHUT_RDWR)
    while server.open_connections:
        time.sleep(0.005)
    assert (await model.complete(HI)).text == "ok"


async def test_text_before_a_broken_chunk_is_delivered(server):
    server.raw(STREAM + chunk(sse(delta({"content": "a"}))) + b"xyz\r\n", STALL, status=None)
    async with aclosing(server.model().stream(HI)) as pieces:
        assert await anext(pieces) == "a"
        with pytest.raises(IncompleteReplyError):
            await anext(pieces)


@pytest.mark.parametrize("cut", [1, 4, 8, 11])
async def test_pieces_that_came_together_are_given_apart_and_at_once(server, cut):
    events = [sse(delta({"content": text})) for text in "abcd"]
    whole = STREAM + b"".join(map(chunk, events))
    at = whole.index(events[2]) - 8 + cut
    server.respond = lambda _: Raw([whole[:at], 0.01, whole[at:], STALL], status=None)
    agent = Agent(None, server.model())
    async with await agent.do_action(stream_completion, prompt="go") as stream:
        assert [await anext(stream) for _ in events] == list("abcd")


async def test_a_slow_reader_holds_the_server_back_and_loses_nothing(server):
    words = [f"{number} " * 20_000 for number in range(100, 500)]
    sent = []

    def parts():
        for word in words:
            yield sse(delta({"content": word}))
            sent.append(word)
        yield sse(delta({}, "stop"))

    server.respond = lambda _: Raw(parts(), headers={"content-type": "text/event-stream"})
    async with aclosing(server.model().stream(HI)) as pieces:
        first = await anext(pieces)
        await anyio.sleep(0.5)
        assert len(sent) < len(words)
        *rest, _ = [piece async for piece in pieces]
    assert [first, *rest] == words


async def test_a_request_larger_than_the_sockets_buffers_arrives_whole(server):
    server.respond = lambda request: str(len(request.text))
    request = Request(messages=(Message("user", "x" * 8_000_000),))
    model = server.model()
    assert [(await model.complete(request)).text for _ in range(2)] == ["8000000"] * 2
    assert server.connections == 1


async def test_a_line_break_in_a_header_from_the_environment_is_never_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "team\r\nx-admin: yes")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    with pytest.raises(ProviderError, match=r"(?i)illegal"):
        await server.model("openai").complete(HI)
    assert not server.requests


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_idle_connection_keeps_no_agent_alive(server):
    server.reply("ok")
    model = server.model()
    agent = Agent(None, model)
    await agent.ask("go")
    gone = weakref.ref(agent)
    del agent
    for _ in range(200):  # asyncio keeps the call's cancelled timers until it has many of them.
        asyncio.get_running_loop().call_later(60, print).cancel()
    await asyncio.sleep(0)
    gc.collect()
    assert (gone(), server.open_connections) == (None, 1)


async def test_the_timeout_is_for_each_silence_and_not_for_the_whole_stream(server):
    server.events(*[delta({"content": "a"}), 0.05] * 14, delta({}, "stop"))
    *_, reply = [each async for each in server.model(timeout=0.5).stream(HI)]
    assert reply.text == "a" * 14


async def test_a_connection_takes_on_a_shorter_timeout(server):
    patient = server.model(timeout=600)
    server.reply("ok")
    server.events(delta({"content": "a"}), STALL)
    await patient.complete(HI)
    with anyio.fail_after(30), pytest.raises(ProviderError, match="timed out"):
        async for _ in server.model(timeout=0.2).stream(HI):
            pass
    assert server.connections == 1


async def test_a_connection_takes_on_a_longer_timeout(server):
    hasty = server.model(timeout=0.5)
    server.reply("quick")
    server.reply("slow", delay=0.6)
    await hasty.complete(HI)
    assert (await server.model(timeout=600).complete(HI)).text == "slow"
    assert server.connections == 1


async def test_a_connection_that_sat_idle_past_its_timeout_can_still_time_out(server):
    model = server.model(timeout=0.5)
    server.reply("ok")
    server.events(delta({"content": "a"}), STALL)
    await model.complete(HI)
    await anyio.sleep(0.55)
    with anyio.fail_after(30), pytest.raises(ProviderError, match="timed out"):
        async for _ in model.stream(HI):
            pass
    assert server.connections == 1


async def test_a_request_that_asks_to_close_is_the_last_on_its_connection(server):
    server.respond = lambda _: "ok"
    model = server.model(headers={"Connection": "close"})
    assert [(await model.complete(HI)).text for _ in range(2)] == ["ok"] * 2
    assert server.connections == 2
