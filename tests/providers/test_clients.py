"""A user's own SDK client."""

import base64
import json
import pickle
import struct
import zlib

import anthropic
import openai
import pytest

from espy import Agent, AuthError, CompletionModel, EmbeddingModel, ProviderError
from tests.loopback import KEY
from tests.providers.driving import HI
from tests.providers.rendering import Reply, render


async def test_azure_routes_by_deployment(server):
    server.reply("hi")
    async with openai.AsyncAzureOpenAI(
        azure_endpoint=server.root, api_key=KEY, api_version="2026-01-01"
    ) as client:
        assert await Agent(None, CompletionModel("openai-chat:mine", client=client)).ask("go") == "hi"
        await EmbeddingModel("openai:vectors", client=client).embed(["a"])
    assert [request.path for request in server.requests] == [
        "/openai/deployments/mine/chat/completions?api-version=2026-01-01",
        "/openai/deployments/vectors/embeddings?api-version=2026-01-01",
    ]


def frame(event):
    """An event in AWS's binary framing."""
    headers = b"".join(
        bytes([len(name)]) + name + b"\x07" + struct.pack(">H", len(value)) + value
        for name, value in [(b":message-type", b"event"), (b":event-type", b"chunk")]
    )
    payload = json.dumps({"bytes": base64.b64encode(event.partition(b"data: ")[2]).decode()}).encode()
    lengths = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    body = lengths + struct.pack(">I", zlib.crc32(lengths)) + headers + payload
    return body + struct.pack(">I", zlib.crc32(body))


async def test_bedrock_routes_by_model_and_streams_in_its_own_framing(server):
    pytest.importorskip("botocore")
    server.reply("hi")
    frames = map(frame, render(Reply("one two"), "anthropic", stream=True))
    server.raw(*frames, headers={"content-type": "application/vnd.amazon.eventstream"})
    async with anthropic.AsyncAnthropicBedrock(
        base_url=server.root, api_key=KEY, aws_region="us-east-1"
    ) as client:
        model = CompletionModel("anthropic:claude-v1:0", client=client)
        assert (await model.complete(HI)).text == "hi"
        *pieces, reply = [each async for each in model.stream(HI)]
    assert (pieces, reply.usage.total_tokens) == (["one", " two"], 15)
    assert [request.path for request in server.requests] == [
        "/model/claude-v1:0/invoke",
        "/model/claude-v1:0/invoke-with-response-stream",
    ]


async def test_a_borrowed_client_makes_one_attempt_hides_its_key_and_stays_open(server):
    server.error(500)
    server.error(401, f"bad key {KEY}")
    async with openai.AsyncOpenAI(base_url=server.url, api_key=KEY, max_retries=5) as client:
        model = CompletionModel("openai:test", client=client)
        with pytest.raises(ProviderError, match="HTTP 500"):
            await model.complete(HI)
        with pytest.raises(AuthError, match=r"bad key \[key\]"):
            await model.complete(HI)
        with pytest.raises(TypeError, match="credentials"):
            pickle.dumps(model)
        await model.aclose()
        assert (client.is_closed(), client.max_retries) == (False, 5)


def test_a_client_of_the_wrong_kind_is_refused(server):
    with openai.OpenAI(base_url=server.url, api_key=KEY) as client:
        with pytest.raises(TypeError, match="AsyncOpenAI; not OpenAI"):
            CompletionModel("openai:test", client=client)
        with pytest.raises(TypeError, match="AsyncAnthropic"):
            CompletionModel("anthropic:test", client=client)


async def test_the_models_timeout_replaces_that_of_a_borrowed_client(server):
    server.stall()
    async with openai.AsyncOpenAI(base_url=server.url, api_key=KEY, timeout=600) as client:
        with pytest.raises(ProviderError) as caught:
            await CompletionModel("openai:test", client=client, timeout=0.1).complete(HI)
        assert isinstance(caught.value.__cause__, openai.APITimeoutError)
        assert client.timeout == 600


def test_your_own_client_answers_every_ask_sync(server):
    server.respond = lambda request: "ok"
    client = openai.AsyncOpenAI(base_url=server.url, api_key=KEY)
    agent = Agent(None, CompletionModel("openai-chat:test", client=client, max_retries=0))
    assert [agent.ask_sync(prompt) for prompt in "abc"] == ["ok"] * 3
