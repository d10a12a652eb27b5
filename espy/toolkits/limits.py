"""The bounds that every toolkit puts on a tool."""

from __future__ import annotations

from typing import Any

import attrs

MAX_CHARS = 20_000
TIMEOUT = 30.0


def _positive(_: object, field: attrs.Attribute[Any], value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{field.name} must be a number above 0, not {value!r}.")


@attrs.frozen
class Limits:
    """The seconds that a call may take, the characters that it may return and the bytes that it may read."""

    timeout: float = attrs.field(default=TIMEOUT, validator=_positive)
    max_chars: int = attrs.field(default=MAX_CHARS, validator=[_positive, attrs.validators.instance_of(int)])
    max_bytes: int = 8 * 2**20

    def cut(self, text: str, advice: str = "", *, partial: bool = False) -> str:
        """`text` within `max_chars`, with a note if it was cut. `partial` says that its source was cut."""
        if len(text) <= self.max_chars and not partial:
            return text
        shown = text[: self.max_chars]
        total = f"{'over ' if partial else ''}{len(text):,}"
        return f"{shown}\n[Cut after {len(shown):,} of {total} characters.{advice and ' ' + advice}]"


def shorten(text: object, width: int) -> str:
    """`text` on one line of at most `width` characters."""
    line = " ".join(str(text)[: 4 * width].split())
    return line if len(line) <= width else line[: max(width - 1, 0)] + "…"
