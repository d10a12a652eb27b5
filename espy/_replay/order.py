"""Replaying steps in the order in which they ended, where the code lets them go in that order.

Forks that share an agent, or take jobs from one queue, build their requests from whichever reply came first.
"""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from weakref import WeakSet

import anyio

from espy._concurrency import LOCK, Waiter
from espy._engine.run import Run

# Rounds of the event loop. A fork gets from one replayed step to the next in two or three.
_QUIET_ROUNDS = 20
_LISTENERS_WAIT = 2.0  # Seconds that a step waits for another call's listeners, such as a search, to end.


class ReplayOrder:
    """Holds back a replayed step while an earlier one may still turn up. Steps are numbered from 1."""

    def __init__(self) -> None:
        self._latest = 0
        self._replays = 0
        self._replays_when_quiet = -1
        # The steps that wait, on each thread. One thread's loop may be blocked until another's has ended.
        self._queues: defaultdict[int, dict[int, Waiter]] = defaultdict(dict)
        self._preparing: WeakSet[Run] = WeakSet()

    def expect(self, call: Run) -> None:
        """A model call has begun. Its listeners may take real time before it turns up with its request."""
        with LOCK:
            self._preparing.add(call)

    def arrived(self, run: Run | None) -> list[Run]:
        """`run` has turned up, so neither it nor the calls whose listeners made it are waited for.

        Returns those of them that were.
        """
        with LOCK:
            lineage = run.lineage() if run and self._preparing else ()
            calls = [each for each in lineage if each in self._preparing]
            self._preparing.difference_update(calls)
        return calls

    async def take_turn(self, number: int) -> None:
        queue = self._queues[threading.get_ident()]
        queue[number] = Waiter()
        try:
            await anyio.lowlevel.checkpoint()
            while number > self._latest + 1:
                if number != min(queue):
                    queue[number] = Waiter()
                    await queue[number].wait()
                elif await self._wait_for_listeners():
                    continue
                elif await self._stays_quiet() and number == min(queue) and not self._is_preparing():
                    break  # The steps before it are not coming.
        finally:
            del queue[number]
            if queue:
                (queue.get(number + 1) or queue[min(queue)]).wake()
        self._latest = max(self._latest, number)
        self._replays += 1

    async def let_replays_finish(self) -> None:
        """Wait until no fork is replaying."""
        queue = self._queues[threading.get_ident()]
        while queue or self._replays != self._replays_when_quiet:
            if await self._stays_quiet():
                self._replays_when_quiet = self._replays

    async def let_listeners_and_replays_finish(self) -> None:
        """Also wait for the calls that are in their listeners, since those may be about to replay."""
        while True:
            before = self._replays
            await self._wait_for_listeners()
            await self.let_replays_finish()
            if before == self._replays:
                return

    def _is_preparing(self) -> bool:
        with LOCK:
            return any(not call.ended for call in self._preparing)

    async def _wait_for_listeners(self) -> bool:
        """Wait while calls are in their listeners and no step goes ahead. Returns whether there were any."""
        if not self._is_preparing():
            return False
        replays = self._replays
        deadline = time.monotonic() + _LISTENERS_WAIT
        while self._is_preparing() and replays == self._replays:
            if time.monotonic() > deadline:  # They may be streams that nobody has begun to read.
                with LOCK:
                    self._preparing.clear()
            await anyio.sleep(0.001)
        return True

    async def _stays_quiet(self) -> bool:
        before = self._replays
        for _ in range(_QUIET_ROUNDS):
            await anyio.lowlevel.checkpoint()
            if before != self._replays:
                return False
        return True
