"""What a job keeps beside its output file, so that the same command can carry on."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import attrs

from espy import Budget, StorageError, Usage
from espy._layers.budget.limits import charge_earlier_run
from espy._values.usage import Tally
from espy.batch.item import Entry, ItemJournal, Outcome, spent_in
from espy.batch.items import MAX_ITEM_BYTES, Items, Source
from espy.batch.rows import FAILED, PENDING, Rows, append_whole, encode
from espy.batch.setup import describe_change
from espy.storage import RecordLog, read_records, write_atomically

VERSION = 1
_ITEM_HEADER = b'{"format":"espy-batch-item","version":%d}\n' % VERSION

# The jobs that each budget already counts, since a program may resume a job with the same one.
_counted: weakref.WeakKeyDictionary[Budget, set[str]] = weakref.WeakKeyDictionary()


@attrs.frozen
class Summary:
    """A finished job, over all of its runs.

    Attributes:
        succeeded: The rows with a result.
        failed: The rows with an error.
        usage: Everything that the job has used, failures that were retried included.
    """

    succeeded: int
    failed: int
    usage: Usage


class FileJournal(ItemJournal):
    """An item's journal, in a file that lasts only until the item has its row."""

    def __init__(self, path: str, *, exists: bool) -> None:
        super().__init__(read_records(path, "batch-item", VERSION) if exists else ())
        self.path = path
        self._made = exists

    def save(self, entry: Entry) -> None:
        with open(self.path, "ab", buffering=0) as file:
            append_whole(file, _line(entry) if file.tell() else _ITEM_HEADER + _line(entry))
        self._made = True
        super().save(entry)

    async def sync(self) -> None:
        with open(self.path, "ab") as file:
            os.fsync(file.fileno())

    def replace(self, entries: Sequence[Entry]) -> None:
        """Keep only `entries`, and no file if there are none."""
        if entries:
            write_atomically(self.path, _ITEM_HEADER + b"".join(map(_line, entries)))
        elif self._made:
            os.unlink(self.path)
        self.entries = list(entries)
        self._made = bool(entries)


def _line(entry: Entry) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


