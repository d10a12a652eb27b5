"""Reading an Excel file, with openpyxl. A sheet is a table under its name, with cells as they were typed."""

from __future__ import annotations

import datetime
import re
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from typing import Any, BinaryIO

import openpyxl  # type: ignore[import-untyped]

from espy.documents import markdown
from espy.documents.page import Page

# The parts of a number format that are not about the digits: quoted text, colours, escapes and padding.
_DECORATION = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
_CODE = re.compile(r"0[0 -]*0")  # A format for a code with leading zeros, such as 000 or 00000-0000.
_DECIMALS = re.compile(r"\.(0+)")
_CURRENCY = re.compile(r"\[\$([^\]-]+)|(?<!\[)([$€£¥₹₩])")


def read(file: BinaryIO) -> Iterator[Page]:
    workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    with closing(workbook):
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # Some programs state too small a size, which would hide cells.
            rows = []
            count = 0
            for row in sheet.iter_rows():
                count += len(row) or 1
                markdown.check_cells(count)
                rows.append([_as_typed(cell) for cell in row])
            table = markdown.table(rows)
            if table:
                yield Page(f"{markdown.heading(sheet.title)}\n\n{table}")


def _as_typed(cell: Any) -> str:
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
    return str(value)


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
        return text
    sign = currency[1] or currency[2]
    if "0" in positive[: currency.start()]:
        return f"{text} {sign}"
    return f"-{sign}{text[1:]}" if text.startswith("-") else f"{sign}{text}"
