"""A job's output: one JSON line an item, and nothing else."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from array import array
from collections.abc import Callable, Iterator, Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from io import FileIO
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

import attrs

from espy import Message, StorageError, Usage
from espy._values.usage import Tally

PENDING, SUCCEEDED, FAILED = range(3)
_OPENING = b'{"index": '


def _plain(value: Any) -> Any:
    if isinstance(value, Usage | Message):
        return value.to_dict()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID | PurePath):
        return str(value)
    if isinstance(value, Exception):
        return describe(value)
    if isinstance(value, Mapping):
        return dict(value)
    # A field that its class hides from repr may be an API key.
    kind = type(value)
    if attrs.has(kind):
        return {field.name: getattr(value, field.name) for field in attrs.fields(kind) if field.repr}
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind) if field.repr}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {kind.__name__}")


_encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain)


def encode(value: Any) -> bytes:
    """`value` as one line of JSON. Raises `TypeError` or `ValueError` if it has no such form."""
    try:
        text = _encoder.encode(value)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError("it holds NaN or Infinity" if "Out of range" in str(error) else error) from None
    if not text.isascii():
        for character in "\x85\u2028\u2029":  # JSON allows these, but str.splitlines breaks at them.
            text = text.replace(character, f"\\u{ord(character):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def describe(error: BaseException) -> str:
    """An error as a row shows it."""
    return f"{type(error).__name__}: {str(error)[:4000]}".removesuffix(": ")


def append_whole(file: FileIO, line: bytes) -> None:
    """Add all of `line` or none of it: half a line, with more after it, would be damage."""
    written = 0
    try:
        while written < len(line):
            written += file.write(line[written:])
    except OSError as error:
        file.truncate(os.fstat(file.fileno()).st_size - written)
        raise OSError(error.errno, error.strerror, str(file.name)) from None


class Rows:
    """The output file. Opening it checks every row, and drops a last one that was left half written.

    Attributes:
        states: For each item, whether it is pending, has succeeded or has failed.
        spent, spent_on_failures: What all the rows, and the failed ones, have spent.
    """

    def __init__(self, path: Path, count: int) -> None:
        self.path = path
        self._count = count
        self._open()

    def _open(self) -> None:
        self.states = bytearray(self._count)
        self.succeeded = self.failed = size = 0
        self.spent = Tally()
        self.spent_on_failures = Tally()
        self._last = -1
        self._ordered = True
        line = b"\n"
        for start, line, row in self._scan():
            self._count_row(row["index"], "error" in row, row["spent"])
            size = start + len(line)
        self._file = open(self.path, "ab", buffering=0)  # noqa: SIM115
        if size != self.path.stat().st_size:
            self._file.truncate(size)
        if not line.endswith(b"\n"):
            append_whole(self._file, b"\n")

    def _scan(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        if not self.path.exists():
            return
        with open(self.path, "rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    index = row["index"]
                    row["spent"] = Tally.from_dict({**row, "usage": row["usage"]})
                    valid = index >= 0 and not self.states[index] and ("result" in row) != ("error" in row)
                except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
                    if line.isspace() or (line[-1:] != b"\n" and _OPENING.startswith(line[: len(_OPENING)])):
                        continue
                    valid = False
                if not valid:
                    raise StorageError(
                        f"{self.path}, line {number} is not a row of this job, or repeats one. The file was "
                        "left unchanged. Remove that line to run its item again, or name another output "
                        "file.",
                        path=self.path,
                    )
                yield file.tell() - len(line), line, row

    def _count_row(self, index: int, failed: bool, spent: Tally) -> None:
        self.states[index] = FAILED if failed else SUCCEEDED
        self._ordered = self._ordered and index > self._last
        self._last = index
        self.spent += spent
        if failed:
            self.failed = self.failed + 1
            self.spent_on_failures += spent
        else:
            self.succeeded += 1

    def append(self, index: int, field: str, value: bytes, spent: Tally) -> None:
        """Add a row whose `field`, `"result"` or `"error"`, is the JSON `value`."""
        used = json.dumps(spent.to_dict()).encode()[1:-1]
        append_whole(
            self._file,
            b'%b%d, "%b": %b, %b}\n' % (_OPENING, index, field.encode(), value.strip(), used),
        )
        self._count_row(index, field == "error", spent)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def sort(self) -> None:
        """Put the rows in the input's order. Nothing can be added afterwards."""
        if not self._ordered:
            self._rewrite(lambda index: True)

    def drop_failed(self) -> None:
        """Make the failed items pending again."""
        self._rewrite(lambda index: self.states[index] == SUCCEEDED)
        self._open()

    def _rewrite(self, keep: Callable[[int], bool]) -> None:
        starts = array("q", [-1]) * self._count
        start = 0
        draft = self.path.with_name(f".{self.path.name}.tmp")
        try:
            with open(self.path, "rb") as old, open(draft, "wb") as new:
                for line in old:
                    if not line.isspace():
                        index = _index_of(line)
                        if keep(index):
                            starts[index] = start
                    start += len(line)
                for start in starts:
                    if start >= 0:
                        old.seek(start)
                        new.write(old.readline())
                new.flush()
                os.fsync(new.fileno())
            shutil.copymode(self.path, draft)
            self.close()
            os.replace(draft, self.path)
        finally:
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()


def _index_of(line: bytes) -> int:
    if line.startswith(_OPENING):
        return int(line[len(_OPENING) : line.index(b",")])
    return int(json.loads(line)["index"])  # Another program has rewritten the row.
