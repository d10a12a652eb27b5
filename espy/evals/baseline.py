"""Another evaluation's results, as flows to compare with."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from espy import StorageError
from espy.evals import version_1
from espy.evals.answers import as_text
from espy.evals.items import CheckedItems, Ids, Item
from espy.evals.replay import Record
from espy.evals.results import FILE_NAME, Results

SUFFIX = " (baseline)"
_SCORING = ("scores", "reasons", "judge_usage", "replayed")


def open_results(given: str | os.PathLike[str]) -> Results:
    """The results in an evaluation's folder, of any version."""
    folder = Path(given).expanduser()
    if (folder / FILE_NAME).is_file():
        return Results((folder / FILE_NAME).open("rb"), folder / FILE_NAME)
    for old in (folder / "results", folder):
        if version_1.is_version_1(old):
            return version_1.convert(old)
    raise StorageError(f"{folder} holds no finished evaluation. Name the output folder of one.", path=folder)


class Baseline:
    """Items are matched by the columns that both evaluations have, whatever their order or their file.

    Raises:
        ValueError: No item is in both.
    """

    def __init__(self, folder: str | os.PathLike[str], items: CheckedItems) -> None:
        self._results = results = open_results(folder)
        self.flows = [name + SUFFIX for name in results.flows]
        ours = _columns_of(item.value for item in items)
        columns = ours & _columns_of(each["item"] for each in results.read_all())
        theirs = Ids(_compared(each["item"], columns) for each in results.read_all())
        by_rank = array("q", sorted(range(results.count), key=theirs.in_order.__getitem__))
        ranks = map(theirs.rank, Ids(_compared(item.value, columns) for item in items).in_order)
        self._places = array("q", (-1 if rank is None else by_rank[rank] for rank in ranks))
        if (ours and not columns) or max(self._places) < 0:
            raise ValueError(f"The baseline {os.fspath(folder)} has none of these items. Name another.")

    def runs_of(self, item: Item) -> list[Record]:
        """Its runs of the item, without their scores, since today's scorers may be others."""
        place = self._places[item.place]
        runs = self._results.read(place)["runs"] if place >= 0 else []
        return [
            {**{name: run[name] for name in run if name not in _SCORING}, "flow": run["flow"] + SUFFIX}
            for run in runs
            if run["flow"] in self._results.flows
        ]


def _columns_of(values: Iterable[Any]) -> set[str]:
    return {name for value in values if isinstance(value, dict) for name in value}


def _compared(value: Any, columns: set[str]) -> Any:
    """A CSV file has "2" where JSON has 2."""
    if not isinstance(value, dict):
        return value
    return {name: as_text(each, sort_keys=True) for name, each in value.items() if name in columns}
