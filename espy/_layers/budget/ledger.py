"""The accounts behind a `Budget`: what is spent, what is reserved, and which calls wait for room."""

from __future__ import annotations

import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from espy._concurrency import LOCK, Waiter, in_forked_child, next_number, process_id
from espy._engine.run import Run
from espy._engine.turn_lock import Drain, TurnLock
from espy._values.usage import Allowance, Pricing, Usage
from espy.errors import BudgetError, BudgetLimit, DeadlockError

_NOTHING = Usage()


@attrs.frozen
class RequestSize:
    """The size of a call, before it is sent.

    Attributes:
        bound: A number of input tokens that the request cannot exceed.
        estimate: The number of input tokens that it probably has.
        output: The most output tokens that it asks for.
    """

    model: str
    price: Pricing | None
    bound: int = 0
    estimate: int = 0
    output: int = 0

    def cost(self, input_tokens: int, output_tokens: int) -> float:
        """The most that these tokens can cost. Some providers charge extra to write input to their cache."""
        usage = Usage(requests=1, input_tokens=input_tokens, output_tokens=output_tokens)
        cost = self.price.cost(usage) if self.price else None
        if self.price is None or cost is None:
            raise ValueError(
                f"Budget(usd=...) needs the price of {self.model}, which is not known. Give it in dollars "
                "per million tokens, as CompletionModel(..., price=Price(input=1, output=4))."
            )
        cost_if_cached = self.price.cost(attrs.evolve(usage, cache_write_tokens=input_tokens))
        return max(cost, cost_if_cached or 0)


@attrs.define(eq=False)
class Reservation:
    """What one call has reserved in one budget.

    A listener of a streaming call may make a call of its own. With `concurrency=1`, each would wait for
    the other. So the inner call borrows the slot of the outer one.

    Attributes:
        output: The most output tokens that the call may ask for.
        slot: Whether it counts toward `concurrency`.
        lender: The reservation whose slot it has borrowed.
        lent: Whether another call has borrowed its slot.
        stalls: How many of its listeners are waiting. The call cannot end before they do.
    """

    ledger: Ledger
    output: int
    tokens: int
    usd: float
    slot: bool
    lender: Reservation | None
    lent: bool = False
    stalls: int = 0
    thread: int = attrs.field(factory=threading.get_ident)

    @contextmanager
    def stalled(self, lock: TurnLock | None = None) -> Iterator[None]:
        """Record that its call stands still, while a listener waits for room or for `lock`."""
        with LOCK:
            self.stalls += 1
            if lock is not None:
                self.ledger.behind_locks.append((self, lock))
                # The action that has the lock may be anywhere in the queue, and may now borrow the slot.
                self.ledger.wake(everyone=True)
        try:
            yield
        finally:
            with LOCK:
                self.stalls -= 1
                if lock is not None:
                    self.ledger.behind_locks.remove((self, lock))


