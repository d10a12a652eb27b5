"""A job's input: JSON Lines, CSV or Python values, all checked before anything is paid for."""

from __future__ import annotations

import csv
import hashlib
import itertools
import json
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from espy.batch.rows import encode

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Located: TypeAlias = Iterator[tuple[str, Any]]

MAX_ITEM_BYTES = 32 * 2**20
MAX_DEPTH = 100
# In a tie the earlier one wins. The comma is last because column names often hold one: "Item;Price, EUR".
_SEPARATORS = ("\t", ";", "|", ",")


class Items:
    """A checked copy of the input, on disk: memory stays flat, and editing the input mid-run does no harm.

    Attributes:
        fingerprint: A digest of the values, which is the same however the file was saved.
    """

    def __init__(self, source: Source, folder: Path, encoding: str | None, max_bytes: int) -> None:
        self.count = 0
        digest = hashlib.sha256()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        try:
            for where, value in _read(source, encoding):
                line = _checked(value, where, max_bytes)
                self._file.write(line)
                digest.update(line)
                self.count += 1
        except BaseException:
            self.close()
            raise
        self.fingerprint = digest.hexdigest()

    def select(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Any]]:
        """Each wanted item, with its index."""
        self._file.seek(0)
        return ((index, json.loads(line)) for index, line in enumerate(self._file) if wanted(index))

    def close(self) -> None:
        self._file.close()


def _checked(value: Any, where: str, max_bytes: int) -> bytes:
    try:
        line = encode(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where} is not a JSON value: {error}. Write it as text or null.") from None
    if len(line) > max_bytes:
        raise _too_large(where, max_bytes)
    # Go down one level of nesting at a time. A line with few brackets cannot be too deep.
    level = [json.loads(line)] if line.count(b"[") + line.count(b"{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        nested = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = list(itertools.chain.from_iterable(nested))
        if not level:
            return line
    raise _too_deep(where)


def _too_large(where: str, limit: int) -> ValueError:
    return ValueError(
        f"{where} is over the limit of {limit >> 20} MiB an item. Give a path or a URL in its place, "
        "and have the action read that."
    )


def _too_deep(where: str) -> ValueError:
    return ValueError(f"{where} is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _read(source: Source, encoding: str | None) -> Located:
    if isinstance(source, bytes | Mapping) or not isinstance(source, os.PathLike | Iterable):
        raise TypeError(f"items takes a file's path or an iterable of values, not {type(source).__name__}.")
    if not isinstance(source, str | os.PathLike):
        return ((f"Item {index}", value) for index, value in enumerate(source))
    name = os.fspath(source)
    suffix = Path(source).suffix.lower()
    if not os.path.exists(name) or os.path.isdir(name):
        raise FileNotFoundError(f"There is no input file {name}. Name a JSON Lines or CSV file.")
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
        raise ValueError(f"{name} is not a text file. Save it as CSV or JSON Lines.")
    lines = _lines(name, encoding)
    return _csv_rows(lines, name) if suffix in (".csv", ".tsv") else _json_lines(lines, name, suffix)


def _lines(name: str, encoding: str | None) -> Iterator[str]:
    number = 0
    try:
        # Bad bytes are let through as surrogates, since a decoding error doesn't know its line.
        with open(name, encoding=encoding or "utf-8", errors="surrogateescape") as file:
            while line := file.readline(MAX_ITEM_BYTES + 1):
                if len(line) > MAX_ITEM_BYTES:
                    raise _too_large(f"{name}, line {number + 1}", MAX_ITEM_BYTES)
                if b"\0" in line.encode():
                    raise ValueError(
                        f"{name}, line {number + 1} has a NUL character. Remove it; or if the file is "
                        "UTF-16, save it as UTF-8 or give --encoding utf-16."
                    )
                number += 1
                yield line.removeprefix("\ufeff")
    except UnicodeError:
        raise ValueError(
            f"{name}, line {number + 1} is not {encoding or 'UTF-8'} text. Save the file as UTF-8, or name "
            "its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from None
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding. Try utf-8, utf-16 or cp1252.") from None


def _json_lines(lines: Iterator[str], name: str, suffix: str) -> Located:
    count = 0
    value = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"{name}, line {number}"
        try:
            value = json.loads(line.rstrip())
        except RecursionError:
            raise _too_deep(where) from None
        except ValueError as error:
            why = (
                f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise ValueError(
                f"{where} is not JSON ({why}): {line.strip()[:40]!r}. Put one whole JSON value on each "
                "line, with text in double quotes (jq -c '.[]' splits an array). A CSV file's name must end "
                "in .csv."
            ) from None
        count += 1
        yield where, value
    if suffix == ".json" and count == 1 and isinstance(value, list):
        raise ValueError(
            f"{where} is one JSON array. Put each item on a line of its own (jq -c '.[]' does), "
            "or end the file's name in .jsonl if the array is the one item."
        )


def _csv_rows(lines: Iterator[str], name: str) -> Located:
    header: list[str] = []
    for where, cells in _csv_records(lines, name):
        if not header:
            header = [cell.strip() for cell in cells]
            names_at = where.rpartition(", ")[2]
            advice = f"The first row ({names_at}) must name every column, with no title above it."
            twice = [column for column, count in Counter(header).items() if column and count > 1]
            if twice:
                raise ValueError(f"{where} names the column {twice[0]!r:.40} twice. Rename one.")
            width = max(place for place, column in enumerate(header, 1) if column)
            continue
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            raise ValueError(
                f"{where} has {len(cells)} cells, but the header has {len(header)}. {advice} "
                "Text that holds the separator goes in double quotes."
            )
        row = {}
        for place, (column, cell) in enumerate(zip(header, cells, strict=False), 1):
            if column:
                row[column] = cell
            elif cell.strip():
                raise ValueError(
                    f"{where} has a value in column {place}, which has no name. {advice} "
                    "pandas writes its index so, unless given index=False."
                )
        if width > 1 and all(column == cell.strip() for column, cell in row.items()):
            raise ValueError(f"{where} repeats the header. Remove that line.")
        yield where, row


def _csv_records(lines: Iterator[str], name: str) -> Iterator[tuple[str, list[str]]]:
    """The rows that aren't empty, the header first."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ITEM_BYTES))
    before, first = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    if first.lower().startswith("sep=") and len(first.rstrip("\n")) == 5:  # A line for Excel, such as sep=;
        separator = first[4]
        before = before + 1
    else:
        top = [first, *itertools.islice(lines, 5)]
        separator = "\t" if name.lower().endswith(".tsv") else _separator(top, f"{name}, line {before + 1}")
        lines = itertools.chain(top, lines)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=f"{separator} " in first)
    where = f"{name}, line {before + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield where, cells
            where = f"{name}, line {before + reader.line_num + 1}"
    except csv.Error as error:
        raise ValueError(
            f'{where} is not valid CSV ({error}). Close each quote, and write a quote inside quotes as "".'
        ) from None


def _separator(top: list[str], where: str) -> str:
    """Find the separator in the header, which is the first of the `top` lines.

    A header with no separator names a single column, unless it turns out to be a title above a table.
    """
    header, *rows = ("".join(line.split('"')[::2]) for line in top)
    rows = [row for row in rows if row.strip()]
    separator = max(_SEPARATORS, key=header.count)
    if separator in header:
        return separator
    for separator in _SEPARATORS[:-1]:
        if len(rows) > 1 and separator in rows[0] and len({row.count(separator) for row in rows}) == 1:
            raise ValueError(
                f"{where} looks like a title above a table split by {separator!r}. Remove it; or if the "
                "file has one column, put the line sep=, first."
            )
    return ","
