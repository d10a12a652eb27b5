"""Any value as JSON or as text. Nothing here raises, or uses up an iterator."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from pydantic_core import to_json

_SCALARS = frozenset({str, int, bool})
MAX_DEPTH = 50
MAX_DIGITS = 600  # The longest int to write. Python can be set to refuse to read one of over 640 digits.


def safe_repr(value: object) -> str:
    """Describe an object by its `repr`. Its fields are not read, since they may hold secrets."""
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def shorten(text: str, limit: int | None) -> str:
    if limit is None or len(text) <= limit:
        return text
    return f"{text[:limit]}... ({len(text) - limit:,} more characters)"


def _stand_in(value: object) -> object:
    return dict(value) if isinstance(value, Mapping) else safe_repr(value)


_compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_stand_in).encode
_readable = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_stand_in).encode


def as_json(value: object) -> str:
    """Compact JSON, in which whatever JSON cannot hold stands as its `repr`."""
    if type(value) is str:
        return quoted(value)
    try:
        # A fast path for a flat dict, which is what a tool's arguments usually are. It uses the encoder that
        # the providers use, whose code is already in the CPU's cache.
        flat = type(value) is dict and _SCALARS.issuperset(map(type, value.values()))
        if flat:
            data = to_json(value)
            if len(data) < MAX_DIGITS:
                return data.decode()
        text = _compact(value)
        # Limit the depth: a value that only just fits Python's stack here may overflow a reader's.
        if len(text) < 2 * MAX_DEPTH or text.count("[") + text.count("{") <= MAX_DEPTH:
            return text
    except Exception:
        pass
    return _compact(_mended(value, ()))


def as_text(value: object) -> str:
    """Text as it is, containers as JSON, and the rest as its `repr`."""
    if isinstance(value, str):
        return value
    return _readable(_mended(value, ())) if isinstance(value, Mapping | list | tuple) else safe_repr(value)


def _mended(value: Any, around: tuple[int, ...]) -> Any:
    if isinstance(value, str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, int) and value.bit_length() < 3 * MAX_DIGITS:
        return value
    if id(value) in around or len(around) >= MAX_DEPTH:
        return "..."
    around += (id(value),)
    try:
        if isinstance(value, Mapping):
            return {k if isinstance(k, str) else safe_repr(k): _mended(v, around) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [_mended(item, around) for item in value]
    except Exception:
        pass
    return safe_repr(value)


def error_text(error: BaseException) -> str:
    """What the error says, with its notes."""
    try:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return safe_repr(error)


def given(args: object) -> bool:
    """Whether an action has `args`. Comparing with `==` would trip over an array."""
    return not (args is None or (type(args) is tuple and not args))
