"""Finding the operations that fit a question: BM25 over each one's path, name and prose."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence

from espy.toolkits.openapi.operations import PLACEHOLDER, Operation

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
_ENQUIRY = re.compile(r"(?i)\s*(what|which|who|when|where|is|are|how (many|much))\b")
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


def _fields(operation: Operation) -> list[list[str]]:
    choices = [value for each in operation.parameters for value in each.schema.get("enum", ())[:20]]
    details = [operation.method, *operation.tags, *(each.name for each in operation.parameters), *choices]
    return [
        list(dict.fromkeys(_words(f"{PLACEHOLDER.sub(' ', operation.path)} {operation.name}"))),
        _words(operation.summary[:300] or operation.description[:300].partition(". ")[0]),
        _words(operation.description[:1000]),
        _words(" ".join(map(str, details))),
    ]


class Ranking:
    """An index of operations."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        self._paths = [set(_words(PLACEHOLDER.sub(" ", operation.path))) for operation in operations]
        self._postings: dict[str, dict[int, float]] = {}
        documents = [_fields(operation) for operation in operations]
        for weight, column in zip(_WEIGHTS, zip(*documents, strict=True), strict=False):
            average = sum(map(len, column)) / len(column) or 1
            for at, words in enumerate(column):
                for word in words:
                    postings = self._postings.setdefault(word, {})
                    postings[at] = postings.get(at, 0) + weight / (0.25 + 0.75 * len(words) / average)

    def best(self, question: str, count: int) -> list[Operation]:
        """Up to `count` operations that share a word with `question`, the best first."""
        totals: dict[int, float] = {}
        asked: set[str] = set()
        groups = [_words(group) for group in _SYNONYMS]
        for word in dict.fromkeys(_words(question[:1000])):
            weights = {other: _SYNONYM_WEIGHT for group in groups if word in group for other in group}
            scores: dict[int, float] = {}
            for term, weight in (weights | {word: 1.0}).items():
                asked.add(term)
                postings = self._postings.get(term, {})
                rarity = math.log(1 + (len(self._operations) - len(postings) + 0.5) / (len(postings) + 0.5))
                for at, frequency in postings.items():
                    scores[at] = max(scores.get(at, 0), weight * rarity * frequency / (frequency + 2))
            for at, score in scores.items():
                totals[at] = totals.get(at, 0) + score
        wants_to_read = bool(_ENQUIRY.match(question))
        for at in totals:
            operation = self._operations[at]
            # Each word of a path that nobody asked for makes it a more special case, such as /admin/...
            totals[at] *= 0.88 ** len(self._paths[at] - asked)
            totals[at] *= 0.8 if operation.deprecated else 1
            totals[at] *= 0.6 if wants_to_read and operation.method != "GET" else 1
        return [self._operations[at] for at in sorted(totals, key=lambda at: (-totals[at], at))[:count]]
