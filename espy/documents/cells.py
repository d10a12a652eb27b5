"""A spreadsheet's cell, as it was typed."""

from __future__ import annotations

import datetime
import functools
import re
from decimal import Decimal
from typing import Any, NamedTuple

from openpyxl.cell.rich_text import CellRichText  # type: ignore[import-untyped]
from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

from espy.documents.runs import SHIFTS, Run, in_font, joined

# A piece of a number format: quoted text, a colour or a currency, an escape, padding, or one character.
_PIECE = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|General|.')
_DIGITS = {"0", "#", "?", "General"}
_CODE = re.compile(r"0[0 -]*0")  # A format for a code with leading zeros, such as 000 or 00000-0000.
_DECIMALS = re.compile(r"\.(0+)")
_CONDITION = re.compile(r"\[[<>=]")
_SIGNS = "-() "  # How a format says that a number is negative.


def as_typed(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, datetime.datetime | datetime.time) and not value.second:
        return value.replace(microsecond=0).isoformat().replace("T", " ").removesuffix(":00")
    if isinstance(value, int | float):
        return _in_style(number_as_typed(value, cell.number_format or ""), cell.font)
    if isinstance(value, CellRichText):
        return rich_text(value)
    return _in_style(unescape(str(value)), cell.font)


def _in_style(text: str, font: Any) -> str:
    return joined([Run(in_font(text, font.name), 0, bool(font.strike))])


def rich_text(value: CellRichText) -> str:
    return joined(map(_run, value))


def _run(piece: Any) -> Run:
    font = getattr(piece, "font", None)
    shift = SHIFTS.get(getattr(font, "vertAlign", ""), 0)
    return Run(str(piece), shift, bool(getattr(font, "strike", False)))


class _Section(NamedTuple):
    """The format of positive numbers, of negative ones or of zero. `digits` stands between two texts."""

    before: str
    digits: str
    after: str

    @property
    def words(self) -> tuple[str, str]:
        return self.before.strip(_SIGNS), self.after.strip(_SIGNS)


def number_as_typed(value: float, number_format: str) -> str:
    """Excel keeps what was typed round the digits, such as zeros, a unit or a % sign, in the cell's format.

    Nothing is rounded, since a format may hide digits that a question asks for.
    """
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits.
    section, *others = _sections_of(number_format)
    sign = "-" if number < 0 else ""
    own = others[:1] if number < 0 else others[1:2] if number == 0 else []
    if own and own[0].words != section.words and re.search(r"[^\W\d]", "".join(own[0].words)):
        section = own[0]
        sign = "-" if sign and "-" in section.before else ""  # Otherwise its words say so, as "Cr" does.
    before = section.before.removeprefix("-") if sign else section.before
    if not section.digits and any(section.words):
        return section.before.strip()
    return f"{sign}{before}{_digits(abs(number), section.digits)}{section.after}".strip()


def _digits(number: Decimal, code: str) -> str:
    if _CODE.fullmatch(code) and number == int(number):
        digits = list(str(int(number)).zfill(code.count("0")))
        tail = [digits.pop() if mark == "0" else mark for mark in reversed(code)]
        return "".join([*digits, *reversed(tail)])
    percent = "%" if "%" in code else ""
    whole, _, fraction = f"{number.scaleb(2) if percent else number:f}".partition(".")
    decimals = _DECIMALS.search(code)
    fraction = fraction.ljust(len(decimals[1]) if decimals else 0, "0")
    return f"{whole}{'.' if fraction else ''}{fraction}{percent}"


@functools.lru_cache(maxsize=256)
def _sections_of(number_format: str) -> list[_Section]:
    if _CONDITION.search(number_format):  # Its sections are for other cases than the three usual ones.
        return [_Section("", "0", "")]
    sections: list[list[str]] = [[]]
    for piece in _PIECE.findall(number_format[:255]):
        if piece == ";":
            sections.append([])
        else:
            sections[-1].append(piece)
    return list(map(_section, sections))


def _section(pieces: list[str]) -> _Section:
    places = [place for place, piece in enumerate(pieces) if piece in _DIGITS]
    if not places:
        return _Section("".join(map(_shown, pieces)), "", "")
    before = "".join(map(_shown, pieces[: places[0]]))
    digits = "".join(piece.removeprefix("\\") for piece in pieces[places[0] : places[-1] + 1])
    rest = pieces[places[-1] + 1 :]
    if rest[:1] == [","]:  # It shows thousands or millions, so its unit does not fit the whole number.
        rest = [piece for piece in rest if piece.startswith("[")]
    percent = "%" if "%" in pieces else ""
    return _Section(before, digits + percent, "".join(map(_shown, rest)))


def _shown(piece: str) -> str:
    """The text that a piece of a format puts beside the digits."""
    if piece.startswith("[$"):
        return piece[2:-1].partition("-")[0]
    if piece[0] in "[_*%.,@":
        return ""
    return piece[1:] if piece[0] == "\\" else piece.strip('"')
