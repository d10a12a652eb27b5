"""Putting text that others wrote on a terminal."""

from __future__ import annotations

import re
import sys

# Everything that a terminal obeys, but for newline and tab.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """`text` with its control characters spelled out. It works on any piece of a text, however cut."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def say(text: str) -> None:
    """Write one line of the command's own on stderr."""
    print(f"espy: {inert(' '.join(text.split()))}", file=sys.stderr, flush=True)
