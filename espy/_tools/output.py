"""Typed replies: their schema, and reading them whole or in part."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

from espy._engine.stream import Stream, Wrapper
from espy._tools.json_schema import Mismatch
from espy._tools.tool import legal_name
from espy._values.messages import Message
from espy._values.request import Schema
from espy.errors import InvalidOutputError

T = TypeVar("T")
_NOTHING: Any = object()


def read_json(text: str) -> Any:
    """The JSON in a reply, which a server with no structured output may wrap in a fence or in prose."""
    from pydantic_core import from_json

    candidates = [text, *re.findall(r"```(?:json)?(.*?)```", text, re.DOTALL | re.IGNORECASE)[:1]]
    if start := re.search(r"[{\[]", text):
        end = max(text.rfind("}"), text.rfind("]")) + 1
        if start[0] == "{" or not re.match(r"[ ,]+\w", text[end:]):  # In mid-sentence, [1] is a citation.
            candidates.append(text[start.start() : end])
    for candidate in candidates:
        try:
            return from_json(candidate.encode(errors="replace"), allow_inf_nan=False)
        except ValueError as error:
            reason = str(error)
    raise Mismatch(f"it is not JSON ({reason})")


class Output:
    """A type that a model is asked for. Providers take only objects, so others go inside `{"value": ...}`."""

    def __init__(self, annotation: Any) -> None:
        from espy._tools.types import Shape  # It loads pydantic.

        self._shape = Shape(annotation)
        inner = self._shape.schema
        self._wrapped = "properties" not in inner
        if self._wrapped:
            value = {key: each for key, each in inner.items() if key != "$defs"}
            shared = {"$defs": inner["$defs"]} if "$defs" in inner else {}
            inner = {"type": "object", "properties": {"value": value}, "required": ["value"], **shared}
        self.schema = Schema("value" if self._wrapped else legal_name(annotation.__name__), "", inner)

    @classmethod
    def of(cls, annotation: Any) -> Output:
        try:
            hash(annotation)
        except TypeError:
            return cls(annotation)
        return _cached(annotation, repr(annotation))

    def unwrap(self, value: Any) -> Any:
        is_wrapper = self._wrapped and isinstance(value, dict) and value.keys() == {"value"}
        return value["value"] if is_wrapper else value

    def read(self, text: str) -> Any:
        try:
            value = read_json(text)
        except Mismatch as not_json:
            try:  # A bare word, for a Literal or an enum.
                return self._shape.validate(text.strip())
            except Mismatch:
                raise not_json from None
        try:
            return self._shape.validate(self.unwrap(value))
        except Mismatch:
            with suppress(Mismatch):  # A bare dict whose one key is "value", or a bare 1 that stands for "1".
                return self._shape.validate(text.strip() if isinstance(value, int | float) else value)
            raise

    def read_partial(self, text: str) -> Any:
        from pydantic_core import from_json

        start = re.search(r"[{\[]", text)
        try:
            value = from_json(text[start.start() :], allow_partial="trailing-strings") if start else _NOTHING
        except (ValueError, TypeError):
            return _NOTHING
        return _NOTHING if value == {} else self.unwrap(value)


@functools.lru_cache(maxsize=256)
def _cached(annotation: Any, spelling: str) -> Output:
    """`spelling` tells apart types that compare equal, such as unions in another order."""
    return Output(annotation)


class PartialStream(Wrapper, Generic[T]):
    """A typed value as it grows: `async for` gives the JSON so far, as plain dicts, lists and texts.

    It is read and closed as a `Stream` is. What was shown cannot be taken back, so an invalid value
    is not sent back to the model: the read raises `InvalidOutputError`.

    Attributes:
        stream: The text underneath.
    """

    def __init__(self, stream: Stream, output: Output) -> None:
        self._values: list[T] = []
        # The callback must not hold the stream, which could then never be seen to be dropped.
        self.stream = stream.then(functools.partial(self._validate, output, self._values))
        self._output, self._last = output, _NOTHING
        self._received: list[str] = []
        self._size = self._parsed = 0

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
            raise InvalidOutputError(f"The streamed {output.schema.name} is not valid: {error}.") from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        async for piece in self.stream:
            self._received.append(piece)
            self._size += len(piece)
            # Parsing at every piece of a long value would be quadratic.
            if self._size - self._parsed > self._parsed // 100 and self._grow():
                return self._last
        if self._size > self._parsed and self._grow():
            return self._last
        raise StopAsyncIteration

    def _grow(self) -> bool:
        self._received, self._parsed = ["".join(self._received)], self._size
        partial = self._output.read_partial(self._received[0])
        if partial is _NOTHING or partial == self._last:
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
