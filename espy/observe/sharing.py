"""Writing each thing once: values by their digest, and lists of messages as slices of earlier lists."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, TypeVar

import attrs

from espy.observe.describing import as_json

T = TypeVar("T")
MAX_INLINE = 200  # Characters of JSON. Anything longer is stored once and referred to.
MAX_DIGESTS = 100_000  # Forgetting them only means that a value still in use is written once more.
MAX_LISTED = 1_000_000  # Message ids, over all the lists kept. Then each is spelled out once more.
OVERHEAD = 25  # The memory that a kept list takes beyond its ids, counted in ids.
# A list is looked up by any of this many last messages, because the very last may be transient or belong to
# one fork.
TAIL = 4


@attrs.define(on_setattr=attrs.setters.NO_OP)
class _List:
    name: str
    ids: list[str]


class Shared:
    """Knows what a trace already holds. The lines for what it lacks gather in `lines`."""

    def __init__(self, lines: list[str]) -> None:
        self.lines = lines
        self._written: set[str] = set()
        self._lists: tuple[dict[str, _List], ...] = {}, {}  # By the ids that lead to them.
        self._listed = 0
        self._ids: dict[int, tuple[str, weakref.ref[Any]]] = {}

    def inline(self, value: object) -> str:
        """The JSON for a field: the value if it is short, else a reference to it."""
        text = as_json(value)
        if len(text) <= MAX_INLINE and not text.startswith('{"$ref"'):
            return text
        return f'{{"$ref":"{self.store(text)}"}}'

    def store(self, text: str) -> str:
        """The id of this JSON. Being a digest, it is the same in each process that adds to the trace."""
        digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        if digest not in self._written:
            if len(self._written) >= MAX_DIGESTS:
                self._written.clear()
            self._written.add(digest)
            self.lines.append(f'{{"type":"value","id":"{digest}","value":{text}}}')
        return digest

    def ids(self, items: Sequence[T], encode: Callable[[T], str]) -> list[str]:
        """The ids of frozen objects."""
        known = self._ids.get
        return [found[0] if (found := known(id(item))) else self.id(item, encode) for item in items]

    def id(self, item: T, encode: Callable[[T], str]) -> str:
        """The id of a frozen object, which is encoded only once while it lives."""
        key = id(item)
        ids = self._ids
        if key not in ids:
            ids[key] = self.store(encode(item)), weakref.ref(item, partial(ids.pop, key))
        return ids[key][0]

    def listing(self, name: str, ids: list[str], *, edited: bool) -> str:
        """The JSON for a list of message ids, which later lists can take slices of under `name`.

        Lists that a listener has edited are like each other and not like the rest, so they are kept apart.
        """
        if self._listed > MAX_LISTED:
            self._listed = 0
            self._lists = ({}, {})
        lists = self._lists[edited]
        parts, grown = _shortest(ids, filter(None, map(lists.get, reversed(ids))))
        self._listed += len(ids) - (len(grown.ids) if grown else 0) + OVERHEAD
        # A conversation that has only grown takes its own place, so it is kept once however long.
        kept = grown or _List(name, ids)
        kept.name = name
        kept.ids = ids
        for each in ids[:1] + ids[-TAIL:]:
            lists[each] = kept
        return f"[{','.join(parts)}]"


def _shortest(ids: list[str], bases: Iterator[_List]) -> tuple[list[str], _List | None]:
    """`ids` in few parts, and the list that it only adds to, if that is how they are written.

    The first base may be another conversation's, when both were just told the same thing.
    """
    best: tuple[list[str], _List | None] | None = None
    tried: set[str] = set()
    for base in bases:
        if base.name in tried:
            continue
        known = len(base.ids)
        grown = ids[:known] == base.ids
        parts = [f'["{base.name}",0,{known}]', *map(quoted, ids[known:])] if grown else _parts(ids, base)
        if best is None or len(parts) < len(best[0]):
            best = parts, base if grown else None
        tried.add(base.name)
        if len(parts) <= 2 * TAIL or len(tried) >= 2 * TAIL:
            break
    return best or (list(map(quoted, ids)), None)


def _parts(ids: list[str], earlier: _List) -> list[str]:
    """`ids` as slices of an earlier list where they run alike, and one by one elsewhere."""
    name = earlier.name
    base = earlier.ids
    places: dict[str, int] = {}
    for place, each in enumerate(base):
        places.setdefault(each, place)
    parts = []
    at = 0
    while at < len(ids):
        start = stop = places.get(ids[at], len(base))
        while at < len(ids) and stop < len(base) and ids[at] == base[stop]:
            at = at + 1
            stop = stop + 1
        if stop - start > 1:
            parts.append(f'["{name}",{start},{stop}]')
        else:
            at += start == stop
            parts.append(quoted(ids[at - 1]))
    return parts
