"""The default models, downloaded on first use. One server answers every test."""

import json
import math
from pathlib import Path
from typing import Literal

import anyio
import attrs
import pytest

from espy import (
    Agent,
    CompletionModel,
    ContextOverflowError,
    EmbeddingModel,
    File,
    IncompleteReplyError,
    Token,
    ToolArguments,
    stream_completion,
    tool,
)
from espy.providers.local import DEFAULT_CHAT, DEFAULT_EMBEDDING, serve
from tests.loopback import WIRES
from tests.providers.local.tiny import post, program

pytestmark = [
    pytest.mark.real_model,
    pytest.mark.xdist_group("real_model"),
    pytest.mark.timeout(900),
    pytest.mark.usefixtures("extra"),
]
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
# A tool call takes the model seconds, and tests/providers/wires makes one on each wire.
other_wires_in_the_soak = pytest.mark.parametrize(
    "model", ["local", *(pytest.param(wire, marks=pytest.mark.soak) for wire in WIRES)], indirect=True
)


@pytest.fixture
def anyio_backend():
    return "asyncio"  # The model takes seconds, and the mock server covers each wire on trio too.


@pytest.fixture(params=["local", *WIRES])
async def model(request, extra):
    """The provider itself, then each wire pointed at its server."""
    if request.param == "local":
        return local()
    url, key = await serve(DEFAULT_CHAT)
    url = url.removesuffix("/v1") if request.param == "anthropic" else url
    greedy = {"temperature": 0}
    return CompletionModel(
        f"{request.param}:granite", base_url=url, api_key=key, max_tokens=60, extra_body=greedy
    )


def local(max_tokens=60):
    return CompletionModel(f"local:{DEFAULT_CHAT}", temperature=0, max_tokens=max_tokens)


@tool
def weather(city: str) -> str:
    """Get the weather in a city."""
    return f"It is 17 degrees in {city}."


@tool
def clock() -> str:
    """Get the time."""
    return "12:00"


@attrs.frozen
class Review:
    film: str
    verdict: Literal["liked", "disliked"]


def test_the_converted_model_splits_text_as_the_original_does():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    served = anyio.run(serve, DEFAULT_CHAT)
    original = Tokenizer.from_file(hf_hub_download(DEFAULT_CHAT, "tokenizer.json"))
    if hasattr(original, "compile"):  # Since tokenizers 1.0.
        original = original.compile()
    for text in (
        "I'LL pay $1234567.89, won't I?\r\n\n\t  Größe 東京 🙂",
        '<|start_of_role|>user<|end_of_role|><tool_call>\n{"a": 1}\n</tool_call><|end_of_text|>',
        Path(__file__).read_text(encoding="utf-8"),
    ):
        assert post(served, "/tokenize", content=text).json()["tokens"] == original.encode(text).ids


async def test_a_text_reply(model):
    agent = Agent("You are terse.", model)
    assert "Paris" in await agent.ask("What is the capital of France?")
    assert agent.messages[-1].finish_reason == "stop"
    assert agent.usage.input_tokens > 15
    assert agent.usage.output_tokens > 0


async def test_a_streamed_reply(model):
    agent = Agent("You answer in one full sentence.", model)
    stream = await agent.do_action(stream_completion, prompt="What is the capital of France?")
    pieces = [piece async for piece in stream]
    assert len(pieces) > 4
    assert "".join(pieces) == agent.messages[-1].text
    assert "Paris" in stream.text
    assert agent.usage.output_tokens >= len(pieces)


@other_wires_in_the_soak
@pytest.mark.parametrize("streamed", [pytest.param(False, marks=pytest.mark.soak), True])
async def test_a_tool_is_called_and_its_result_is_used(model, streamed):
    listeners = [(Token, lambda event: None)] if streamed else []
    agent = Agent("You are terse.", model, tools=[weather], listeners=listeners)
    answer = await agent.ask("What is the weather in Oslo?")
    assert [(call.name, call.args) for call in agent.messages[1].tool_calls] == [
        ("weather", {"city": "Oslo"})
    ]
    assert "17" in answer


