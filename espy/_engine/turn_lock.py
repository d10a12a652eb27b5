"""The lock at which the actions of one agent take turns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeAlias

from espy._concurrency import LOCK, Waiter, in_forked_child, next_number
from espy._engine.run import CURRENT, Run
from espy.errors import DeadlockError

if TYPE_CHECKING:
    from espy._engine.action import ActionRun

Drain: TypeAlias = Callable[[], bool]
"""Has a stream read to its end. It returns false if the next call that waits should ask again."""

BLOCKED_THREADS: ContextVar[tuple[int, ...]] = ContextVar("espy.blocked", default=())
"""The threads whose event loops stand still until the running `ask_sync` returns."""

# For each run, the actions inside it that are waiting, each with the turn that it waits for.
_waiting: dict[Run, dict[ActionRun, TurnLock]] = {}
_first_run_of_this_process = 0


def _leave_parents_actions() -> None:
    """A forked process is inside no action, and no action of its parent holds a turn in it."""
    global _first_run_of_this_process
    _first_run_of_this_process = next_number()
    CURRENT.set(None)
    BLOCKED_THREADS.set(())


in_forked_child(_leave_parents_actions)


class TurnLock:
    """A first-come, first-served lock. It raises `DeadlockError` in place of a wait that could never end.

    Attributes:
        drain: This is set while the holder only waits for its stream. It has the stream read to its end.
    """

    __slots__ = ("_queue", "drain", "holder")

    def __init__(self) -> None:
        self.holder: ActionRun | None = None
        self.drain: Drain | None = None
        self._queue: deque[tuple[ActionRun, Waiter]] | None = None

    async def take(self, action: ActionRun) -> None:
        with LOCK:
            if self.holder is not None and self.holder.number < _first_run_of_this_process:
                self._queue = None  # The holder and those behind it run in the parent process.
                self.release()
            if self.holder is None:
                self.holder = action
                return
            dependents = _runs_waiting_for(action)
            self._check_for_deadlock(action, dependents)
            waiter = Waiter()
            self._queue = self._queue or deque()
            self._queue.append((action, waiter))
            for run in dependents:
                _waiting.setdefault(run, {})[action] = self
        try:
            if self.drain is not None:
                self.drain()
            with ExitStack() as stack:
                for held in action.context.held:
                    stack.enter_context(held.stalled(self))
                await waiter.wait()
        except BaseException:
            with LOCK:
                if self.holder is action:  # It was given the turn just as it was cancelled.
                    self.release()
                else:
                    self._queue.remove((action, waiter))
            raise
        finally:
            with LOCK:
                for run in dependents:
                    del _waiting[run][action]
                    if not _waiting[run]:
                        del _waiting[run]

    def hold_for_stream(self, drain: Drain) -> None:
        with LOCK:
            self.drain = drain
            if self._queue:
                drain()

    def release(self) -> None:
        with LOCK:
            self.holder = None
            self.drain = None
            if self._queue:
                self.holder, waiter = self._queue.popleft()
                waiter.wake()

    def _check_for_deadlock(self, action: ActionRun, dependents: set[Run]) -> None:
        """Follow who waits for whom, starting at this turn's holder. That must not lead back to `action`."""
        turns = [self]
        seen = {self}
        while turns:
            holder = turns.pop().holder
            if holder is None:
                continue
            if holder in dependents:
                raise DeadlockError(
                    f"{action.name} would wait for ever: its agent is busy with an action that is waiting "
                    f"for {holder.name}, which this one is part of. Run one of them on agent.fork()."
                )
            if holder.thread in BLOCKED_THREADS.get():
                raise DeadlockError(
                    f"ask_sync would wait for ever: the agent is busy with {holder.name} on the event loop "
                    "that ask_sync is blocking. Use `await agent.ask(...)`, or agent.fork()."
                )
            for waiter, turn in _waiting.get(holder, {}).items():
                if turn.holder is not waiter and turn not in seen:
                    seen.add(turn)
                    turns.append(turn)


def _runs_waiting_for(action: ActionRun) -> set[Run]:
    """The runs around `action`. If it is in a stream's listener, the runs that read that stream wait too."""
    readers = [run.caller for run in action.lineage() if run.caller]
    return {run for start in (action, *readers) for run in start.lineage()}
