"""The listener that writes a trace file."""

from __future__ import annotations

import atexit
import errno
import os
import threading
import weakref
from collections import deque
from typing import Self

from espy import Event, StorageError
from espy.observe.observer import Observer, report
from espy.observe.recorder import Recorder
from espy.storage import RecordLog

KIND = "trace"
VERSION = 1
# The seconds for which records are collected before a write. Writing each one alone costs more CPU.
DELAY = 0.5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_lock = threading.RLock()
_files: dict[tuple[int, str], _File] = {}
_dropped: deque[_File] = deque()


class Trace(Observer):
    """Appends each step and note to a JSON Lines file, for `espy view`. `ESPY_TRACE=path` adds one.

    A run is all in the file when its outermost action ends. Until then records follow their events by half
    a second at most, so a killed run keeps its trace. The `Trace`s of one process may share a path.
    Closing is optional.

    Raises:
        StorageError: Another process is writing the file; or it is damaged, of another kind or newer.
        OSError: The file cannot be opened. A full disk is no error: records are lost until it has room.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = os.fspath(path)
        key = os.getpid(), os.path.realpath(os.path.expanduser(path))
        with _lock:
            while True:
                self._file = _files.get(key) or _files.setdefault(key, _File(*key))
                self._file.users += 1
                if _files.get(key) is self._file:  # Or the garbage collector has just closed it.
                    break
        self._finalizer = weakref.finalize(self, _release, self._file, wait=False)
        self._closed = False

    def close(self) -> None:
        """Stop recording. Once no `Trace` here has the file open, another process may write it."""
        self._closed = True
        if self._finalizer.detach():
            self._file.flush()
            _release(self._file, wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Trace({self.path!r})"

    def sync_method(self, event: Event, /) -> None:
        """Record an event. Most only join a queue, which needs no lock."""
        file = self._file
        if self._closed:
            return
        try:
            if file.inherited:
                raise StorageError(
                    f"{self.path} is the parent process's. Give this one a Trace of its own.", path=self.path
                )
            if file.recorder.hear(event) or file.timer is None or event.parent_id is None:
                file.attend_to(event)
        except Exception as error:
            report("Trace", error, self._reported)


class _File:
    """An open trace, which all the process's `Trace`s on that path write through."""

    def __init__(self, pid: int, path: str) -> None:
        self.key = (pid, path)
        self.log: RecordLog | None = None
        self.recorder = Recorder()
        self.users = 0
        self.inherited = False
        self.timer: threading.Timer | None = None
        self._reported: set[type] = set()
        try:
            self._open()
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            self._report(error)

    def _open(self) -> RecordLog:
        if self.log is None:
            path = self.key[1]
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self.log = RecordLog(path, KIND, VERSION)
        return self.log

    def _report(self, error: Exception) -> None:
        report(f"Trace({self.key[1]!r})", error, self._reported)

    def attend_to(self, event: Event) -> None:
        with _lock:
            self.recorder.catch_up()
            if self.recorder.ends_a_run(event):
                self.flush()
            elif self.timer is None:
                self._flush_soon()

    def _flush_soon(self) -> None:
        """Schedule a flush in a thread.

        The event loop may be blocked or gone by then, and the trace of a hung run is worth seeing.
        """
        timer = threading.Timer(DELAY, self.flush, kwargs={"timed": True})
        timer.daemon = True  # `_close_all` writes what is left at exit.
        timer.start()
        self.timer = timer

    def flush(self, *, timed: bool = False) -> None:
        if self.inherited:
            return
        with _lock:
            if timed:
                self.timer = None
            try:
                self.recorder.catch_up()
                data = "\n".join(self.recorder.lines)
                self.recorder.lines.clear()
                if data:
                    self._open().append(data.encode())
            except Exception as error:
                self.recorder.forget()
                self._report(error)

    def close(self) -> None:
        if not self.inherited and _files.get(self.key) is self:
            del _files[self.key]
            self.flush()
            if self.log is not None:
                self.log.close()


def _release(file: _File, *, wait: bool) -> None:
    """The garbage collector must not wait: it may run in a thread that the lock's holder is waiting for."""
    _dropped.append(file)
    if _lock.acquire(blocking=wait):
        try:
            while _dropped:
                file = _dropped.popleft()
                file.users -= 1
                if not file.users:
                    file.close()
        finally:
            _lock.release()


@atexit.register
def _close_all() -> None:
    with _lock:
        for file in list(_files.values()):
            file.close()


def _disown() -> None:
    for file in _files.values():
        file.inherited = True
    _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_disown)
