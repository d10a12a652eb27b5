"""A spreadsheet's cell, as it was typed."""

from __future__ import annotations

import datetime
import re
from decimal import Decimal
from typing import Any

from openpyxl.cell.rich_text import CellRichText  # type: ignore[import-untyped]

from espy.documents.runs import Run, joined

# The parts of a number format that are not about the digits: quoted text, colours, escapes and padding.
_DECORATION = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
_CODE = re.compile(r"0[0 -]*0")  # A format for a code with leading zeros, such as 000 or 00000-0000.
_DECIMALS = re.compile(r"\.(0+)")
_CURRENCY = re.compile(r"\[\$([^\]-]+)|(?<!\[)([$€£¥₹₩])")
_WORDS = re.compile(r'((?:"[^"]*"|\\.| )*)([#0?.,]+|General)((?:"[^"]*"|\\.| )*)')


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
        return _number(value, cell.number_format or "")
    if isinstance(value, CellRichText):
        return rich_text(value)
    return str(value)


def rich_text(value: CellRichText) -> str:
    return joined(map(_run, value))


def _run(piece: Any) -> Run:
    font = getattr(piece, "font", None)
    shift = {"superscript": 1, "subscript": -1}.get(getattr(font, "vertAlign", ""), 0)
    return Run(str(piece), shift, bool(getattr(font, "strike", False)))


def _number(value: float, number_format: str) -> str:
    """Excel keeps what was typed round the digits, such as zeros or a % sign, in the cell's format.

    Nothing is rounded, since a format may hide digits that a question asks for.
    """
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits.
    positive = number_format.partition(";")[0]
    code = _DECORATION.sub("", positive.replace("\\-", "-").replace("\\ ", " ")).strip()
    if _CODE.fullmatch(code) and number >= 0 and number == int(number):
        digits = list(str(int(number)).zfill(code.count("0")))
        tail = [digits.pop() if mark == "0" else mark for mark in reversed(code)]
        return "".join([*digits, *reversed(tail)])
    percent = "%" if "%" in code else ""
    whole, _, fraction = f"{number.scaleb(2) if percent else number:f}".partition(".")
    decimals = _DECIMALS.search(code)
    fraction = fraction.ljust(len(decimals[1]) if decimals else 0, "0")
    text = f"{whole}{'.' if fraction else ''}{fraction}{percent}"
    currency = _CURRENCY.search(positive)
    if currency is None:
        return _with_words(text, positive)
    sign = currency[1] or currency[2]
    if "0" in positive[: currency.start()]:
        return f"{text} {sign}"
    return f"-{sign}{text[1:]}" if text.startswith("-") else f"{sign}{text}"


def _with_words(number: str, number_format: str) -> str:
    """The number, with the words that its format puts before and after it, such as a unit."""
    words = _WORDS.fullmatch(re.sub(r"\[[^\]]*\]|[_*].", "", number_format))
    if words is None or re.search(r",$", words[2]):  # A closing comma shows thousands, with a unit to match.
        return number
    before, after = (re.sub(r'["\\]', "", each) for each in (words[1], words[3]))
    return f"{before}{number}{after}".strip()
