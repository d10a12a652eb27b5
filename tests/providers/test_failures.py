import gc
import json
import socket
import time
import traceback
import weakref
from email.utils import formatdate

import anyio
import pytest

from espy import (
    ActionTimeoutError,
    Agent,
    AuthError,
    ContextOverflowError,
    ProviderError,
    RateLimitError,
    RefusalError,
)
from espy.providers import exchange
from espy.providers.http import sse
from espy.testing import ScriptedModel
from tests.loopback import KEY, STALL, Raw
from tests.providers.driving import HI, agent_on
from tests.providers.rendering import delta

HTML = b"<!doctype html>\n<html><head><title>Bad gateway</title></head>" + b"<p>sorry</p>" * 999


async def failure_of(model):
    with pytest.raises(ProviderError) as caught:
        await model.complete(HI)
    return caught.value


@pytest.mark.parametrize(
    ("status", "fields", "kind", "retryable"),
    [
        (401, {}, AuthError, False),
        (404, {"code": "model_not_found"}, ProviderError, False),
        (429, {"code": "rate_limit_exceeded"}, RateLimitError, True),
        (429, {"code": "insufficient_quota"}, ProviderError, False),
        (400, {"code": "context_length_exceeded"}, ContextOverflowError, False),
        (400, {"code": 400, "type": "exceed_context_size_error"}, ContextOverflowError, False),
        (400, {"message": "prompt is too long: 9 tokens > 8 maximum"}, ContextOverflowError, False),
        (400, {"code": "content_filter"}, RefusalError, False),
        (529, {"type": "overloaded_error"}, ProviderError, True),
    ],
)
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_an_error_status_gives_its_error_after_one_attempt(
    server, provider, status, fields, kind, retryable
):
    header = "request-id" if provider == "anthropic" else "x-request-id"
    server.error(status, headers={header: "req_7"}, **{"message": "the reason", **fields})
    error = await failure_of(server.model(provider))
    assert (type(error), error.status, error.retryable, error.request_id) == (
        kind,
        status,
        retryable,
        "req_7",
    )
    assert fields.get("message", "the reason") in str(error)
    assert (error.usage.requests, error.usage.cost, len(server.requests)) == (1, 0, 1)


async def test_an_exhausted_quota_is_not_retried(server):
    server.error(429, "no credit", code="insufficient_quota")
    with pytest.raises(ProviderError, match="no credit") as caught:
        await Agent(None, server.model()).ask("go")
    assert (caught.value.code, len(server.requests)) == ("insufficient_quota", 1)


async def test_retry_after_is_read_in_each_form(server):
    for headers, least, most in [
        ({"retry-after": "2"}, 2, 2),
        ({"retry-after": "2", "retry-after-ms": "1500"}, 1.5, 1.5),
        ({"retry-after": formatdate(time.time() + 60, usegmt=True)}, 50, 60),
        ({"retry-after": "-5"}, 0, 0),
    ]:
        server.error(429, headers=headers)
        assert least <= (await failure_of(server.model())).retry_after <= most
    for nonsense in ("soon", "nan", "inf"):
        server.error(429, headers={"retry-after": nonsense})
        assert (await failure_of(server.model())).retry_after is None


async def test_a_retry_waits_as_asked_and_the_wait_can_be_cancelled(server):
    server.error(429, headers={"retry-after": "0.7"})
    server.reply("ok")
    agent, start = Agent(None, server.model()), time.monotonic()
    assert await agent.ask("go") == "ok"
    assert time.monotonic() - start >= 0.7
    server.error(429, headers={"retry-after": formatdate(time.time() + 100, usegmt=True)})
    with pytest.raises(ActionTimeoutError):
        await agent.ask("again", timeout=0.6)
    assert len(server.requests) == 3


async def test_a_429_holds_up_every_fork_of_the_model(server):
    arrived = {}

    def respond(request):
        arrived.setdefault(request.text, time.monotonic())
        return "ok"

    server.respond = respond
    agent, start = Agent(None, server.model()), time.monotonic()
    server.error(429, headers={"retry-after": "1"})

    async with anyio.create_task_group() as group:
        group.start_soon(agent.fork().ask, "refused")
        while not agent.usage.requests:
            await anyio.sleep(0.01)
        for number in range(5):
            group.start_soon(agent.fork().ask, f"fork {number}")

    assert min(arrived.values()) - start >= 1
    assert len(server.requests) == 7


