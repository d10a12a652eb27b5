"""One try at a request, paid for out of every budget, and the waits between tries."""

from __future__ import annotations

import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import anyio
import attrs

from espy._concurrency import LOCK
from espy._engine import steps
from espy._engine.budget import ledger_of
from espy._engine.context import Run, current
from espy._engine.interrupts import protected
from espy._engine.ledger import Hold, Ledger, Need, stalled
from espy._engine.prefixes import Place
from espy._engine.steps import OtherStep, Paid
from espy._engine.turn_lock import BLOCKED_THREADS
from espy._values.usage import REFUSED, Allowance, Usage
from espy.errors import ProviderError, RateLimitError

T = TypeVar("T")
LONGEST_WAIT = 120.0  # Seconds. If a server asks for a longer wait, its error is raised instead.

_NOTHING = Usage()
_jitter = (
    random.Random()
)  # Not the global generator, so that retries don't change a seeded program's numbers.


class _Pause(NamedTuple):
    """A rate-limited model takes no request `until` then. It is held so that its id is not reused."""

    until: float
    model: object


_pauses: dict[int, _Pause] = {}  # By the id of the model, which may not be hashable.


class Attempt:
    """One request, with what it has reserved in each budget.

    Attributes:
        place: Its place among the calls that share a long prefix with it, if it has one.
        output: The output limit that every budget allows.
        lowered_by: The budget that made `output` less than the call asked for, if one did.
        used: What it added to the usage, once it is settled.
        charged: What it cost its last budget, once it is settled.
    """

    __slots__ = ("_need", "_run", "charged", "holds", "lowered_by", "output", "place", "used")

    def __init__(self, run: Run | None, need: Need, place: Place | None = None) -> None:
        self._run = run
        self._need = need
        self.place = place
        self.holds: tuple[Hold, ...] = ()
        self.output = need.output
        self.lowered_by: Allowance | None = None
        self.used = _NOTHING
        self.charged = _NOTHING

    async def reserve(self, model: object) -> None:
        """Wait until `model` is taking requests, every budget has room, and a shared prefix is cached."""
        try:
            await _wait_out_pause(model)
            if self._run is not None and self._run.budgets:
                with stalled(self._run.holds):
                    await self._wait_for_room(self._run)
                await _wait_out_pause(model)  # A 429 may have come during the wait.
            if self.place is not None:  # This comes last, so a leader never queues behind its followers.
                await self.place.wait()
                await _wait_out_pause(model)
        except BaseException:
            if self.place is not None:
                self.place.leave()
            for hold in self.holds:
                hold.ledger.settle(hold, None)
            raise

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

    def _take_holds(self, run: Run, *, newcomer: bool) -> Ledger | None:
        """Take a hold in every budget. If one has no room, take none and return its ledger."""
        need = self._need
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
        self.used = usage or Usage(requests=1, cost=self._need.price)
        self.charged = self.used
        if self._run is not None:
            self._run.charge(self.used)
        for hold in self.holds:
            if usage is None:
                self.charged = self._all_of(hold)
            hold.ledger.settle(hold, self.charged)

    def _all_of(self, hold: Hold) -> Usage:
        output = min(hold.output, hold.tokens)
        cost = hold.usd if hold.ledger.budget.usd is not None else self._need.price
        return Usage(requests=1, input_tokens=hold.tokens - output, output_tokens=output, cost=cost)


def _is_urgent(run: Run, ledger: Ledger) -> bool:
    """Whether the calls ahead of this one in the queue may be waiting for it."""
    return bool(ledger.waiting_for(run.lineage(), run.holds) or BLOCKED_THREADS.get())


def usage_of(error: BaseException) -> Usage | None:
    """What a failed request used, if that is known."""
    if not isinstance(error, ProviderError):
        return None
    turned_away = (error.status or 0) >= 400 or isinstance(error, RateLimitError)
    return error.usage or (REFUSED if turned_away else None)


def delay_after(model: object, error: ProviderError, failures: int) -> float | None:
    """The seconds to wait before the next try, or `None` to give up. A 429 pauses the whole model."""
    backoff = 0.5 * 2 ** min(failures - 1, 4) * _jitter.uniform(0.75, 1)
    delay = max(error.retry_after or 0.0, backoff)
    retries: int = getattr(model, "max_retries", 0)
    if not error.retryable or delay > LONGEST_WAIT:
        return None
    if retries and isinstance(error, RateLimitError):
        _pause(model, delay)
    return delay if failures <= retries else None


def _pause(model: object, seconds: float) -> None:
    now = time.monotonic()
    for key, pause in _pauses.copy().items():
        if pause.until <= now:  # Its model may never call again, and would be kept for ever.
            _pauses.pop(key, None)
    earlier = _pauses.get(id(model), _Pause(now, model))
    _pauses[id(model)] = _Pause(max(earlier.until, now + seconds), model)


async def _wait_out_pause(model: object) -> None:
    while True:
        pause = _pauses.get(id(model))
        if pause is None:
            return
        wait = pause.until - time.monotonic()
        if wait <= 0:
            _pauses.pop(id(model), None)
        else:  # The extra wait is random, so that the forks don't all return in the same instant.
            await anyio.sleep(wait + _jitter.uniform(0, min(wait / 4, 1)))


@protected
async def metered(
    model: Any,
    send: Callable[[], Awaitable[tuple[T, Usage | None]]],
    *,
    tokens: int,
    estimate: int,
    request: Any,
    server: str,
) -> T:
    """Make a request that has input only, with retries, and charge it to the action that it is made in.

    It is a recorded step, so `request` and the result must both be JSON values.
    """
    need = Need(model.name, getattr(model, "price", None), tokens, estimate)

    async def send_with_retries() -> Paid:
        failures = 0
        total = Usage()
        while True:
            attempt = Attempt(current(), need)
            await attempt.reserve(model)
            try:
                result, usage = await send()
            except BaseException as error:
                attempt.settle(usage_of(error))
                total += attempt.used
                failures += 1
                delay = delay_after(model, error, failures) if isinstance(error, ProviderError) else None
                if delay is None:
                    raise
                await anyio.sleep(delay)
            else:
                attempt.settle(usage)
                return Paid(result, total + attempt.used)

    paid = await steps.other_step(OtherStep("embedding", [model.name, request], server), send_with_retries)
    value: T = paid.value
    return value
