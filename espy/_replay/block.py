"""`with journal(path):`, which opens a journal for the code inside it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any, NoReturn

from espy._engine import wrappers
from espy._replay.journal import Journal
from espy._replay.records import VERSION, JournalRecords, JournalStore
from espy.storage import RecordLog, read_records


def journal(
    path: str | os.PathLike[str] | JournalStore, *, live: bool = True, allow_new: Iterable[str] = ()
) -> AbstractContextManager[None]:
    """Write down each model reply, tool start and tool result in the block, and replay those already there.

    The same code, run again, pays for nothing twice and goes on live from where it stopped. A tool that
    started and never finished replays as "interrupted, outcome unknown", unless it is `repeatable`. If the
    run has changed so that a tool might repeat a recorded side effect, it stops with a `ReplayError`.

    Args:
        path: The file, or a `JournalStore`.
        live: If false, nothing is written or called: a call with no record raises `ReplayError`. That
            holds for the batches and journals inside the block too.
        allow_new: The names of tools whose new calls may run, even if the run has changed.

    Raises:
        StorageError: The file is in use, damaged, of another kind or newer. It is left unchanged.
    """
    names = [allow_new] if isinstance(allow_new, str) else list(allow_new)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow_new takes the names of tools, not {allow_new!r:.80}.")
    return NoDecorator("journal", _opened(path, live, names))


class NoDecorator:
    """A context manager that refuses to be a decorator, which would end before an async function began."""

    def __init__(self, name: str, block: AbstractContextManager[None]) -> None:
        self._name = name
        self._block = block

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._block.__exit__(*failure)

    def __call__(self, _: object) -> NoReturn:
        name = self._name
        raise TypeError(f"{name} is not a decorator. Write `with espy.{name}(path):` inside the function.")


def is_offline() -> bool:
    """Whether the running code is inside a journal with `live=False`."""
    outer = wrappers.find(Journal)
    return outer is not None and not outer.records.live


@contextmanager
def _opened(path: str | os.PathLike[str] | JournalStore, live: bool, allow_new: list[str]) -> Iterator[None]:
    live = live and not is_offline()
    with ExitStack() as stack:
        if not isinstance(path, str | os.PathLike):
            records = JournalRecords(path.read(), path if live else None, None)
        elif live:
            log = stack.enter_context(RecordLog(os.path.expanduser(path), "journal", VERSION))
            records = JournalRecords(log.read(), _FileStore(log), log.path, version=log.header["version"])
        else:
            records = JournalRecords(
                read_records(os.path.expanduser(path), "journal", VERSION), None, os.fspath(path)
            )
        with closing(records), wrappers.attached(Journal(records, allow_new)):
            yield


class _FileStore:
    def __init__(self, log: RecordLog) -> None:
        self.read = log.read
        self.append = log.append
        self._sync = log.sync

    async def flush(self) -> None:
        self._sync()  # A thread would allow a cancellation here, after a start record but before its tool.
