"""One try at a request, paid for out of every budget, and the waits between tries."""

from __future__ import annotations

import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import attrs

from espy._engine.budget import Budget, Hold, Need, stalled
from espy._engine.context import JOURNAL, LOCK, Run, current
from espy._engine.turn_lock import BLOCKED_THREADS
from espy._values.usage import REFUSED, Usage
from espy.errors import ProviderError, RateLimitError

T = TypeVar("T")
LONGEST_WAIT = 120.0  # A server that asks for more is answered with the error instead.

_NOTHING = Usage()
_jitter = random.Random()  # Its own, so that a seeded program's numbers don't depend on retries.
# By the id of a rate-limited model, which may not be hashable. It is held, so that its id stays its own.
_resume_at: dict[int, tuple[float, object]] = {}


class Attempt:
    """The holds of one request.

    Attributes:
        output: The output limit that every budget allows.
        used, charged: Once it is settled, what it added to the usage, and what it cost its last budget.
    """

    __slots__ = ("_need", "_run", "charged", "holds", "output", "used")

    def __init__(self, run: Run | None, need: Need) -> None:
        self._run, self._need = run, need
        self.holds: tuple[Hold, ...] = ()
        self.output = need.output
        self.used = self.charged = _NOTHING

    async def reserve(self, model: object) -> None:
        """Wait until `model` is taking requests and every budget has room."""
        try:
            await _calm(model)
            if self._run is not None and self._run.budgets:
                with stalled(self._run.holds):
                    await self._wait_for_room(self._run)
                await _calm(model)  # A 429 may have come during the wait.
        except BaseException:
            for hold in self.holds:
                hold.budget._settle(hold, None)
            raise

    async def _wait_for_room(self, run: Run) -> None:
        """Queue for one budget at a time and hold nothing meanwhile, so that no two waits form a cycle."""
        queue: Budget | None = None
        try:
            while True:
                with LOCK:
                    if (full := self._take(run, newcomer=queue is None)) is None:
                        return
                    if queue is not None and queue is not full:
                        queue._leave(self)
                    queue, waiter = full, full._join(self, urgent=_is_urgent(run, full))
                await waiter.wait()
        finally:
            if queue is not None:
                queue._leave(self)

    def _take(self, run: Run, *, newcomer: bool) -> Budget | None:
        """Take a hold in every budget; or take none, and return the budget that has no room."""
        need, holds = self._need, []
        for budget in run.budgets:
            if newcomer and budget._queue and not _is_urgent(run, budget):
                return budget
            if (hold := budget._offer(need, budget._awaiting(run), BLOCKED_THREADS.get())) is None:
                return budget
            holds.append(hold)
            if hold.output < need.output:
                need = attrs.evolve(need, output=hold.output)
        for hold in holds:
            hold.budget._grant(hold)
        self.holds, self.output = tuple(holds), need.output
        return None

    def settle(self, usage: Usage | None) -> None:
        """Count what the request used. With no count, each budget loses the whole reservation."""
        if usage is not None and usage.total_tokens and not usage.requests:  # From a user's own model.
            usage = attrs.evolve(usage, requests=1)
        self.used = self.charged = usage or Usage(requests=1, cost=self._need.price)
        if self._run is not None:
            self._run.charge(self.used)
        for hold in self.holds:
            if usage is None:
                output = min(hold.output, hold.tokens)
                cost = hold.usd if hold.budget.usd is not None else self._need.price
                self.charged = Usage(
                    requests=1, input_tokens=hold.tokens - output, output_tokens=output, cost=cost
                )
            hold.budget._settle(hold, self.charged)


def _is_urgent(run: Run, budget: Budget) -> bool:
    """Whether those ahead of it in the queue may be waiting for it."""
    return bool(budget._awaiting(run) or BLOCKED_THREADS.get())


def usage_of(error: BaseException) -> Usage | None:
    """What a failed request used, if that is known."""
    if not isinstance(error, ProviderError):
        return None
    turned_away = (error.status or 0) >= 400 or isinstance(error, RateLimitError)
    return error.usage or (REFUSED if turned_away else None)


def delay_after(model: object, error: ProviderError, failures: int) -> float | None:
    """The seconds to wait before the next try, or `None` to give up. A 429 holds up the whole model."""
    delay = max(
        error.retry_after or 0.0, min(0.5 * 2 ** min(failures - 1, 4), 8.0) * _jitter.uniform(0.75, 1)
    )
    retries: int = getattr(model, "max_retries", 0)
    if not error.retryable or delay > LONGEST_WAIT:
        return None
    if retries and isinstance(error, RateLimitError):
        _pause(model, delay)
    return delay if failures <= retries else None


def _pause(model: object, seconds: float) -> None:
    now = time.monotonic()
    for key, (until, _) in _resume_at.copy().items():
        if until <= now:  # Its model may never call again.
            _resume_at.pop(key, None)
    until, _ = _resume_at.get(id(model), (now, model))
    _resume_at[id(model)] = max(until, now + seconds), model


async def _calm(model: object) -> None:
    while (pause := _resume_at.get(id(model))) is not None:
        if (wait := pause[0] - time.monotonic()) <= 0:
            _resume_at.pop(id(model), None)
        else:  # Spread out, so that the forks don't all return in the same instant.
            await anyio.sleep(wait + _jitter.uniform(0, min(wait / 4, 1)))


async def metered(
    model: Any,
    send: Callable[[], Awaitable[tuple[T, Usage | None]]],
    *,
    tokens: int,
    estimate: int,
    request: Any,
) -> T:
    """Make a request that has input only, with retries, charged to the action that it is made in.

    A journal keeps its result, which must be JSON, under the JSON values of `request`.
    """
    need = Need(model.name, getattr(model, "price", None), tokens, estimate)

    async def live() -> tuple[T, Usage]:
        failures, total, uncounted = 0, Usage(), Usage(requests=1, cost=need.price)
        while True:
            attempt = Attempt(current(), need)
            await attempt.reserve(model)
            try:
                result, usage = await send()
            except BaseException as error:
                attempt.settle(usage_of(error))
                failures, total = failures + 1, total + (usage_of(error) or uncounted)
                delay = delay_after(model, error, failures) if isinstance(error, ProviderError) else None
                if delay is None:
                    raise
                await anyio.sleep(delay)
            else:
                attempt.settle(usage)
                return result, total + (usage or uncounted)

    journal = JOURNAL.get()
    return (await live())[0] if journal is None else await journal.value([model.name, request], live)
