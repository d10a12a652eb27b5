"""Lets a class gain fields, and still load the pickles that were made without them."""

from __future__ import annotations

from typing import Any

import attrs


class GainsFields:
    """A base for an attrs class with `getstate_setstate=False`. A missing field gets its default."""

    __slots__ = ()

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in attrs.fields(type(self))}

    def __setstate__(self: Any, state: dict[str, Any] | tuple[None, dict[str, Any]]) -> None:
        values = state[1] if isinstance(state, tuple) else state
        for field in attrs.fields(type(self)):
            object.__setattr__(self, field.name, values.get(field.name, field.default))
