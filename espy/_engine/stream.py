"""A reply that is read as it arrives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from espy._engine.stream_reader import Reading, Source
from espy._values.messages import Message


class Stream:
    """The text pieces of one reply: `async for`, optionally in `async with`. Any task may read it.

    The request is sent at the first read. Whoever needs the turn, slot or reservation that an open
    stream holds has it read to its end, and the unread pieces are kept for the reader, so a bare
    `break` blocks nothing. `aclose()`, or leaving `async with` early, stops the request and rolls back.
    """

    def __init__(self, source: Source) -> None:
        self._reading = Reading(source)

    @property
    def text(self) -> str:
        """The text that has arrived so far."""
        return self._reading.text

    @property
    def message(self) -> Message | None:
        """The whole reply, once the stream has ended."""
        return self._reading.message

    def then(self, callback: Callable[[Message], object]) -> Self:
        """Call `callback` with the whole reply when it is there. If that raises, the stream fails."""
        self._reading.then(callback)
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        return await self._reading.next()

    async def aclose(self) -> None:
        """Stop the request and roll back, unless the stream has ended. Reading then gives nothing more."""
        await self._reading.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self._reading.aclose(quietly=kind is not None)

    def __del__(self) -> None:
        self._reading.abandon()


def open_stream(result: Any) -> Stream | None:
    """The unfinished stream that an action's result is, or wraps."""
    stream = result if isinstance(result, Stream) else result.stream if isinstance(result, Wrapper) else None
    return None if stream is None or stream._reading.done else stream


class Wrapper:
    """A result that is read from a stream, and so keeps its action going as the stream itself would."""

    stream: Stream