class Job:
    """An input, an output file and the folder `OUTPUT.espy`, locked until the job is closed.

    The folder holds `job.jsonl`, which names the job's action and input, and a journal `INDEX.jsonl` for
    each item that has begun.

    Args:
        name: The action's name.
        agent: What `setup_of` gives. It may change only for a retry.

    Attributes:
        begun: The pending items that an earlier run left a journal of.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        output: str | os.PathLike[str],
        *,
        agent: Mapping[str, str] | None = None,
        retry_failed: bool = False,
        encoding: str | None = None,
        max_item_bytes: int = MAX_ITEM_BYTES,
    ) -> None:
        source = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else source
        self.output = os.fspath(output)
        path = Path(os.path.realpath(os.path.expanduser(output)))
        self._folder = Path(f"{path}.espy")
        if isinstance(source, str) and Path(os.path.realpath(source)) == path:
            raise StorageError(
                f"{self.output} is the input. It was left unchanged. Name another output file.",
                path=self.output,
            )
        self._check_output(path)
        with ExitStack() as stack:
            self.items = Items(source, path.parent, encoding, max_item_bytes)
            stack.callback(self.items.close)
            self._folder.mkdir(exist_ok=True)
            self._log = stack.enter_context(RecordLog(self._folder / "job.jsonl", "batch", VERSION))
            identity = {"action": name, "items": self.items.count, "input": self.items.fingerprint}
            self._claim(path, identity, agent, retry_failed)
            self.rows = Rows(path, self.items.count)
            stack.callback(self.rows.close)
            if retry_failed and self.rows.failed:
                self._mark_retries()
                self._retried += self.rows.spent_on_failures
                self._state["retries"] = self.retries + 1
                self._save_state()
                self.rows.drop_failed()
            self._find_begun()
            self._resources = stack.pop_all()

    @property
    def retries(self) -> int:
        """How many times its failed items have been run again."""
        return int(self._state.get("retries", 0))

    def _mark_retries(self) -> None:
        """The mark is in each item's journal, so that it outlasts a kill and reaches a Temporal worker."""
        for index, state in enumerate(self.rows.states):
            if state == FAILED:
                path = self._journal_path(index)
                store = FileJournal(path, exists=os.path.exists(path))
                store.replace([*store.entries, {"retry": True}])

    def _check_output(self, path: Path) -> None:
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise ValueError(f"{self.output} cannot be the output. Name a file in a folder that exists.")
        if path.exists() and path.stat().st_size and not (self._folder / "job.jsonl").exists():
            raise self._not_ours(f"has no {self._folder.name} beside it, so it is not a job to resume")

    def _not_ours(self, why: str) -> StorageError:
        return StorageError(
            f"{self.output} {why}. It was left unchanged. Name another output file, or delete this one to "
            "start again.",
            path=self.output,
        )

    def _claim(self, path: Path, identity: Entry, agent: Mapping[str, str] | None, retrying: bool) -> None:
        """Resume the stored job if it is this one. Otherwise start afresh, unless results would be lost."""
        state: Entry = {}
        for state in self._log.read():  # noqa: B007
            pass
        has_work = path.exists() and (path.stat().st_size > 0 or any(map(self._is_paid, self._journals())))
        same = all(state.get(key) == value for key, value in identity.items())
        if has_work and not state:
            raise self._not_ours(f"is not a job that {self._folder.name} knows")
        if has_work and state.get("action") != identity["action"]:
            raise self._not_ours(f"holds the results of {state.get('action')}, not {identity['action']}")
        if has_work and not same:
            raise self._not_ours(
                f"holds the results of another input ({state.get('items')} items, where this has "
                f"{identity['items']}), or the input has changed since the job began"
            )
        earlier = state.get("agent")
        change = describe_change(earlier, agent) if agent and earlier else None
        if has_work and change and not retrying:
            raise self._not_ours(
                f"holds results from {change}, and only --retry-failed may go on with another"
            )
        if not (same and path.exists()):
            for index in self._journals():
                os.unlink(self._journal_path(index))
            state = {**identity, "id": os.urandom(8).hex()}
        self._state = {**state, "agent": agent or state.get("agent")}
        retried = state.get("retried", {})
        self._retried = Tally.from_dict({"usage": retried, "charged": state.get("retried_charged", retried)})
        self._save_state()

    def _save_state(self) -> None:
        retried = {
            "retried": self._retried.usage.to_dict(),
            "retried_charged": self._retried.charged.to_dict(),
        }
        self._log.append({**self._state, **retried})
        self._log.sync()

    def _journals(self) -> list[int]:
        return [int(path.stem) for path in self._folder.glob("*.jsonl") if path.stem.isdecimal()]

    def _is_paid(self, index: int) -> bool:
        """Whether the item's journal holds a reply, or says that a worker has the item."""
        entries = FileJournal(self._journal_path(index), exists=True).entries
        return any("ticket" in entry or entry.get("record", {}).get("kind") == "reply" for entry in entries)

    def _journal_path(self, index: int) -> str:
        return f"{self._folder}{os.sep}{index}.jsonl"

    def _find_begun(self) -> None:
        self.begun: set[int] = set()
        self._unfinished: dict[int, Tally] = {}
        for index in self._journals():
            state = self.rows.states[index] if index < self.items.count else FAILED
            if state == PENDING:
                store = FileJournal(self._journal_path(index), exists=True)
                if not (store.entries and Path(store.path).read_bytes().endswith(b"\n")):
                    store.replace(store.entries)  # Drop the half-written line that a killed run left.
                if store.entries:
                    self.begun.add(index)
                spent = spent_in(store.entries)
                if spent.usage.requests:
                    self._unfinished[index] = spent
            elif state != FAILED:
                os.unlink(self._journal_path(index))

    @property
    def id(self) -> str:
        return str(self._state["id"])

    @property
    def usage(self) -> Usage:
        """All that the job is known to have used."""
        return self._spent().usage

    def _spent(self) -> Tally:
        return sum(self._unfinished.values(), self.rows.spent + self._retried)

    def charge(self, budget: Budget | None) -> None:
        """Count the earlier runs against `budget`."""
        if budget is None:
            return
        counted = _counted.setdefault(budget, set())
        if self.id not in counted:
            charge_earlier_run(budget, self._spent().charged)
            counted.add(self.id)

    def pending(self) -> Iterator[tuple[int, Any]]:
        """The items with no row, the begun ones first."""
        begun = frozenset(self.begun)
        states = self.rows.states
        if begun:
            yield from self.items.select(lambda index: index in begun)
        yield from self.items.select(lambda index: states[index] == PENDING and index not in begun)

    def journal(self, index: int) -> FileJournal:
        """The item's journal, which is empty unless it has begun."""
        return FileJournal(self._journal_path(index), exists=index in self.begun)

    def leave(self, index: int, store: FileJournal, spent: Tally) -> None:
        """Leave an item for the next run, with what it has spent."""
        if spent != spent_in(store.entries):
            store.save(spent.to_dict())
        self._unfinished[index] = spent

    def finish(self, index: int, store: FileJournal, outcome: Outcome) -> None:
        """Write the item's row, and only then delete or shorten its journal."""
        if outcome.result is not None:
            self.rows.append(index, "result", outcome.result, outcome.spent)
        else:
            self.rows.append(index, "error", encode(outcome.error), outcome.spent)
        self._unfinished.pop(index, None)
        if store.has_effects:
            self.rows.sync()
        store.replace(outcome.kept)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()
