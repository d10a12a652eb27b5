"""One try at a request, paid for out of every budget."""

from __future__ import annotations

from contextlib import ExitStack

import attrs

from espy._concurrency import LOCK
from espy._engine.run import Meter, Run, count
from espy._engine.turn_lock import BLOCKED_THREADS, Drain
from espy._layers.budget.ledger import Ledger, RequestSize, Reservation
from espy._layers.budget.limits import ledgers_of
from espy._values.usage import REFUSED, Allowance, Usage
from espy.errors import ProviderError, RateLimitError, take_unsent_mark

UNSENT = Usage()
"""The usage of a request that was never sent."""


class Attempt:
    """One request, with what it has reserved in each budget. Once it has reserved, it must be settled.

    Attributes:
        size: What it asked for.
        output: The output limit that every budget allows.
        lowered_by: The budget that made `output` less than it asked for, if one did.
    """

    __slots__ = ("_meters", "_run", "lowered_by", "output", "reservations", "size")

    def __init__(self, run: Run | None, size: RequestSize, meters: tuple[Meter, ...]) -> None:
        self._run = run
        self._meters = meters
        self.size = size
        self.reservations: tuple[Reservation, ...] = ()
        self.output = size.output
        self.lowered_by: Allowance | None = None

    async def reserve(self, drain: Drain | None = None) -> None:
        """Wait until every budget has room. A stream gives `drain`, for when another call needs the room."""
        run = self._run
        if run is None or not run.context.budgets:
            return
        try:
            with ExitStack() as stack:
                for held in run.context.held:
                    stack.enter_context(held.stalled())
                await self._wait_for_room(run)
                await self._confirm_shared(run)
            if drain is not None:
                for reservation in self.reservations:
                    reservation.ledger.held_by_stream(reservation, drain)
        except BaseException:
            self.settle(UNSENT)
            raise

    async def _wait_for_room(self, run: Run) -> None:
        """Queue for one budget at a time and hold nothing meanwhile, so that no two waits form a cycle."""
        queued_at: Ledger | None = None
        try:
            while True:
                with LOCK:
                    full = self._reserve_in_all(run, newcomer=queued_at is None)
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

    def _reserve_in_all(self, run: Run, *, newcomer: bool) -> Ledger | None:
        """Reserve in every budget. If one has no room, reserve nothing and return its ledger."""
        size = self.size
        offers = []
        lowered_by = None
        for ledger in ledgers_of(run):
            if newcomer and ledger.queue and not _is_urgent(run, ledger):
                return ledger
            offer = ledger.offer(size, ledger.waiting_for(run), BLOCKED_THREADS.get())
            if offer is None:
                return ledger
            offers.append(offer)
            if offer.output < size.output:
                size = attrs.evolve(size, output=offer.output)
                lowered_by = ledger.budget
        for offer in offers:
            offer.ledger.grant(offer)
        self.reservations = tuple(offers)
        self.output = size.output
        self.lowered_by = lowered_by
        return None

    async def _confirm_shared(self, run: Run) -> None:
        """Every process asks its shared ledgers in the same order, so that no two waits form a cycle."""
        shared = [each for each in self.reservations if each.ledger.shared_as]
        for reservation in sorted(shared, key=lambda each: each.ledger.shared_as):
            ledger = reservation.ledger
            size = attrs.evolve(self.size, output=self.output)
            await ledger.confirm(reservation, size, ledger.waiting_for(run), BLOCKED_THREADS.get())
            if reservation.output < self.output:
                self.output = reservation.output
                self.lowered_by = ledger.budget

    def settle(self, usage: Usage | None) -> None:
        """Count what the request used. If that is not known, each budget loses the whole reservation."""
        if usage is UNSENT:
            for reservation in self.reservations:
                reservation.ledger.settle(reservation, None)
            return
        if usage is not None and usage.total_tokens and not usage.requests:  # From a user's own model.
            usage = attrs.evolve(usage, requests=1)
        used = usage or Usage(requests=1, cost=self.size.price)
        charged = used
        if usage is None and self.reservations:
            charged = self._all_of(max(self.reservations, key=lambda each: (each.usd, each.tokens)))
        for reservation in self.reservations:
            reservation.ledger.settle(reservation, usage or self._all_of(reservation))
        count(self._meters, used, charged)

    def _all_of(self, reservation: Reservation) -> Usage:
        output = min(reservation.output, reservation.tokens)
        cost = reservation.usd if reservation.ledger.budget.usd is not None else self.size.price
        return Usage(requests=1, input_tokens=reservation.tokens - output, output_tokens=output, cost=cost)


def _is_urgent(run: Run, ledger: Ledger) -> bool:
    """Whether the calls ahead of this one in the queue may be waiting for it."""
    return bool(ledger.waiting_for(run) or BLOCKED_THREADS.get())


def usage_of(error: BaseException) -> Usage | None:
    """What a failed request used, if that is known."""
    if take_unsent_mark(error):
        return getattr(error, "usage", None) or UNSENT
    if not isinstance(error, ProviderError):
        return None
    turned_away = (error.status or 0) >= 400 or isinstance(error, RateLimitError)
    return error.usage or (REFUSED if turned_away else None)
