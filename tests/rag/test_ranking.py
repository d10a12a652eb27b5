import random
import threading

import pytest

from espy.rag import Index
from tests.rag.embedders import Bag


class Noise:
    def __init__(self):
        self.rng = random.Random(0)

    async def embed(self, texts):
        return [[self.rng.gauss() for _ in range(16)] for _ in texts]


class Constant:
    async def embed(self, texts):
        return [[0.3, 0.7, 0.1]] * len(texts)


@pytest.mark.parametrize("embedder", [Noise, Constant])
@pytest.mark.parametrize(("documents", "searched"), [(2, 2), (5, 5), (60, 60), (60, 3)])
async def test_an_embedder_that_knows_nothing_does_not_outvote_the_words(embedder, documents, searched):
    index = Index(":memory:", embedder())
    for n in range(documents):
        await index.add(f"Shared words, and red{n} green{n}.", str(n), metadata={"searched": n < searched})
    for attempt in range(20):
        n = attempt % searched
        [best] = await index.search(f"shared red{n} green{n}", k=1, where={"searched": True})
        assert best.source == str(n)


async def test_the_vectors_decide_between_equal_matches_by_words():
    index = Index(":memory:", Bag(width=499))
    for animal in ("dog", "cat", "owl"):
        await index.add(f"feed the {animal}", source=animal)
    assert (await index.search("feed kitten"))[0].source == "cat"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_reranker_orders_the_candidates_that_the_filter_lets_through(is_async):
    calls = []

    def longest(query, texts):
        calls.append((query, len(texts), threading.current_thread() is threading.main_thread()))
        return [len(text) - 100 for text in texts]

    async def longest_async(query, texts):
        return longest(query, texts)

    index = Index(":memory:", reranker=longest_async if is_async else longest)
    for n in range(10):
        await index.add("cat" + " pad" * n, source=str(n), metadata={"odd": n % 2})
    found = await index.search("cat", k=2, where={"odd": 0})
    assert [(each.source, each.score) for each in found] == [("8", 1), ("6", 5 / 6)]
    assert await index.search("zebra") == []
    assert calls == [("cat", 5, is_async)]


@pytest.mark.parametrize("answer", [[], [1, 2], None, ["high"], [float("nan")]])
async def test_a_wrong_answer_from_a_reranker_is_refused(answer):
    index = Index(":memory:", reranker=lambda query, texts: answer)
    await index.add("cat")
    with pytest.raises(ValueError, match="one number for each text"):
        await index.search("cat")
