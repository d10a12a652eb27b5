"""`with journal(path):`, which opens a journal for the code inside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

from espy._engine.steps import attached
from espy._replay.book import VERSION, Book, JournalStore
from espy._replay.journal import Journal
from espy.storage import RecordLog, read_records


def journal(
    path: str | os.PathLike[str] | JournalStore, *, live: bool = True
) -> AbstractContextManager[None]:
    """Write down each model reply, tool start and tool result in the block, and replay those already there.

    The same code, run again, pays for nothing twice and goes on live from where it stopped. A tool that
    started and never finished replays as "interrupted, outcome unknown", unless it is `repeatable`.

    Args:
        path: The file, or a `JournalStore`.
        live: If false, nothing is written or called: a call with no record raises `ReplayError`.

    Raises:
        StorageError: The file is in use, damaged, of another kind or newer. It is left unchanged.
    """
    return _Block(_opened(path, live))


class _Block:
    """A context manager that refuses to be a decorator, which would end before an async function began."""

    def __init__(self, block: AbstractContextManager[None]) -> None:
        self._block = block

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._block.__exit__(*failure)

    def __call__(self, _: object) -> NoReturn:
        raise TypeError("journal is not a decorator. Write `with espy.journal(path):` inside the function.")


@contextmanager
def _opened(path: str | os.PathLike[str] | JournalStore, live: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if not isinstance(path, str | os.PathLike):
            book = Book(path.read(), path if live else None, None)
        elif live:
            log = stack.enter_context(RecordLog(os.path.expanduser(path), "journal", VERSION))
            book = Book(log.read(), _FileStore(log), log.path)
        else:
            book = Book(read_records(os.path.expanduser(path), "journal", VERSION), None, os.fspath(path))
        stack.callback(book.close)
        stack.enter_context(attached(Journal(book)))
        yield


class _FileStore:
    def __init__(self, log: RecordLog) -> None:
        self.read = log.read
        self.append = log.append
        self._sync = log.sync

    async def flush(self) -> None:
        self._sync()  # A thread would allow a cancellation here, after a start record but before its tool.
