"""The time that a run would have taken, had its replayed steps taken as long as they first did."""

from __future__ import annotations

import math

import anyio

from espy._engine.run import Run


class Clock:
    """Skips the time of a replayed step, unless a deadline could then be missed.

    Args:
        skips: Whether it may skip any time.

    Attributes:
        skipped: How much later the run would have ended. Steps in parallel branches count once.
    """

    def __init__(self, *, skips: bool = True) -> None:
        self._skips = skips
        self._began = anyio.current_time()
        self._lags: dict[int, float] = {}  # How far behind each run is, by its number.
        self._all_skipped = 0.0
        self._first_deadline = math.inf  # Of those that a skipped step was under.
        self.skipped = 0.0

    @property
    def seconds(self) -> float:
        return anyio.current_time() - self._began + self.skipped

    @property
    def may_have_missed_deadline(self) -> bool:
        """Whether only a run that skips nothing can tell how the flow ends."""
        return anyio.current_time() + self._all_skipped >= self._first_deadline

    def run_began(self, run: Run) -> None:
        self._lags[run.number] = self._lag_of(run.parent)

    def _lag_of(self, run: Run | None) -> float:
        lags = (
            self._lags[each.number] for each in (run.lineage() if run else ()) if each.number in self._lags
        )
        return next(lags, 0.0)

    def seconds_left(self) -> float:
        """The least time that there may be until the running code's deadline."""
        return anyio.current_effective_deadline() - anyio.current_time() - self._all_skipped

    async def take(self, run: Run | None, seconds: float) -> None:
        """Let a replayed step take its time."""
        if not self._skips or seconds >= self.seconds_left():
            await anyio.sleep(seconds)
            return
        self._first_deadline = min(self._first_deadline, anyio.current_effective_deadline())
        self._all_skipped += seconds
        lag = self._lag_of(run) + seconds
        await anyio.lowlevel.checkpoint()
        self.skipped = max(self.skipped, lag)
        for each in run.lineage() if run else ():
            if each.number in self._lags:
                self._lags[each.number] = max(self._lags[each.number], lag)

    async def wait_to_be_stopped(self, seconds: float) -> None:
        """Wait for a step to be stopped, as it was after so many seconds. If it is not, no time counts."""
        waited = seconds + self._all_skipped
        await anyio.sleep(waited)
        self._began += waited
