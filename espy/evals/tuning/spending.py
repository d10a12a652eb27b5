"""Keeping a search within its budget, over all of its runs."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from espy import Budget, Usage
from espy._layers.budget.limits import charge_earlier_run
from espy._replay.keys import digest
from espy.evals.tables import dollars
from espy.storage import RecordLog

# The searches that each budget already counts, since a program may resume one with the same budget.
_counted: weakref.WeakKeyDictionary[Budget, set[str]] = weakref.WeakKeyDictionary()


def limits_of(budget: Budget) -> dict[str, float]:
    limits = {"requests": budget.requests, "tokens": budget.tokens, "usd": budget.usd}
    return {name: limit for name, limit in limits.items() if limit is not None}


def amounts_of(usage: Usage) -> dict[str, float]:
    return {"requests": usage.requests, "tokens": usage.total_tokens, "usd": usage.cost or 0}


def share_of(usage: Usage, limits: dict[str, float]) -> float:
    """The part of the tightest limit that `usage` takes."""
    amounts = amounts_of(usage)
    return max(amounts[name] / limit if limit > 0 else math.inf for name, limit in limits.items())


def beyond(usage: Usage, earlier: Usage) -> Usage:
    """What `usage` has more than `earlier`."""
    had = earlier.to_dict()
    known = {name: amount for name, amount in usage.to_dict().items() if amount is not None}
    return Usage.from_dict({name: max(amount - (had[name] or 0), 0) for name, amount in known.items()})


class Spending:
    """Lends each step a budget of its own, and writes down what the step has spent.

    Attributes:
        limits: What the search may spend in all: the budget, less what others had spent of it.
        sunk: What each step had spent before the present plan. A search with another budget, scorer or
            models takes another path, and may never come to those steps.
    """

    def __init__(self, budget: Budget, log: RecordLog, settings: object) -> None:
        self.budget = budget
        self._log = log
        self._steps: dict[str, Usage] = {}
        self.sunk: dict[str, Usage] = {}
        self._stored_plan = None
        for record in log.read():
            if "plan" in record:
                self._stored_plan = record["plan"]
                self.sunk = dict(self._steps)
            else:
                self._steps[record["step"]] = Usage.from_dict(record["spent"])
        counted = _counted.setdefault(budget, set())
        if log.header["id"] not in counted:
            counted.add(log.header["id"])
            charge_earlier_run(budget, self.spent)
        everyones = amounts_of(budget.spent)
        own = amounts_of(self.spent)
        self.limits = {
            name: round(limit - everyones[name] + own[name], 9) for name, limit in limits_of(budget).items()
        }
        self._plan = digest([{name: float(limit) for name, limit in self.limits.items()}, settings])
        if self._plan != self._stored_plan:
            self.sunk = dict(self._steps)

    @property
    def available(self) -> dict[str, float]:
        """What the present plan has to spend."""
        sunk = amounts_of(sum(self.sunk.values(), Usage()))
        return {name: limit - sunk[name] for name, limit in self.limits.items()}

    def begin(self) -> None:
        """Write down the plan, if it is a new one."""
        if self._plan != self._stored_plan:
            self._log.append({"plan": self._plan})

    @property
    def spent(self) -> Usage:
        return sum(self._steps.values(), Usage())

    def share(self, usage: Usage) -> float:
        return share_of(usage, self.limits)

    def status(self) -> str:
        spent = amounts_of(self.spent)
        name = max(self.limits, key=lambda name: spent[name] / (self.limits[name] or 1))
        if name == "usd":
            return f"{dollars(spent[name])} of {dollars(self.limits[name])}"
        return f"{spent[name]:,} of {self.limits[name]:,} {name}"

    @contextmanager
    def step(self, name: str, *, keep: float = 0) -> Iterator[Budget]:
        """A budget of all that is left, but for the share `keep` of the whole.

        The step must charge it for its own earlier runs, as an evaluation or a journal does.
        """
        before = self._steps.get(name, Usage())
        everyones = amounts_of(self.budget.spent)
        own = amounts_of(before)
        limits: dict[str, Any] = {}
        for kind, limit in limits_of(self.budget).items():
            left = max(limit - everyones[kind] - keep * self.limits[kind], 0) + own[kind]
            limits[kind] = left if kind == "usd" else int(left)
        lent = Budget(**limits, concurrency=self.budget.concurrency)
        try:
            yield lent
        finally:
            self._settle(name, before, lent.spent)

    def _settle(self, name: str, before: Usage, after: Usage) -> None:
        if after.requests <= before.requests:
            return
        self.budget.charge(beyond(after, before))
        self._steps[name] = after
        self._log.append({"step": name, "spent": after.to_dict()})
