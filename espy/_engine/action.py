"""What `do_action` does: take the turn, mark the buffer, fire listeners, run the action, roll back."""

from __future__ import annotations

import functools
import inspect
import threading
import time
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from espy._concurrency import Signal, Waiter
from espy._engine import approval, listeners
from espy._engine.buffer import OutsideEdits
from espy._engine.context import CURRENT, Run, current
from espy._engine.events import ActionEnd, ActionStart
from espy._engine.limits import Limits
from espy._engine.listeners import ListenerSpec, Registration, emit, grace, hearing
from espy._engine.stream import open_stream
from espy._engine.stream_reader import Reading
from espy._engine.turn_lock import Turn
from espy._values.messages import Content, Message
from espy.errors import ActionCancelledError, Paused, ungroup

if TYPE_CHECKING:
    from espy._agent.agent import Agent

_NO_AROUND = (
    "An `around` listener cannot wrap a stream. Use io_completion, with a Token listener for the text."
)


class ActionRun(Run):
    """One action, from waiting for its turn to its end.

    Attributes:
        mark: The state to roll back to. A tool that starts moves it forward.
        inner: The turn that the actions nested in this one, on the same agent, take.
        settled: Whether the outcome is decided, so that its transient messages are due to go.
        edits: What others have done to the buffer since it returned a stream.
        streams: The streams opened inside it that it must see ended.
    """

    def __init__(
        self,
        agent: Agent,
        fn: Callable[..., Any],
        args: Any = (),
        trigger: Any = None,
        timeout: float | None = None,
        cancel: Signal | None = None,
        per_call: Iterable[ListenerSpec] = (),
    ) -> None:
        if not callable(fn):
            raise TypeError(
                f"An action is an async function of the agent, not {fn!r:.80}. For text, use ask()."
            )
        origin = CURRENT.get()
        # A task that a listener has left behind waits for its agent as any other caller does.
        left_behind = origin is not None and origin.listener and origin.ended and origin.agent is agent
        super().__init__(agent, None if left_behind else current())
        self.join_agent()
        self.outer, self.action = self.action, self
        self.fn, self.args, self.trigger, self.name = fn, args, trigger, _name_of(fn)
        self.triggers = listeners.triggers_of(trigger)
        self.limits = Limits(self.name, timeout, cancel)
        self.muted = origin.muted if origin else ()  # Even for a task that has outlived its listener.
        for spec in per_call:
            self.listeners += (listeners.registration_of(spec),)
            self.listeners[-1].owner = self
        self.thread = threading.get_ident()
        self.turn: Turn | None = None
        self.inner = Turn()
        self.mark: approval.State | None = None
        self.arounds: list[Registration] = []
        self.fired: list[Registration] = []
        self.streams: dict[Reading, None] = {}
        self.cleanups: list[Callable[[], object]] = []
        self.watchers: list[Waiter] = []
        self.began: float | None = None
        self.settled = False

    async def perform(self, prompt: Content | Message | None = None) -> Any:
        token = CURRENT.set(self)
        try:
            with self.limits:
                await self._take_turn()
                self.mark = self.agent._state()
                await self._begin(prompt)
                await self._fire_listeners()
                self.limits.check()
                result = await self._act()
                if (stream := open_stream(result)) is not None:
                    self._last_until(stream._reading)
                else:
                    await self._succeed(result)
                return result
        except BaseException as raised:
            error = ungroup(raised)
            await self._fail(error)
            if error is raised:
                raise
        finally:
            CURRENT.reset(token)
        raise error

    async def _take_turn(self) -> None:
        outer = self.outer
        while outer is not None and (outer.agent is not self.agent or outer.ended):
            outer = outer.outer
        turn = self.agent._turn if outer is None else outer.inner
        await turn.take(self)
        self.turn = turn

    async def _begin(self, prompt: Content | Message | None) -> None:
        agent, pushed = self.agent, None
        if agent.messages._transient:
            agent.messages._claim(self)
        if prompt is not None:
            if agent._waiting:
                approval.refuse(agent.messages, agent._waiting)
                agent._waiting = ()
                agent._amend_marks(approval.withdraw)
            pushed = agent.messages.push(prompt)
        self.began = time.perf_counter()
        if heard := hearing(self, ActionStart):
            event = ActionStart(
                **self.ids(), name=self.name, trigger=self.trigger, args=self.args, prompt=pushed
            )
            await emit(self, heard, event)

    async def _fire_listeners(self) -> None:
        if not (self.triggers or self.listeners or self.agent._listeners):
            return
        in_reach = listeners.in_reach(self)
        listeners.warn_if_unknown(self.triggers, in_reach)
        due = [r for r in in_reach if r not in self.muted and (r.key in self.triggers or self._is_due(r))]
        self.arounds += [r for r in due if r.around]
        if self.arounds and getattr(self.fn, "streams", False):
            raise TypeError(_NO_AROUND)
        self.fired = [r for r in due if not r.around]
        for registration in self.fired:
            await listeners.call(self, registration, self.agent)

    def _is_due(self, registration: Registration) -> bool:
        """A listener with no trigger fires in the outermost action that has it, on a fork or not."""
        return registration.key is None and not any(
            isinstance(run, ActionRun) and registration in run.fired for run in self.lineage()
        )

    async def _act(self) -> Any:
        if self.arounds:
            return await self._go_around()
        fn, args = self.fn, self.args
        empty = args is None or (type(args) is tuple and not args)
        result = fn(self.agent) if empty and not _requires_args(fn) else fn(self.agent, args)
        if not inspect.isawaitable(result):
            raise TypeError(f"An action must be async, and {self.name} is not. Write `async def`.")
        return await result

    async def _go_around(self) -> Any:
        """Call the outermost `around` listener with the rest, as an action of its own."""
        mark, forks = self.mark, []

        async def action(agent: Agent) -> Any:
            if agent._is_fork_of(self.agent) and not agent._speculative:
                forks.append((agent, agent._committed))
            run = ActionRun(agent, self.fn, self.args)
            run.arounds, run.muted = self.arounds[1:], self.muted
            result = await run.perform()
            if (stream := open_stream(result)) is not None:
                await stream.aclose()
                raise TypeError(_NO_AROUND)
            return result

        action.__name__ = self.name
        try:
            return await listeners.call(self, self.arounds[0], self.agent, action)
        except BaseException as error:
            # The fork stood in for this agent, which must not forget its side effects or its paused calls.
            paused = getattr(error, "agent", None) if isinstance(error, Paused) else None
            acted = [fork for fork, before in forks if fork._committed is not before]
            if self.mark is mark and (fork := paused if paused in acted else next(iter(acted), None)):
                self.agent.adopt(fork)
                if isinstance(error, Paused) and fork is paused:
                    error.agent = self.agent
            raise

    def _last_until(self, stream: Reading) -> None:
        assert self.turn is not None
        stream.extend(self)
        self.turn.hold_for_stream(stream.hurry)
        self.edits = OutsideEdits(self.agent.messages, self)

    async def end_with_stream(self, text: str, error: Exception | None) -> None:
        assert self.mark is not None
        self.mark = approval.State(self.edits.apply(self.mark.messages), self.mark.waiting)
        if error is not None:
            return await self._fail(error)
        try:
            await self._succeed(text)
        except BaseException as later:
            await self._fail(later)
            raise

    async def _succeed(self, result: Any) -> None:
        await self._see_out()
        self.limits.check()
        self._settle()
        await self._announce_end(result, None)
        await self._see_out()
        self._release()

    async def _fail(self, error: BaseException) -> None:
        try:
            try:
                if self.streams or self.inner.holder:
                    with grace(error):
                        await self._see_out(stop=True)
            finally:
                if self.mark is not None:
                    self.agent._restore(self.mark)
                self._settle()
            with grace(error):
                await self._announce_end(None, error)
        finally:
            self._release()

    async def _see_out(self, *, stop: bool = False) -> None:
        """Finish, or stop, what the action left running: it could still change the buffer."""
        while self.streams or self.inner.holder:
            if self.streams:
                stream = next(iter(self.streams))
                reason = ActionCancelledError("The stream was closed, because the action around it failed.")
                await (stream.stop(reason) if stop else stream.finish())
                self.streams.pop(stream, None)
            elif (nested := self.inner.holder) is not None:
                nested.watchers.append(waiter := Waiter())
                if stop:
                    nested.limits.stop()
                await waiter.wait()

    def _settle(self) -> None:
        self.settled = True
        while self.cleanups:
            self.cleanups.pop()()

    async def _announce_end(self, result: Any, error: BaseException | None) -> None:
        began, self.began = self.began, None
        if began is not None and (heard := hearing(self, ActionEnd)):
            event = ActionEnd(
                **self.ids(),
                name=self.name,
                trigger=self.trigger,
                result=result,
                error=error,
                duration=time.perf_counter() - began,
                usage=self.meter.total,
            )
            await emit(self, heard, event)

    def _release(self) -> None:
        self._settle()
        self.ended, self.mark, self.action = True, None, self.outer
        turn, self.turn = self.turn, None
        if turn is not None:
            turn.release()
        for waiter in self.watchers:
            waiter.wake()


def _name_of(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", None) or type(fn).__name__)


def _requires_args(fn: Callable[..., Any]) -> bool:
    if type(fn) is types.FunctionType and not hasattr(fn, "__wrapped__"):  # inspect is 50 times slower.
        return fn.__code__.co_argcount - len(fn.__defaults__ or ()) > 1
    params = inspect.signature(fn).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in params) > 1
