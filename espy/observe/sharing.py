"""Writing each thing once: values by their digest, and lists of messages as slices of earlier lists."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from espy.observe.describing import as_json

T = TypeVar("T")
MAX_INLINE = 200  # Characters of JSON. Anything longer is stored once and referred to.
MAX_DIGESTS = 50_000
MAX_LISTED = 500_000  # Message ids, over all the lists kept.
TAIL = 4  # How many of a list's last messages lead to it; the very last may be transient, or a fork's own.


class Recent(Generic[T]):
    """A mapping that forgets what has gone unused, and so never weighs much more than twice `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit, self._weight = limit, 0
        self._young: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}

    def get(self, key: Hashable) -> T | None:
        return self._young.get(key) or self._old.get(key)

    def put(self, keys: Sequence[Hashable], value: T, weight: int = 1) -> None:
        if self._weight > self._limit:
            self._old, self._young, self._weight = self._young, {}, 0
        self._weight += weight
        for key in keys:
            self._young[key] = value


class Shared:
    """Knows what a trace already holds. The lines for what it lacks gather in `lines`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._written: Recent[bool] = Recent(MAX_DIGESTS)
        self._lists: Recent[tuple[str, list[str]]] = Recent(MAX_LISTED)
        self._ids: dict[int, str] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}

    def inline(self, value: object) -> str:
        """The JSON for a field: the value if it is short, else a reference to it."""
        text = as_json(value)
        if len(text) <= MAX_INLINE and not text.startswith('{"$ref"'):
            return text
        return f'{{"$ref":"{self.store(text)}"}}'

    def store(self, text: str) -> str:
        """The id of this JSON. Being a digest, it is the same in each process that adds to the trace."""
        digest = hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
        if not self._written.get(digest):
            self.lines.append(f'{{"type":"value","id":"{digest}","value":{text}}}')
        self._written.put((digest,), True)
        return digest

    def ids(self, items: Sequence[T], fields: Callable[[T], object]) -> list[str]:
        """The ids of frozen objects. Each is encoded only once while it lives."""
        found = list(map(self._ids.get, map(id, items)))
        return [known or self._learn(item, fields) for known, item in zip(found, items, strict=True)]

    def _learn(self, item: T, fields: Callable[[T], object]) -> str:
        key, ids, watched = id(item), self._ids, self._watched

        def forget(_: object) -> None:
            del ids[key], watched[key]

        digest = self.store(as_json(fields(item)))
        watched[key] = weakref.ref(item, forget)
        ids[key] = digest
        return digest

    def listing(self, name: str, ids: list[str], *, edited: bool) -> str:
        """The JSON for a list of message ids, which later lists can take slices of under `name`.

        Lists that a listener has edited are like each other and not like the rest, so they are kept apart.
        """
        base = next(filter(None, (self._lists.get((edited, each)) for each in reversed(ids))), None)
        parts = [f'"{each}"' for each in ids] if base is None else _parts(ids, *base)
        if ids:
            keys = [(edited, each) for each in (ids[0], *ids[-TAIL:])]
            self._lists.put(keys, (name, ids), len(ids) + 50)
        return f"[{','.join(parts)}]"


def _parts(ids: list[str], name: str, base: list[str]) -> list[str]:
    """`ids` as slices of `base` where they run alike, and one by one elsewhere."""
    if ids[: len(base)] == base:
        return [f'["{name}",0,{len(base)}]', *(f'"{each}"' for each in ids[len(base) :])]
    places: dict[str, int] = {}
    for place, each in enumerate(base):
        places.setdefault(each, place)
    parts, at = [], 0
    while at < len(ids):
        start = stop = places.get(ids[at], len(base))
        while at < len(ids) and stop < len(base) and ids[at] == base[stop]:
            at, stop = at + 1, stop + 1
        if stop - start > 1:
            parts.append(f'["{name}",{start},{stop}]')
        else:
            at += start == stop
            parts.append(f'"{ids[at - 1]}"')
    return parts
