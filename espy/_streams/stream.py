"""A reply that is read as it arrives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from espy._engine.action import StreamedResult
from espy._streams.reader import Source, StreamReader
from espy._values.messages import Message


class Stream(StreamedResult):
    """The text pieces of one reply: `async for`, optionally in `async with`. Any task may read it.

    The request is sent at the first read. An open stream holds its agent's turn and a share of its budget.
    If another call needs those, espy reads the stream to its end and keeps the pieces for you, so a bare
    `break` blocks nothing. `aclose()`, or leaving `async with` early, stops the request and rolls back.
    """

    def __init__(self, source: Source) -> None:
        self._reader: StreamReader = StreamReader(source)

    @property
    def text(self) -> str:
        """The text that has arrived so far."""
        return self._reader.text

    @property
    def message(self) -> Message | None:
        """The whole reply, once the stream has ended."""
        return self._reader.message

    def then(self, callback: Callable[[Message], object]) -> Self:
        """Call `callback` with the whole reply when it is there. If that raises, the stream fails."""
        self._reader.then(callback)
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        return await self._reader.next()

    async def aclose(self) -> None:
        """Stop the request and roll back, unless the stream has ended. Reading then gives nothing more."""
        await self._reader.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self._reader.aclose(quietly=kind is not None)

    def __del__(self) -> None:
        self._reader.abandon()
