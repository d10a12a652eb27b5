"""`agent.events`: an action's events, as something to loop over."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Generic, Self, TypeVar

import anyio

from espy._concurrency import Waiter, as_task, first_of
from espy._engine.action import open_stream_of
from espy._engine.events import Event, Token
from espy._engine.listeners import ListenerSpec
from espy._warnings import UsersLine
from espy.errors import ActionCancelledError, ungroup

T = TypeVar("T")


class EventStream(Generic[T]):
    """The events of one action and all inside it. The loop ends as the action does, or raises its error."""

    def __init__(self) -> None:
        self._feed: _Feed[T] = _Feed()

    @property
    def result(self) -> T:
        """What the action returned, once the loop has ended."""
        feed = self._feed
        if feed.error is not None:
            feed.reported = True
            raise feed.error
        if not feed.results:
            raise ValueError("The action has not finished. Loop over its events to their end first.")
        return feed.results[0]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        feed = self._feed
        while not feed.events:
            if feed.done:
                if not feed.results and feed.error is None:  # The action was cancelled, so this is too.
                    await anyio.lowlevel.checkpoint()
                    raise ActionCancelledError("The action was cancelled before its end.")
                feed.raise_unreported_error()
                raise StopAsyncIteration
            feed.waiter = Waiter()
            await feed.waiter.wait()
        return feed.events.popleft()


class _Feed(Generic[T]):
    """Runs an action, and keeps its events and its outcome for an `EventStream`."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque()
        self.waiter: Waiter | None = None
        self.results: list[T] = []  # A list, because the result itself may be None.
        self.error: Exception | None = None
        self.reported = False
        self.done = False

    async def run(self, start: Callable[[list[ListenerSpec]], Awaitable[T]]) -> None:
        try:
            # Model calls stream only if some listener is keyed on Token itself.
            result = await start([(Event, self._hear), (Token, lambda _: None)])
            stream = open_stream_of(result)
            if stream is not None:
                await stream.finish()
            self.results.append(result)
        except Exception as error:
            self.error = error
        finally:
            self.done = True
            self._wake()

    def raise_unreported_error(self) -> None:
        if self.error is not None and not self.reported:
            self.reported = True
            raise self.error

    def _hear(self, event: Event) -> None:
        self.events.append(event)
        self._wake()

    def _wake(self) -> None:
        if self.waiter is not None:
            self.waiter.wake()


@asynccontextmanager
async def watch(start: Callable[[list[ListenerSpec]], Awaitable[Any]]) -> AsyncIterator[EventStream[Any]]:
    """Run `start(listeners)` beside the block, and cancel it if the block ends first."""
    events: EventStream[Any] = EventStream()
    feed = events._feed
    failure: BaseException | None = None
    try:
        async with anyio.create_task_group() as group:
            with UsersLine():
                group.start_soon(as_task, functools.partial(feed.run, start))
            yield events
            group.cancel_scope.cancel()
    except BaseExceptionGroup as raised:  # It holds only an exit, or the block's own error.
        exits = raised.subgroup((SystemExit, KeyboardInterrupt))
        if exits:
            failure = first_of(exits)
        else:
            failure = raised.exceptions[0] if len(raised.exceptions) == 1 else ungroup(raised)
    if failure is not None:
        raise failure
    feed.raise_unreported_error()
