"""A journal's records: those that earlier runs left, and the store that new ones go to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from espy._agent.saving import DAMAGE, describe_damage
from espy._replay.records import Entry, decode
from espy.errors import ReplayError, StorageError

VERSION = 1


class JournalStore(Protocol):
    """Somewhere other than a file to keep a journal's records, which are JSON objects."""

    def read(self) -> Iterable[Mapping[str, Any]]:
        """The records of earlier runs, in order."""

    def append(self, record: Mapping[str, Any]) -> None:
        """Keep one more."""

    async def flush(self) -> None:
        """Return once all records would survive a crash. Awaited before a tool that isn't repeatable."""


class Book:
    """The records of one journal.

    Attributes:
        path: Its file, if it is kept in one.
        source: The journal's name in errors.
        live: Whether it has a store to write to.
        closed: Whether its block has ended. A stream or a task that outlives that goes on, unrecorded.
        broken: Whether a write has failed.
        retried: The keys of failed calls that their run made again, with success.
        built_on: The keys of failed calls that a later side effect may have depended on.
        unmet: The tool calls of earlier runs that this run has not reached: each key, with its tool's name.
    """

    def __init__(
        self, records: Iterable[Mapping[str, Any]], store: JournalStore | None, path: str | None
    ) -> None:
        self.path = path
        self.source = path or "The journal"
        self.live = store is not None
        self.closed = False
        self.broken = False
        self.retried: set[str] = set()
        self.built_on: set[str] = set()
        self.unmet: dict[str, str] = {}
        self._store = store
        self._entries: dict[tuple[str, str], Entry] = {}
        self._counts: Counter[str] = Counter()
        for number, record in enumerate(records, 1):
            try:
                self._load(record)
            except DAMAGE as error:
                problem = f"{self.source} is damaged at record {number}: {describe_damage(error)}."
                raise StorageError(f"{problem} It was left unchanged.", path=path) from error
        self.was_empty = not self._entries

    def _load(self, record: Mapping[str, Any]) -> None:
        self._entries[record["kind"], record["key"]] = decode(record)
        self.retried.update(record.get("after", ()))
        self.built_on.update(record.get("despite", ()))
        if record["kind"] == "start":
            self.unmet[record["key"]] = record.get("tool", "")

    def close(self) -> None:
        self.closed = True

    def get(self, kind: str, key: str) -> Entry | None:
        return self._entries.get((kind, key))

    def is_unfinished(self, key: str) -> bool:
        """Whether an earlier run started this tool call and left no result."""
        return ("start", key) in self._entries and ("result", key) not in self._entries

    def peek_key(self, stem: str) -> str:
        """The key that `next_key` will give."""
        return f"{stem}.{self._counts[stem] + 1}"

    def next_key(self, stem: str) -> str:
        """Number the steps that have the same place and request."""
        key = self.peek_key(stem)
        self._counts[stem] += 1
        return key

    def no_record(self, what: str, *, tool: str | None = None) -> ReplayError:
        return ReplayError(
            f"{self.source} has no record of {what}. The code, a prompt, a tool or the model has "
            "changed since it was recorded; record it again with live=True.",
            tool=tool,
        )

    def write(self, kind: str, key: str, **fields: Any) -> None:
        assert self._store is not None
        if self.closed:
            return
        try:
            self._store.append({"kind": kind, "key": key, **fields})
        except (OSError, ValueError, TypeError) as error:
            self.broken = True
            raise StorageError(f"{self.source} could not be written: {error}.", path=self.path) from error

    def write_if_possible(self, kind: str, key: str, **fields: Any) -> None:
        """Write a record that holds nothing paid for. A failure to write it must not hide another error."""
        with suppress(StorageError):
            self.write(kind, key, **fields)

    async def flush(self) -> None:
        assert self._store is not None
        await self._store.flush()
