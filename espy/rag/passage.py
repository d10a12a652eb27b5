"""What a search finds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs


def _heading(titles: Iterable[str]) -> tuple[str, ...]:
    return (titles,) if isinstance(titles, str) else tuple(map(str, titles))


def _metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return dict(metadata)


@attrs.frozen
class Passage:
    """A piece of a document.

    Attributes:
        source: The document's name, for the model to cite.
        score: Higher is better. From an `Index` it is 1 for the first place, and not a similarity.
        metadata: What the document was added with. `Retrieve` never shows it to a model.
        heading: The headings above it, outermost first.
        page: Its page of a PDF or its slide, from 1.
    """

    text: str = attrs.field(validator=attrs.validators.instance_of(str))
    source: str = attrs.field(default="", converter=str)
    score: float = attrs.field(default=0.0, converter=float)
    metadata: dict[str, Any] = attrs.field(factory=dict, converter=_metadata, hash=False, kw_only=True)
    heading: tuple[str, ...] = attrs.field(default=(), converter=_heading, kw_only=True)
    page: int | None = attrs.field(default=None, converter=attrs.converters.optional(int), kw_only=True)


def check_count(name: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; not {value!r:.60}.")
    return value
