"""An evaluation's items: checked before any call, and each known by its value."""

from __future__ import annotations

import bisect
import copy
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from espy._replay import keys
from espy.batch.items import MAX_ITEM_BYTES, Items, Source


class Item(NamedTuple):
    """One item.

    Attributes:
        place: Its index in the input.
        where: Where it is in the user's file, such as "line 3".
        id: A number that only its value decides, and for a copy of an earlier item, which copy it is.
    """

    place: int
    where: str
    value: Any
    id: int


class WatchedItem(dict[str, Any]):
    """An item that notes which of its columns are read. Anything that reads it whole reads them all."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.columns_read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.columns_read.add(name)
        return super().__getitem__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def _reading(method: str, *, is_whole: bool) -> Callable[..., Any]:
    def read(item: WatchedItem, *args: Any) -> Any:
        item.columns_read.update(dict.keys(item) if is_whole else args[:1])
        return getattr(dict, method)(item, *args)

    return read


for _method in ("get", "pop", "setdefault"):
    setattr(WatchedItem, _method, _reading(_method, is_whole=False))
for _method in ("__iter__", "__repr__", "__or__", "__ror__", "items", "values", "copy", "popitem"):
    setattr(WatchedItem, _method, _reading(_method, is_whole=True))


def id_of(value: Any) -> int:
    return int(keys.digest(value)[:15], 16)


class Ids:
    """The ids of some values, in 16 bytes for each. The copies of a value get the numbers after its own."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.in_order = array("q", map(id_of, values))
        self._sorted = array("q", sorted(self.in_order))
        copied = {one for one, other in itertools.pairwise(self._sorted) if one == other}
        seen: Counter[int] = Counter()
        for place, id in enumerate(self.in_order if copied else ()):
            if id in copied:
                self.in_order[place] += seen[id]
                seen[id] += 1
        if copied:
            self._sorted = array("q", sorted(self.in_order))

    def rank(self, id: int) -> int | None:
        """Its place among the sorted ids, if it is one of them."""
        rank = bisect.bisect_left(self._sorted, id)
        return rank if rank < len(self._sorted) and self._sorted[rank] == id else None

    def __contains__(self, id: object) -> bool:
        return isinstance(id, int) and self.rank(id) is not None


class CheckedItems:
    """The items that are to run, which are `count` of the `total` in the input."""

    def __init__(self, items: Items) -> None:
        self._items = items
        self.name = items.name
        self.fingerprint = items.fingerprint
        self.total = items.count
        self.count = items.count
        self.chosen: Container[int] = range(items.count)
        self.ids = Ids(value for _, value in items.located())

    def only(self, places: Collection[int]) -> CheckedItems:
        """These items alone, numbered from 0."""
        some = copy.copy(self)
        some.count = len(places)
        some.chosen = places
        return some

    def __iter__(self) -> Iterator[Item]:
        located = zip(self._items.located(), self.ids.in_order, strict=True)
        chosen = (each for place, each in enumerate(located) if place in self.chosen)
        return (Item(place, *pair, id) for place, (pair, id) in zip(range(self.count), chosen, strict=False))


@contextmanager
def checked_items(
    source: Source,
    folder: Path,
    encoding: str | None,
    checks: Iterable[Callable[[Any], object]],
) -> Iterator[CheckedItems]:
    """The items, once each has passed every check. A check's `ValueError` ends a sentence about the item."""
    is_file = isinstance(source, str | Path)
    given = Path(str(source)).expanduser() if is_file else source
    with closing(Items(given, folder, encoding, MAX_ITEM_BYTES)) as items:
        if not items.count:
            raise ValueError(f"{items.name or 'The input'} has no items.")
        for where, value in items.located():
            for check in checks:
                try:
                    check(value)
                except ValueError as error:
                    raise ValueError(f"{items.full_name_of(where)} {error}") from None
        if items.name and _is_total(value):
            raise ValueError(f"{items.full_name_of(where)} is a row of totals, and no item. Remove it.")
        yield CheckedItems(items)


def _is_total(row: Any) -> bool:
    """Whether a table's row starts with a word such as "Total", and has no other text."""
    cells = [str(cell).strip() for cell in row.values()] if isinstance(row, dict) else []
    label, *others = [cell for cell in cells if cell] or [""]
    is_labelled = re.fullmatch(r"(?i)((grand|sub) ?)?totals?:?|sum:?|average:?", label)
    return bool(is_labelled and others) and not any(re.search(r"[^\W\d]{2}", cell) for cell in others)
