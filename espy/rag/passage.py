"""What a search finds."""

from __future__ import annotations

import attrs


@attrs.frozen
class Passage:
    """A piece of a document.

    Attributes:
        source: The document's name, for the model to cite.
        score: Higher is better. From an `Index` it is a fused rank, at most 1, and not a similarity.
    """

    text: str = attrs.field(validator=attrs.validators.instance_of(str))
    source: str = attrs.field(default="", converter=str)
    score: float = attrs.field(default=0.0, converter=float)


def check_count(name: str, value: int, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; not {value!r:.60}.")
    return value
