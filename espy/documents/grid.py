"""Finding the separate tables on one sheet."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise

import attrs

from espy.documents.markdown import Row

_YEAR = re.compile(r"(19|20)\d\d")


@attrs.define
class Line:
    """A row of a sheet that has something in it.

    Attributes:
        numeric: The columns that hold a number or a date.
        is_bold: Whether all its cells are bold, as a header's often are.
        has_bare_formula: Whether a cell gives its formula, as the file holds no result for it.
    """

    number: int
    cells: dict[int, str]
    numeric: frozenset[int] = frozenset()
    is_bold: bool = False
    has_bare_formula: bool = False


def tables_in(lines: list[Line]) -> Iterator[list[Row]]:
    """Blank rows and columns may stand between tables, but they may also just space out one table."""
    for band in _stacked(lines):
        for side in _side_by_side(band):
            for table in _stacked(side):
                yield [line.cells for line in table]


def _stacked(lines: list[Line]) -> list[list[Line]]:
    blocks: list[list[Line]] = []
    for line in lines:
        if not blocks or line.number > blocks[-1][-1].number + 1:
            blocks.append([])
        blocks[-1].append(line)

    tables: list[list[Line]] = []
    columns: set[int] = set()  # Those of the last table.
    for block in blocks:
        if not tables or _begins_a_table(block, tables[-1], columns):
            tables.append([])
            columns = set()
        tables[-1] += block
        columns.update(column for line in block for column in line.cells)
    return tables


def _begins_a_table(block: list[Line], above: list[Line], columns: set[int]) -> bool:
    header = next((line for line in block if len(line.cells) > 1), None)
    if header is None:  # It is a title or a remark, unless the table above has only one column too.
        return len(columns) > 1 and len(above) > 1 and not block[0].numeric and block[0].is_bold
    last = above[-1]
    if len(last.cells) < 2 and len(above) > 2:
        last = above[-2]
    first_rows = list(islice((line for line in above if len(line.cells) > 1), 2))
    if len(first_rows) < 2:  # It is a title or a header, with a gap under it.
        return False
    if not header.cells.keys() <= columns:
        return True
    has_figures = any(not _YEAR.fullmatch(header.cells[column]) for column in header.numeric)
    if has_figures or header is block[-1] or (first_rows[0].is_bold and not header.is_bold):
        return False
    if header.is_bold and not last.is_bold:
        return True
    if header.numeric:
        return False
    below = block[-1]
    has_words_over_numbers = bool(header.cells.keys() & (last.numeric | below.numeric))
    is_narrower = 2 * len({column for line in block for column in line.cells}) <= len(columns)
    return has_words_over_numbers or is_narrower or header.number > above[-1].number + 2


def _side_by_side(lines: list[Line]) -> list[list[Line]]:
    columns = sorted({column for line in lines for column in line.cells})
    groups = [columns[:1]]
    for before, column in pairwise(columns):
        if column > before + 1:
            groups.append([])
        groups[-1].append(column)
    numeric = {column for line in lines for column in line.numeric}
    spans: dict[int, list[int]] = {}  # For each column, the numbers of its first and last row.
    for line in lines:
        for column in line.cells:
            spans.setdefault(column, [line.number, 0])[1] = line.number

    counts = Counter(column for line in lines for column in line.cells)
    gappy = {column for column, (first, last) in spans.items() if counts[column] <= last - first}

    def extent(group: list[int]) -> tuple[int, int]:
        return min(spans[each][0] for each in group), max(spans[each][1] for each in group)

    side_of: dict[int, int] = dict.fromkeys(groups[0], 0)
    side = 0
    for left, right in pairwise(groups):
        # Splitting one table would part its rows from their labels, so the signs must be clear.
        has_own_labels = right[0] not in numeric and right[0] not in gappy
        are_alike = has_own_labels and numeric.intersection(left) and numeric.intersection(right)
        start_apart = abs(extent(left)[0] - extent(right)[0]) > (0 if has_own_labels else 1)
        if len(left) > 1 and len(right) > 1 and (are_alike or start_apart):
            side += 1
        side_of |= dict.fromkeys(right, side)
    if not side:
        return [lines]

    sides: list[list[Line]] = [[] for _ in range(side + 1)]
    for line in lines:
        parts: dict[int, dict[int, str]] = {}
        for column, text in line.cells.items():
            parts.setdefault(side_of[column], {})[column] = text
        for place, cells in parts.items():
            sides[place].append(attrs.evolve(line, cells=cells, numeric=line.numeric.intersection(cells)))
    return sides
