"""Actions on one agent take turns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from espy._concurrency import Waiter
from espy._engine.budget import stalled
from espy._engine.context import LOCK, Run
from espy.errors import DeadlockError

if TYPE_CHECKING:
    from espy._engine.action import ActionRun

BLOCKED_THREADS: ContextVar[tuple[int, ...]] = ContextVar("espy.blocked", default=())
"""The threads whose event loops stand still until the running `ask_sync` returns."""

_waiting: dict[Run, dict[ActionRun, Turn]] = {}  # For each run, the turns that actions inside it wait for.


class Turn:
    """A first-come lock that refuses a wait that could never end.

    Attributes:
        hurry: Set while the holder is an open stream; has it read to its end.
    """

    __slots__ = ("_queue", "holder", "hurry")

    def __init__(self) -> None:
        self.holder: ActionRun | None = None
        self.hurry: Callable[[], None] | None = None
        self._queue: deque[tuple[ActionRun, Waiter]] | None = None

    async def take(self, run: ActionRun) -> None:
        with LOCK:
            if self.holder is None:
                self.holder = run
                return
            # An action that reads a stream waits for that stream's listeners too.
            readers = [each.caller for each in run.lineage() if each.caller]
            around = {each for start in (run, *readers) for each in start.lineage()}
            self._check(run, around)
            ticket = (run, Waiter())
            self._queue = self._queue or deque()
            self._queue.append(ticket)
            for each in around:
                _waiting.setdefault(each, {})[run] = self
        try:
            if self.hurry is not None:
                self.hurry()
            with stalled(run.holds, self):
                await ticket[1].wait()
        except BaseException:
            with LOCK:
                if self.holder is run:
                    self.release()
                else:
                    self._queue.remove(ticket)
            raise
        finally:
            with LOCK:
                for each in around:
                    del _waiting[each][run]
                    if not _waiting[each]:
                        del _waiting[each]

    def hold_for_stream(self, hurry: Callable[[], None]) -> None:
        with LOCK:
            self.hurry = hurry
            if self._queue:
                hurry()

    def release(self) -> None:
        with LOCK:
            self.holder = self.hurry = None
            if self._queue:
                self.holder, waiter = self._queue.popleft()
                waiter.wake()

    def _check(self, run: ActionRun, around: set[Run]) -> None:
        """Follow who waits for whom, from this turn's holder on; it must not lead back to `run`."""
        turns, seen = [self], {self}
        while turns:
            holder = turns.pop().holder
            if holder is None:
                continue
            if holder in around:
                raise DeadlockError(
                    f"{run.name} would wait for ever: its agent is busy with an action that is waiting for "
                    f"{holder.name}, which this one is part of. Run one of them on agent.fork()."
                )
            if holder.thread in BLOCKED_THREADS.get():
                raise DeadlockError(
                    f"ask_sync would wait for ever: the agent is busy with {holder.name} on the event loop "
                    "that ask_sync is blocking. Use `await agent.ask(...)`, or agent.fork()."
                )
            fresh = {
                turn for waiter, turn in _waiting.get(holder, {}).items() if turn.holder is not waiter
            } - seen
            seen |= fresh
            turns += fresh
