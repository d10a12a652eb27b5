"""One budget across workers that cannot see each other: each item is lent a share, and held to it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

import anyio

from espy import Budget, Usage

Share: TypeAlias = dict[str, float]

PROBES = 4  # How many items may run at once, until one of them has shown what an item costs.
MARGIN = 3  # A share is this many times the costliest item so far.


def amounts(usage: Usage) -> Share:
    return {"requests": usage.requests, "tokens": usage.total_tokens, "usd": usage.cost or 0.0}


class Shares:
    """Lends out what is left of a budget, so that the shares in use never add up to more.

    Args:
        lanes: The most items that ask at once.
        lent: The shares that an earlier run left with the workers, by item.
    """

    def __init__(self, budget: Budget | None, lanes: int, lent: Mapping[int, Share]) -> None:
        self._budget = budget or Budget()
        self._lanes = lanes
        self._lent = dict(lent)
        limits = {name: getattr(budget, name, None) for name in ("requests", "tokens", "usd")}
        self._limits: Share = {name: limit for name, limit in limits.items() if limit not in (None, math.inf)}
        self._dearest: Share | None = None
        self._awaited: set[int] = set()  # The lent shares that this run is waiting to have back.
        self._queue = anyio.Lock()
        self._returned = anyio.Event()

    async def lend(self, index: int, *, at_least: Share | None = None) -> tuple[Share, bool]:
        """Wait for a share. Also returns whether it is all that is left, so that no larger one can follow."""
        async with self._queue:
            while True:
                spent = amounts(self._budget.spent)
                wanted = self._wanted(at_least or {})
                free = {
                    name: max(limit - spent[name] - sum(each.get(name, 0) for each in self._lent.values()), 0)
                    for name, limit in self._limits.items()
                }
                enough = all(free[name] >= wanted[name] for name in free)
                if enough or not self._awaited:
                    share = self._lent[index] = wanted if enough else free
                    self._awaited.add(index)
                    return share, not enough
                self._returned = anyio.Event()
                await self._returned.wait()

    def _wanted(self, at_least: Share) -> Share:
        wanted = {}
        for name, limit in self._limits.items():
            usual = limit / PROBES if self._dearest is None else MARGIN * self._dearest[name]
            amount = max(usual, limit / self._lanes / 2, at_least.get(name, 0), 1e-9)
            wanted[name] = amount if name == "usd" else math.ceil(amount)
        return wanted

    def expect(self, index: int) -> None:
        """Wait for a share that an earlier run lent, as for any other."""
        self._awaited.add(index)

    def settle(self, index: int, before: Usage, after: Usage, *, finished: bool) -> None:
        """Take back the share of an item whose usage has gone from `before` to `after`."""
        earlier = before.to_dict()
        now = after.to_dict()
        used = {name: (value or 0) - (earlier[name] or 0) for name, value in now.items()}
        self._budget.charge(Usage.from_dict({**used, "cost": None if after.cost is None else used["cost"]}))
        if finished:
            dearest = self._dearest or {}
            self._dearest = {name: max(n, dearest.get(name, 0)) for name, n in amounts(after).items()}
        self._lent.pop(index, None)
        self._awaited.discard(index)
        self._returned.set()
