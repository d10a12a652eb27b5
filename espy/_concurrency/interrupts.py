"""Keeping Ctrl-C out of the engine's bookkeeping on trio.

Trio raises `KeyboardInterrupt` at whatever line is running, unless that code is marked as protected. Between
taking a lock and noting that it was taken, that would leave the lock held for ever. In protected code, the
interrupt comes at the next `await` instead, as a cancellation does.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# The functions that trio has not been told of yet, each with whether it is protected.
_unmarked: list[tuple[Callable[..., Any], bool]] = []


def protected(fn: F) -> F:
    """Ctrl-C does not interrupt `fn`, or what it calls, between two awaits."""
    _unmarked.append((fn, True))
    return fn


def interruptible(fn: F) -> F:
    """`fn` calls the user's code, which Ctrl-C must be able to stop at any line."""
    _unmarked.append((fn, False))
    return fn


def tell_trio() -> None:
    """Mark the functions, if the program uses trio. Importing it only for this would slow every start."""
    if not (_unmarked and "trio.lowlevel" in sys.modules):
        return
    import trio

    for fn, is_protected in list(_unmarked):
        mark = trio.lowlevel.enable_ki_protection if is_protected else trio.lowlevel.disable_ki_protection
        mark(fn)
    _unmarked.clear()
