"""Ollama's wire, against the real server that `.ci/ollama` starts."""

import os
from typing import Literal

import attrs
import httpx
import pytest

from espy import Agent, CompletionModel, ContextOverflowError, EmbeddingModel, IncompleteReplyError, Token

ADDRESS = os.environ.get("ESPY_TEST_OLLAMA")
pytestmark = [
    pytest.mark.skipif(not ADDRESS, reason="needs Ollama: set ESPY_TEST_OLLAMA, as .ci/ollama shows"),
    pytest.mark.real_model,
    pytest.mark.xdist_group("real_model"),
    pytest.mark.timeout(900),
]
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


@pytest.fixture
def anyio_backend():
    return "asyncio"  # The model takes seconds, and the mock server covers the wire on trio too.


def granite(**params):
    return CompletionModel(
        "ollama:granite", base_url=ADDRESS, **{"temperature": 0, "max_tokens": 60, **params}
    )


@both_loops
async def test_text_comes_with_its_usage():
    agent = Agent(None, granite())
    assert "Paris" in await agent.ask("What is the capital of France?")
    assert agent.usage.input_tokens > 5 and agent.usage.output_tokens > 0
    assert agent.usage.cost == 0


@both_loops
async def test_a_streams_pieces_add_up_to_the_reply():
    agent = Agent(None, granite())
    pieces = []
    agent.on(Token, lambda event: pieces.append(event.text))
    answer = await agent.ask("What is the capital of France? Answer in a sentence.")
    assert len(pieces) > 2 and "".join(pieces) == answer
    assert agent.usage.output_tokens >= len(pieces)


async def test_typed_output():
    @attrs.frozen
    class Person:
        name: str
        age: int
        mood: Literal["happy", "sad"]

    assert await Agent(None, granite()).ask("Ada is 36 and happy.", output=Person) == Person(
        "Ada", 36, "happy"
    )


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_tool_is_called_and_its_result_is_read(streamed):
    asked = []

    def weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return f"It is 17 degrees in {city}."

    agent = Agent(None, granite(), tools=[weather])
    if streamed:
        agent.on(Token, lambda event: None)
    assert "17" in await agent.ask("What is the weather in Oslo?")
    assert asked == ["Oslo"]


async def test_a_conversation_longer_than_the_models_context_is_refused_and_nothing_is_lost():
    agent = Agent(None, granite())
    with pytest.raises(ContextOverflowError):
        await agent.ask("7 " * 40_000)
    assert not agent.messages


async def test_a_conversation_longer_than_a_context_that_the_user_set_is_refused():
    agent = Agent(None, granite(extra_body={"options": {"num_ctx": 256}}))
    with pytest.raises(ContextOverflowError):
        await agent.ask("word " * 400)


async def test_a_reply_that_the_context_cuts_is_an_error_with_its_text():
    agent = Agent(None, granite(max_tokens=None, extra_body={"options": {"num_ctx": 256}}))
    with pytest.raises(IncompleteReplyError) as raised:
        await agent.ask("word " * 220 + "Now write a long story about a fox.")
    assert raised.value.text


async def test_the_model_is_loaded_with_the_context_that_the_request_needs():
    await Agent(None, granite(max_tokens=9000)).ask("What is the capital of France?")
    async with httpx.AsyncClient(trust_env=False) as client:
        [loaded] = (await client.get(f"{ADDRESS}/api/ps")).json()["models"]
    assert loaded["context_length"] == 16_384


async def test_a_text_that_is_too_long_to_embed_is_refused():
    with pytest.raises(ContextOverflowError, match="Split the text"):
        await EmbeddingModel("ollama:granite", base_url=ADDRESS).embed(["7 " * 40_000])
