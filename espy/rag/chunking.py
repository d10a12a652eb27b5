"""Cutting a document into overlapping chunks."""

from __future__ import annotations

import re
from collections.abc import Iterator

# Where a chunk may end, best first: before a heading, or after a paragraph, sentence, line or word.
_BREAKS = tuple(
    re.compile(f"(?s:.*)(?:{pattern})")
    for pattern in (r"\n\n(?=#{1,6} )", r"\n\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")
)
_SPACE = re.compile(r"\s")


def chunks_of(text: str, size: int, overlap: int) -> Iterator[str]:
    """Pieces of at most `size` characters, each starting up to `overlap` before the last one's end."""
    start = 0
    while start + size < len(text):
        earliest = start + max(size // 2, overlap)
        breaks = (pattern.match(text, earliest, start + size) for pattern in _BREAKS)
        end = next((found.end() for found in breaks if found), start + size)
        chunk = text[start:end].strip()
        if chunk:
            yield chunk
        space = _SPACE.search(text, end - overlap - 1, end - 1)
        start = space.end() if space else end - overlap
    chunk = text[start:].strip()
    if chunk:
        yield chunk
