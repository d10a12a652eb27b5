"""The hosted providers' rows: their keys, prices and quirks, and a conversation that moves among them."""

import json
import random
import re
from pathlib import Path

import attrs
import pytest

from espy import (
    Agent,
    AuthError,
    CompletionModel,
    EmbeddingModel,
    File,
    Message,
    Price,
    Request,
    Usage,
    default_model,
)
from espy.providers.catalog import PROVIDERS
from tests.loopback import KEY, Reply
from tests.providers.driving import HI, add, agent_on
from tests.providers.rendering import delta
from tests.providers.wires.test_mending import TOOLS, any_message

pytestmark = pytest.mark.usefixtures("no_credentials")
NINE = ("gemini", "openrouter", "deepseek", "groq", "mistral", "xai", "together", "fireworks", "cerebras")
EVERY = (*NINE, "openai", "openai-chat", "anthropic", "moonshot", "ollama")
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def broken_rules(provider, body):
    """What this provider is known to reject, beyond its wire's own rules."""
    messages = body.get("messages", ())
    with_calls = [message for message in messages if message.get("tool_calls")]
    roles = " ".join(message["role"] for message in messages)
    if provider == "mistral":
        ids = [call["id"] for message in with_calls for call in message["tool_calls"]]
        yield from (id for id in ids if not re.fullmatch(r"[A-Za-z0-9]{9}", id))
        yield from body.keys() & {"seed", "stream_options", "logprobs", "max_completion_tokens"}
        yield from re.findall(r"tool user|tool system|assistant$", roles)
        yield from (message for message in messages if message.keys() & {"name", "reasoning_content"})
    if provider == "deepseek":
        yield from (message for message in with_calls if "reasoning_content" not in message)
        if body.get("tool_choice", "auto") not in ("auto", "none"):
            yield "a forced tool_choice"
        if body.get("response_format", {}).get("type") == "json_schema":
            yield "json_schema"
    if provider in ("groq", "cerebras", "fireworks") and {"tools", "response_format"} <= body.keys():
        yield "response_format with tools"
    if provider == "cerebras":
        yield from (message for message in messages if "reasoning_content" in message)


@pytest.mark.parametrize("provider", NINE)
async def test_each_reads_only_its_own_key_and_sends_no_other(server, monkeypatch, provider):
    variable = f"{provider.upper()}_API_KEY"
    for row in PROVIDERS.values():
        for other in row.key_variables if row.name != provider else ():
            monkeypatch.setenv(other, "another-providers-secret")
    monkeypatch.setenv("OPENAI_ORG_ID", "another-providers-secret")
    monkeypatch.setitem(PROVIDERS, provider, attrs.evolve(PROVIDERS[provider], url=server.url))
    model = server.model(provider, api_key=None)
    with pytest.raises(AuthError, match=f"Set {variable} or"):
        await model.complete(HI)
    assert not server.requests

    monkeypatch.setenv(variable, KEY)
    server.reply("ok")
    await model.complete(HI)

    headers = json.dumps(server.requests[0].headers)
    assert (headers.count(KEY), "another-providers" in headers) == (1, False)


@pytest.mark.parametrize("provider", NINE)
def test_each_has_prices_and_is_used_only_when_named(monkeypatch, provider):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:1/v1")
    model = CompletionModel(f"{provider}:{PROVIDERS[provider].default_model}")
    assert model.price.cost(Usage(input_tokens=1000)) > 0
    assert model.has_standard_server
    assert default_model().name.startswith("local:")


@on_asyncio
@pytest.mark.parametrize("provider", NINE[1:])
async def test_each_gets_its_own_form_of_a_request(server, provider):
    server.respond = lambda request: '{"value": 7}'
    agent = agent_on(server, provider, max_tokens=50, seed=1, messages=[Message("user", "Add.", name="ann")])

    await agent.complete(tools=[add], tool_choice="add")
    await agent.complete(tools=[add], output=int)
    assert await agent.ask("Sum?", output=int) == 7

    limit = "max_completion_tokens" if provider in ("groq", "xai", "cerebras") else "max_tokens"
    for request in server.requests:
        assert list(broken_rules(provider, request.body)) == []
        assert request.body[limit] == 50
        assert request.body["random_seed" if provider == "mistral" else "seed"] == 1
    assert all("integer" in json.dumps({**request.body, "tools": None}) for request in server.requests[1:])


