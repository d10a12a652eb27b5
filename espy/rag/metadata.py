"""A document's metadata, and the filters that select by it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

MAX_CHARS = 64 * 2**10

Metadata: TypeAlias = Mapping[str, Any]
Filter: TypeAlias = frozenset[tuple[str, frozenset[str]]]
"""Keys, each with the values that it may have. Both are spelled as JSON, as they are in the file."""

_SEVERAL = (list, tuple, set, frozenset)


def stored(metadata: Metadata | None) -> str:
    """Checked metadata as JSON, which is the same for equal metadata."""
    if metadata is None:
        return "{}"
    tags_of(metadata, "metadata")
    text = json.dumps(dict(metadata), sort_keys=True, default=lambda values: sorted(values, key=repr))
    if len(text) > MAX_CHARS:
        raise ValueError(f"The metadata is {len(text):,} characters of JSON; the limit is {MAX_CHARS:,}.")
    return text


def tags_of(mapping: Metadata, argument: str) -> Filter:
    """The keys and values of `mapping`, spelled for comparing. Errors call it `argument`."""
    if not isinstance(mapping, Mapping):
        raise TypeError(f'{argument} maps keys to values, as {{"tenant": "acme"}} does; not {mapping!r:.60}.')
    tags = []
    for key, given in mapping.items():
        if not isinstance(key, str):
            raise TypeError(f"The keys of {argument} are text, not {key!r:.60}.")
        values = given if isinstance(given, _SEVERAL) else [given]
        spellings = frozenset(_spelled(value, f"{argument}[{key!r:.60}]") for value in values)
        tags.append((json.dumps(key), spellings))
    return frozenset(tags)


def _spelled(value: object, place: str) -> str:
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{place} must be text, a number, a bool, None or a list of those; not {value!r:.60}. "
            "Values are compared whole, with no operators."
        )
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{place} must be a finite number, not {value}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value)