@other_wires_in_the_soak
async def test_a_call_that_max_tokens_cuts_off_is_refused(model):
    agent = Agent("You are terse.", model)
    agent.messages.push("What is the weather in Oslo?")
    with pytest.raises(IncompleteReplyError):
        await agent.complete(tools=[weather], max_tokens=16)


@both_loops
async def test_a_typed_reply():
    agent = Agent("You are terse.", local())
    review = await agent.ask("Read this review: 'Alien is wonderful. I liked it a lot.'", output=Review)
    assert review == Review("Alien", "liked")


async def test_the_choice_of_tool_is_obeyed():
    agent = Agent("You are terse.", local())
    agent.messages.push("What is the weather in Oslo?")
    forced = await agent.complete(tools=[weather, clock], tool_choice="clock")
    assert [call.name for call in forced.tool_calls] == ["clock"]
    forbidden = await agent.complete(tools=[weather, clock], tool_choice="none", max_tokens=8)
    assert not forbidden.tool_calls
    assert "<tool_call>" not in forbidden.text


@pytest.mark.soak
async def test_many_forks_at_once_all_get_an_answer():
    agent = Agent("You are terse.", local(max_tokens=2))
    answers = await anyio.gather(*(agent.fork().ask("Say hello.") for _ in range(25)))
    assert all(answers)
    assert agent.usage.requests == 25


async def test_too_long_a_prompt_is_a_context_overflow(model):
    with pytest.raises(ContextOverflowError):
        await Agent("You are terse.", model).ask("word " * 40_000)


@both_loops
async def test_texts_that_mean_the_same_have_close_vectors():
    embedder = EmbeddingModel(f"local:{DEFAULT_EMBEDDING}")
    texts = [
        "A cat sleeps on the sofa.",
        "The kitten naps on a couch.",
        "Tax is due in April.",
        "long " * 5000,
    ]
    vectors = await embedder.embed(texts[:3] * 6 + texts)
    cat, kitten, tax = vectors[:3]
    assert vectors[:-1] == vectors[:3] * 7
    assert [math.hypot(*vector) for vector in vectors] == pytest.approx([1] * 22)
    assert len(cat) == 384
    assert math.dist(cat, kitten) < 1 < 1.3 < math.dist(cat, tax)


def test_downloaded_models_start_without_the_network(request):
    anyio.run(serve, DEFAULT_CHAT)
    anyio.run(EmbeddingModel(f"local:{DEFAULT_EMBEDDING}").embed, ["Download it."])
    hub = request.getfixturevalue("hub")
    code = "anyio.run(serve, DEFAULT_CHAT)\nprint(anyio.run(embed, DEFAULT_EMBEDDING, ['a cat'])[1])"
    with program(code) as process:
        assert process.communicate() == ("4\n", "")
    assert hub.requests == []


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_text_file_is_read_and_the_answer_has_logprobs():
    agent = Agent(None, local(max_tokens=20))
    agent.messages.push([File(b"The code word is walrus.", name="note.txt"), "What is the code word?"])
    reply = await agent.complete(logprobs=True)
    assert "walrus" in reply.text.lower()
    assert "".join(token for token, _ in reply.logprobs).startswith(reply.text)
    assert all(logprob <= 0 for _, logprob in reply.logprobs)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_calls_arguments_stream():
    pieces = []
    agent = Agent("You are terse.", local(), listeners=[(ToolArguments, pieces.append)])
    agent.messages.push("What is the weather in Oslo?")
    [call] = (await agent.complete(tools=[weather], tool_choice="weather")).tool_calls
    assert json.loads("".join(piece.text for piece in pieces)) == call.args
    assert len(pieces) > 1
    assert {piece.call_id for piece in pieces} == {call.id}


async def test_the_end_of_a_long_text_counts_in_its_vector():
    start = "The committee met again and discussed the agenda. " * 80
    texts = [start + "Kittens purr. " * 200, start + "Bonds yield interest. " * 200, "Kittens purr."]
    cats, bonds, query = await EmbeddingModel(f"local:{DEFAULT_EMBEDDING}").embed(texts)
    assert math.dist(cats, query) < math.dist(bonds, query) - 0.1
