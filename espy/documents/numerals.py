"""The number of a list's item, as it is printed."""

from __future__ import annotations

_ROMAN = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc")),
    *((50, "l"), (40, "xl"), (10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)


def numeral(number: int, kind: str, *, doubles_letters: bool = True) -> str:
    """`kind` is as in HTML: "a", "A", "i" or "I". Any other gives digits.

    After z, Office goes on with aa, bb and cc, and a browser with aa, ab and ac.
    """
    if kind not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    text = ""
    if kind in "iI":
        for value, letters in _ROMAN:
            count, number = divmod(number, value)
            text += letters * count
    elif doubles_letters:
        rounds, place = divmod(number - 1, 26)
        text = chr(ord("a") + place) * (rounds + 1)
    else:
        while number:
            number, place = divmod(number - 1, 26)
            text = chr(ord("a") + place) + text
    return text.upper() if kind.isupper() else text


def whole_number(text: str | None, default: int) -> int:
    """A number from an attribute, which may hold anything."""
    text = (text or "").strip()
    return int(text) if text.removeprefix("-").isdecimal() and len(text) < 10 else default
