"""What `do_action` does: take the turn, mark the buffer, fire listeners, run the action, roll back."""

from __future__ import annotations

import functools
import inspect
import threading
import time
import types
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

from espy._concurrency import Signal, Waiter
from espy._concurrency.interrupts import interruptible, protected
from espy._concurrency.limits import Limits
from espy._engine import listeners, steering, wrappers
from espy._engine.approval import Snapshot
from espy._engine.choices import keeping_pending
from espy._engine.core import Core
from espy._engine.events import ActionEnd, ActionStart
from espy._engine.listeners import ListenerSpec, emit, listeners_for, note_state, reporting
from espy._engine.registry import Registration
from espy._engine.run import CURRENT, Run, current
from espy._engine.turn_lock import TurnLock
from espy._values.messages import Content, Message
from espy._values.unfinished import NOTHING_UNFINISHED, Unfinished
from espy._warnings import UsersLine
from espy.errors import ActionCancelledError, Paused, ungroup

if TYPE_CHECKING:
    from espy._agent.agent import Agent

_NO_AROUND = (
    "An `around` listener cannot wrap a stream. Use ask_stream, or io_completion with a Token listener."
)


class OpenStream(Protocol):
    """A stream, as an action knows one."""

    done: bool

    def extend(self, action: ActionRun) -> None:
        """Make an action that has returned this stream last until the stream ends."""

    async def finish(self) -> None: ...
    async def stop(self, reason: Exception) -> None: ...
    async def aclose(self) -> None: ...


class StreamedResult:
    """The base of the results that are read from a stream."""

    _reader: OpenStream


def open_stream_of(result: object) -> OpenStream | None:
    """The stream behind an action's result, if it has one that has not ended."""
    return result._reader if isinstance(result, StreamedResult) and not result._reader.done else None


