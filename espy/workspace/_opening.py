"""What one process keeps for each store that it uses, and the threads in which that is worked on."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import anyio
import anyio.lowlevel

from espy import run_together
from espy.workspace._copies import BasesOnDisk
from espy.workspace._patterns import checkout_of
from espy.workspace._reading import FolderReader
from espy.workspace._sandbox import Bubblewrap, find_bubblewrap
from espy.workspace._snapshots import Snapshots
from espy.workspace._store import Store

T = TypeVar("T")
MOST_AT_ONCE = 32

_lock = threading.Lock()
_open: dict[Path, OpenStore] = {}
_limiters: anyio.lowlevel.RunVar[anyio.CapacityLimiter] = anyio.lowlevel.RunVar("espy.workspace_threads")


class OpenStore:
    """A store, with what is worth remembering of it."""

    def __init__(self, path: Path) -> None:
        self.store = Store(path)
        self.snapshots = Snapshots(self.store)
        self.bases = BasesOnDisk(self.store)
        self.checkout_of = functools.lru_cache(256)(functools.partial(checkout_of, self.store.repository))
        self.reader_of = functools.lru_cache(16)(self._new_reader)

    def _new_reader(self, root: Path) -> FolderReader:
        return FolderReader(self.checkout_of(root), self.store, self.snapshots)

    @functools.cached_property
    def bubblewrap(self) -> Bubblewrap:
        return find_bubblewrap(self.store)


def _opened(path: Path) -> OpenStore:
    with _lock:
        if path not in _open or not _open[path].store.work.is_dir():  # Somebody may have deleted the store.
            _open[path] = OpenStore(path)
        return _open[path]


def _forget_parents_stores() -> None:
    global _lock
    _lock = threading.Lock()
    _open.clear()


os.register_at_fork(after_in_child=_forget_parents_stores)


async def in_thread(store: Path, work: Callable[[OpenStore, threading.Event], T]) -> T:
    """Return `work(opened, cancelled)`. A cancellation sets that event, and waits for `work` to tidy up."""
    limiter = _limiters.get(None)
    if limiter is None:
        limiter = anyio.CapacityLimiter(MOST_AT_ONCE)
        _limiters.set(limiter)
    cancelled = threading.Event()
    done = anyio.Event()
    results: list[T] = []

    def open_and_work() -> T:
        opened = _opened(store)
        with opened.store.explaining_os_errors():
            return work(opened, cancelled)

    async def wait_for_thread() -> None:
        with anyio.CancelScope(shield=True):
            results.append(await anyio.to_thread.run_sync(open_and_work, limiter=anyio.CapacityLimiter(1)))
        done.set()

    async def pass_on_cancellation() -> None:
        try:
            await done.wait()
        finally:
            cancelled.set()

    async with limiter:
        await run_together([wait_for_thread, pass_on_cancellation])
    return results[0]
