"""Finding the record of a step that may have had a side effect, so that an item never repeats one."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from espy._replay import keys
from espy.evals.items import Item, WatchedItem
from espy.evals.replies import Replies


class Effects:
    """The steps of one run. One is known by what it does, such as a tool's name and arguments.

    Args:
        owner: JSON values that set these apart from the steps of other flows and repeats.
        watched: The item as the flow has it, if it has columns.
    """

    def __init__(self, replies: Replies, item: Item, owner: Any, watched: WatchedItem | None) -> None:
        self._replies = replies
        self._file = replies.file
        self._item = item
        self._owner = owner
        self._watched = watched
        self._taken: defaultdict[str, set[int]] = defaultdict(set)

    async def key_of(self, what: Any, place: str) -> str:
        """Equal steps keep the record of their own place, or after an edit, take one that is left over."""
        stem = keys.digest(self._owner, what)
        own = f"{stem}@{self._item.id}"
        steps: list[list[str]] = await self._file.get(own) or await self._steps_before_edit(stem)
        free = [number for number in range(len(steps)) if number not in self._taken[stem]]
        number = next((number for number in free if steps[number][0] == place), next(iter(free), len(steps)))
        key = steps[number][1] if number < len(steps) else f"{own}.{number}"
        steps[number : number + 1] = [[place, key]]
        self._taken[stem].add(number)
        await self._file.put(own, steps, replace=True)
        return key

    async def note_columns(self, what: Any) -> None:
        """Remember which of the item's columns the flow has read, since the step may depend on those."""
        if self._watched is None:
            return
        stem = keys.digest(self._owner, what)
        known = await self._file.get(f"{stem} columns") or []
        read = sorted(self._watched.columns_read & self._item.value.keys())
        if read not in known:
            await self._file.put(f"{stem} columns", [*known, read], replace=True)
        await self._replies.claim(self._with_values(stem, read), self._item, takes_over=False)

    async def _steps_before_edit(self, stem: str) -> list[list[str]]:
        """An item takes over the steps of one that is gone, if they agree in all that the flow had read."""
        known = await self._file.get(f"{stem} columns") if self._watched is not None else None
        for columns in known or ():
            if self._item.value.keys() >= set(columns):
                _, former = await self._replies.claim(self._with_values(stem, columns), self._item)
                if former is not None:
                    return list(await self._file.get(f"{stem}@{former}") or ())
        return []

    def _with_values(self, stem: str, columns: list[str]) -> str:
        return keys.digest(stem, {name: self._item.value[name] for name in columns})
