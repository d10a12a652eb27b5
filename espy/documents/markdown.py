"""Writing headings, tables, raised text and the marks for what is left out, as Markdown."""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from espy.documents.page import UnreadableError

MAX_CELLS = 5_000_000
MAX_CHARS = 32 * 2**20

Row: TypeAlias = Mapping[int, str]
"""The text of each cell that has any, by its column."""

_STRUCTURE = re.compile(r"^(?= {0,3}(?:#{1,6}[ \t]|```|~~~|===|---))", re.MULTILINE)
_READ_AS_IT_STANDS = re.compile(r"st|nd|rd|th|[®™©°*†‡]+|\[.*\]")
_LOWERED_DIGITS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


class Allowance:
    """Counts text before it is built. A small file can repeat a long text in any number of places."""

    def __init__(self) -> None:
        self._used = 0

    def use(self, characters: int) -> None:
        self._used += characters
        if self._used > MAX_CHARS:
            raise UnreadableError(f"its text is over the limit of {MAX_CHARS:,} characters. Split it")

    def take(self, text: str) -> str:
        self.use(len(text))
        return text


def heading(title: str, level: int = 1) -> str:
    return f"{'#' * min(level, 6)} {' '.join(title.split())}"


def literal(text: str) -> str:
    """Indent each line that would be read as a heading or as the start of code, such as "# of seats"."""
    return _STRUCTURE.sub("    ", text)


def mark(what: str, description: str = "") -> str:
    """What stands in the place of something that is not text."""
    description = " ".join(description.split())
    return f"[{what}: {description}]" if description else f"[{what}]"


def checkbox(is_ticked: bool) -> str:
    return "☒" if is_ticked else "☐"


def raised(text: str) -> str:
    """A superscript, in a form that cannot join the number before it."""
    return text if _READ_AS_IT_STANDS.fullmatch(text.strip()) else _wrapped(text, "^{", "}")


def lowered(text: str) -> str:
    """A subscript. Digits get their own characters, which a search takes for plain ones, as in CO₂."""
    return text.translate(_LOWERED_DIGITS) if text.strip().isdecimal() else _wrapped(text, "_{", "}")


def struck(text: str) -> str:
    return _wrapped(text, "~~", "~~")


def _wrapped(text: str, opening: str, closing: str) -> str:
    """The marks go inside any space at the text's ends."""
    core = text.strip()
    return text.replace(core, f"{opening}{core}{closing}", 1) if core else text


def table(rows: Sequence[Row]) -> str:
    """The rows as a table, without its empty rows and columns.

    Rows before the header, such as a title, go above the table as text.
    """
    filled = [row for row in rows if row]
    columns = sorted({column for row in filled for column in row})
    check_cells(len(filled) * len(columns))
    Allowance().use(sum(len(cell) for row in filled for cell in row.values()))
    first = _place_of_header(filled, columns)
    titles = [
        literal(" ".join(" ".join(row[each] for each in sorted(row)).split())) for row in filled[:first]
    ]
    columns = sorted({column for row in filled[first:] for column in row})
    lines = [_line([row.get(column, "") for column in columns]) for row in filled[first:]]
    if lines:
        lines.insert(1, _line(["---"] * len(columns)))
    return "\n\n".join([*titles, "\n".join(lines)])


def spread(row: dict[int, str], widths: Mapping[int, int], allowance: Allowance) -> None:
    """Repeat a cell in each column that it spans. One that is alone in its row is a title, and stays so."""
    if len(row) > 1:
        for column, text in list(row.items()):
            more = range(column + 1, column + widths.get(column, 1))
            allowance.use(len(more) * len(text))
            row.update(dict.fromkeys(more, text))


def row_of(cells: Sequence[str]) -> dict[int, str]:
    return {column: cell for column, cell in enumerate(cells) if cell.strip()}


def _place_of_header(rows: list[Row], columns: list[int]) -> int:
    """The header is the first row that has several cells, and over half as many as the usual row."""
    usual = statistics.median(map(len, rows)) if rows else 0
    for place, row in enumerate(rows):
        has_blank_corner = len(columns) == 2 and columns[1] in row
        if len(row) > max(1, usual / 2) or has_blank_corner:
            return place
    return 0


def check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise UnreadableError(f"it has a table of over {MAX_CELLS:,} cells, which is the limit. Split it")


def _line(cells: Sequence[str]) -> str:
    texts = (" ".join(cell.split()).replace("|", "\\|") for cell in cells)
    return f"| {' | '.join(texts)} |"
