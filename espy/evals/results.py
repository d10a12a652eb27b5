"""`results.jsonl`: a header, and then a line for each item, with all of its runs and their scores.

A line has the item's `index`, `where` it is in the user's file, the `item` and its `runs`. A run has:
    flow, repeat: Which run it is.
    result, error, outage: One of these, for how it ended.
    scores, reasons: By scorer.
    usage, seconds: What it took.
    steps, conversation: These name its `messages` by number.
"""

from __future__ import annotations

import json
import math
import os
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from espy import StorageError
from espy.batch.rows import encode
from espy.evals.items import Item
from espy.evals.replay import Record
from espy.storage import check_format

VERSION = 2
FILE_NAME = "results.jsonl"


def write_header(file: IO[bytes], header: Record) -> None:
    file.write(encode({"format": "espy-eval", "version": VERSION, **header}))


def write_item(file: IO[bytes], item: Item, runs: list[Record]) -> None:
    file.write(encode({"index": item.place, "where": item.where, "item": item.value, "runs": runs}))


@contextmanager
def writing(folder: Path, header: Record) -> Iterator[IO[bytes]]:
    """A file for the items' lines. It takes the place of the last results only once the block has ended."""
    draft = folder / f".{FILE_NAME}.tmp"
    try:
        with draft.open("wb") as file:
            write_header(file, header)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)


class Results:
    """The file, held open, so that a report stays as it was when its folder is evaluated into again.

    Attributes:
        flows: The evaluated flows' names, and `baselines` those that came from another folder.
        scorers: What each scorer is, by its name.
        source: The name of the items' file, if they had one, and `total` how many items it has.
        lowest, highest: Each scorer's extremes. A failed run takes the lowest, which is never above 0.
    """

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file = file
        weakref.finalize(self, file.close)
        self.path = path
        self._line = 1
        try:
            self._read_header()
            self._find_items()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            if isinstance(error, StorageError):
                raise
            problem = f"{path} is damaged at line {self._line}. Evaluate again to write it afresh."
            raise StorageError(problem, path=path) from error

    def _read_header(self) -> None:
        self._file.seek(0)
        header = json.loads(self._file.readline())
        check_format(header, "eval", VERSION, str(self.path), path=str(self.path))
        self.flows: list[str] = header["flows"]
        self.baselines: list[str] = header["baselines"]
        self.scorers: dict[str, str] = header["scorers"]
        self.repeats: int = header["repeats"]
        self.source: str | None = header["source"]
        self.count: int = header["items"]
        self.total: int = header["total"]

    def _find_items(self) -> None:
        self._starts = array("q", [0]) * self.count
        self._sizes = array("q", [0]) * self.count
        self.lowest = dict.fromkeys(self.scorers, 0.0)
        self.highest = dict.fromkeys(self.scorers, -math.inf)
        start = self._file.tell()
        for self._line, line in enumerate(self._file, 2):  # noqa: B020
            record = json.loads(line)
            self._starts[record["index"]] = start
            self._sizes[record["index"]] = len(line)
            start += len(line)
            for name, score in (pair for run in record["runs"] for pair in run.get("scores", {}).items()):
                if score is not None:
                    self.lowest[name] = min(self.lowest[name], score)
                    self.highest[name] = max(self.highest[name], score)
        if 0 in self._sizes:
            raise ValueError("an item is missing")

    def read(self, place: int) -> Record:
        record: Record = json.loads(os.pread(self._file.fileno(), self._sizes[place], self._starts[place]))
        return record

    def read_all(self, places: Iterable[int] | None = None) -> Iterator[Record]:
        return map(self.read, range(self.count) if places is None else places)

    def score_of(self, run: Record, scorer: str) -> Any:
        """A number, or `None` if the run has no score."""
        return self.lowest[scorer] if "error" in run else run.get("scores", {}).get(scorer)

    def is_fraction(self, scorer: str) -> bool:
        return self.lowest[scorer] == 0 and self.highest[scorer] <= 1
