import copy
import pickle
import subprocess
import sys

import attrs
import pytest

from espy import Agent, AuthError, Budget, CompletionModel, Price, ProviderError, Usage, default_model
from espy.providers.catalog import PROVIDERS
from espy.testing import ScriptedModel
from tests.loopback import KEY, WIRES
from tests.providers.driving import HI

pytestmark = pytest.mark.usefixtures("no_credentials")


@pytest.mark.parametrize(
    ("spec", "options", "error", "words"),
    [
        ("antropic:x", {}, ValueError, "Did you mean 'anthropic'"),
        ("gpt-6-luna", {}, ValueError, "PROVIDER:NAME"),
        ("openai", {}, ValueError, "openai:gpt-6-luna"),
        (None, {}, TypeError, "NoneType"),
        ("openai:x", {"temprature": 1}, TypeError, "'temprature'. Did you mean 'temperature'"),
        ("openai:x", {"temperature": "hot"}, TypeError, "must be a number"),
        ("openai:x", {"stop": [1]}, TypeError, "list of strings"),
        ("openai:x", {"max_tokens": 0}, ValueError, "at least 1"),
        ("openai:x", {"extra_body": {"stream": True}}, ValueError, "'stream'"),
        ("openai:x", {"base_url": "localhost:8000"}, ValueError, "http://"),
        ("openai:x", {"timeout": 0}, ValueError, "timeout"),
        ("openai:x", {"max_retries": -1}, ValueError, "max_retries"),
        ("openai:x", {"price": 3}, TypeError, "Price"),
        ("openai:x", {"fallback": [3]}, TypeError, "not int"),
        ("local", {"api_key": "k"}, TypeError, "openai-chat"),
    ],
)
def test_a_wrong_argument_fails_where_it_is_written(spec, options, error, words):
    with pytest.raises(error, match=words):
        CompletionModel(spec, **options)


async def test_an_unknown_param_of_one_call_is_refused(server):
    with pytest.raises(TypeError, match="Did you mean 'max_tokens'"):
        await Agent(None, server.model()).complete(max_token=3)


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic", "moonshot"])
async def test_a_missing_key_names_its_variable_and_the_keyless_way(server, monkeypatch, provider):
    monkeypatch.setitem(PROVIDERS, provider, attrs.evolve(PROVIDERS[provider], url=server.url))
    agent = Agent(None, f"{provider}:x")
    with pytest.raises(AuthError, match=rf'{provider.split("-")[0].upper()}_API_KEY.*"local"'):
        await agent.ask("hi")
    assert list(agent.messages) == server.requests == []


@pytest.mark.parametrize("provider", [*WIRES, "moonshot"])
async def test_the_key_and_the_address_come_from_the_environment(server, monkeypatch, provider):
    prefix = provider.split("-")[0].upper()
    monkeypatch.setenv(f"{prefix}_API_KEY", f" {KEY}\r\n")
    monkeypatch.setenv(f"{prefix}_BASE_URL", server.root if provider == "anthropic" else server.url)
    server.reply("hi")
    assert await Agent(None, f"{provider}:x").ask("go") == "hi"
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert server.requests[0].path.count("/v1/") == 1


async def test_a_server_of_ones_own_needs_no_key(server):
    server.reply("hi")
    assert await Agent(None, server.model(api_key=None)).ask("go") == "hi"


async def test_a_mangled_key_is_refused_without_being_shown(server):
    with pytest.raises(AuthError, match="Copy it again") as caught:
        await server.model(api_key=f"{KEY}\u200b").complete(HI)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("provider", ["ollama", "moonshot"])
async def test_nothing_of_an_openai_account_goes_to_another_provider(server, monkeypatch, provider):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    server.reply("hi")
    await server.model(provider, api_key=KEY if provider == "moonshot" else None).complete(HI)
    assert "private" not in str(server.requests[0].headers)


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "http://127.0.0.1:{}/", "http://127.0.0.1:{}/v1"])
async def test_ollama_host_is_read_as_ollama_reads_it(server, monkeypatch, form):
    monkeypatch.setenv("OLLAMA_HOST", form.format(server.server_address[1]))
    server.reply("hi")
    reply = await CompletionModel("ollama:qwen3:8b").complete(HI)
    assert (server.requests[0].path, server.requests[0].body["model"]) == ("/api/chat", "qwen3:8b")
    assert reply.usage.cost == 0


