"""Putting text that others wrote on a terminal."""

from __future__ import annotations

import json
import re
import sys
import unicodedata

from espy import EspyError
from espy.errors import ungroup

# Everything that a terminal obeys, but for newline and tab.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Hangup(SystemExit):
    """The terminal has closed, or the process was told to end."""


def inert(text: str) -> str:
    """`text` with its control characters spelled out. It works on any piece of a text, however cut."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text.replace("\r", ""))


def say(text: str) -> None:
    """Write one line of the command's own on stderr."""
    print(f"espy: {inert(' '.join(text.split()))}", file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    """An error as a user should read it. Only an unexpected one is named by its class."""
    error = ungroup(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}."
    plain = isinstance(error, EspyError | ValueError | OSError) and str(error)
    return plain or f"{type(error).__name__}: {error}"


def exact(value: object, indent: int | None = None) -> str:
    """`value` as JSON in which nothing hides: what has no glyph, or reorders text, is an escape."""
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=repr)
    return "".join(c if c == "\n" or _is_visible(c) else json.dumps(c)[1:-1] for c in text)


def _is_visible(character: str) -> bool:
    # Python counts variation selectors and Hangul fillers as printable, though they show nothing.
    blank = ("VARIATION SELECTOR", "FILLER", "GRAPHEME JOINER", "PATTERN BLANK")
    name = "" if character.isascii() else unicodedata.name(character, "")
    return character.isprintable() and not any(word in name for word in blank)