async def test_a_429_does_not_hold_up_a_later_model_at_the_same_memory_address():
    async def be_refused():
        model = ScriptedModel([RateLimitError("slow down", retryable=True, retry_after=100)])
        model.max_retries = 1
        refused[id(model)] = weakref.ref(model)
        with pytest.raises(ActionTimeoutError):
            await Agent(None, model).ask("go", timeout=0.05)

    refused = {}
    async with anyio.create_task_group() as group:
        for _ in range(50):
            group.start_soon(be_refused)
    gc.collect()

    # These are set up afterwards, or their attributes could take the freed addresses.
    later = [ScriptedModel.__new__(ScriptedModel) for _ in range(200_000)]
    at_old_address = [model for model in later if id(model) in refused]
    none_was_freed = all(model() is not None for model in refused.values())
    assert at_old_address or none_was_freed, "An address was freed, and no later model tried it."
    for model in at_old_address or later[:50]:
        model.__init__(["ok"])
        assert await Agent(None, model).ask("go", timeout=20) == "ok"


async def test_a_401_in_one_branch_comes_out_plain(server):
    server.respond = lambda request: Raw([b"{}"], 401) if request.text == "b" else Raw([STALL])

    async def branch(agent):
        async with anyio.create_task_group() as group:
            for prompt in "abc":
                group.start_soon(agent.fork().ask, prompt)

    with pytest.raises(AuthError):
        await Agent(None, server.model()).do_action(branch)


@pytest.mark.parametrize("status", [200, 502])
async def test_an_html_page_gives_one_short_line(server, streamed, status):
    server.raw(HTML, status=status, headers={"content-type": "text/html"})
    agent = agent_on(server, streamed=streamed)
    with pytest.raises(ProviderError, match="an HTML page titled 'Bad gateway'") as caught:
        await agent.ask("go")
    assert len(str(caught.value)) < 250
    assert list(agent.messages) == []


async def test_a_redirect_is_reported_and_not_followed(server, wire):
    server.raw(status=308, headers={"location": f"{server.url}/elsewhere"})
    assert "elsewhere" in str(await failure_of(server.model(wire)))
    assert len(server.requests) == 1


async def test_a_refused_connection_names_the_server_and_costs_nothing(server, wire):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        error = await failure_of(server.model(wire, base_url=f"http://me:hunter2@{address}"))
    assert f"Could not connect to http://{address}" in str(error)
    assert (error.retryable, error.usage.total_tokens) == (True, 0)


async def test_a_dropped_connection_may_have_run(server, wire):
    server.reset()
    error = await failure_of(server.model(wire))
    assert (error.retryable, error.usage) == (True, None)


@pytest.mark.parametrize(
    "script",
    [
        lambda server: server.error(401, f"Incorrect key {KEY}", code=KEY, headers={"x-request-id": KEY}),
        lambda server: server.raw(b"x" * 580 + KEY.encode(), status=500),
        lambda server: server.events({"type": "error", "error": {"message": KEY}}),
        lambda server: server.raw(f"{KEY}\r\n\r\n".encode(), status=None),
        lambda server: server.raw(f"{KEY} is not JSON".encode()),
    ],
)
async def test_an_echoed_key_is_blanked_everywhere(server, wire, script):
    script(server)
    error = await failure_of(server.model(wire))
    shown = "".join(traceback.format_exception(error)) + repr([error, vars(error), error.__context__])
    assert KEY[:14] not in shown


@pytest.mark.parametrize("silence", [[STALL], [b": alive\n\n", 0.05] * 100, [{"type": "ping"}, 0.05] * 100])
async def test_a_stalled_stream_times_out(server, silence):
    server.events(delta({"content": "a"}), *silence)
    with pytest.raises(ProviderError, match="timed out"):
        await agent_on(server, timeout=0.3).ask("go")


async def test_a_slow_reader_is_not_a_stalled_stream(server):
    server.events(b": alive\n\n", 0.02, delta({"content": "a"}), 0.02, b": alive\n\n", 0.4, delta({}, "stop"))
    async for piece in server.model(timeout=0.5).stream(HI):
        await anyio.sleep(0.6 if piece == "a" else 0)
    assert piece.text == "a"


async def test_an_endless_event_is_refused(server):
    server.events(b"data: ", *[b"x" * 2**20] * (sse.MAX_EVENT_BYTES // 2**20 + 2), STALL)
    with pytest.raises(ProviderError, match="over the limit of 16 MiB"):
        await agent_on(server).ask("go")


async def test_an_endless_reply_is_refused(server, streamed, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_REPLY_BYTES", 2**20)
    chunks = [delta({"content": "x" * 2**18})] * 5
    server.events(*chunks, STALL) if streamed else server.raw(json.dumps(chunks).encode(), STALL)
    with pytest.raises(ProviderError, match="over the limit of 1 MiB"):
        await agent_on(server, streamed=streamed).ask("go")


async def test_an_endless_error_page_is_cut_short(server, wire):
    server.raw(b"x" * 2**21, STALL, status=503)
    error = await failure_of(server.model(wire))
    assert (error.status, len(str(error)) < 700) == (503, True)
    await server.wait_for_connections(0)


async def test_endless_nesting_is_refused(server):
    server.raw(b"[" * 100_000)
    assert "recursion limit" in str(await failure_of(server.model()))
