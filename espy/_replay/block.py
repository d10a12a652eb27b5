"""`with journal(path):`, which opens a journal for the code inside it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NoReturn

from espy._engine.context import JOURNAL
from espy._replay.journal import VERSION, Journal, JournalStore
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
    """As a decorator, contextlib's own would end before an async function began, and record nothing."""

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
            book = Journal(path.read(), path if live else None, "The journal")
        elif live:
            log = stack.enter_context(RecordLog(os.path.expanduser(path), "journal", VERSION))
            book = Journal(log.read(), _FileStore(log), log.path)
        else:
            book = Journal(read_records(os.path.expanduser(path), "journal", VERSION), None, os.fspath(path))
        stack.callback(book.close)
        stack.callback(JOURNAL.reset, JOURNAL.set(book))
        yield


class _FileStore:
    def __init__(self, log: RecordLog) -> None:
        self.read, self.append, self._sync = log.read, log.append, log.sync

    async def flush(self) -> None:
        self._sync()  # Not in a thread: a cancellation here would leave a start with no tool behind it.
