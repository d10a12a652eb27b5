"""Limits that hold however many forks run."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import attrs

from espy._concurrency import Waiter
from espy._engine.context import LOCK, Run
from espy._values.prices import ListPrice, Price
from espy._values.usage import Usage
from espy.errors import BudgetError, DeadlockError

if TYPE_CHECKING:
    from espy._engine.turn_lock import Turn

DEFAULT_MAX_TOKENS = 4096


@attrs.frozen
class Need:
    """The size of a call, before it is sent.

    Attributes:
        bound: Input tokens that the request cannot exceed.
        estimate: Input tokens that it probably has.
        output: The most output tokens that it asks for.
    """

    model: str
    price: Price | ListPrice | None
    bound: int = 0
    estimate: int = 0
    output: int = 0

    def cost(self, input: int, output: int, *, worst: bool = True) -> float:
        """At `worst`, the input is all written to the cache, where that costs extra."""
        usage = Usage(requests=1, input_tokens=input, output_tokens=output)
        cost = self.price.cost(usage) if self.price else None
        if self.price is None or cost is None:
            raise ValueError(
                f"Budget(usd=...) needs the price of {self.model}, which is not known. Give it in dollars "
                "per million tokens, as CompletionModel(..., price=Price(input=1, output=4))."
            )
        return (
            max(cost, self.price.cost(attrs.evolve(usage, cache_write_tokens=input)) or 0) if worst else cost
        )


@attrs.define(eq=False)
class Hold:
    """One call's slot and reservation in one budget.

    Attributes:
        slot: Whether it takes a slot of its own.
        lender: The call whose slot it shares, which is `lent` meanwhile.
        stalls: How many waits its listeners are in. It cannot end before they do.
    """

    budget: Budget
    output: int
    tokens: int
    usd: float
    slot: bool
    lender: Hold | None
    lent: bool = False
    stalls: int = 0
    thread: int = attrs.field(factory=threading.get_ident)


@contextmanager
def stalled(holds: tuple[Hold, ...], turn: Turn | None = None) -> Iterator[None]:
    """The calls with these holds stand still while their listener waits for room, or for `turn`."""
    with LOCK:
        for hold in holds:
            hold.stalls += 1
            if turn is not None:  # Whoever has the turn may be anywhere in the queue.
                hold.budget._behind.append((hold, turn))
                hold.budget._wake(everyone=True)
    try:
        yield
    finally:
        with LOCK:
            for hold in holds:
                hold.stalls -= 1
                if turn is not None:
                    hold.budget._behind.remove((hold, turn))


def _limit(name: str, value: Any, least: int, kinds: Any = int) -> Any:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kinds)):
        raise TypeError(f"Budget({name}=) takes a {'whole ' * (kinds is int)}number, not {value!r}.")
    if value is not None and not value >= least:
        raise ValueError(f"Budget({name}=) must be at least {least}, not {value!r}.")
    return value


class Budget:
    """Limits on model calls, shared by an agent's forks, sub-agents, retries and fallbacks.

    A call reserves the most that it can use before it is sent, waits while other reservations are in
    its way, and raises `BudgetError` if too little is left even with nothing else in flight.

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
        self.requests: int | None = _limit("requests", requests, 0)
        self.tokens: int | None = _limit("tokens", tokens, 0)
        self.usd: float | None = _limit("usd", usd, 0, int | float)
        self.concurrency: int | None = _limit("concurrency", concurrency, 1)
        self._spent = Usage()
        self._spent_usd = 0.0
        self._holds: set[Hold] = set()
        self._slots, self._reserved_tokens, self._reserved_usd = 0, 0, 0.0
        self._streams: dict[Hold, Callable[[], None]] = {}
        self._queue: OrderedDict[object, Waiter] = OrderedDict()
        self._urgent: dict[object, Waiter] = {}  # Those in the queue who must not wait for its head.
        self._behind: list[tuple[Hold, Turn]] = []

    @property
    def spent(self) -> Usage:
        """What has been settled so far."""
        return self._spent

    def charge(self, usage: Usage) -> None:
        """Count usage from elsewhere, such as an earlier run of the same job."""
        with LOCK:
            self._spent += usage
            if self.usd is not None:
                self._spent_usd += usage.cost or 0
            self._wake()

    def __repr__(self) -> str:
        limits = {name: getattr(self, name) for name in ("requests", "tokens", "usd", "concurrency")}
        return f"Budget({', '.join(f'{name}={n}' for name, n in limits.items() if n is not None)})"

    def _awaiting(self, run: Run) -> list[Hold]:
        """The calls that cannot end before `run` does: their listener made it, or wants its turn."""
        behind = [hold for hold, turn in self._behind if turn.holder in set(run.lineage())]
        return [hold for hold in (*behind, *run.holds) if hold in hold.budget._holds]

    def _offer(self, need: Need, around: list[Hold], frozen: tuple[int, ...]) -> Hold | None:
        """A hold to `_grant` if there is room now, `None` if there may be later, and otherwise an error.

        Args:
            around: The calls that wait for this one.
            frozen: The threads whose event loops wait for this one.
        """
        if self.requests is not None and self._spent.requests + len(self._holds) >= self.requests:
            raise self._exhausted(f"all {self.requests} requests are used")
        moving = (hold for hold in self._holds if not (around and (hold.stalls or hold in around)))
        alone = next(moving, None) is None  # So waiting would free nothing.
        if hold := self._fit(need, around, alone):
            return hold
        stuck = [hold for hold in self._holds if hold.thread in frozen] if frozen else []
        if stuck and all(hold.thread in frozen or hold.stalls for hold in self._holds):
            raise DeadlockError(
                f"ask_sync would wait for ever: {self!r} is taken up by calls on the event loop that "
                "ask_sync is blocking. Use `await agent.ask(...)`."
            )
        return None

    def _fit(self, need: Need, around: list[Hold], alone: bool) -> Hold | None:
        tokens = math.inf if self.tokens is None else self.tokens - self._spent.total_tokens
        usd = math.inf if self.usd is None else self.usd - self._spent_usd
        if alone:
            tokens, usd = tokens - self._reserved_tokens, usd - self._reserved_usd
        output = self._affordable(need, tokens, usd)
        if output is None and alone:
            left = [f"{max(tokens, 0):,.0f} tokens"] * (self.tokens is not None)
            left += [f"${max(usd, 0):.6f}"] * (self.usd is not None)
            raise self._exhausted(
                f"{' and '.join(left)} left, for a request of about {need.estimate:,} tokens"
            )
        if output is None:
            return None
        lender = next((hold for hold in around if hold.budget is self and not hold.lent), None)
        slot = lender is None and self._slots != self.concurrency
        # Reserve before sending, or two forks spend the same tokens.
        price = 0.0 if self.usd is None else need.cost(need.bound, output)
        fits = need.bound + output <= tokens - self._reserved_tokens and price <= usd - self._reserved_usd
        if not (alone or (fits and (slot or lender))):
            return None
        return Hold(self, output, int(min(need.bound + output, tokens)), min(price, usd), slot, lender)

    def _affordable(self, need: Need, tokens: float, usd: float) -> int | None:
        """The output limit, lowered to what is left after the input; `None` if that is nothing."""
        room = tokens - need.estimate
        if self.usd is not None:
            base = need.cost(need.estimate, 0)
            rate = (need.cost(need.estimate, 1000) - base) / 1000
            room = min(room, (usd - base) / rate if rate else math.inf if usd >= base else -1)
        return int(min(need.output, room)) if room >= min(need.output, 1) else None

    def _grant(self, hold: Hold) -> None:
        self._count(hold, 1)
        self._holds.add(hold)

    def _settle(self, hold: Hold, usage: Usage | None) -> None:
        """Give the hold back and count `usage`, which is `None` if the request was never sent."""
        with LOCK:
            self._holds.remove(hold)
            self._streams.pop(hold, None)
            self._count(hold, -1)
            if usage is not None:
                self.charge(usage)
            else:
                self._wake()

    def _count(self, hold: Hold, sign: int) -> None:
        self._slots += sign * hold.slot
        if hold.lender is not None:
            hold.lender.lent = sign > 0
        self._reserved_tokens += sign * hold.tokens
        self._reserved_usd = self._reserved_usd + sign * hold.usd if self._holds or sign > 0 else 0.0

    def _join(self, who: object, *, urgent: bool) -> Waiter:
        """Take a place in the queue, or keep the one that `who` has."""
        waiter = self._queue[who] = Waiter()
        if urgent:
            self._urgent[who] = waiter
        self._hurry_streams()
        return waiter

    def _leave(self, who: object) -> None:
        with LOCK:
            first = next(iter(self._queue)) is who
            del self._queue[who]
            self._urgent.pop(who, None)
            if first and self._queue:
                next(iter(self._queue.values())).wake()

    def _wake(self, *, everyone: bool = False) -> None:
        if self._queue:
            for waiter in (
                next(iter(self._queue.values())),
                *(self._queue if everyone else self._urgent).values(),
            ):
                waiter.wake()
            self._urgent.clear()

    def _held_by_stream(self, hold: Hold, hurry: Callable[[], None]) -> None:
        with LOCK:
            self._streams[hold] = hurry
            if self._queue:
                self._hurry_streams()

    def _hurry_streams(self) -> None:
        """A stream that nobody reads would keep its hold for ever."""
        with LOCK:
            while self._streams:
                self._streams.popitem()[1]()

    def _exhausted(self, why: str) -> BudgetError:
        return BudgetError(f"{self!r} has run out: {why}. Give the agent a larger budget to go on.")
