import base64
import json

import pytest

from espy import ContextOverflowError, EmbeddingModel, Image, ProviderError
from tests.cli.driving import PNG
from tests.loopback import Raw
from tests.providers import ollama
from tests.providers.driving import add, agent_on, results

TOO_LONG = Raw([json.dumps({"error": "the input length exceeds the context length"}).encode()], 400)


def contexts(server):
    return [each.body["options"]["num_ctx"] for each in server.requests]


async def test_a_tool_loop_goes_through_ollamas_own_api(server, streamed):
    server.reply(tool_calls=[("add", {"a": 1, "b": 2})], reasoning="I will add.")
    server.reply("It is 3.")
    agent = agent_on(server, "ollama", streamed=streamed, tools=[add], temperature=0, max_tokens=50)
    assert await agent.ask("1 + 2?") == "It is 3."
    assert (results(agent), agent.usage.total_tokens, agent.usage.cost) == (["3"], 30, 0)
    request = server.requests[1]
    assert (request.path, request.stream) == ("/api/chat", streamed)
    assert request.body["options"] == {"temperature": 0, "num_predict": 50, "num_ctx": 8192}
    assert request.messages[1]["thinking"] == "I will add."


async def test_the_context_grows_with_the_request_and_never_shrinks(server):
    server.respond = lambda request: "ok"
    agent = agent_on(server, "ollama")
    for prompt in ("Hi", "word " * 7000, "Hi"):
        await agent.fork().ask(prompt)
    assert contexts(server) == [8192, 16_384, 16_384]


async def test_a_context_that_proves_too_small_is_doubled(server):
    server.respond = lambda request: TOO_LONG if request.body["options"]["num_ctx"] < 20_000 else "ok"
    assert await agent_on(server, "ollama").ask("Hi") == "ok"
    assert contexts(server) == [8192, 16_384, 32_768]


async def test_past_the_models_own_context_it_overflows_and_other_callers_keep_a_small_one(server):
    server.respond = lambda request: TOO_LONG if len(request.text) > 2 else "ok"
    agent = agent_on(server, "ollama")
    with pytest.raises(ContextOverflowError):
        await agent.ask("word " * 90_000)
    await agent.ask("Hi")
    assert contexts(server) == [ollama.CONTEXT, 8192]


async def test_a_context_that_the_user_set_stays(server):
    server.respond = lambda request: TOO_LONG
    with pytest.raises(ContextOverflowError):
        await agent_on(server, "ollama", extra_body={"options": {"num_ctx": 512}}).ask("Hi")
    assert contexts(server) == [512]


async def test_an_image_goes_only_to_a_model_that_can_see_it(server):
    server.reply("A dot.")
    await agent_on(server, "ollama").ask(["What is it?", Image.from_bytes(PNG)])
    assert server.requests[0].messages[0]["images"] == [base64.b64encode(PNG).decode()]
    server.shown = {**ollama.SHOWN, "capabilities": ["completion"]}
    with pytest.raises(ProviderError, match="reads text only"):
        await agent_on(server, "ollama").ask(["What is it?", Image.from_bytes(PNG)])


async def test_an_error_in_the_middle_of_a_stream_is_raised(server):
    lines = [{"message": {"content": "Hal"}, "done": False}, {"error": "the runner stopped"}]
    body = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
    server.raw(body, headers={"content-type": "application/x-ndjson"})
    with pytest.raises(ProviderError, match="the runner stopped"):
        await agent_on(server, "ollama").ask("Hi")


async def test_an_embedding_is_never_of_a_text_that_was_cut(server):
    await EmbeddingModel("ollama:test", base_url=server.root).embed(["a"])
    assert (server.requests[0].path, server.requests[0].body["truncate"]) == ("/api/embed", False)
