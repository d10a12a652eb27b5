"""The observers that `verbose=True`, `ESPY_VERBOSE` and `ESPY_TRACE` add."""

from __future__ import annotations

import os
import threading
from contextlib import suppress

from espy import AgentListener
from espy.observe.console import Console
from espy.observe.observer import report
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
        path = os.path.expanduser(trace.replace("{pid}", str(os.getpid())))
        with suppress(OSError):  # The current folder may have been deleted.
            path = os.path.abspath(path)
        keys.append(path)
    with _making:
        for key in keys:
            if key not in _shared:
                _shared[key] = _made(key)
        return list(filter(None, map(_shared.get, keys)))


def _made(path: str | None) -> AgentListener | None:
    try:
        return Console() if path is None else Trace(path)
    except Exception as error:
        report("Console" if path is None else f"Trace({path!r})", error, set())
        return None
