"""`api_key=` as a function, and the provider that most needs it."""

import contextvars
import itertools
import pickle

import anyio
import pytest

from espy import Agent, AuthError, Budget, CompletionModel, EmbeddingModel, cache
from espy.flows import fan_out
from espy.providers.catalog import PROVIDERS

KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")


def keys_in(request):
    return {request.headers[name].removeprefix("Bearer ") for name in KEY_HEADERS if name in request.headers}


@pytest.mark.parametrize("kind", ["sync", "async", "lambda of async"])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "azure", "anthropic", "gemini", "ollama"])
async def test_each_request_has_the_key_that_the_function_gave_for_it(server, provider, kind):
    numbers = itertools.count()

    def sync():
        return f"rotating-{next(numbers)}\n"

    async def fetch():
        return sync()

    server.validate = False
    function = {"sync": sync, "async": fetch, "lambda of async": lambda: fetch()}[kind]
    agent = Agent(None, server.model(provider, api_key=function))
    for _ in range(2):
        server.reply("ok")
        await agent.ask("Hi")
    first, second = map(keys_in, server.requests[-2:])
    assert len(first) == len(second) == 1 and first != second
    assert all(key.startswith("rotating-") for key in first | second)


async def test_calls_that_run_at_once_never_swap_keys(server):
    tenant = contextvars.ContextVar("tenant")

    async def ask(fork, name):
        tenant.set(name)
        await fork.ask(name)

    server.respond = lambda request: "ok"
    names = [f"tenant-{number}" for number in range(20)]
    await fan_out(Agent(None, server.model(api_key=tenant.get)), ask, names)
    assert sorted((each.messages[-1]["content"], *keys_in(each)) for each in server.requests) == sorted(
        zip(names, names, strict=True)
    )


async def test_the_key_is_in_no_error_or_pickle(server, wire):
    model = server.model(wire, api_key=lambda: "sk-rotating-secret")
    server.error(401, "sk-rotating-secret has expired")
    with pytest.raises(AuthError, match=r"\[key\] has expired.*function") as raised:
        await Agent(None, model).ask("Hi")
    assert "secret" not in repr(raised.value) and b"secret" not in pickle.dumps(model)


@pytest.mark.parametrize(
    ("function", "why"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "NoneType"), (lambda: "a\nb", "invisible")],
)
async def test_a_function_that_gives_no_key_is_an_auth_error_and_nothing_is_sent(server, function, why):
    with pytest.raises(AuthError, match=why):
        await Agent(None, server.model(api_key=function)).ask("Hi")
    assert server.requests == []


async def test_an_embedder_takes_one(server):
    await EmbeddingModel("openai:test", base_url=server.url, api_key=lambda: "fresh-key").embed(["a"])
    assert keys_in(server.requests[0]) == {"fresh-key"}


async def test_a_cache_does_not_mix_up_two_tenants_at_a_gateway(server, tmp_path):
    model = server.model(api_key=lambda: name)
    for name in ("ada", "bob"):
        server.reply(name)
        with cache(tmp_path / "cache.db"):
            assert await Agent(None, model).ask("Hi") == name


async def test_a_function_that_hangs_is_named_and_costs_nothing(server):
    budget = Budget(tokens=100_000)
    with pytest.raises(AuthError, match="gave no key within"):
        await Agent(None, server.model(api_key=anyio.sleep_forever, timeout=0.01), budget=budget).ask("Hi")
    assert budget.spent.total_tokens == 0


@pytest.mark.parametrize(
    "path",
    ["", "/", "/openai", "/openai/v1/", "/openai/deployments/d/chat/completions?api-version=2025-01-01"],
)
async def test_azure_takes_its_address_as_the_portal_shows_it(server, monkeypatch, path):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.root + path)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
    server.reply("ok")
    assert await Agent(None, CompletionModel("azure:my-deployment")).ask("Hi") == "ok"
    [request] = server.requests
    assert (request.path, request.body["model"]) == ("/openai/v1/responses", "my-deployment")
    assert keys_in(request) == {"azure-key"}


def test_azure_needs_an_address(monkeypatch):
    monkeypatch.delenv(PROVIDERS["azure"].url_variable, raising=False)
    with pytest.raises(ValueError, match="AZURE_OPENAI_ENDPOINT"):
        CompletionModel("azure:my-deployment")
