"""What an evaluation's folder remembers, in a cache file: replies, tools' results, and what was spent."""

from __future__ import annotations

import os
import weakref
from collections.abc import Container
from typing import Any

from espy import Budget, Usage
from espy._layers.budget.limits import charge_earlier_run
from espy._replay import keys
from espy._replay.cache_file import CacheFile
from espy.evals.items import Item

# The accounts that each budget already counts, since a program may resume with the same budget.
_counted: weakref.WeakKeyDictionary[Budget, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


class Replies:
    """The file, and which item each of its entries belongs to.

    A reply's key has no part of the item, so editing a column that no prompt uses costs nothing. But items
    that make the same request need replies of their own, or one lucky sample would count many times. So each
    item claims a number for that request, and the claim of an item that is gone passes to the next new one.

    Args:
        present: The ids of all the items. A worker does not know them, so there no claim passes on.
    """

    def __init__(self, file: CacheFile, present: Container[int] | None = None) -> None:
        self.file = file
        self._present = present
        self._next_numbers: dict[str, int] = {}  # Only for the requests that several items make.
        self._accounts: dict[str, Usage] = {}

    async def key_of_reply(self, stem: str, item: Item) -> str:
        if self._present is None:
            return f"{stem}@{item.id}"
        number, _ = await self.claim(stem, item)
        return f"{stem}.{number}"

    async def claim(self, stem: str, item: Item, *, takes_over: bool = True) -> tuple[int, int | None]:
        """The item's number for `stem`, and the id of the item that it has taken that over from."""
        if self._present is None:
            return 1, None
        own = await self.file.get(f"{stem} of {item.id}") or 1
        holder = await self.file.get(f"{stem} claim {own}")
        if holder == item.id:
            return own, None
        number = self._next_numbers.get(stem, 1)
        while (holder := await self.file.get(f"{stem} claim {number}")) is not None:
            if takes_over and holder not in self._present:
                break
            number += 1
        await self.file.put(f"{stem} claim {number}", item.id, replace=True)
        if number > 1:
            self._next_numbers[stem] = number + 1
        if number != own:
            await self.file.put(f"{stem} of {item.id}", number, replace=True)
        return number, holder

    async def id(self) -> str:
        """A name for this file that no other has."""
        await self.file.put("id", os.urandom(8).hex())
        return str(await self.file.get("id"))

    async def times(self, *what: Any) -> int:
        """How often `start_afresh` has been called for `what`."""
        return int(await self.file.get(keys.digest("afresh", what)) or 0)

    async def start_afresh(self, *what: Any) -> None:
        await self.file.put(keys.digest("afresh", what), await self.times(*what) + 1, replace=True)

    async def spent(self, account: str) -> Usage:
        if account not in self._accounts:
            self._accounts[account] = Usage.from_dict(await self.file.get(f"spent {account}") or {})
        return self._accounts[account]

    async def add_spent(self, account: str, charged: Usage) -> None:
        if charged.requests:
            self._accounts[account] = await self.spent(account) + charged
            await self.file.put(f"spent {account}", self._accounts[account].to_dict(), replace=True)

    async def close_account(self, account: str) -> None:
        self._accounts[account] = Usage()
        await self.file.put(f"spent {account}", {}, replace=True)

    async def charge(self, account: str, *budgets: Budget | None) -> None:
        """Count against the budgets what earlier runs have spent on the account."""
        for budget in filter(None, budgets):
            counted = _counted.setdefault(budget, set())
            if (self.file.path, account) not in counted:
                counted.add((self.file.path, account))
                charge_earlier_run(budget, await self.spent(account))
