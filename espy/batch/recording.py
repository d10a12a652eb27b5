"""How a batch's items are recorded: each in its own journal, and in any journal or cache round the batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from espy import BudgetError, JournalStore
from espy._engine import wrappers
from espy._engine.run import Meter, current
from espy._replay import cache, keys
from espy._replay.journal import Journal
from espy._replay.records import JournalRecords, Section


class Recording:
    """One run of a job, as the journal and the cache round it know it.

    Args:
        job: JSON values that tell this job from the others in the same journal.
        items: Gives all the job's items with their indexes, finished ones included.

    Attributes:
        offline: Whether the journal round the batch has `live=False`.
    """

    def __init__(self, job: Any = None, items: Callable[[], Iterable[tuple[int, Any]]] = tuple) -> None:
        self._outer = wrappers.find(Journal) if job is not None else None
        self.offline = self._outer is not None and not self._outer.records.live
        self._job_key = ""
        if self._outer is not None:
            self._job_key = self._outer.records.next_key(keys.digest(self._outer.place_of(current()), job))
        self._earlier_copies = _count_earlier_copies(items()) if wrappers.find(cache.Cache) else {}

    @contextmanager
    def item(
        self,
        index: int,
        item: Any,
        store: JournalStore,
        on_refusal: Callable[[BudgetError], None],
        meter: Meter,
        *,
        afresh: bool,
    ) -> Iterator[None]:
        """Record one item's steps in `store`, and replay those that it or the outer journal has.

        With `afresh`, no reply comes from the cache.
        """
        earlier = list(store.read())
        section = None
        if self._outer is not None:
            section = Section(self._outer.records, keys.digest(self._job_key, index, item))
            earlier = [*section.records.sections.get(section.name, ()), *earlier]
        records = JournalRecords(earlier, None if self.offline else store, None, copy_to=section)
        journal = Journal(records, self._outer.allow_new if self._outer else (), on_refusal, meter)
        # The cache knows an item by its content, so the order of the items makes no difference.
        with (
            closing(records),
            wrappers.attached(journal),
            cache.section([item, self._earlier_copies.get(index, 0)], afresh=afresh),
        ):
            yield


def _count_earlier_copies(items: Iterable[tuple[int, Any]]) -> dict[int, int]:
    """For each item that repeats an earlier one, how many came before it. Each copy is a sample."""
    seen: Counter[int] = Counter()
    earlier = {}
    for index, item in items:
        digest = int(keys.digest(item)[:15], 16)
        if seen[digest]:
            earlier[index] = seen[digest]
        seen[digest] += 1
    return earlier
