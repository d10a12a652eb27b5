"""When a failed request is tried again, on which model, and the pause that a 429 puts on a model."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from typing import Any, NamedTuple

import anyio
import attrs

from espy._concurrency import in_forked_child
from espy._engine.chain import ResponseStream, RoutedRequest, Send, is_text
from espy._engine.model_call import ModelCall
from espy.errors import ADJUSTED, IncompleteReplyError, ProviderError, RateLimitError, mark_unsent

_IGNORES_PAUSE = "ignores_pause"  # The extension of a request that has waited as long as any may.
ON_DELAY = "on_delay"  # The extension with a function to call whenever an outage makes a request wait.
LONGEST_WAIT = 120.0  # Seconds. If a server asks for a longer wait, its error is raised instead.

# This is not the global generator, so that retries don't change a seeded program's numbers.
_jitter = random.Random()


class _Pause(NamedTuple):
    """A rate-limited model takes no request `until` then. It is held so that its id is not reused."""

    until: float
    model: object


_pauses: dict[int, _Pause] = {}  # By the id of the model, which may not be hashable.


class _PausedMeanwhile(Exception):
    """A 429 paused the model while this request waited for a budget or for a shared prefix."""


async def with_retries(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Try the model, then its fallbacks. There is no retry after text, since that would repeat it."""
    retries = Retries(request.models, request.failures)
    has_begun = request.has_begun
    on_delay = request.extensions.get(ON_DELAY)
    while True:
        if on_delay and retries.must_wait():
            on_delay()
        await retries.wait_out_pause()
        call.note_model(retries.model)
        try:
            async with aclosing(send(retries.adjusted(request))) as items:
                async for item in items:
                    has_begun = has_begun or is_text(item)
                    yield item
            return
        except _PausedMeanwhile:
            continue
        except ProviderError as error:
            if on_delay and is_outage(error):
                on_delay()
            if has_begun or not await retries.recover(error):
                raise


def is_outage(error: BaseException) -> bool:
    """Whether the fault is the service's and may pass. A reply that came and was of no use has a `code`."""
    if isinstance(error, IncompleteReplyError) and error.code:
        return False
    return error.retryable if isinstance(error, ProviderError) else isinstance(error, ConnectionError)


def stop_if_paused(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Turn a request back if its model is now paused, so that it waits with nothing reserved."""
    if _pauses and _pause_left(request.model) > 0 and _IGNORES_PAUSE not in request.extensions:
        paused = _PausedMeanwhile()
        mark_unsent(paused)
        raise paused
    return send(request)


class Retries:
    """The way of one request through a model's retries, and then through its fallbacks.

    Attributes:
        model: The model for the next attempt.
    """

    __slots__ = ("_failures", "_hints", "_spares", "_waited", "model")

    def __init__(self, models: Iterable[Any], failures: int = 0) -> None:
        self.model, *self._spares = models
        self._failures = failures
        self._waited = 0.0
        self._hints: Mapping[str, Any] = {}

    def adjusted(self, request: RoutedRequest) -> RoutedRequest:
        """The request for the next attempt, with what earlier ones have shown about how to send it."""
        if self._failures or len(request.models) > 1 + len(self._spares):
            request = attrs.evolve(request, models=(self.model, *self._spares), failures=self._failures)
        if self._hints:
            request = attrs.evolve(request, hints={**request.hints, **self._hints})
        if self._waited >= LONGEST_WAIT:
            request = request.extended(_IGNORES_PAUSE, True)
        return request

    def must_wait(self) -> bool:
        """Whether the model is paused, and this call has not yet waited as long as any call may."""
        return bool(_pauses) and self._waited < LONGEST_WAIT and _pause_left(self.model) > 0

    async def wait_out_pause(self) -> None:
        """Wait until the model takes requests, or move on to a fallback.

        Other calls' 429s can renew a pause for ever. So where there is a fallback, each wait uses up a
        retry, and the call reaches the fallback as soon as it would have on its own.
        """
        while self.must_wait():
            if self._spares:
                self._failures += 1
                if self._failures > _max_retries(self.model):
                    self._fall_back()
                    continue
            wait = _pause_left(self.model)
            # The extra wait is random, so that the forks don't all return in the same instant.
            wait += _jitter.uniform(0, min(wait / 4, 1))
            self._waited += wait
            await anyio.sleep(wait)

    async def recover(self, error: ProviderError) -> bool:
        """Wait for the next attempt after `error`. Return `False` if there is to be none."""
        hints = {**self._hints, **error.hints}
        if error.code == ADJUSTED and hints != self._hints:
            self._hints = hints
            return True
        self._failures += 1
        self._waited = 0.0
        retries = _max_retries(self.model)
        backoff = 0.5 * 2 ** min(self._failures - 1, 4) * _jitter.uniform(0.75, 1)
        delay = max(error.retry_after or 0.0, backoff)
        if retries and error.retryable and delay <= LONGEST_WAIT:
            if isinstance(error, RateLimitError):
                _pause(self.model, delay)
            if self._failures <= retries:
                await anyio.sleep(delay)
                return True
        if not self._spares:
            return False
        self._fall_back()
        return True

    def _fall_back(self) -> None:
        self.model = self._spares.pop(0)
        self._hints = {}
        self._failures = 0
        self._waited = 0.0


def _max_retries(model: object) -> int:
    return getattr(model, "max_retries", 0)


def _pause(model: object, seconds: float) -> None:
    now = time.monotonic()
    for key, pause in _pauses.copy().items():
        if pause.until <= now:  # Its model may never call again, and would be kept for ever.
            _pauses.pop(key, None)
    earlier = _pauses.get(id(model), _Pause(now, model))
    _pauses[id(model)] = _Pause(max(earlier.until, now + seconds), model)


def _pause_left(model: object) -> float:
    """The seconds until the model takes requests again."""
    pause = _pauses.get(id(model))
    if pause is None:
        return 0.0
    left = pause.until - time.monotonic()
    if left <= 0:
        _pauses.pop(id(model), None)
    return max(left, 0.0)


def _start_afresh() -> None:
    """A forked process has none of its parent's pauses, and does not retry in step with its siblings."""
    _pauses.clear()
    _jitter.seed()


in_forked_child(_start_afresh)
