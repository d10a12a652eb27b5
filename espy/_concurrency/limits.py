"""An action's `timeout` and `cancel`, as one cancel scope."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import anyio

from espy._concurrency import Signal, on_cancel
from espy.errors import ActionCancelledError, ActionTimeoutError, EspyError


class Limits:
    """A block that raises `ActionTimeoutError` at its deadline, or `ActionCancelledError` on a signal."""

    __slots__ = ("_name", "_scope", "_stopped", "_timeout", "_unsubscribe", "deadline", "signal")

    def __init__(self, name: str, timeout: float | None, signal: Signal | None) -> None:
        if timeout is not None and not isinstance(timeout, int | float):
            raise TypeError(f"timeout is a number of seconds, not {timeout!r}.")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, at least 0, not {timeout!r}.")
        if signal is not None and not isinstance(signal, Signal):
            raise TypeError(f"cancel takes an espy.Signal, not {type(signal).__name__}.")
        self.signal = signal
        self.deadline = math.inf if timeout is None else anyio.current_time() + timeout
        self._name = name
        self._timeout = timeout
        self._scope = anyio.CancelScope(deadline=self.deadline)
        self._stopped = False
        self._unsubscribe: Callable[[], object] | None = None

    def __enter__(self) -> None:
        self.check()
        self._scope.__enter__()
        if self.signal is not None:
            self._unsubscribe = on_cancel(self.signal, self._scope.cancel)

    def __exit__(self, *failure: Any) -> None:
        if self._unsubscribe is not None:
            self._unsubscribe()
        if self._scope.__exit__(*failure) and self._scope.cancelled_caught:
            raise self.error() or self._timed_out() from None

    def stop(self) -> None:
        """Cancel the block, because the action around it has failed."""
        self._stopped = True
        self._scope.cancel()

    def error(self) -> EspyError | None:
        """Why the action must stop, or `None` if it may go on."""
        if self._stopped:
            return ActionCancelledError(f"{self._name} was cancelled, because the action around it failed.")
        if self.signal is not None and self.signal.cancelled:
            return ActionCancelledError(f"{self._name} was cancelled by its Signal.")
        if self._timeout is not None and anyio.current_time() >= self.deadline:
            return self._timed_out()
        return None

    def check(self) -> None:
        """Raise that error now. A cancel scope acts only at an `await`, and a sync listener has none."""
        error = self.error()
        if error is not None:
            raise error

    def _timed_out(self) -> ActionTimeoutError:
        text = f"{self._name} took longer than its timeout of {self._timeout} s."
        return ActionTimeoutError(text, timeout=self._timeout)
