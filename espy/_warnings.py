"""Issues warnings that name the user's line, however deep in espy they arise."""

from __future__ import annotations

import inspect
import warnings
from contextvars import ContextVar
from typing import Any, NamedTuple

_NOT_THE_USER = {"espy", "anyio", "asyncio", "trio", "contextlib", "threading", "concurrent"}
# A frame of one of these modules starts a task or a thread. The frames beyond it did not make the call.
_SCHEDULERS = {"asyncio.events", "asyncio.runners", "trio._core._run", "threading"}


class _Line(NamedTuple):
    file: str
    number: int
    module_globals: dict[str, Any]


_inherited: ContextVar[_Line | None] = ContextVar("espy.line", default=None)


def warn(warning: str | Warning) -> None:
    """Warn at the line of the user's code that led here. Every warning in espy goes through this."""
    line = _users_line() or _Line("espy", 0, {})
    warnings.warn_explicit(
        warning,
        type(warning) if isinstance(warning, Warning) else UserWarning,
        line.file,
        line.number,
        module=line.module_globals.get("__name__", "espy"),
        registry=line.module_globals.setdefault("__warningregistry__", {}),
    )


class UsersLine:
    """A `with` block that hands the user's line to the tasks started in it, whose stacks do not have it."""

    __slots__ = ("_token",)

    def __enter__(self) -> None:
        self._token = _inherited.set(_users_line())

    def __exit__(self, *_: object) -> None:
        _inherited.reset(self._token)


def _users_line() -> _Line | None:
    """The innermost line of the user's in this task, or else the one that started the task or the loop."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.partition(".")[0] not in _NOT_THE_USER:
            return _Line(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
        if module in _SCHEDULERS and _inherited.get() is not None:
            return _inherited.get()
        frame = frame.f_back
    return None
