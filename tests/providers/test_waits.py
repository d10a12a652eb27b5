"""Every wait ends, and a request that was never sent costs nothing."""

import gzip
import os
import threading

import anyio
import pytest

from espy import ActionTimeoutError, Agent, Budget, EmbeddingModel, ProviderError, RateLimitError
from espy._layers import retry
from espy.providers.http import connection, pool
from espy.testing import ScriptedModel
from tests.loopback import KEY, STALL, Raw
from tests.providers.driving import HI, agent_on
from tests.providers.rendering import delta


def overloaded():
    def refuse(messages):
        raise RateLimitError("slow down", retry_after=0.1)

    model = ScriptedModel(refuse)
    model.max_retries = 2
    return model


async def keep_pausing(model):
    """What a stream of other callers does: each 429 renews the model's pause before it ends."""
    while True:
        retry._pause(model, 0.05)
        await anyio.sleep(0.005)


@pytest.mark.parametrize("budget", [None, {"concurrency": 1}])
async def test_a_pause_that_others_keep_renewing_does_not_keep_a_call_from_the_fallback(budget):
    model = overloaded()
    model.fallback = [ScriptedModel(["from the spare"])]
    agent = Agent(None, model, budget=budget and Budget(**budget))
    retry._pause(model, 0.5)
    async with anyio.create_task_group() as group:
        group.start_soon(keep_pausing, model)
        assert await agent.ask("go", timeout=20) == "from the spare"
        group.cancel_scope.cancel()


async def test_such_a_pause_ends_for_a_call_with_no_fallback_too(monkeypatch):
    monkeypatch.setattr(retry, "LONGEST_WAIT", 0.2)
    model = ScriptedModel(["ok"])
    async with anyio.create_task_group() as group:
        group.start_soon(keep_pausing, model)
        await anyio.sleep(0.01)
        assert await Agent(None, model).ask("go", timeout=20) == "ok"
        group.cancel_scope.cancel()


@pytest.mark.parametrize(
    "script",
    [
        lambda server: server.raw(*[b"\n", 0.02] * 5000),
        lambda server: server.raw(*[b" ", 0.02] * 5000, status=503),
        lambda server: server.raw(*[b"HTTP/1.1 102 Processing\r\n\r\n", 0.02] * 5000, status=None),
        lambda server: server.events(*[delta({"role": "assistant", "content": ""}), 0.02] * 5000),
        lambda server: server.events(*[{"type": "keepalive"}, 0.02] * 5000),
    ],
)
def test_no_kind_of_keep_alive_defeats_the_timeout(server, script):
    script(server)
    with pytest.raises(ProviderError, match="timed out"):
        agent_on(server, streamed=False, timeout=0.15).ask_sync("go", timeout=30)


async def test_the_limit_on_an_errors_body_counts_it_decompressed(server, wire):
    packed = gzip.compress(b"Out of order. " * 2**18)
    assert len(packed) < pool.MAX_ERROR_BYTES
    server.raw(packed, STALL, status=503, headers={"content-encoding": "gzip"})
    with anyio.fail_after(30), pytest.raises(ProviderError, match="HTTP 503: Out of order"):
        await server.model(wire).complete(HI)


async def test_calls_that_never_left_the_connection_queue_cost_nothing(server, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONNECTIONS", 2)
    server.respond = lambda request: Raw([STALL])
    agent = Agent(None, server.model(max_tokens=100), budget=Budget(requests=20, tokens=10_000))

    async def ask_in_vain():
        with pytest.raises(ActionTimeoutError):
            await agent.fork().ask("hi", timeout=0.05)

    async with anyio.create_task_group() as sent:
        for _ in range(2):
            sent.start_soon(agent.fork().ask, "hi")
        while len(server.requests) < 2:
            await anyio.sleep(0.01)
        async with anyio.create_task_group() as queued:
            for _ in range(10):
                queued.start_soon(ask_in_vain)
        assert (agent.budget.spent.requests, agent.budget.spent.total_tokens) == (0, 0)
        sent.cancel_scope.cancel()
    assert agent.budget.spent.requests == agent.usage.requests == len(server.requests) == 2


@pytest.mark.parametrize("embedding", [False, True])
async def test_a_call_is_charged_only_if_it_was_cancelled_after_its_request_was_written(server, embedding):
    """Each call is cancelled one turn of the event loop later than the one before."""
    server.validate = False
    for _ in range(40):
        server.stall()
    agent = Agent(None, server.model())
    embedder = EmbeddingModel("openai:m", base_url=server.url, api_key=KEY)
    call = (lambda fork: embedder.embed(["hi"])) if embedding else (lambda fork: fork.complete())
    for turns in range(40):
        async with anyio.create_task_group() as group:
            group.start_soon(agent.fork().do_action, call)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            group.cancel_scope.cancel()
    with anyio.fail_after(30):
        while len(server.requests) < agent.usage.requests:
            await anyio.sleep(0.01)
    await server.wait_for_connections(0, seconds=30)
    assert agent.usage.requests == len(server.requests) < 40


def in_a_forked_process(work):
    """What `work` returns there, as text."""
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        try:
            os.write(writing, str(work()).encode())
        except Exception as error:
            os.write(writing, repr(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as output:
        text = output.read()
    os.waitpid(child, 0)
    return text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
class TestAForkedProcess:
    def test_it_is_not_held_up_by_its_parents_pause(self):
        model = ScriptedModel([RateLimitError("slow down", retry_after=100), "ok"])
        model.max_retries = 1
        with pytest.raises(ActionTimeoutError):
            Agent(None, model).ask_sync("go", timeout=0.2)
        assert in_a_forked_process(lambda: Agent(None, model).ask_sync("go", timeout=20)) == "ok"

    def test_it_makes_its_own_connections_and_does_not_hold_its_parents_open(self, server):
        server.respond = lambda request: "ok"
        model = server.model()
        connected = threading.Event()
        done = threading.Event()

        async def stay_connected():
            await model.complete(HI)
            connected.set()
            await anyio.to_thread.run_sync(done.wait)
            await model.complete(HI)

        def work():
            inherited = [each.socket for each in streams if each.socket.fileno() >= 0]
            let_go = [os.path.samestat(os.fstat(each.fileno()), os.stat(os.devnull)) for each in inherited]
            return all(let_go), bool(let_go), Agent(None, model).ask_sync("go", timeout=20)

        parent = threading.Thread(target=anyio.run, args=(stay_connected,))
        parent.start()
        connected.wait()
        streams = list(connection._open_streams)
        outcome = in_a_forked_process(work)
        done.set()
        parent.join()
        assert outcome == "(True, True, 'ok')"
        assert (len(server.requests), server.connections) == (3, 2)

    def test_it_may_not_use_a_client_that_its_parent_has_used(self, server):
        import openai

        server.respond = lambda request: "ok"

        client = openai.AsyncOpenAI(base_url=server.url, api_key="key")
        agent = Agent(None, server.model(base_url=None, api_key=None, client=client))

        async def use():
            async with client:
                await agent.ask("go")

        anyio.run(use)
        refusal = in_a_forked_process(lambda: agent.ask_sync("go", timeout=20))
        assert "Make the client and the model in this process" in refusal