async def test_a_key_is_never_shown_or_pickled_but_a_copy_keeps_it(server):
    server.respond = lambda request: request.headers["authorization"]
    model = server.model(temperature=0.5)
    await model.complete(HI)
    assert repr(model) == "CompletionModel('openai-chat:test', temperature=0.5)"
    assert KEY not in repr(vars(model))
    assert KEY.encode() not in pickle.dumps(model)
    assert KEY not in (await pickle.loads(pickle.dumps(model)).complete(HI)).text
    assert KEY in (await copy.deepcopy(model).complete(HI)).text


async def test_a_calls_params_override_the_models(server):
    server.reply("hi")
    model = server.model(temperature=0.5, top_p=0.9, stop="END", extra_body={"user": "u"})
    await Agent(None, model).complete(temperature=0, top_p=None, extra_body={"logprobs": True})
    sent = {key: value for key, value in server.requests[0].body.items() if key not in ("model", "messages")}
    assert sent == {"temperature": 0, "stop": ["END"], "user": "u", "logprobs": True}


async def test_a_param_that_the_wire_lacks_is_left_out_with_one_warning(server):
    server.respond = lambda request: "hi"
    agent = Agent(None, server.model("anthropic", temperature=0.2, stop="END", reasoning_effort="low"))
    with pytest.warns(UserWarning, match="has no temperature") as warned:
        await agent.ask("a")
        await agent.ask("b")
    body = server.requests[1].body
    assert (len(warned), body["stop_sequences"], body["output_config"]) == (1, ["END"], {"effort": "low"})


async def test_a_failing_model_falls_back_to_another_wire(server):
    server.error(503)
    server.error(401)
    server.reply("hi")
    spares = [server.model("openai"), server.model("anthropic", price=Price(1e6, 0))]
    agent = Agent(None, server.model(max_retries=0, fallback=spares))
    assert await agent.ask("go") == "hi"
    assert [request.wire for request in server.requests] == ["chat", "responses", "anthropic"]
    assert (agent.usage.requests, agent.usage.cost) == (3, 10)


async def test_retries_end_at_max_retries(server):
    server.error(500, "first")
    server.error(500, "second")
    with pytest.raises(ProviderError, match="second"):
        await Agent(None, server.model(max_retries=1)).ask("go")


@pytest.mark.parametrize("spec", ["openai:gpt-6-luna", "anthropic:claude-haiku-5-5", "moonshot:kimi-k3"])
async def test_each_default_has_a_published_price(server, spec):
    server.reply("hi")
    assert (await server.model(spec).complete(HI)).usage.cost > 0


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({"ESPY_MODEL": "ollama:x", "OPENAI_API_KEY": KEY}, "ollama:x"),
        ({"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY}, CompletionModel.default_openai().name),
        ({"OPENAI_API_KEY": "", "ANTHROPIC_API_KEY": KEY}, CompletionModel.default_anthropic().name),
        ({}, "local:"),
    ],
)
def test_the_default_model_follows_the_environment_and_says_so(monkeypatch, capsys, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert default_model().name.startswith(name)
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), name in err, KEY in err) == ("", 1, True, False)


def test_a_bad_default_names_the_variable(monkeypatch):
    monkeypatch.setenv("ESPY_MODEL", "gpt")
    with pytest.raises(ValueError, match="ESPY_MODEL"):
        default_model()


def test_a_program_loads_only_the_sdk_that_it_calls_and_exits_cleanly(server):
    server.reply("hi")
    program = f"""
import sys, espy
agent = espy.Agent(None, espy.CompletionModel("openai-chat:gpt-6-luna", base_url={server.url!r}))
heavy = {{"openai", "anthropic", "httpx2", "genai_prices"}}
print(heavy & set(sys.modules), agent.ask_sync("go"), sorted(heavy & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("set() hi ['httpx2', 'openai']\n", "")


async def test_extra_body_cannot_raise_the_output_limit_that_a_budget_has_set(server):
    server.reply("ok")
    await Agent(None, server.model(extra_body={"max_tokens": 9000}), budget=Budget(tokens=100)).ask("Hi")
    assert 0 < server.requests[0].body["max_tokens"] < 100


async def test_a_failure_that_reports_only_tokens_is_a_request_too():
    agent = Agent(None, ScriptedModel([ProviderError("down", usage=Usage(input_tokens=5))]))
    with pytest.raises(ProviderError):
        await agent.ask("Hi")
    assert (agent.usage.requests, agent.usage.input_tokens) == (1, 5)
