"""Keeps one model's calls under a limit of requests and of tokens a minute."""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

import anyio
import attrs
from anyio.lowlevel import RunVar

from espy._concurrency import LOCK, in_forked_child
from espy._values.request import Request
from espy._values.tokens import size_of
from espy._values.usage import Usage
from espy.providers.wires.quirks import Quirks

MINUTE = 63.0  # Seconds. It is long, because requests take different times to reach the server.
_ESTIMATE_MARGIN = 1.5  # Code and numbers have more tokens than their length suggests.
_USUAL_OUTPUT = 1024  # Tokens. It stands for a reply with no limit, until a reply has been counted.
_LOOK_AGAIN = 0.1  # Seconds. A reply may come meanwhile, and count for less than was set aside for it.
_CATCH_UP = 0.02  # Seconds. A timer that fires this late does not delay the requests that follow.


@attrs.frozen(eq=False)
class Rates:
    """A model's `rpm` and `tpm`. What has been sent is kept apart, so that no pickle or child has it."""

    rpm: float | None
    tpm: float | None

    def __attrs_post_init__(self) -> None:
        for name, limit in (("rpm", self.rpm), ("tpm", self.tpm)):
            is_number = isinstance(limit, int | float) and not isinstance(limit, bool)
            if limit is not None and not (is_number and 0 < limit < math.inf):
                raise ValueError(f"{name} must be a number above 0, not {limit!r:.60}.")

    def __deepcopy__(self, memo: object) -> Rates:
        return self  # A copy of an agent uses the same account.

    async def wait(self, request: Request, params: Mapping[str, Any], quirks: Quirks) -> Ticket:
        """Wait until the request may be sent. Calls go in the order in which they came."""
        with LOCK:
            pace = _paces.get(self) or _paces.setdefault(self, _Pace(self.rpm, self.tpm))
        estimate = size_of(request).estimate if self.tpm else 0
        return await pace.wait(estimate, params.get("max_tokens"), quirks)


@attrs.define(eq=False)
class Ticket:
    """One request that was let through, and the tokens that it counts for."""

    pace: _Pace
    sent: float
    tokens: int
    least_tokens: int
    counts_cache_reads: bool
    expired: bool = False

    def settle(self, usage: Usage | None) -> None:
        """Count what the request used, in place of the guess. If that is not known, the guess stands."""
        if usage is not None and usage.total_tokens:
            free = 0 if self.counts_cache_reads else usage.cached_tokens
            self.pace.recount(self, max(usage.total_tokens - free, self.least_tokens), usage.output_tokens)


class _Pace:
    """Requests are evenly spaced, since a server may enforce `rpm` by the second. Tokens may come at once."""

    def __init__(self, rpm: float | None, tpm: float | None) -> None:
        self._interval = MINUTE / rpm if rpm else 0.0
        self._tpm = tpm
        self._next_request = -math.inf
        self._recent: deque[Ticket] = deque()
        self._tokens = 0  # The sum over `_recent`.
        self._longest_output = 0
        # Each event loop has its own queue, so a loop that is blocked never holds up another.
        self._queue: RunVar[anyio.Lock] = RunVar("espy.pace")

    async def wait(self, estimate: int, limit: int | None, quirks: Quirks) -> Ticket:
        queue = self._queue.get(None)
        if queue is None:
            queue = anyio.Lock()
            self._queue.set(queue)
        async with queue:
            while True:
                with LOCK:
                    now = time.monotonic()
                    output = limit or self._longest_output or _USUAL_OUTPUT
                    tokens = math.ceil(estimate * _ESTIMATE_MARGIN) + output
                    delay = max(self._next_request - now, self._delay_for(tokens, now))
                    if delay <= 0:
                        least = (limit or 0) if quirks.tpm_counts_output_limit else 0
                        return self._admit(Ticket(self, now, tokens, least, quirks.tpm_counts_cache_reads))
                await anyio.sleep(delay)

    def _delay_for(self, tokens: int, now: float) -> float:
        """The seconds until it is worth looking again for room for `tokens`, or 0 if there is room."""
        while self._recent and self._recent[0].sent + MINUTE <= now:
            ticket = self._recent.popleft()
            ticket.expired = True
            self._tokens -= ticket.tokens
        # A request that seems larger than the limit goes alone, because its size is only a guess.
        if self._tpm is None or not self._recent or self._tokens + tokens <= self._tpm:
            return 0.0
        return min(self._recent[0].sent + MINUTE - now, _LOOK_AGAIN)

    def _admit(self, ticket: Ticket) -> Ticket:
        was_on_time = ticket.sent - self._next_request < _CATCH_UP
        self._next_request = (self._next_request if was_on_time else ticket.sent) + self._interval
        if self._tpm is None:
            ticket.expired = True
        else:
            self._recent.append(ticket)
            self._tokens += ticket.tokens
        return ticket

    def recount(self, ticket: Ticket, tokens: int, output: int) -> None:
        with LOCK:
            self._longest_output = max(self._longest_output, output)
            if not ticket.expired:
                self._tokens += tokens - ticket.tokens
                ticket.tokens = tokens


_paces: weakref.WeakKeyDictionary[Rates, _Pace] = weakref.WeakKeyDictionary()
in_forked_child(_paces.clear)
