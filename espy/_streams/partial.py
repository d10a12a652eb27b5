"""`PartialStream`: a typed value that is read as it grows."""

from __future__ import annotations

import functools
from typing import Any, Generic, Self, TypeVar

from espy._engine.action import StreamedResult
from espy._streams.action import NextReply
from espy._streams.stream import Stream
from espy._tools.json_schema import Mismatch
from espy._tools.output import NOTHING_YET, Output
from espy._values.messages import Message
from espy.errors import InvalidOutputError

T = TypeVar("T")


class PartialStream(StreamedResult, Generic[T]):
    """A typed value as it grows: `async for` gives the JSON so far, as plain dicts, lists and texts.

    It is read and closed as a `Stream` is. From `partial_completion`, an invalid value makes the read raise
    `InvalidOutputError`. From `ask_stream`, it goes back to the model, and the value grows anew.

    Attributes:
        stream: The text underneath.
    """

    def __init__(self, stream: Stream, output: Output, values: list[T] | None = None) -> None:
        """`values` is where an action will put the whole value. Without it, the stream's reply is read."""
        self.stream = stream
        self._reader = stream._reader
        self._values = [] if values is None else values
        if values is None:
            # The callback must not refer to the stream, or espy could never tell that the user dropped it.
            stream.then(functools.partial(self._validate, output, self._values))
        self._output = output
        self._last = NOTHING_YET
        self._received: list[str] = []
        self._size = 0
        self._parsed = 0  # The size at which the text was last parsed.

    @property
    def value(self) -> T:
        """The whole, validated value, once the stream has ended."""
        if not self._values:
            raise ValueError("There is no value yet. Read the stream to its end first.")
        return self._values[0]

    @staticmethod
    def _validate(output: Output, values: list[Any], reply: Message) -> None:
        try:
            values.append(output.read(reply.text))
        except Mismatch as error:
            problem = f"The streamed {output.schema.name} is not valid: {error}."
            raise InvalidOutputError(problem, text=reply.text, reason=str(error)) from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        async for piece in self.stream:
            if isinstance(piece, NextReply):
                self._received = []
                self._size = 0
                self._parsed = 0
            self._received.append(piece)
            self._size += len(piece)
            # Parsing at every piece of a long value would be quadratic.
            if self._size - self._parsed > self._parsed // 100 and self._grow():
                return self._last
        if self._size > self._parsed and self._grow():
            return self._last
        raise StopAsyncIteration

    def _grow(self) -> bool:
        """Parse the text so far, and say whether the value has changed."""
        self._received = ["".join(self._received)]
        self._parsed = self._size
        partial = self._output.read_partial(self._received[0])
        if partial is NOTHING_YET or partial == self._last:
            return False
        self._last = partial
        return True

    async def aclose(self) -> None:
        """Stop the request and roll back, unless the stream has ended."""
        await self.stream.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self.stream.__aexit__(*failure)
