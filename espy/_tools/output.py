"""Typed replies: their schema, and reading them whole or in part."""

from __future__ import annotations

import functools
import re
from contextlib import suppress
from typing import Any

from espy._tools.json_schema import Mismatch
from espy._tools.tool import legal_name
from espy._values.request import Schema

NOTHING_YET: Any = object()
"""What `Output.read_partial` gives while the text holds no value."""


def read_json(text: str) -> Any:
    """The JSON in a reply, which a server with no structured output may wrap in a fence or in prose."""
    from pydantic_core import from_json

    candidates = [text, *re.findall(r"```(?:json)?(.*?)```", text, re.DOTALL | re.IGNORECASE)[:1]]
    start = re.search(r"[{\[]", text)
    if start:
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
            value = (
                from_json(text[start.start() :], allow_partial="trailing-strings") if start else NOTHING_YET
            )
        except (ValueError, TypeError):
            return NOTHING_YET
        return NOTHING_YET if value == {} else self.unwrap(value)


@functools.lru_cache(maxsize=256)
def _cached(annotation: Any, spelling: str) -> Output:
    """`spelling` tells apart types that compare equal, such as unions in another order."""
    return Output(annotation)