async def test_openrouter_says_what_it_charged_unless_a_price_is_given(server):
    usage = {"prompt_tokens": 10**6, "completion_tokens": 0, "cost": 0.125}
    for price, cost in ((None, 0.125), (Price(2, 2), 2)):
        server.json({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage})
        assert (await server.model("openrouter", price=price).complete(HI)).usage.cost == cost


async def test_together_has_its_own_logprobs(server):
    server.validate = False  # OpenAI's spec wants a boolean.
    logprobs = {"tokens": ["ok"], "token_logprobs": [-0.5]}
    server.json({"choices": [{"message": {"content": "ok"}, "finish_reason": "stop", "logprobs": logprobs}]})
    server.events({"choices": [{"delta": {"content": "ok"}, "logprobs": -0.5}]}, delta({}, "stop"), "[DONE]")
    for streamed in (False, True):
        agent = agent_on(server, "together", streamed=streamed, logprobs=True)
        assert (await agent.complete()).logprobs == (("ok", -0.5),)
        assert json.dumps(server.requests[-1].body["logprobs"]) == "1"


@on_asyncio
@pytest.mark.parametrize("first", EVERY)
async def test_a_conversation_moves_to_every_other_provider(server, first):
    # Mistral and Cerebras never send reasoning_content, which the mock's Chat replies would.
    reasoning = None if first in ("mistral", "cerebras") else "Private thought."
    server.reply("Adding.", reasoning=reasoning, tool_calls=[("add", {"a": 41, "b": 1}, "functions.add:0")])
    server.respond = lambda request: "Done."
    agent = agent_on(server, first, streamed=False, tools=[add], system="Be terse.")
    await agent.ask(["Add.", File(b"Forty-one.")])
    agent.messages[:] = agent.messages[:-1]  # The user speaks straight after the tool's result.

    for second in set(EVERY) - {first}:
        moved = Agent.from_dict(agent.to_dict(), model=server.model(second), tools=[add])
        assert await moved.ask("Thanks.") == "Done."
        body = server.requests[-1].body
        sent = json.dumps(body)
        assert list(broken_rules(second, body)) == []
        assert all(each in sent for each in ("Be terse.", "Forty-one.", "Adding.", "41", '"42"', "Thanks."))
        assert not re.search("Private thought|sealed|signature_|c2lnbmVk", sent)


@on_asyncio
@pytest.mark.parametrize("provider", ["gemini", "mistral"])
async def test_any_buffer_gives_an_acceptable_request_that_loses_no_text(server, provider):
    rng = random.Random(1)
    model = server.model(provider)
    server.respond = lambda request: Reply("ok", [("add", {}, "c0")] * rng.randrange(3))
    for _ in range(40):
        messages = [any_message(rng, number) for number in range(rng.randrange(9))]
        for _ in range(2):  # The second time, the model's own reply is somewhere among them.
            reply = await model.complete(Request(messages=tuple(messages), tools=rng.choice([(), TOOLS])))
            sent = json.dumps(server.requests[-1].body)
            assert list(broken_rules(provider, server.requests[-1].body)) == []
            assert all(sent.count(mark) == 1 for each in messages for mark in re.findall(r"<\d+>", each.text))
            messages.insert(rng.randint(0, len(messages)), reply)


def test_the_table_in_the_docs_says_what_the_rows_do():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    lines = page[page.index("| provider | wire |") :].partition("\n\n")[0].splitlines()[2:]
    table = {re.search(r"`(.+?)`", line)[1]: line.split(" | ") for line in lines}
    assert table.keys() == PROVIDERS.keys()
    for name, (_, _, keys, pdfs, *features, _) in table.items():
        row = PROVIDERS[name]
        quirks = row.quirks
        limit = f"{quirks.most_file_bytes // 10**6} MB{', or a URL' * quirks.fetches_files}"
        assert tuple(re.findall(r"`(.+?)`", keys)) == row.key_variables
        assert pdfs == (limit if "application/pdf" in quirks.file_types else "no")
        assert [cell != "no" for cell in features] == [
            "web_search" in quirks.provider_tools,
            "code_execution" in quirks.provider_tools,
            "logprobs" in row.wire().params and "logprobs" not in quirks.lacks,
            row.has_embeddings,
        ]


async def test_mistral_is_told_an_embeddings_size_in_its_own_word(server):
    server.validate = False  # It is not in OpenAI's spec.
    await EmbeddingModel("mistral:test", base_url=server.url, dimensions=64).embed(["a"])
    assert server.requests[0].body["output_dimension"] == 64
    assert "dimensions" not in server.requests[0].body
