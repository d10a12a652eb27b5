"""Runs of text in Office files, whose look can change what they say."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from espy.documents import markdown

# What the Symbol font shows for these codes. It shows digits and most punctuation as any font does.
_SYMBOL = {
    code: shown
    for first, characters in {
        0x22: "∀#∃%&∋",
        0x40: "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥",
        0x61: "αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",  # noqa: RUF001
        0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵",  # noqa: RUF001
        0xC0: "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓",  # noqa: RUF001
        0xE0: "◊⟨®©™∑⎛⎜⎝⎡⎢⎣⎧⎨⎩⎪ ⟩∫⌠⎮⌡⎞⎟⎠⎤⎥⎦⎫⎬⎭",
    }.items()
    for code, shown in enumerate(characters, first)
}
_WINGDINGS_2 = {"O": "✗", "P": "✓", "Q": "☒", "R": "☑", "S": "☒", "T": "☒", "\xa3": "☐"}
_WINGDINGS = {
    **dict.fromkeys("\x6f\x70\x71\x72\xa8", "☐"),
    **dict.fromkeys("\x6c\x6e\x9f\xa7", "•"),
    "\x78": "☒",
    "\xfd": "☒",
    "\xfe": "☑",
    "\xfb": "✗",
    "\xfc": "✓",
    "\xe0": "→",
    "\xe8": "→",
    "\xdf": "←",
}


SHIFTS = {"superscript": 1, "subscript": -1}
"""By the names that Word and Excel have for them."""


class Run(NamedTuple):
    """`shift` is above 0 for raised text, and below 0 for lowered text."""

    text: str
    shift: int = 0
    is_struck: bool = False


def joined(runs: Iterable[Run]) -> str:
    """Editors split text into runs at any point, so neighbours with one look are marked together."""
    texts = []
    for (shift, is_struck), group in groupby(filter(lambda run: run.text, runs), lambda run: run[1:]):
        text = "".join(run.text for run in group)
        if shift:
            text = markdown.raised(text) if shift > 0 else markdown.lowered(text)
        texts.append(markdown.struck(text) if is_struck else text)
    return "".join(texts)


def in_font(text: str, font: str | None) -> str:
    """What a font of symbols shows for `text`, such as μ for m. Office may add 0xF000 to each code."""
    font = (font or "").lower()
    if font != "symbol" and not font.startswith(("wingdings", "webdings")):
        return text
    codes = "".join(chr(ord(each) & 0xFF) if "\uf000" <= each <= "\uf0ff" else each for each in text)
    if font == "symbol":
        return codes.translate(_SYMBOL)
    known = {"wingdings": _WINGDINGS, "wingdings 2": _WINGDINGS_2}.get(font, {})
    return "".join(each if each.isspace() else known.get(each, markdown.mark("symbol")) for each in codes)
