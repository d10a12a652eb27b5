"""`agent.events`: an action's events, as something to loop over."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar

import anyio

from espy._concurrency import Waiter
from espy._engine.events import Event, Token
from espy._engine.listeners import ListenerSpec
from espy._engine.stream import open_stream
from espy.errors import ActionCancelledError, as_task, first_of, ungroup

T = TypeVar("T")


class EventStream(Generic[T]):
    """The events of one action and all inside it. The loop ends as the action does, or raises its error."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._waiter: Waiter | None = None
        self._results: list[T] = []
        self._error: Exception | None = None
        self._done = self._reported = False

    @property
    def result(self) -> T:
        """What the action returned, once the loop has ended."""
        if self._error is not None:
            self._reported = True
            raise self._error
        if not self._results:
            raise ValueError("The action has not finished. Loop over its events to their end first.")
        return self._results[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._done:
                if not self._results and self._error is None:  # The action was cancelled, so this is too.
                    await anyio.lowlevel.checkpoint()
                    raise ActionCancelledError("The action was cancelled before its end.")
                self._report()
                raise StopAsyncIteration
            self._waiter = Waiter()
            await self._waiter.wait()
        return self._events.popleft()

    def _report(self) -> None:
        if self._error is not None and not self._reported:
            self._reported = True
            raise self._error

    def _hear(self, event: Event | None) -> None:
        if event is not None:
            self._events.append(event)
        if self._waiter is not None:
            self._waiter.wake()

    async def _run(self, start: Callable[[list[ListenerSpec]], Awaitable[T]]) -> None:
        try:
            # A listener keyed on Token itself is what makes the calls stream.
            result = await start([(Event, self._hear), (Token, lambda _: None)])
            if (stream := open_stream(result)) is not None:
                await stream._reading.finish()
            self._results.append(result)
        except Exception as error:
            self._error = error
        finally:
            self._done = True
            self._hear(None)


@asynccontextmanager
async def watch(start: Callable[[list[ListenerSpec]], Awaitable[Any]]) -> AsyncIterator[EventStream[Any]]:
    events: EventStream[Any] = EventStream()
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as group:
            group.start_soon(as_task, events._run, start)
            yield events
            group.cancel_scope.cancel()
    except BaseExceptionGroup as raised:  # Only an exit or the block's own error can be in it.
        if exits := raised.subgroup((SystemExit, KeyboardInterrupt)):
            failure = first_of(exits)
        else:
            failure = raised.exceptions[0] if len(raised.exceptions) == 1 else ungroup(raised)
    if failure is not None:
        raise failure
    events._report()
