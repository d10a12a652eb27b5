"""Writing headings, tables and plain text as Markdown."""

from __future__ import annotations

import re
import statistics
from collections.abc import Sequence

from espy.documents.page import UnreadableError

MAX_CELLS = 5_000_000

_STRUCTURE = re.compile(r"^(?= {0,3}(?:#{1,6}[ \t]|```|~~~|===|---))", re.MULTILINE)


def heading(title: str, level: int = 1) -> str:
    return f"{'#' * min(level, 6)} {' '.join(title.split())}"


def literal(text: str) -> str:
    """Indent each line that would be read as a heading or as the start of code, such as "# of seats"."""
    return _STRUCTURE.sub("    ", text)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The rows as a table, without its empty rows and columns.

    Rows before the header, such as a title, go above the table as text.
    """
    filled = [{column: cell for column, cell in enumerate(row) if cell.strip()} for row in rows]
    filled = [row for row in filled if row]
    columns = sorted({column for row in filled for column in row})
    check_cells(len(filled) * len(columns))
    first = _place_of_header(filled, columns)
    titles = [literal(" ".join(" ".join(row.values()).split())) for row in filled[:first]]
    columns = sorted({column for row in filled[first:] for column in row})
    lines = [_line([row.get(column, "") for column in columns]) for row in filled[first:]]
    if lines:
        lines.insert(1, _line(["---"] * len(columns)))
    return "\n\n".join([*titles, "\n".join(lines)])


def _place_of_header(rows: list[dict[int, str]], columns: list[int]) -> int:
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
