import base64
import json
import struct

import pytest

from espy import Agent, Budget, BudgetError, ContextOverflowError, EmbeddingModel, Price, ProviderError
from tests.loopback import KEY, Raw


def embedder(server, spec="openai:test", **options):
    return EmbeddingModel(spec, base_url=server.url, api_key=KEY, **options)


@pytest.mark.parametrize(
    ("texts", "sizes"),
    [
        ([], []),
        ([str(n) for n in range(2100)], [1024, 1024, 52]),
        ([f"{n:>20000}" for n in range(20)], [14, 6]),
    ],
)
async def test_texts_are_batched_within_the_limits_and_keep_their_order(server, texts, sizes):
    server.embed = lambda text: [int(text)]
    assert await embedder(server).embed(iter(texts)) == [[float(text)] for text in texts]
    assert [len(request.body["input"]) for request in server.requests] == sizes


async def test_packed_vectors_are_put_in_order_by_index(server):
    packed = [base64.b64encode(struct.pack("<2f", n, 0.5)).decode() for n in range(2)]
    server.json({"data": [{"index": n, "embedding": packed[n]} for n in (1, 0)]})
    assert await embedder(server, dimensions=2).embed(["a", "b"]) == [[0, 0.5], [1, 0.5]]
    assert server.requests[0].body["dimensions"] == 2


async def test_calls_inside_an_action_are_retried_counted_and_budgeted(server):
    server.error(500)
    model = embedder(server, price=Price(1e6, 0))
    agent = Agent(None, server.model(), budget=Budget(requests=2))

    async def action(agent):
        return await model.embed(["three words here"])

    assert len(await agent.do_action(action)) == 1
    assert (agent.usage.requests, agent.usage.input_tokens, agent.usage.cost) == (2, 3, 3)
    with pytest.raises(BudgetError):
        await agent.do_action(action)


@pytest.mark.parametrize(
    "vectors", [[[1]], [[1], [1, 2]], [[], []], [[1], None], [[1], ["a"]], [[1], [float("nan")]]]
)
async def test_a_reply_without_a_good_vector_for_each_text_is_an_error(server, vectors):
    server.json({"data": [{"embedding": vector} for vector in vectors]})
    with pytest.raises(ProviderError, match="not understood"):
        await embedder(server, "together:test", max_retries=0).embed(["a", "b"])


@pytest.mark.parametrize(
    ("texts", "error", "words"),
    [
        ("one text", TypeError, "list of texts"),
        (["a", ""], ValueError, r"texts\[1\]"),
        ([3], TypeError, "int"),
    ],
)
async def test_bad_texts_are_refused_before_anything_is_sent(server, texts, error, words):
    with pytest.raises(error, match=words):
        await embedder(server).embed(texts)
    assert server.requests == []


def test_a_provider_without_embeddings_names_those_with():
    with pytest.raises(ValueError, match="text-embedding-3-small"):
        EmbeddingModel("anthropic:claude")


@pytest.mark.parametrize(
    ("status", "reason", "refusals"),
    [
        (413, "batch size 60 > maximum allowed batch size 25", 1),
        (400, "batch size is invalid, it should not be larger than 25.", 1),
        (422, "Too many inputs in one request.", 2),
        (413, "Request Entity Too Large", 2),
    ],
)
async def test_a_server_that_takes_few_texts_gets_smaller_batches(
    server, monkeypatch, status, reason, refusals
):
    answer = server.answer
    refused = []

    def answer_up_to_25(request):
        if len(request.body["input"]) <= 25:
            return answer(request)
        refused.append(request)
        return Raw([json.dumps({"error": {"message": reason}}).encode()], status)

    monkeypatch.setattr(server, "answer", answer_up_to_25)
    model = EmbeddingModel("openai-chat:m", base_url=server.url, api_key=KEY)
    texts = [f"text {number}" for number in range(60)]
    for _ in range(2):
        assert await model.embed(texts) == list(map(server.embed, texts))
    assert len(refused) == refusals


async def test_one_text_that_is_too_large_gets_advice_about_texts(server):
    server.error(413, "Request Entity Too Large")
    with pytest.raises(ContextOverflowError, match="Split the text") as caught:
        await EmbeddingModel("openai-chat:m", base_url=server.url, api_key=KEY).embed(["long"])
    assert "Window" not in str(caught.value)