class Ledger:
    """The accounts of one budget.

    Attributes:
        queue: The calls that wait for room, first come first.
        behind_locks: The reservations whose listeners wait for an agent's turn, each with its lock.
        shared_as: The name of its accounts, if other processes share them.
        process: Stands for the process that it counts in.
    """

    shared_as = b""

    def __init__(
        self, budget: Allowance, spent: Usage = _NOTHING, spent_usd: float = 0.0, process: str | None = None
    ) -> None:
        self.number = next_number()
        self.process = process or process_id()
        self.budget = budget
        self.spent = spent
        self.spent_usd = spent_usd
        self.forget_calls()
        _ledgers.add(self)

    def forget_calls(self) -> None:
        """Start with no call in flight or waiting. A forked process has none of its parent's."""
        self.reservations: set[Reservation] = set()
        self.queue: OrderedDict[object, Waiter] = OrderedDict()
        self.behind_locks: list[tuple[Reservation, TurnLock]] = []
        self._slots = 0
        self._reserved_tokens = 0
        self._reserved_usd = 0.0
        self._streams: dict[Reservation, Drain] = {}
        self._urgent: dict[object, Waiter] = {}  # The calls in the queue that must not wait for its head.

    def check_process(self) -> None:
        """Refuse a copy in another process. Each such copy would spend the whole of what was left."""
        budget = self.budget
        if self.process == process_id() or self.shared_as:
            return
        if (budget.requests, budget.tokens, budget.usd) != (None, None, None):
            raise BudgetError(
                f"{budget!r} was made in another process, and cannot see what that one spends. Use "
                "Conversations.budget(), which reservations across processes, or make a Budget in this one.",
                budget=budget,
            )

    def charge(self, usage: Usage) -> None:
        with LOCK:
            self.spent += usage
            if self.budget.usd is not None:
                self.spent_usd += usage.cost or 0
            self.wake()

    def charge_earlier_run(self, usage: Usage) -> None:
        """Count what a run that is being resumed was charged."""
        self.check_process()
        self.charge(usage)

    # Reserving

    def waiting_for(self, run: Run) -> list[Reservation]:
        """The reservations of the calls that cannot end before `run` does.

        Their listener either started that run, or waits for a lock that a run around it holds.
        """
        runs = set(run.lineage()) if self.behind_locks else ()
        behind = [each for each, lock in self.behind_locks if lock.holder in runs]
        around = [each for each in run.context.held if isinstance(each, Reservation)]
        return [each for each in (*behind, *around) if each in each.ledger.reservations]

    def has_room_for(self, size: RequestSize, calls: int, *, after_waiting: bool = False) -> bool:
        """Whether this many such calls fit: beside those in flight, or `after_waiting` for those to end."""
        budget = self.budget
        if budget.requests is not None and self.spent.requests + len(self.reservations) >= budget.requests:
            return False
        tokens = self.spent.total_tokens + (0 if after_waiting else self._reserved_tokens)
        usd = self.spent_usd + (0 if after_waiting else self._reserved_usd)
        if budget.tokens is not None and tokens + calls * (size.estimate + size.output) > budget.tokens:
            return False
        return budget.usd is None or usd + calls * size.cost(size.estimate, size.output) <= budget.usd

    def offer(
        self, size: RequestSize, waiting: list[Reservation], blocked_threads: tuple[int, ...]
    ) -> Reservation | None:
        """A reservation to `grant` if there is room now, or `None` if there may be room later.

        Args:
            size: The size of the call.
            waiting: The calls that wait for this one.
            blocked_threads: The threads whose event loops wait for this one.

        Raises:
            BudgetError: There will never be room.
            DeadlockError: Only calls on a blocked event loop could make room.
        """
        self.check_process()
        requests = self.budget.requests
        if requests is not None and self.spent.requests + len(self.reservations) >= requests:
            raise self._exhausted("requests", f"all {requests} requests are used")
        moving = (
            reservation
            for reservation in self.reservations
            if not (waiting and (reservation.stalls or reservation in waiting))
        )
        alone = next(moving, None) is None  # No other call can end first, so waiting would free nothing.
        reservation = self._fit(size, waiting, alone)
        if reservation is None and self._is_stuck(blocked_threads):
            raise DeadlockError(
                f"ask_sync would wait for ever: {self.budget!r} is taken up by calls on the event loop that "
                "ask_sync is blocking. Use `await agent.ask(...)`."
            )
        return reservation

    def _is_stuck(self, blocked_threads: tuple[int, ...]) -> bool:
        if not blocked_threads or not any(
            reservation.thread in blocked_threads for reservation in self.reservations
        ):
            return False
        return all(
            reservation.thread in blocked_threads or reservation.stalls for reservation in self.reservations
        )

    def _fit(self, size: RequestSize, waiting: list[Reservation], alone: bool) -> Reservation | None:
        budget = self.budget
        tokens = math.inf if budget.tokens is None else budget.tokens - self.spent.total_tokens
        usd = math.inf if budget.usd is None else budget.usd - self.spent_usd
        if alone:
            tokens -= self._reserved_tokens
            usd -= self._reserved_usd
        output = self._affordable_output(size, tokens, usd)
        if output is None:
            if alone:
                raise self._too_little(size, tokens, usd)
            return None
        lender = next(
            (reservation for reservation in waiting if reservation.ledger is self and not reservation.lent),
            None,
        )
        slot = lender is None and self._slots != budget.concurrency
        price = 0.0 if budget.usd is None else size.cost(size.bound, output)
        fits = size.bound + output <= tokens - self._reserved_tokens and price <= usd - self._reserved_usd
        if not (alone or (fits and (slot or lender))):
            return None
        return Reservation(self, output, int(min(size.bound + output, tokens)), min(price, usd), slot, lender)

    def _affordable_output(self, size: RequestSize, tokens: float, usd: float) -> int | None:
        """The output limit, lowered to what is left after the input. It is `None` if nothing is left."""
        room = tokens - size.estimate
        if self.budget.usd is not None:
            input_cost = size.cost(size.estimate, 0)
            cost_per_token = (size.cost(size.estimate, 1000) - input_cost) / 1000
            if cost_per_token:
                room = min(room, (usd - input_cost) / cost_per_token)
            elif usd < input_cost:
                return None
        return int(min(size.output, room)) if room >= min(size.output, 1) else None

    def grant(self, reservation: Reservation) -> None:
        """Reserve before sending, or two forks would spend the same tokens."""
        self.reservations.add(reservation)
        self._slots += reservation.slot
        self._reserved_tokens += reservation.tokens
        self._reserved_usd += reservation.usd
        if reservation.lender is not None:
            reservation.lender.lent = True

    async def confirm(
        self,
        reservation: Reservation,
        size: RequestSize,
        waiting: list[Reservation],
        blocked: tuple[int, ...],
    ) -> None:
        """A shared ledger waits here until the other processes leave room. It may lower the reservation."""

    def settle(self, reservation: Reservation, usage: Usage | None) -> None:
        """Give the reservation back and count `usage`, which is `None` if the request was never sent."""
        with LOCK:
            if reservation not in self.reservations:  # It was made before this process was forked.
                return
            self.reservations.remove(reservation)
            self._streams.pop(reservation, None)
            self._slots -= reservation.slot
            self._reserved_tokens -= reservation.tokens
            # With no reservation left, the sum starts again from zero, so that rounding errors don't pile up.
            self._reserved_usd = self._reserved_usd - reservation.usd if self.reservations else 0.0
            if reservation.lender is not None:
                reservation.lender.lent = False
            if usage is not None:
                self.charge(usage)
            else:
                self.wake()

    # Waiting

    def join_queue(self, call: object, *, urgent: bool) -> Waiter:
        """Take a place in the queue, or keep the one that `call` has."""
        waiter = Waiter()
        self.queue[call] = waiter
        if urgent:
            self._urgent[call] = waiter
        self._drain_streams()
        return waiter

    def leave_queue(self, call: object) -> None:
        with LOCK:
            was_first = next(iter(self.queue)) is call
            del self.queue[call]
            self._urgent.pop(call, None)
            if was_first and self.queue:
                next(iter(self.queue.values())).wake()

    def wake(self, *, everyone: bool = False) -> None:
        """Have the first call in the queue, and the urgent ones, look for room again."""
        if not self.queue:
            return
        first = next(iter(self.queue.values()))
        others = self.queue if everyone else self._urgent
        for waiter in (first, *others.values()):
            waiter.wake()
        self._urgent.clear()

    def held_by_stream(self, reservation: Reservation, drain: Drain) -> None:
        """Record that a stream has this reservation. Calling `drain` has the stream read to its end."""
        with LOCK:
            self._streams[reservation] = drain
            if self.queue:
                self._drain_streams()

    def _drain_streams(self) -> None:
        """A stream that nobody reads would keep its reservation for ever."""
        with LOCK:
            for reservation, drain in list(self._streams.items()):
                if drain():
                    self._streams.pop(reservation, None)

    # Errors

    def _too_little(self, size: RequestSize, tokens: float, usd: float) -> BudgetError:
        left = []
        if self.budget.tokens is not None:
            left.append(f"{max(tokens, 0):,.0f} tokens")
        if self.budget.usd is not None:
            left.append(f"${max(usd, 0):.6f}")
        lacks_tokens = tokens - size.estimate < min(size.output, 1)
        reason = f"{' and '.join(left)} left, for a request of about {size.estimate:,} tokens"
        return self._exhausted("tokens" if lacks_tokens else "usd", reason)

    def _exhausted(self, limit: BudgetLimit, reason: str) -> BudgetError:
        text = f"{self.budget!r} has run out: {reason}. Give the agent a larger budget to go on."
        return BudgetError(text, budget=self.budget, limit=limit)


_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()


def _forget_parents_calls() -> None:
    for ledger in _ledgers:
        ledger.forget_calls()


in_forked_child(_forget_parents_calls)
