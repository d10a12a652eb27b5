"""`Budget`: limits on model calls that hold however many forks run."""

from __future__ import annotations

import os
import weakref
from typing import Any, Self, cast

from espy._engine.run import Run
from espy._layers.budget.ledger import Ledger
from espy._values.usage import Usage

_LIMITS = ("requests", "tokens", "usd", "concurrency")


class Budget:
    """Limits on model calls, shared by an agent's forks, sub-agents, retries and fallbacks.

    Before a call is sent, it reserves the most that it can use. It waits if other calls have reserved
    too much. It raises `BudgetError` if too little would be left even with no other call in flight.

    It counts in the process that made it. In any other, one that limits spending refuses every call.

    Args:
        requests: The most requests to send. Exact.
        tokens: The most tokens, input and output together.
        usd: The most dollars.
        concurrency: The most requests in flight at once.
    """

    def __init__(
        self,
        *,
        requests: int | None = None,
        tokens: int | None = None,
        usd: float | None = None,
        concurrency: int | None = None,
    ) -> None:
        _check_limit("requests", requests, least=0)
        _check_limit("tokens", tokens, least=0)
        _check_limit("usd", usd, least=0, whole=False)
        _check_limit("concurrency", concurrency, least=1)
        self.requests = requests
        self.tokens = tokens
        self.usd = usd
        self.concurrency = concurrency
        self._ledger = Ledger(self)

    @property
    def spent(self) -> Usage:
        """What the calls that have ended have used."""
        return self._ledger.spent

    def charge(self, usage: Usage) -> None:
        """Count usage from elsewhere, such as an earlier run of the same job."""
        self._ledger.charge(usage)

    def __repr__(self) -> str:
        limits = [f"{name}={getattr(self, name)}" for name in _LIMITS if getattr(self, name) is not None]
        return f"Budget({', '.join(limits)})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of an agent must not get the same money over again.

    def __getstate__(self) -> dict[str, Any]:
        """In this process, all the copies of a budget keep one account."""
        state = dict(vars(self))
        ledger = state.pop("_ledger")
        name = next((name for name, each in _pickled.items() if each is ledger), None) or os.urandom(8)
        _pickled[name] = ledger
        return {**state, "_accounts": (name, ledger.spent, ledger.spent_usd, ledger.process)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        name, *accounts = vars(self).pop("_accounts")
        self._ledger = _pickled.setdefault(name, Ledger(self, *accounts))


_pickled: weakref.WeakValueDictionary[bytes, Ledger] = weakref.WeakValueDictionary()


def ledgers_of(run: Run) -> list[Ledger]:
    """The accounts of each budget that a run is under."""
    return [cast(Budget, budget)._ledger for budget in run.context.budgets]


def charge_earlier_run(budget: Budget, charged: Usage) -> None:
    """Count what a run that is being resumed was charged. A stored budget has counted that already."""
    budget._ledger.charge_earlier_run(charged)


def _check_limit(name: str, value: object, *, least: int, whole: bool = True) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or (whole and isinstance(value, float)):
        kind = "whole number" if whole else "number"
        raise TypeError(f"Budget({name}=) takes a {kind}, not {value!r}.")
    if not value >= least:
        raise ValueError(f"Budget({name}=) must be at least {least}, not {value!r}.")
