"""The observers that `verbose=True`, `ESPY_VERBOSE` and `ESPY_TRACE` add."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from espy import AgentListener, Event
from espy.observe.console import Console
from espy.observe.observer import Observer, report
from espy.observe.trace import Trace

_making = threading.Lock()
# By trace path; the console is under None. One that could not be made is None.
_shared: dict[str | None, AgentListener | None] = {}


def default_observers(*, verbose: bool, trace: str | None) -> list[AgentListener]:
    """The process's own observers. All agents share them, so a sub-agent's steps are reported once.

    One that cannot be made is reported once and left out, since a variable must not stop a program.
    """
    keys: list[str | None] = [None] if verbose else []
    if trace:
        path = os.path.expanduser(trace)
        with suppress(OSError):  # The current folder may have been deleted.
            path = os.path.abspath(path)
        keys.append(path)
    with _making:
        for key in keys:
            if key not in _shared:
                _shared[key] = _made(key)
        return list(filter(None, map(_shared.get, keys)))


class _TraceOfEachProcess(Observer):
    """A trace whose path has `{pid}` in it. An agent may be made before a fork, and used after it."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._traces: dict[int, AgentListener | None] = {}

    def sync_method(self, event: Event, /) -> None:
        pid = os.getpid()
        if pid not in self._traces:
            self._traces[pid] = _made(self._path.replace("{pid}", str(pid)))
        trace = self._traces[pid]
        if trace is not None:
            trace.sync_method(event)


def _made(path: str | None) -> AgentListener | None:
    if path is not None and "{pid}" in path:
        return _TraceOfEachProcess(path)
    try:
        return Console() if path is None else Trace(path)
    except Exception as error:
        report("Console" if path is None else f"Trace({path!r})", error, set())
        return None
