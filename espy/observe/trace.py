"""The listener that writes a trace file."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Self

from espy import Event, StorageError
from espy.observe.observer import Observer
from espy.observe.recorder import Recorder
from espy.storage import RecordLog

KIND, VERSION = "trace", 1

_opening = threading.RLock()  # Re-entrant, since the garbage collector may release a file at any point.
_files: dict[tuple[int, str], _File] = {}


class Trace(Observer):
    """Appends each step and note to a JSON Lines file, for `espy view`. `ESPY_TRACE=path` adds one.

    A record is in the file as soon as its event has happened, so a killed run keeps its trace. The
    `Trace`s of one process may share a path. Closing is optional.

    Raises:
        StorageError: Another process is writing the file; or it is damaged, of another kind or newer.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = os.fspath(path)
        key = os.getpid(), os.path.realpath(os.path.expanduser(path))
        with _opening:
            self._file = _files[key] = _files.get(key) or _File(*key)
            self._file.users += 1
        self._lock = self._file.lock
        self._release = weakref.finalize(self, self._file.release)
        self._closed = False

    def close(self) -> None:
        """Stop recording. Once no `Trace` here has the file open, another process may write it."""
        with self._lock:
            self._closed = True
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Trace({self.path!r})"

    def _hear(self, event: Event) -> None:
        file = self._file
        if self._closed:
            return
        if file.inherited:
            raise StorageError(f"{self.path} is the parent process's. Give this one a Trace of its own.")
        try:
            if lines := file.recorder.lines(event):
                file.log.append("\n".join(lines).encode())
        except BaseException:
            file.recorder.forget()
            raise


class _File:
    """An open trace, which all the process's `Trace`s on that path write through."""

    def __init__(self, pid: int, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self.key, self.log = (pid, path), RecordLog(path, KIND, VERSION)
        self.recorder, self.lock = Recorder(), threading.RLock()
        self.users, self.inherited = 0, False

    def release(self) -> None:
        with _opening:
            self.users -= 1
            if not (self.users or self.inherited):
                del _files[self.key]
                self.log.close()


def _disown() -> None:
    for file in _files.values():
        file.inherited = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
