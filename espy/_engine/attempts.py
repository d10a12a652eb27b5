"""One try at a request, paid for out of every budget."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from espy._concurrency import LOCK
from espy._engine.budget import ledger_of
from espy._engine.context import Run, current
from espy._engine.interrupts import protected
from espy._engine.ledger import Hold, Ledger, Need, stalled
from espy._engine.prefixes import Place
from espy._engine.retries import Route
from espy._engine.steps import Paid
from espy._engine.turn_lock import BLOCKED_THREADS
from espy._values.usage import REFUSED, Allowance, Tally, Usage
from espy.errors import ProviderError, RateLimitError, take_unsent_mark

_NOTHING = Usage()


class Attempt:
    """One request, with what it has reserved in each budget.

    Attributes:
        need: The size that it asked for.
        place: Its place among the calls that share a long prefix with it, if it has one.
        output: The output limit that every budget allows.
        lowered_by: The budget that made `output` less than the call asked for, if one did.
        used: What it added to the usage, once it is settled.
        charged: What it cost the budget that lost most, once it is settled.
    """

    __slots__ = ("_run", "charged", "holds", "lowered_by", "need", "output", "place", "used")

    def __init__(self, run: Run | None, need: Need, place: Place | None = None) -> None:
        self._run = run
        self.need = need
        self.place = place
        self.holds: tuple[Hold, ...] = ()
        self.output = need.output
        self.lowered_by: Allowance | None = None
        self.used = _NOTHING
        self.charged = _NOTHING

    async def reserve(self, route: Route) -> bool:
        """Wait until every budget has room and a shared prefix is cached.

        Returns false, with nothing reserved, if a 429 has paused the model during the wait.
        """
        try:
            if self._run is not None and self._run.budgets:
                with stalled(self._run.holds):
                    await self._wait_for_room(self._run)
                    await self._confirm_shared(self._run)
            if self.place is not None:  # This comes last, so a leader never queues behind its followers.
                await self.place.wait()
        except BaseException:
            self._give_back()
            raise
        if route.must_wait():
            self._give_back()
            return False
        return True

    def _give_back(self) -> None:
        if self.place is not None:
            self.place.leave()
        for hold in self.holds:
            hold.ledger.settle(hold, None)

    async def _wait_for_room(self, run: Run) -> None:
        """Queue for one budget at a time and hold nothing meanwhile, so that no two waits form a cycle."""
        queued_at: Ledger | None = None
        try:
            while True:
                with LOCK:
                    full = self._take_holds(run, newcomer=queued_at is None)
                    if full is None:
                        return
                    if queued_at is not None and queued_at is not full:
                        queued_at.leave_queue(self)
                    queued_at = full
                    waiter = full.join_queue(self, urgent=_is_urgent(run, full))
                await waiter.wait()
        finally:
            if queued_at is not None:
                queued_at.leave_queue(self)

    async def _confirm_shared(self, run: Run) -> None:
        """Every process asks its shared ledgers in the same order, so that no two waits form a cycle."""
        shared = [hold for hold in self.holds if hold.ledger.shared_as]
        for hold in sorted(shared, key=lambda hold: hold.ledger.shared_as):
            ledger = hold.ledger
            need = attrs.evolve(self.need, output=self.output)
            await ledger.confirm(
                hold, need, ledger.waiting_for(run.lineage(), run.holds), BLOCKED_THREADS.get()
            )
            if hold.output < self.output:
                self.output = hold.output
                self.lowered_by = ledger.budget

    def _take_holds(self, run: Run, *, newcomer: bool) -> Ledger | None:
        """Take a hold in every budget. If one has no room, take none and return its ledger."""
        need = self.need
        holds = []
        lowered_by = None
        for budget in run.budgets:
            ledger = ledger_of(budget)
            if newcomer and ledger.queue and not _is_urgent(run, ledger):
                return ledger
            hold = ledger.offer(need, ledger.waiting_for(run.lineage(), run.holds), BLOCKED_THREADS.get())
            if hold is None:
                return ledger
            holds.append(hold)
            if hold.output < need.output:
                need = attrs.evolve(need, output=hold.output)
                lowered_by = budget
        for hold in holds:
            hold.ledger.grant(hold)
        self.holds = tuple(holds)
        self.output = need.output
        self.lowered_by = lowered_by
        return None

    def settle(self, usage: Usage | None) -> None:
        """Count what the request used. If that is not known, each budget loses the whole reservation."""
        if self.place is not None:
            self.place.leave()
        if usage is not None and usage.total_tokens and not usage.requests:  # From a user's own model.
            usage = attrs.evolve(usage, requests=1)
        self.used = usage or Usage(requests=1, cost=self.need.price)
        self.charged = self.used
        if usage is None and self.holds:
            self.charged = self._all_of(max(self.holds, key=lambda hold: (hold.usd, hold.tokens)))
        for hold in self.holds:
            hold.ledger.settle(hold, self.charged if usage is not None else self._all_of(hold))
        if self._run is not None:
            self._run.count(self.used, self.charged)
            self._run = None  # The call keeps its attempts, and a cycle would wait for the garbage collector.

    def _all_of(self, hold: Hold) -> Usage:
        output = min(hold.output, hold.tokens)
        cost = hold.usd if hold.ledger.budget.usd is not None else self.need.price
        return Usage(requests=1, input_tokens=hold.tokens - output, output_tokens=output, cost=cost)


def _is_urgent(run: Run, ledger: Ledger) -> bool:
    """Whether the calls ahead of this one in the queue may be waiting for it."""
    return bool(ledger.waiting_for(run.lineage(), run.holds) or BLOCKED_THREADS.get())


def usage_of(error: BaseException) -> Usage | None:
    """What a failed request used, if that is known."""
    if take_unsent_mark(error):
        return getattr(error, "usage", None) or _NOTHING
    if not isinstance(error, ProviderError):
        return None
    turned_away = (error.status or 0) >= 400 or isinstance(error, RateLimitError)
    return error.usage or (REFUSED if turned_away else None)


@protected
async def metered(model: Any, send: Callable[[], Awaitable[tuple[Any, Usage | None]]], need: Need) -> Paid:
    """Make a request that has input only, with retries, and charge it to the action that it is made in."""
    route = Route(model)
    total = Tally()
    while True:
        await route.wait_out_pause()
        attempt = Attempt(current(), need)
        if not await attempt.reserve(route):
            continue
        try:
            result, usage = await send()
        except BaseException as error:
            attempt.settle(usage_of(error))
            total += Tally(attempt.used, attempt.charged)
            if not (isinstance(error, ProviderError) and await route.recover(error)):
                raise
        else:
            attempt.settle(usage)
            return Paid(result, total + Tally(attempt.used, attempt.charged))
