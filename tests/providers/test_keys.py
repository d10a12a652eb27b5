"""A key from the environment goes only to its provider's own hosts, or to the address in its variable."""

import httpx2
import pytest

from espy import Agent, AuthError, CompletionModel, EmbeddingModel
from espy.providers.catalog import PROVIDERS
from espy.providers.http import pool

SECRET = "sk-from-the-environment-0123456789"
KEYED = [name for name, row in PROVIDERS.items() if row.key_variables]


@pytest.fixture(autouse=True)
def _secrets(server, monkeypatch):
    for name in (variable for row in PROVIDERS.values() for variable in row.key_variables):
        monkeypatch.setenv(name, SECRET)
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, SECRET)
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, f"X-Account: {SECRET}")


@pytest.mark.parametrize("provider", KEYED)
async def test_another_address_gets_nothing_from_the_environment_and_its_401_says_so(server, provider):
    server.error(401, "Who are you?")
    with pytest.raises(AuthError, match=r"No key was sent.*api_key="):
        await Agent(None, server.model(provider, api_key=None)).ask("Hi")
    assert SECRET not in repr(server.requests)


async def test_an_embedder_at_another_address_gets_no_key(server):
    await EmbeddingModel("openai:test", base_url=server.url).embed(["a"])
    assert SECRET not in repr(server.requests)


async def test_another_address_gets_the_key_that_it_was_given_and_no_more(server, wire):
    server.reply("ok")
    await Agent(None, server.model(wire, api_key="its-own-key")).ask("Hi")
    assert "its-own-key" in repr(server.requests) and SECRET not in repr(server.requests)


@pytest.mark.parametrize("is_repeated", [False, True], ids=["alone", "also as base_url"])
async def test_the_address_in_the_providers_variable_gets_the_key(server, monkeypatch, is_repeated):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.reply("ok")
    await Agent(None, CompletionModel("openai:test", base_url=server.url if is_repeated else None)).ask("Hi")
    assert server.requests[0].headers["authorization"] == f"Bearer {SECRET}"


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://api.openai.com@other.example/v1", False),
    ],
)
async def test_only_the_providers_own_hosts_get_it_and_only_over_https(monkeypatch, url, gets_it):
    sent = []

    async def refuse(self, request):  # Nothing leaves this process.
        sent.append(request.headers.get("authorization"))
        return httpx2.Response(401, stream=httpx2.ByteStream(b"{}"))

    monkeypatch.setattr(pool.Transport, "handle_async_request", refuse)
    with pytest.raises(AuthError):
        await Agent(None, CompletionModel("openai:test", base_url=url)).ask("Hi")
    assert (sent == [f"Bearer {SECRET}"]) == gets_it
