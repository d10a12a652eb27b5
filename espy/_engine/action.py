"""What `do_action` does: take the turn, mark the buffer, fire listeners, run the action, roll back."""

from __future__ import annotations

import functools
import inspect
import time
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from espy._concurrency import Signal, Waiter
from espy._engine import listeners, steps
from espy._engine.approval import Snapshot
from espy._engine.buffer import OutsideEdits
from espy._engine.choices import keeping_pending
from espy._engine.context import CURRENT, ActionScope, Run, current
from espy._engine.core import Core
from espy._engine.events import ActionEnd, ActionStart
from espy._engine.interrupts import interruptible, protected
from espy._engine.limits import Limits
from espy._engine.listeners import ListenerSpec, emit, grace, hearing
from espy._engine.registry import Registration
from espy._engine.stream import unfinished_reader
from espy._engine.stream_reader import StreamReader
from espy._engine.turn_lock import Turn
from espy._engine.unfinished import NOTHING_UNFINISHED, Unfinished
from espy._values.messages import Content, Message
from espy._warnings import UsersLine
from espy.errors import ActionCancelledError, Paused, ungroup

if TYPE_CHECKING:
    from espy._agent.agent import Agent

_NO_AROUND = (
    "An `around` listener cannot wrap a stream. Use ask_stream, or io_completion with a Token listener."
)


