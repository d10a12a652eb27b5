"""Finding the tools or API operations that fit a question: BM25 over each one's name and prose."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

import attrs

_FILLER = (
    "a an and any api are as at be by can could do does endpoint for from has have how i in into is it its "
    "me my of on or our please s some that the their them there these this to us use using want was we what "
    "when where whether which who will with would you your"
)
# Verbs that APIs and people use for one thing. A synonym counts for less than the word itself.
_SYNONYMS = (
    "create add make new generate post place send start submit",
    "delete remove erase destroy drop",
    "update modify change edit set rename patch",
    "get retrieve fetch show read info detail",
    "list all show",
    "search find lookup look query",
    "cancel stop abort end",
    "image picture photo",
    "user person people member",
    "cost price spend spent money",
    "buy order purchase",
)
_SYNONYM_WEIGHT = 0.4
_IGNORED = frozenset(_FILLER.split())
_WEIGHTS = (3.0, 2.0, 0.7, 0.5)  # Of the fields below.


@functools.lru_cache(maxsize=8192)
def _stem(word: str) -> str:
    word = re.sub(r"(?<=..)ies$", "y", word)
    word = re.sub(r"(?<=..[^su])s$", "", word)
    word = re.sub(r"(?<=...)(ing|ed|er|ion)$", "", word)
    return re.sub(r"(?<=..)(.)\1$", r"\1", word.removesuffix("e") or word)


def _words(text: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", text).lower()
    return [_stem(word) for word in re.findall(r"[^\W_]{1,40}", spaced) if word not in _IGNORED]


@attrs.frozen(kw_only=True)
class Entry:
    """One thing to find. Without a `summary`, the first sentence of its `description` is that."""

    name: str
    alias: str = ""
    summary: str = ""
    description: str
    details: str


def _fields(entry: Entry) -> list[list[str]]:
    return [
        list(dict.fromkeys(_words(f"{entry.name} {entry.alias}"))),
        _words(entry.summary[:300] or entry.description[:300].partition(". ")[0]),
        _words(entry.description[:1000]),
        _words(entry.details),
    ]


class Ranking:
    """An index of entries."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._names = [set(_words(entry.name)) for entry in entries]
        self._postings: dict[str, dict[int, float]] = {}
        documents = [_fields(entry) for entry in entries]
        for weight, column in zip(_WEIGHTS, zip(*documents, strict=True), strict=False):
            average = sum(map(len, column)) / len(column) or 1
            for at, words in enumerate(column):
                for word in words:
                    postings = self._postings.setdefault(word, {})
                    postings[at] = postings.get(at, 0) + weight / (0.25 + 0.75 * len(words) / average)

    def scores(self, question: str) -> dict[int, float]:
        """By its index, the score of each entry that shares a word with `question`."""
        totals: dict[int, float] = {}
        asked: set[str] = set()
        groups = [_words(group) for group in _SYNONYMS]
        for word in dict.fromkeys(_words(question[:1000])):
            weights = {other: _SYNONYM_WEIGHT for group in groups if word in group for other in group}
            scores: dict[int, float] = {}
            for term, weight in (weights | {word: 1.0}).items():
                asked.add(term)
                postings = self._postings.get(term, {})
                rarity = math.log(1 + (len(self._names) - len(postings) + 0.5) / (len(postings) + 0.5))
                for at, frequency in postings.items():
                    scores[at] = max(scores.get(at, 0), weight * rarity * frequency / (frequency + 2))
            for at, score in scores.items():
                totals[at] = totals.get(at, 0) + score
        # Each word of a name that nobody asked for makes it a more special case, such as /admin/...
        return {at: total * 0.88 ** len(self._names[at] - asked) for at, total in totals.items()}
