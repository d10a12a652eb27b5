"""A journal's records: those that earlier runs left, and the store that new ones go to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from espy._agent.saving import DAMAGE, describe_damage
from espy._concurrency import LOCK
from espy._replay.effects import UnmetEffects
from espy._replay.entries import Entry, decode
from espy.errors import ReplayError, StorageError
from espy.storage import check_format

VERSION = 3
STEERS = "steers:"  # The start of the key of a point at which steers are heard.


class JournalStore(Protocol):
    """Somewhere other than a file to keep a journal's records, which are JSON objects."""

    def read(self) -> Iterable[Mapping[str, Any]]:
        """The records of earlier runs, in order."""

    def append(self, record: Mapping[str, Any]) -> None:
        """Keep one more."""

    async def flush(self) -> None:
        """Return once all records would survive a crash. Awaited before a tool that isn't repeatable."""


class Section(NamedTuple):
    """A named part of a journal, which keeps a copy of the records of one batch item."""

    records: JournalRecords
    name: str


class JournalRecords:
    """The records of one journal.

    Attributes:
        path: Its file, if it is kept in one.
        source: The journal's name in errors.
        version: The version of the format in which it was begun.
        live: Whether it has a store to write to.
        closed: Whether its block has ended. A stream or a task that outlives that goes on, unrecorded.
        broken: Whether a write has failed.
        retried: The keys of failed calls that their run made again, with success.
        built_on: The keys of failed calls that a later side effect may have depended on.
        unsteered: The keys of the points that an earlier run went on from with no steer.
        has_state: Whether a recorded tool call changed its agent's state.
        sections: The records of each `Section`, not yet decoded.
    """

    def __init__(
        self,
        records: Iterable[Mapping[str, Any]],
        store: JournalStore | None,
        path: str | None,
        *,
        version: int = VERSION,
        copy_to: Section | None = None,
    ) -> None:
        self.path = path
        self.source = path or "The journal"
        self.version = version
        self.live = store is not None
        self.closed = False
        self.broken = False
        self.retried: set[str] = set()
        self.built_on: set[str] = set()
        self.unsteered: set[str] = set()
        self.has_state = False
        self._newly_unsteered: list[str] = []
        self.unmet = UnmetEffects()
        self.sections: dict[str, list[Mapping[str, Any]]] = {}
        self._store = store
        self._copy_to = copy_to
        self._entries: dict[tuple[str, str], Entry] = {}
        self._order: dict[tuple[str, str], int] = {}
        self._counts: Counter[str] = Counter()
        for number, record in enumerate(records, 1):
            try:
                self._load(record)
            except StorageError:
                raise
            except DAMAGE as error:
                problem = f"{self.source} is damaged at record {number}: {describe_damage(error)}."
                raise StorageError(f"{problem} It was left unchanged.", path=path) from error
        self.was_empty = not self._entries

    def _load(self, record: Mapping[str, Any]) -> None:
        version = record.get("v", 1)  # A store has no header, so each record says its version.
        check_format(
            {"format": "espy-journal", "version": version}, "journal", VERSION, self.source, path=self.path
        )
        entry = decode(record)
        if "section" in record:
            own = {name: value for name, value in record.items() if name != "section"}
            self.sections.setdefault(record["section"], []).append(own)
            return
        self.version = min(self.version, version)
        self._entries[record["kind"], record["key"]] = entry
        if record["kind"] != "start" and not record["key"].startswith(STEERS):
            self._order.setdefault((record["kind"], record["key"]), len(self._order) + 1)
        self.retried.update(record.get("after", ()))
        self.built_on.update(record.get("despite", ()))
        self.unsteered.update(record.get("unsteered", ()))
        self.has_state = self.has_state or bool(entry.state)
        self.unmet.load(record, entry)

    def number_of(self, kind: str, key: str) -> int:
        """Which of the earlier runs' steps this was to end, counting from 1."""
        return self._order[kind, key]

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

    def note_unsteered(self, key: str) -> None:
        """The next record will say that this point had no steer."""
        with LOCK:
            self._newly_unsteered.append(key)

    def write(self, kind: str, key: str, **fields: Any) -> None:
        with LOCK:
            if self._newly_unsteered:
                fields["unsteered"] = self._newly_unsteered
                self._newly_unsteered = []
        if not self.closed:
            self._append({"kind": kind, "key": key, **fields, "v": VERSION})

    def _append(self, record: Mapping[str, Any]) -> None:
        assert self._store is not None
        try:
            self._store.append(record)
            if self._copy_to is not None:
                self._copy_to.records.write_section(self._copy_to.name, record)
        except (OSError, ValueError, TypeError) as error:
            raise self._unwritable(error) from error

    def write_section(self, name: str, record: Mapping[str, Any]) -> None:
        if not self.closed:
            self._append({**record, "section": name})

    def _unwritable(self, error: Exception) -> StorageError:
        self.broken = True
        return StorageError(f"{self.source} could not be written: {error}.", path=self.path)

    def write_if_possible(self, kind: str, key: str, **fields: Any) -> None:
        """Write a record that holds nothing paid for. A failure to write it must not hide another error."""
        with suppress(StorageError):
            self.write(kind, key, **fields)

    async def flush(self) -> None:
        assert self._store is not None
        try:
            await self._store.flush()
        except OSError as error:
            raise self._unwritable(error) from error
        if self._copy_to is not None:
            await self._copy_to.records.flush()
