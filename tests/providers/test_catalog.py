"""A provider is a row of data: what the row says is all that decides how espy calls it."""

import pickle

import attrs
import openai
import pytest

from espy import Agent, AuthError, CompletionModel, EmbeddingModel, ProviderError, default_model
from espy.providers.catalog import PROVIDERS, Provider
from espy.providers.model import has_standard_server
from espy.providers.wires.quirks import Quirks
from espy.testing import ScriptedModel
from tests.loopback import KEY
from tests.providers.driving import HI

pytestmark = pytest.mark.usefixtures("no_credentials")


@pytest.fixture
def acme(server, monkeypatch):
    """A compatible provider that no code has heard of, with its key set."""
    wire = PROVIDERS["groq"].wire
    row = Provider(name="acme", wire=wire, url=server.url, key_variables=("ACME_API_KEY",))
    monkeypatch.setitem(PROVIDERS, "acme", row)
    monkeypatch.setenv("ACME_API_KEY", KEY)
    return row


async def test_a_new_row_is_a_working_provider(server, acme):
    server.reply("hi")
    assert await Agent(None, CompletionModel("acme:m", max_tokens=5)).ask("go") == "hi"
    [request] = server.requests
    assert request.headers["authorization"] == f"Bearer {KEY}"
    assert request.body["max_tokens"] == 5


async def test_a_quirk_in_the_row_changes_the_request(server, acme):
    PROVIDERS["acme"] = attrs.evolve(acme, quirks=Quirks(output_limit_field="max_completion_tokens"))
    server.reply("hi")
    await CompletionModel("acme:m", max_tokens=5).complete(HI)
    assert server.requests[0].body["max_completion_tokens"] == 5
    assert "max_tokens" not in server.requests[0].body


async def test_a_new_row_reads_only_its_own_key(server, acme, monkeypatch):
    monkeypatch.delenv("ACME_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(AuthError, match="ACME_API_KEY") as caught:
        await CompletionModel("acme:m").complete(HI)
    assert caught.value.model == "acme:m"
    assert server.requests == []


def test_a_new_row_is_not_the_default_and_has_no_embeddings_unless_it_says_so(acme):
    assert default_model().name.startswith("local:")
    with pytest.raises(ValueError, match="acme has no embedding models"):
        EmbeddingModel("acme:m")


async def test_an_error_names_the_model_that_failed(server, wire):
    server.error(503)
    server.error(500)
    model = server.model("ollama:first", max_retries=0, fallback=server.model(f"{wire}:last", max_retries=0))
    with pytest.raises(ProviderError) as caught:
        await Agent(None, model).ask("go")
    assert caught.value.model == f"{wire}:last"
    assert pickle.loads(pickle.dumps(caught.value)).model == f"{wire}:last"


def test_only_a_providers_own_server_is_standard(server):
    assert has_standard_server(CompletionModel("openai:m"))
    assert has_standard_server(CompletionModel("local"))
    assert not has_standard_server(server.model())
    assert not has_standard_server(CompletionModel("openai:m", client=openai.AsyncOpenAI(api_key=KEY)))
    assert not has_standard_server(ScriptedModel([]))
