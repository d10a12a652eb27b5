"""A job's input: a file, a data frame or Python values, all checked before anything is paid for."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from espy.batch import tables
from espy.batch.rows import encode

Source: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Located: TypeAlias = Iterator[tuple[str, Any]]

MAX_ITEM_BYTES = 32 * 2**20
MAX_ARRAY_BYTES = 256 * 2**20
MAX_DEPTH = 100


class Items:
    """A checked copy of the input, on disk: memory stays flat, and editing the input mid-run does no harm.

    Attributes:
        fingerprint: A digest of the values, which is the same however the file was saved.
        name: The file's name, if the items came from one.
    """

    def __init__(self, source: Source, folder: Path, encoding: str | None, max_bytes: int) -> None:
        self.count = 0
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        digest = hashlib.sha256()
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        try:
            for where, value in _read(source, encoding):
                line = _checked(value, self.full_name_of(where), max_bytes)
                self._file.write(b"%b\t%b" % (where.encode(), line))
                digest.update(line)
                self.count += 1
        except BaseException:
            self.close()
            raise
        self.fingerprint = digest.hexdigest()

    def full_name_of(self, where: str) -> str:
        """An item's place, as the start of a sentence."""
        return f"{self.name}, {where}" if self.name else where.capitalize()

    def select(self, wanted: Callable[[int], bool]) -> Iterator[tuple[int, Any]]:
        """Each wanted item, with its index."""
        self._file.seek(0)
        lines = (pair for pair in enumerate(self._file) if wanted(pair[0]))
        return ((index, json.loads(line.partition(b"\t")[2])) for index, line in lines)

    def located(self) -> Located:
        """Each item, with where it was in the input, such as "line 3"."""
        self._file.seek(0)
        for line in self._file:
            where, _, value = line.partition(b"\t")
            yield where.decode(), json.loads(value)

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
    if not isinstance(source, str | os.PathLike):
        return ((f"item {index}", value) for index, value in enumerate(_values_of(source)))
    name = os.fspath(source)
    suffix = Path(source).suffix.lower()
    if not os.path.exists(name) or os.path.isdir(name):
        raise FileNotFoundError(f"There is no input file {name}. Name a JSON Lines, CSV or .xlsx file.")
    if suffix in (".xls", ".ods", ".parquet", ".gz", ".zip"):
        raise ValueError(f"{name} is of a kind that cannot be read. Save it as CSV, .xlsx or JSON Lines.")
    if suffix in (".xlsx", ".xlsm"):
        return tables.records_of(tables.workbook_rows(name), name)
    if suffix == ".json":
        return _json_array(_lines(name, encoding, MAX_ARRAY_BYTES), name)
    lines = _lines(name, encoding, MAX_ITEM_BYTES)
    if suffix in (".csv", ".tsv"):
        return tables.records_of(tables.csv_rows(lines, name, MAX_ITEM_BYTES), name)
    return _json_lines(lines, name)


def _values_of(source: Any) -> Iterable[Any]:
    """A data frame of pandas, Polars or Arrow would give its columns, so it is asked for its rows."""
    if hasattr(source, "itertuples"):
        frame = source.reset_index() if any(source.index.names) else source
        if not frame.columns.is_unique:
            raise ValueError("Two of the data frame's columns have one name. Rename one.")
        values: Iterable[Any] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    elif hasattr(source, "to_dicts"):
        values = source.to_dicts()
    elif hasattr(source, "to_pylist"):
        values = source.to_pylist()
    elif isinstance(source, Iterable) and not isinstance(source, bytes | Mapping):
        values = source
    else:
        raise TypeError(f"items takes a file's path or an iterable of values, not {type(source).__name__}.")
    return values


def _lines(name: str, encoding: str | None, longest: int) -> Iterator[str]:
    number = 0
    try:
        # Bad bytes are let through as surrogates, since a decoding error doesn't know its line.
        with open(name, encoding=encoding or "utf-8", errors="surrogateescape") as file:
            while line := file.readline(longest + 1):
                if len(line) > longest:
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


def _json_array(lines: Iterator[str], name: str) -> Located:
    """The values of a `.json` file that is one array. Any other such file is read as JSON Lines."""
    if os.path.getsize(name) > MAX_ARRAY_BYTES:
        raise ValueError(
            f"{name} is over the limit of {MAX_ARRAY_BYTES >> 20} MiB for a .json file. Put each item on "
            "a line of its own (jq -c '.[]' does), in a file whose name ends in .jsonl."
        )
    whole = list(lines)
    try:
        values = json.loads("".join(whole))
    except RecursionError:
        raise _too_deep(name) from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and "".join(whole).strip():
            raise ValueError(f"{name}, line {error.lineno} is not JSON ({error.msg}).") from None
        values = None
    if isinstance(values, list):
        return ((f"item {index}", value) for index, value in enumerate(values))
    return _json_lines(iter(whole), name)


def _json_lines(lines: Iterator[str], name: str) -> Located:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"line {number}"
        try:
            value = json.loads(line.rstrip())
        except RecursionError:
            raise _too_deep(f"{name}, {where}") from None
        except ValueError as error:
            why = (
                f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            )
            raise ValueError(
                f"{name}, {where} is not JSON ({why}): {line.strip()[:40]!r}. Put one whole JSON value on "
                "each line, with text in double quotes. A CSV file's name must end in .csv, and that of a "
                "file which is one array in .json."
            ) from None
        yield where, value
