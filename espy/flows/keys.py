"""Telling which answers, or states, are the same."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from espy.flows.search import Search

# "-5", ".5" and "5" are three answers, though a dash and a dot are punctuation.
_SIGN = re.compile(r"(?<!-)-[^\s-]|(?<!\.)\.\d")
_SUFFIX = re.compile(r"[%#]|(?<=\w)-(?!-)")  # So are "5%", "C#" and the grade "A-".


def plain(answer: Any) -> Any:
    """Text without its case, or the space and punctuation around it. A search stands for its best state."""
    if isinstance(answer, Search):
        answer = answer.best.state
    if not isinstance(answer, str):
        return answer
    text = unicodedata.normalize("NFC", answer.casefold())
    start = 0
    end = len(text)
    while start < end and _is_trim(text[start]) and not _SIGN.match(text, start):
        start += 1
    while start < end and _is_trim(text[end - 1]) and not _SUFFIX.match(text, end - 1):
        end -= 1
    return text[start:end] or text.strip()


def _is_trim(char: str) -> bool:
    return char.isspace() or char == "`" or unicodedata.category(char).startswith("P")


class Key:
    """Any value, hashable or not, as a dict's key."""

    __slots__ = ("_hash", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._hash = _hash(value)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # The pickled hash is not used, because the hash of a text differs from process to process.
        _, slots = state
        self.value = slots["value"]
        self._hash = _hash(self.value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and (self.value is other.value or bool(self.value == other.value))


def _hash(value: Any) -> int:
    if isinstance(value, list | tuple):
        return hash(tuple(map(_hash, value)))
    if isinstance(value, dict):
        return hash(frozenset((name, _hash(each)) for name, each in value.items()))
    try:
        return hash(frozenset(value) if isinstance(value, set) else value)
    except TypeError:
        return 0  # All unhashable values share one hash, so == tells them apart.


class Counts(Mapping[Any, int]):
    """Votes by key, commonest first. Unlike a `Counter`, it takes keys that are not hashable."""

    def __init__(self, counts: Iterable[tuple[Key, int]]) -> None:
        self._counts = dict(counts)

    def __getitem__(self, key: Any) -> int:
        count = self._counts.get(Key(key))
        if count is None:
            raise KeyError(key)
        return count

    def __iter__(self) -> Iterator[Any]:
        return (key.value for key in self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self._counts == {Key(key): n for key, n in other.items()}

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key.value!r}: {count}" for key, count in self._counts.items()) + "}"
