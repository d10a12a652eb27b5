"""A key, a header or a proxy's password goes where it was meant to, and nowhere else."""

import pickle
import traceback

import pytest

from espy import Agent, AuthError, EmbeddingModel, ProviderError, ToolError
from espy._proxies import proxy_for
from espy.batch import run_batch
from espy.toolkits import Wikipedia
from tests.loopback import KEY
from tests.providers.driving import HI

OTHER_KEY = "sk-from-the-environment"


@pytest.fixture
def environment(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, OTHER_KEY)
    return monkeypatch


@pytest.fixture
def proxies(monkeypatch):
    for name in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{name}_proxy", raising=False)
        monkeypatch.delenv(f"{name.upper()}_PROXY", raising=False)
    return monkeypatch


def pickled(model):
    return pickle.loads(pickle.dumps(model))


async def test_a_pickled_model_does_not_swap_its_own_key_for_the_environments(server, environment, wire):
    server.error(401, "who are you?")
    with pytest.raises(AuthError, match="a pickle never holds one"):
        await pickled(pickled(server.model(wire))).complete(HI)
    await pickled(EmbeddingModel("openai:m", base_url=server.url, api_key=KEY)).embed(["a"])
    assert [OTHER_KEY in str(each.headers) or KEY in str(each.headers) for each in server.requests] == [
        False
    ] * 2


async def test_a_pickled_model_that_used_the_environments_key_goes_on_using_it(server, environment):
    environment.setenv("OPENAI_BASE_URL", server.url)
    server.respond = lambda request: request.headers["authorization"]
    assert OTHER_KEY in (await pickled(server.model(api_key=None)).complete(HI)).text


async def test_a_pickled_address_from_a_variable_gets_a_key_only_where_that_variable_is_set(
    server, environment
):
    server.respond = lambda request: request.headers["authorization"]
    environment.setenv("OPENAI_BASE_URL", server.url)
    data = pickle.dumps(server.model(base_url=None, api_key=None))
    assert OTHER_KEY in (await pickle.loads(data).complete(HI)).text
    environment.delenv("OPENAI_BASE_URL")
    assert OTHER_KEY not in (await pickle.loads(data).complete(HI)).text


@pytest.mark.parametrize("form", ["http://me:hunter2#1@{}", "me:12/hunter2@{}", "ftp://me:hunter2@{}"])
async def test_a_proxy_that_cannot_be_used_stops_a_batch_and_shows_no_password(
    server, proxies, tmp_path, form
):
    proxies.setenv("ALL_PROXY", form.format(server.root.removeprefix("http://")))
    url = server.url.replace("127.0.0.1", "127.1")  # The server's usual name is never proxied.
    agent = Agent(None, server.model(base_url=url))
    with pytest.raises(ProviderError, match="ALL_PROXY is not a proxy's address") as from_model:
        await run_batch(Agent.ask, ["hi"] * 3, tmp_path / "out.jsonl", agent=agent, progress=False)
    with pytest.raises(ToolError, match="ALL_PROXY") as from_tool:
        await Wikipedia(base_url=url).tools[0].run({"query": "x"})
    shown = traceback.format_exception(from_model.value) + traceback.format_exception(from_tool.value)
    assert "hunter2" not in "".join(shown)
    assert server.requests == []


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "proxied"),
    [
        ("*.corp.example", "llm.corp.example", "notcorp.example"),
        (".corp.example", "a.b.corp.example", "corp.example.org"),
        ("other.example, 10.0.0.0/8", "10.1.2.3", "11.1.2.3"),
        ("fd00::/8", "fd00::1", "fe00::1"),
        ("LLM.example:443", "llm.example", "other.example"),
        ("https://llm.example", "llm.example", "other.example"),
    ],
)
def test_no_proxy_is_read_in_each_form(proxies, no_proxy, exempt, proxied):
    proxies.setenv("HTTPS_PROXY", "proxy.example:3128")
    proxies.setenv("NO_PROXY", no_proxy)
    assert proxy_for("https", exempt, None) is None
    assert proxy_for("https", proxied, None) == "http://proxy.example:3128"


async def test_the_address_that_ollama_listens_on_is_not_proxied(server, proxies):
    server.respond = lambda request: request.path  # A proxy would be sent the whole URL.
    proxies.setenv("HTTP_PROXY", server.root)
    proxies.setenv("OLLAMA_HOST", f"0.0.0.0:{server.server_address[1]}")
    assert await Agent(None, "ollama:m").ask("hi") == "/api/chat"


TOKEN = "gateway-token-0123456789"


async def test_headers_are_sent_and_are_as_secret_as_a_key(server, wire):
    server.error(400, f"I do not know {TOKEN}")
    model = server.model(wire, headers={"X-Gateway": f"Bearer {TOKEN}\n"})
    with pytest.raises(ProviderError, match=r"I do not know \[key\]"):
        await model.complete(HI)
    assert server.requests[0].headers["x-gateway"] == f"Bearer {TOKEN}"
    assert TOKEN not in repr(model) + repr(vars(model)) + str(Agent(None, model).to_dict())
    assert TOKEN.encode() not in pickle.dumps(model)
    with pytest.raises(AuthError, match="never holds headers="):
        await pickled(model).complete(HI)
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", ["Authorization", "authorization"])
async def test_an_authorization_header_stands_in_for_the_key(server, wire, name):
    server.respond = lambda request: request.headers["authorization"]
    for key in (None, KEY):
        model = server.model(wire, api_key=key, headers={name: f"Basic {TOKEN}"})
        assert (await model.complete(HI)).text == f"Basic {TOKEN}"


@pytest.mark.parametrize(
    "headers",
    [{"X-A": f"{TOKEN}\r\nX-B: 1"}, {"X-A": f"{TOKEN}é"}, {f"X-A: {TOKEN}": ""}, {"X-A": [TOKEN]}, TOKEN],
)
def test_a_bad_header_is_refused_without_being_shown(server, headers):
    with pytest.raises((TypeError, ValueError), match="header") as caught:
        server.model(headers=headers)
    assert TOKEN not in str(caught.value)
