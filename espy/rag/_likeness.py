"""How like a query each text of a short, fixed list is."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import anyio
from anyio.lowlevel import RunVar

from espy.rag.index import Embedder

_LONGEST_TEXT = 3000  # In characters. In any script, this many fit into an embedding model's 8,192 tokens.
# Thai, kana and Han are written without spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class ByWords:
    """The cosine of TF-IDF vectors: texts are alike if they share words that few other texts have."""

    def __init__(self, texts: Sequence[str]) -> None:
        bags = [_count_words(text) for text in texts]
        spread = Counter(word for bag in bags for word in bag)
        self._count = len(texts)
        self._rarity = {word: math.log(1 + len(texts) / found) for word, found in spread.items()}
        self._weights: dict[str, dict[int, float]] = defaultdict(dict)  # By word, then by text.
        for index, bag in enumerate(bags):
            weights = self._weigh(bag)
            length = math.hypot(*weights.values())
            for word, weight in weights.items():
                self._weights[word][index] = weight / length

    async def to(self, query: str) -> list[float]:
        scores = [0.0] * self._count
        for word, in_query in self._weigh(_count_words(query)).items():
            for index, in_text in self._weights[word].items():
                scores[index] += in_query * in_text
        return scores

    def _weigh(self, bag: Counter[str]) -> dict[str, float]:
        return {word: (1 + math.log(bag[word])) * self._rarity[word] for word in bag if word in self._rarity}


def _count_words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


class ByMeaning:
    """The nearness of embeddings. The texts are embedded once, at the first query."""

    def __init__(self, texts: Sequence[str], embedder: Embedder) -> None:
        if not callable(getattr(embedder, "embed", None)):
            raise TypeError(f"An embedder has an async `embed(texts)` method, unlike {embedder!r:.60}.")
        self._texts = texts
        self._embedder = embedder
        self._vectors: list[tuple[float, ...]] = []
        self._lock: RunVar[anyio.Lock] = RunVar("espy.examples")  # A lock belongs to one event loop.

    async def to(self, query: str) -> list[float]:
        if not query.strip():
            return [0.0] * len(self._texts)
        if self._lock.get(None) is None:
            self._lock.set(anyio.Lock())
        async with self._lock.get():
            if not self._vectors:
                self._vectors = await self._embed(self._texts)
        [point] = await self._embed([query])
        return [-math.dist(point, vector) for vector in self._vectors]

    async def _embed(self, texts: Sequence[str]) -> list[tuple[float, ...]]:
        """A vector of length 1 for each text."""
        vectors = await self._embedder.embed([text.strip()[:_LONGEST_TEXT] for text in texts])
        lengths = [math.hypot(*vector) for vector in vectors]
        sizes = {len(vector) for vector in (*vectors, *self._vectors[:1])}
        if len(vectors) != len(texts) or len(sizes) > 1 or not all(map(math.isfinite, lengths)):
            raise ValueError(
                "The embedder must give one vector of finite numbers for each text, all of one length. "
                f"For {len(texts)} texts it gave {vectors!r:.80}."
            )
        return [
            tuple(float(number) / (length or 1) for number in vector)
            for vector, length in zip(vectors, lengths, strict=True)
        ]
