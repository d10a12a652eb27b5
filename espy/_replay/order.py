"""Replaying steps in the order in which they ended, where the code lets them go in that order.

Forks that share an agent, or take jobs from one queue, build their requests from whichever reply came first.
"""

from __future__ import annotations

import threading
from collections import defaultdict

import anyio

from espy._concurrency import Waiter

_QUIET_ROUNDS = (
    20  # Rounds of the event loop. A fork gets from one replayed step to the next in two or three.
)


class ReplayOrder:
    """Holds back a replayed step while an earlier one may still turn up. Steps are numbered from 1."""

    def __init__(self) -> None:
        self._latest = 0
        self._replays = 0
        self._replays_when_quiet = -1
        # The steps that wait, on each thread. One thread's loop may be blocked until another's has ended.
        self._queues: defaultdict[int, dict[int, Waiter]] = defaultdict(dict)

    async def take_turn(self, number: int) -> None:
        queue = self._queues[threading.get_ident()]
        queue[number] = Waiter()
        try:
            await anyio.lowlevel.checkpoint()
            while number > self._latest + 1:
                if number != min(queue):
                    queue[number] = Waiter()
                    await queue[number].wait()
                elif await self._stays_quiet() and number == min(queue):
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

    async def _stays_quiet(self) -> bool:
        before = self._replays
        for _ in range(_QUIET_ROUNDS):
            await anyio.lowlevel.checkpoint()
            if before != self._replays:
                return False
        return True
