"""What all observers share: they hear everything, and their own failures never reach the run."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
from typing import Generic, Literal, TypeVar

from espy import ActionCancelledError, AgentListener, Event, IncompleteReplyError, Message, ModelEnd, Paused

T = TypeVar("T")
MAX_OPEN_STEPS = 100_000


class Observer(AgentListener):
    """Calls `hear` for every event, one at a time whichever thread it comes from."""

    trigger = Event
    follow = True
    passive = True

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._reported: set[type] = set()

    def sync_method(self, event: Event, /) -> None:
        with self._lock:
            try:
                self._hear(event)
            except Exception as error:
                report(type(self).__name__, error, self._reported)

    def _hear(self, event: Event) -> None:
        raise NotImplementedError


def report(observer: str, error: Exception, reported: set[type]) -> None:
    """Log each kind of failure once. It is not a warning, since a filter can turn those into errors."""
    if type(error) not in reported:
        reported.add(type(error))
        logging.getLogger("espy").warning("%s is missing events, and the run goes on: %r", observer, error)


class OpenSteps(dict[str | None, T], Generic[T]):
    """What an observer keeps, by `run_id`, from a step's start to its end."""

    def add(self, run_id: str, step: T) -> None:
        if len(self) >= MAX_OPEN_STEPS:  # An observer that is removed in mid-run never hears the ends.
            del self[next(iter(self))]
        self[run_id] = step


def reply_of(end: ModelEnd) -> Message | None:
    """The call's reply, or as much as came of one that was cut off."""
    return end.error.reply if isinstance(end.error, IncompleteReplyError) else end.message


def status_of(error: BaseException | None) -> Literal["ok", "paused", "cancelled", "error"]:
    if error is None:
        return "ok"
    if isinstance(error, Paused):
        return "paused"
    stops = (ActionCancelledError, asyncio.CancelledError, GeneratorExit, KeyboardInterrupt)
    trio = sys.modules.get("trio")
    return "cancelled" if isinstance(error, (*stops, trio.Cancelled) if trio else stops) else "error"
