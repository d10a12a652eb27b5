"""Telling which answers, or states, are the same."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from espy.flows.search import Search

# "-5", ".5" and "5" are three answers, though a dash and a dot are punctuation.
_SIGN = re.compile(r"(?<!-)-[^\s-]|(?<!\.)\.\d|\u2013\.?\d")
_SUFFIX = re.compile(r"[%#]|(?<=\w)-(?!-)")  # So are "5%", "C#" and the grade "A-".

# Digits in groups, as in 1,000,000 or 10,00,000. Some styles part them with a narrow space.
_GROUPED = r"[1-9]\d{0,2}(?:[,\u00a0\u2009\u202f]\d{2,3})*[,\u00a0\u2009\u202f]\d{3}"
# A leading zero makes a code, such as 007, and no number.
_DECIMAL = rf"(?:(?:{_GROUPED}|0|(?!0)\d+)(?:\.\d+)?|\.\d+)"
_ALONE = re.compile(rf"[-+]?{_DECIMAL}(?:e[-+]?\d{{1,4}})?")
_FRACTION = re.compile(r"[-+]?[1-9]\d{0,30}/[1-9]\d{0,30}")
# A number among words. The digits of a name, a list or a version such as 1.2.0 are not one.
_INSIDE = re.compile(rf"(?<![\w.,\u00a0\u2009\u202f]){_DECIMAL}(?![.,]?\d)")
_SEPARATOR = re.compile("[,\u00a0\u2009\u202f]")
_MINUS = re.compile(r"[\u2212\u2013](?=\.?\d)")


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


def default_key(answer: Any) -> Key:
    """A key that shows the answer as it is, but is equal for all the ways to write the numbers in it."""
    return Key(answer, _numbers_by_value(answer)) if isinstance(answer, str) else Key(answer)


def _numbers_by_value(text: str) -> object:
    text = _MINUS.sub("-", text)
    # A number is tagged, so that the text "7" stays another answer than the typed value 7.
    if _ALONE.fullmatch(text):
        return "number", Decimal(_SEPARATOR.sub("", text))
    if _FRACTION.fullmatch(text):
        return "number", Fraction(text)
    first_letter = next((place for place, char in enumerate(text) if char.isalpha()), len(text))

    def respell(number: re.Match[str]) -> str:
        whole, _, decimals = _SEPARATOR.sub("", number[0]).partition(".")
        # "$2.50" is "$2.5", but "Python 3.10" is not "Python 3.1". So after a word, only ".00" is dropped.
        is_amount = number.start() < first_letter or unicodedata.category(text[number.start() - 1]) == "Sc"
        if is_amount or not decimals.strip("0"):
            decimals = decimals.rstrip("0")
        return f"{whole or 0}.{decimals}".removesuffix(".")

    return _INSIDE.sub(respell, text)


class Key:
    """Any value, hashable or not, as a dict's key. With `meaning`, that is compared in the value's place."""

    __slots__ = ("_hash", "meaning", "value")

    def __init__(self, value: Any, meaning: Any = None) -> None:
        self.value = value
        self.meaning = value if meaning is None else meaning
        self._hash = _hash(self.meaning)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        # The pickled hash is not used, because the hash of a text differs from process to process.
        _, slots = state
        self.value = slots["value"]
        self.meaning = slots["meaning"]
        self._hash = _hash(self.meaning)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and (
            self.meaning is other.meaning or bool(self.meaning == other.meaning)
        )


def _hash(value: Any) -> int:
    if isinstance(value, list | tuple):
        return hash(tuple(map(_hash, value)))
    if isinstance(value, dict):
        return hash(frozenset((name, _hash(each)) for name, each in value.items()))
    try:
        return hash(frozenset(value) if isinstance(value, set) else value)
    except TypeError:
        return 0  # All unhashable values share one hash, so == tells them apart.


class Counts(Mapping[Any, float]):
    """Votes by key, commonest first. Unlike a `Counter`, it takes keys that are not hashable."""

    def __init__(self, counts: Iterable[tuple[Key, float]]) -> None:
        self._counts = dict(counts)

    def __getitem__(self, key: Any) -> float:
        count = self._counts.get(self._find(key))
        if count is None:
            raise KeyError(key)
        return count

    def __iter__(self) -> Iterator[Any]:
        return (key.value for key in self._counts)

    def __len__(self) -> int:
        return len(self._counts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self._counts == {self._find(key): n for key, n in other.items()}

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{key.value!r}: {count}" for key, count in self._counts.items()) + "}"

    def _find(self, value: Any) -> Key:
        """The key for a value. If the default key made the counts, any spelling of a number finds it."""
        as_given = Key(value)
        if as_given in self._counts:
            return as_given
        by_value = default_key(value)
        return by_value if any(key.meaning is not key.value for key in self._counts) else as_given