class ActionRun(ActionScope):
    """One action, from waiting for its turn to its end.

    Attributes:
        turn: The lock that it holds, once it does.
        inner: The lock at which the actions nested in this one, on the same agent, take turns.
        arounds: The `around` listeners that are to wrap it, outermost first.
        fired: The other listeners that it has fired.
        watchers: The tasks that wait for it to end.
    """

    agent: Agent

    def __init__(
        self,
        agent: Agent,
        core_of: Callable[[Agent], Core],
        fn: Callable[..., Any],
        args: Any = (),
        trigger: Any = None,
        timeout: float | None = None,
        cancel: Signal | None = None,
        per_call: Iterable[ListenerSpec] = (),
    ) -> None:
        """`core_of` gives an agent's private half. An `around` listener may run the action on any agent."""
        if not callable(fn):
            raise TypeError(
                f"An action is an async function of the agent, not {fn!r:.80}. For text, use ask()."
            )
        origin = CURRENT.get()
        name = _name_of(fn)
        self.core = core_of(agent)
        super().__init__(agent, self.core, _parent_for(agent, origin), name, Limits(name, timeout, cancel))
        self._wrappers = steps.begin(self)
        self.core_of = core_of
        self.fn = fn
        self.args = args
        self.trigger = trigger
        self.triggers = listeners.triggers_of(trigger)
        self.muted = origin.muted if origin else ()  # This holds for a task that outlives its listener too.
        for spec in per_call:
            registration = listeners.registration_of(spec)
            registration.owner = self
            self.listeners += (registration,)
        self.turn: Turn | None = None
        self.inner = Turn()
        self.arounds: list[Registration] = []
        self.fired: list[Registration] = []
        self.watchers: list[Waiter] = []
        self._committed_before: Snapshot | None = None

    @protected
    async def perform(self, prompt: Content | Message | None = None) -> Any:
        token = CURRENT.set(self)
        try:
            with self.limits, UsersLine():
                await self._take_turn()
                self._committed_before = self.core.state.committed
                self.core.state.begin(self)
                await self._announce_start(prompt)
                await self._fire_listeners()
                self.limits.check()
                result = await self._act()
                reader = unfinished_reader(result)
                if reader is None:
                    return await self._succeed(result)
                self._last_until_end_of(reader)
                return result
        except BaseException as raised:
            error = ungroup(raised)
            await self._fail(error)
            if error is raised:
                raise
        finally:
            CURRENT.reset(token)
        raise error

    # Starting

    async def _take_turn(self) -> None:
        outer = self.outer
        while outer is not None and (outer.agent is not self.agent or outer.ended):
            outer = outer.outer
        turn = outer.inner if isinstance(outer, ActionRun) else self.core.turn
        await turn.take(self)
        self.turn = turn

    async def _announce_start(self, prompt: Content | Message | None) -> None:
        pushed = None
        if prompt is not None:
            keep = bool(self.choices and keeping_pending(self, self.core))
            pushed = self.core.state.push_prompt(prompt, keep_pending=keep)
        self.began = time.perf_counter()
        heard = hearing(self, ActionStart)
        if heard:
            event = ActionStart(
                **self.ids(), name=self.name, trigger=self.trigger, args=self.args, prompt=pushed
            )
            await emit(self, heard, event)

    async def _fire_listeners(self) -> None:
        if not (self.triggers or self.listeners or self.core.registry.entries):
            return
        in_reach = listeners.in_reach(self)
        listeners.warn_if_unknown(self.triggers, in_reach)
        due = [each for each in in_reach if self._is_due(each)]
        self.arounds += [each for each in due if each.around]
        if self.arounds and getattr(self.fn, "streams", False):
            raise TypeError(_NO_AROUND)
        self.fired = [each for each in due if not each.around]
        for registration in self.fired:
            await listeners.call(self, registration, self.agent)

    def _is_due(self, registration: Registration) -> bool:
        if registration in self.muted:
            return False
        if registration.key is not None:
            return registration.key in self.triggers
        # A listener with no trigger fires once, in the outermost action that has it.
        return not any(isinstance(run, ActionRun) and registration in run.fired for run in self.lineage())

    # Running

    @interruptible
    async def _act(self) -> Any:
        if self.arounds:
            return await self._go_around()
        no_args = self.args is None or (type(self.args) is tuple and not self.args)
        if no_args and not _requires_args(self.fn):
            result = self.fn(self.agent)
        else:
            result = self.fn(self.agent, self.args)
        if not inspect.isawaitable(result):
            raise TypeError(f"An action must be async, and {self.name} is not. Write `async def`.")
        return await result

    async def _go_around(self) -> Any:
        """Call the outermost `around` listener. It gets the action, wrapped in the other ones."""
        mark = self.core.state.mark_of(self)
        # The forks that stand in for this agent, each with its latest side effect from before the action.
        stand_ins: list[tuple[Agent, Snapshot | None]] = []

        async def action(agent: Agent) -> Any:
            core = self.core_of(agent)
            if core.is_fork_of(self.core) and not core.speculative:
                stand_ins.append((agent, core.state.committed))
                self.core.state.add_stand_in(self, core.state)
            run = ActionRun(agent, self.core_of, self.fn, self.args)
            run.arounds = self.arounds[1:]
            run.muted = self.muted
            result = await run.perform()
            reader = unfinished_reader(result)
            if reader is not None:
                await reader.aclose()
                raise TypeError(_NO_AROUND)
            return result

        action.__name__ = self.name
        try:
            return await listeners.call(self, self.arounds[0], self.agent, action)
        except BaseException as error:
            acted = [fork for fork, before in stand_ins if self.core_of(fork).state.committed is not before]
            if acted and self.core.state.mark_of(self) is mark:
                self._keep_effects(acted, error)
            raise

    def _keep_effects(self, forks: list[Agent], error: BaseException) -> None:
        """Adopt a fork that stood in for this agent, which must not forget a side effect or a paused call."""
        if isinstance(error, Paused) and error.agent in forks:
            self.agent.adopt(error.agent)
            error.agent = self.agent
        else:
            self.agent.adopt(forks[0])

    def _last_until_end_of(self, reader: StreamReader) -> None:
        """The action has returned a stream, so it keeps its turn until that ends."""
        assert self.turn is not None
        edits = OutsideEdits(self.agent.messages, self)
        reader.extend(self, functools.partial(self._end_with_stream, edits))
        self.turn.hold_for_stream(reader.hurry)

    # Ending

    async def _end_with_stream(self, edits: OutsideEdits, text: str, error: Exception | None) -> None:
        self.core.state.keep_edits(self, edits)
        if error is not None:
            await self._fail(error)
            return
        try:
            await self._succeed(text)
        except BaseException as later:
            await self._fail(later)
            raise

    async def _succeed(self, result: Any) -> Any:
        """End the action, and return its result as the `ActionEnd` listeners have left it."""
        await self._wait_for_leftovers()
        self.limits.check()
        self._settle()
        result = await self._announce_end(result, None)
        await self._wait_for_leftovers()
        for wrapper in self._wrappers:
            await wrapper.action_ending(self)
        self._release()
        return result

    async def _fail(self, error: BaseException) -> None:
        try:
            try:
                if self.streams or self.inner.holder:
                    with grace(error):
                        await self._wait_for_leftovers(stop=True)
            finally:
                self.core.state.roll_back(self)
                if isinstance(error, Paused) and error.agent is self.agent:
                    self.core.state.note_pause(self.unfinished())
                elif self.turn and self.core.state.committed is not self._committed_before:
                    self.core.state.note_failure(self.unfinished())
                self._settle()
            with grace(error):
                try:
                    await self._announce_end(None, error)
                finally:
                    for wrapper in self._wrappers if self.turn else ():
                        await wrapper.action_ending(self)
        finally:
            self._release()

    def unfinished(self) -> Unfinished:
        """`resume` can go on with a built-in way of answering, but with no other code around it."""
        if self.arounds:
            return Unfinished(triggers=[each.key for each in self.arounds if isinstance(each.key, str | int)])
        module = getattr(_unwrapped(self.fn), "__module__", None) or ""
        is_built_in = module == "espy" or module.startswith("espy._")
        return NOTHING_UNFINISHED if is_built_in else Unfinished(self.name)

    async def _wait_for_leftovers(self, *, stop: bool = False) -> None:
        """Finish or stop the streams and nested actions that still run: they could change the buffer."""
        while self.streams or self.inner.holder:
            if self.streams:
                stream = next(iter(self.streams))
                if stop:
                    reason = "The stream was closed, because the action around it failed."
                    await stream.stop(ActionCancelledError(reason))
                else:
                    await stream.finish()
                self.streams.pop(stream, None)
            else:
                nested = self.inner.holder
                assert isinstance(nested, ActionRun)
                waiter = Waiter()
                nested.watchers.append(waiter)
                if stop:
                    nested.limits.stop()
                await waiter.wait()

    def _settle(self) -> None:
        self.settled = True
        while self.cleanups:
            cleanup = self.cleanups.pop()
            cleanup()

    async def _announce_end(self, result: Any, error: BaseException | None) -> Any:
        began = self.began
        if began is None:  # Its start was never announced, or its end already has been.
            return result
        self.began = None
        heard = hearing(self, ActionEnd)
        if heard:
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
            return event.result
        return result

    def _release(self) -> None:
        self._settle()
        self.ended = True
        self.forks_made.clear()
        self.action = self.outer  # It no longer refers to itself, so it is freed at once.
        self.core.state.end(self)
        turn = self.turn
        self.turn = None
        if turn is not None:
            turn.release()
        for waiter in self.watchers:
            waiter.wake()


def _parent_for(agent: Agent, origin: Run | None) -> Run | None:
    """The run that a new action is part of. A task that a listener left behind is part of none."""
    left_behind = origin is not None and origin.listener and origin.ended and origin.agent is agent
    return None if left_behind else current()


def _unwrapped(fn: Any) -> Any:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return fn


def _name_of(fn: Any) -> str:
    fn = _unwrapped(fn)
    return str(getattr(fn, "__name__", None) or type(fn).__name__)


def _requires_args(fn: Callable[..., Any]) -> bool:
    """Whether the action has a second parameter with no default."""
    if type(fn) is types.FunctionType and not hasattr(fn, "__wrapped__"):  # inspect is 50 times slower.
        return fn.__code__.co_argcount - len(fn.__defaults__ or ()) > 1
    params = inspect.signature(fn).parameters.values()
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in params) > 1