class ActionRun(Run):
    """One action, from waiting for its turn to its end.

    Attributes:
        outer: The action around this one, on any agent.
        lock: The lock that it holds, once it has its turn.
        nested_lock: The lock at which the actions nested in this one, on the same agent, take turns.
        began: When it got its turn, by `time.perf_counter`. It is `None` before that, and after its end.
        arounds: The `around` listeners that are to wrap it, outermost first.
        fired: The other listeners that it has fired.
        forks_made: How many forks of each agent have been made directly inside it.
        streams: The streams that were opened inside it. It does not end before they do.
        settled: Whether it has succeeded or failed, so that its transient messages are due to go.
        cleanups: Functions to call once it has settled.
        watchers: The tasks that wait for it to end.
        succeeded: Whether it has ended with a result.
        result: What its caller then gets.
        may_be_replaced: Whether a listener gave that result, or had it in hand and could change it.
        is_answer_stored: Whether a stored conversation has a message that stands for that result.
        after_outside_push: A wrapper may set this. It gets what other code pushes during the action's stream.
    """

    succeeded = False
    result: Any = None
    may_be_replaced = False
    is_answer_stored = False
    after_outside_push: Callable[[list[Message]], None] | None = None
    _can_go_on = True  # Whether its conversation shows what it has done, so that running it again is safe.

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
        super().__init__(agent, _parent_for(agent, origin))
        self.outer: ActionRun | None = self.action
        self.action = self
        self.name = _name_of(fn)
        self.limits = Limits(self.name, timeout, cancel)
        self.thread = threading.get_ident()
        self.fn = fn
        self.args = args
        self.trigger = trigger
        self.lock: TurnLock | None = None
        self.nested_lock = TurnLock()
        self.began: float | None = None
        self.arounds: list[Registration] = []
        self.fired: list[Registration] = []
        self.forks_made: dict[Core, int] = {}
        self.streams: dict[OpenStream, None] = {}
        self.settled = False
        self.cleanups: list[Callable[[], object]] = []
        self.watchers: list[Waiter] = []
        self._committed_before: Snapshot | None = None
        wrappers.begin(self)
        self.triggers = listeners.triggers_of(trigger)
        if origin is not None and origin is not self.parent:
            self.update(muted=origin.context.muted)  # This holds for a task that outlives its listener too.
        for spec in per_call:
            registration = listeners.registration_of(spec)
            registration.owner = self
            self.update(listeners=(*self.context.listeners, registration))

    @protected
    async def perform(self, prompt: Content | Message | None = None) -> Any:
        token = CURRENT.set(self)
        try:
            with self.limits, UsersLine():
                await self._take_turn()
                self._committed_before = self.core.conversation.committed
                self.core.conversation.begin(self)
                await self._announce_start(prompt)
                await self._fire_listeners()
                self.limits.check()
                result = await self._act()
                stream = open_stream_of(result)
                if stream is None:
                    return await self.succeed(result)
                stream.extend(self)
                return result
        except BaseException as raised:
            error = ungroup(raised)
            await self.fail(error)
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
        lock = self.core.lock if outer is None else outer.nested_lock
        await lock.take(self)
        self.lock = lock

    async def _announce_start(self, prompt: Content | Message | None) -> None:
        pushed = None
        if prompt is not None:
            await steering.hear(self.agent, prompt)
            keep = keeping_pending(self.core) is not None
            pushed = self.core.conversation.push_prompt(prompt, keep_pending=keep)
        self.began = time.perf_counter()
        heard = listeners_for(self, ActionStart)
        if heard:
            event = ActionStart(
                **self.ids(), name=self.name, trigger=self.trigger, args=self.args, prompt=pushed
            )
            await emit(self, heard, event)
        await note_state(self)

    async def _fire_listeners(self) -> None:
        if not (self.triggers or self.context.listeners or self.core.registry.entries):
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
        if registration in self.context.muted:
            return False
        if registration.key is not None:
            return registration.key in self.triggers
        # A listener with no trigger fires once, in the outermost action that has it.
        return not any(isinstance(run, ActionRun) and registration in run.fired for run in self.lineage())

    # Running

    @interruptible
    async def _act(self) -> Any:
        """Run the action. If it is a built-in way of answering, a steer that came too late gets an answer."""
        result = await self._act_once()
        while (
            self._can_go_on
            and self._is_built_in()
            and not open_stream_of(result)
            and await steering.hear(self.agent)
        ):
            result = await self._act_once()
        return result

    def _is_built_in(self) -> bool:
        module = getattr(_unwrapped(self.fn), "__module__", None) or ""
        return module == "espy" or module.startswith("espy._")

    async def _act_once(self) -> Any:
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
        conversation = self.core.conversation
        mark = conversation.mark_of(self)
        adoptions = conversation.adoptions
        heard: dict[int, Message] = {}  # The steers that forks have heard in this agent's place.
        # The forks that stand in for this agent, each with its latest side effect from before the action.
        stand_ins: list[tuple[Agent, Snapshot | None]] = []

        async def action(agent: Agent) -> Any:
            core = agent._core
            if core.is_fork_of(self.core) and not core.speculative:
                stand_ins.append((agent, core.conversation.committed))
                self.core.conversation.add_stand_in(self, core.conversation)
            run = ActionRun(agent, self.fn, self.args)
            run.arounds = self.arounds[1:]
            run.stands_in_for = self.core if core.is_fork_of(self.core) else None
            run.update(muted=self.context.muted)
            result = await run.perform()
            if run.stands_in_for is not None:
                self._can_go_on = False
                heard.update((id(steer), steer) for steer in core.conversation.heard)
            stream = open_stream_of(result)
            if stream is not None:
                await stream.aclose()
                raise TypeError(_NO_AROUND)
            return result

        action.__name__ = self.name
        try:
            result = await listeners.call(self, self.arounds[0], self.agent, action)
        except BaseException as error:
            acted = [fork for fork, before in stand_ins if fork._core.conversation.committed is not before]
            if acted and self.core.conversation.mark_of(self) is mark:
                self._keep_effects(acted, error)
            raise
        if conversation.adoptions != adoptions:
            self._can_go_on = True
        else:  # The listener has kept only the answer, which has heeded those steers.
            conversation.heard += tuple(heard.values())
        return result

    def _keep_effects(self, forks: list[Agent], error: BaseException) -> None:
        """Adopt a fork that stood in for this agent, which must not forget a side effect or a paused call."""
        if isinstance(error, Paused) and error.agent in forks:
            self.agent.adopt(error.agent)
            error.agent = self.agent
        else:
            self.agent.adopt(forks[0])

    # Ending

    async def succeed(self, result: Any) -> Any:
        """End the action, and return its result as the `ActionEnd` listeners have left it."""
        await self._wait_for_leftovers()
        self.limits.check()
        self.core.conversation.state.check()
        await note_state(self)
        self._settle()
        checked = await self._announce_end(result, None)
        await self._wait_for_leftovers()
        self.succeeded = True
        self.result = checked
        if self.arounds or checked is not result:
            self.may_be_replaced = True
        for callback in self.on_end:
            await callback(self)
        self._release()
        return checked

    async def fail(self, error: BaseException) -> None:
        """Roll back, and end the action."""
        self.succeeded = False
        try:
            try:
                if self.streams or self.nested_lock.holder:
                    with reporting(error):
                        await self._wait_for_leftovers(stop=True)
            finally:
                self.core.conversation.roll_back(self)
                if isinstance(error, Paused) and error.agent is self.agent:
                    self.core.conversation.note_pause(self.unfinished())
                elif self.lock and self.core.conversation.committed is not self._committed_before:
                    self.core.conversation.note_failure(self.unfinished())
                self._settle()
            with reporting(error):
                try:
                    await self._announce_failure(error)
                finally:
                    for callback in self.on_end if self.lock else ():
                        await callback(self)
        finally:
            self._release()

    def unfinished(self) -> Unfinished:
        """`resume` can go on with a built-in way of answering, but with no other code around it."""
        if self.arounds:
            return Unfinished(triggers=[each.key for each in self.arounds if isinstance(each.key, str | int)])
        return NOTHING_UNFINISHED if self._is_built_in() else Unfinished(self.name)

    async def _wait_for_leftovers(self, *, stop: bool = False) -> None:
        """Finish or stop the streams and nested actions that still run: they could change the buffer."""
        while self.streams or self.nested_lock.holder:
            if self.streams:
                stream = next(iter(self.streams))
                if stop:
                    reason = "The stream was closed, because the action around it failed."
                    await stream.stop(ActionCancelledError(reason))
                else:
                    await stream.finish()
                self.streams.pop(stream, None)
            else:
                nested = self.nested_lock.holder
                assert nested is not None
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

    async def _announce_failure(self, error: BaseException) -> None:
        try:
            if self.began is not None:
                await note_state(self)  # The rollback is a change too.
        finally:
            await self._announce_end(None, error)

    async def _announce_end(self, result: Any, error: BaseException | None) -> Any:
        began = self.began
        if began is None:  # Its start was never announced, or its end already has been.
            return result
        self.began = None
        heard = listeners_for(self, ActionEnd)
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
            self.may_be_replaced = result is not None and not all(each.passive for each in heard)
            await emit(self, heard, event)
            return event.result
        return result

    def _release(self) -> None:
        self._settle()
        self.ended = True
        self.forks_made.clear()
        self.action = self.outer  # It no longer refers to itself, so it is freed at once.
        self.core.conversation.end(self)
        lock = self.lock
        self.lock = None
        if self.core.inbox and lock is self.core.lock:
            self.core.drop_heard_steers()
        if lock is not None:
            lock.release()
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
