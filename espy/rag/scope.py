"""The chunks that a filter lets through."""

from __future__ import annotations

import sqlite3
from typing import NamedTuple

from espy.rag.metadata import Filter

_REMEMBERED = 32


class Scope(NamedTuple):
    """Chunk ids from `first` to `last`.

    `mask` has a byte for each, which is 1 if it is let through. It also has a zero at each end.
    """

    first: int
    last: int
    mask: bytes


NOTHING = Scope(1, 0, b"\0\0")


class Scopes:
    """Finds each filter's scope, and remembers the latest ones until the file changes."""

    def __init__(self) -> None:
        self._known: dict[Filter, Scope] = {}
        self._version: object = None

    def of(self, db: sqlite3.Connection, version: object, where: Filter) -> Scope:
        if version != self._version:
            self._known.clear()
            self._version = version
        scope = self._known.pop(where, None) or _look_up(db, where)
        self._known[where] = scope
        if len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return scope


def _look_up(db: sqlite3.Connection, where: Filter) -> Scope:
    # A document's chunks have consecutive ids, so one pair of ids stands for the document.
    sql = "SELECT first, last FROM tags WHERE key = ? AND value = ?"
    by_key = [{span for value in values for span in db.execute(sql, (key, value))} for key, values in where]
    spans = set.intersection(*by_key)
    if not spans:
        return NOTHING
    first = min(spans)[0]
    last = max(spans)[1]
    mask = bytearray(last - first + 3)
    for start, end in spans:
        mask[start - first + 1 : end - first + 2] = b"\1" * (end - start + 1)
    return Scope(first, last, bytes(mask))
