"""The observers that `verbose=True`, `ESPY_VERBOSE` and `ESPY_TRACE` add."""

from __future__ import annotations

import os
import threading

from espy import AgentListener
from espy.observe.console import Console
from espy.observe.trace import Trace

_making = threading.Lock()
_shared: dict[str | None, AgentListener] = {}  # By trace path; the console is under None.


def default_observers(*, verbose: bool, trace: str | None) -> list[AgentListener]:
    """The process's own observers. All agents share them, so a sub-agent's steps are reported once."""
    keys: list[str | None] = [None] if verbose else []
    if trace:
        keys.append(os.path.abspath(os.path.expanduser(trace.replace("{pid}", str(os.getpid())))))
    with _making:
        for key in keys:
            if key not in _shared:
                _shared[key] = Console() if key is None else Trace(key)
        return [_shared[key] for key in keys]
