"""The agent: a message buffer, a model and a registry of listeners."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, overload

from espy._actions.completions import (
    FunctionCompletion,
    PartialCompletion,
    function_completion,
    io_completion,
)
from espy._actions.react import react, react_to_value
from espy._agent import saving, subagent
from espy._agent.event_stream import EventStream, watch
from espy._agent.sync import run_blocking
from espy._concurrency import Signal
from espy._engine import approval, listeners
from espy._engine import tool_call as dispatch
from espy._engine.action import ActionRun
from espy._engine.approval import Approval, State, Waiting
from espy._engine.budget import Budget
from espy._engine.buffer import MessageStack
from espy._engine.context import JOURNAL, Meter, Run, current, current_action
from espy._engine.events import Note, Trigger
from espy._engine.listeners import Handle, Key, ListenerSpec, Registration
from espy._engine.model_call import ModelCall, request_for
from espy._engine.stream import Stream
from espy._engine.toolbox import Toolbox, ToolLike, Tools
from espy._engine.turn_lock import Turn
from espy._tools.notation import Function
from espy._tools.output import PartialStream
from espy._tools.tool import Tool
from espy._values.messages import Content, Message, ToolCall
from espy._values.request import Model, Request, Schema
from espy._values.usage import Usage
from espy.providers.model import as_model, default_model

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
A = TypeVar("A")
Triggers = Trigger | Sequence[Trigger] | None
Prompt = Content | Message


class AskOptions(TypedDict, total=False):
    timeout: float | None
    cancel: Signal | None
    listeners: Iterable[ListenerSpec]


class ActionOptions(AskOptions, total=False):
    prompt: Prompt | None


class Agent:
    """A message buffer, a model and a registry of listeners.

    Args:
        system: The system prompt, which stays outside the buffer.
        model: A `Model` or a spec such as `"openai:gpt-6-luna"`; by default `default_model()`.
        tools: Tools, plain functions and toolkits.
        listeners: `AgentListener`s and `(key, fn)` pairs.
        messages: What the buffer starts with.
        budget: Limits on its model calls, and on those of its forks and sub-agents.
        name: Its name in traces, and as a tool.
        data: The application's own. Forks share it, and it is never sent or saved.
        verbose: Show each step on stderr, as `ESPY_VERBOSE=1` does.
    """

    def __init__(
        self,
        system: str | None = None,
        model: Model | str | None = None,
        *,
        tools: Tools = (),
        listeners: Iterable[ListenerSpec] = (),
        messages: Iterable[Message] = (),
        budget: Budget | None = None,
        name: str | None = None,
        data: Any = None,
        verbose: bool = False,
    ) -> None:
        if not (system is None or isinstance(system, str)):
            raise TypeError(f"An Agent's first argument is its system prompt, not {type(system).__name__}.")
        if not (budget is None or isinstance(budget, Budget)):
            raise TypeError(f"budget takes a Budget, such as Budget(usd=1), not {budget!r}.")
        self.system, self.budget, self.name, self.data = system, budget, name, data
        self._model = default_model() if model is None else as_model(model)
        self._messages, self._tools = MessageStack(messages), Toolbox(tools)
        self._listeners: tuple[Registration, ...] = ()
        self._waiting: tuple[Waiting, ...] = ()
        self._aside: Mapping[object, tuple[Waiting, ...]] = {}  # Paused calls whose siblings are running.
        self._committed: State | None = None  # The state as of its latest side effect.
        self._turn, self._meter = Turn(), Meter()
        self._ancestors: tuple[weakref.ref[Meter], ...] = ()
        self._speculative = False
        self._place: tuple[object, str] | None = None
        for listener in (*listeners, *_observers(verbose)):
            self.insert_listener(listener)

    @property
    def messages(self) -> MessageStack:
        """The buffer."""
        return self._messages

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self._messages._replace(MessageStack(messages))

    @property
    def model(self) -> Model:
        """The model, which may be swapped at any turn."""
        return self._model

    @model.setter
    def model(self, model: Model | str) -> None:
        self._model = as_model(model)

    @property
    def tools(self) -> Toolbox:
        """The tools that `ask` and `react` offer."""
        return self._tools

    @tools.setter
    def tools(self, tools: Tools) -> None:
        self._tools = Toolbox(tools)

    @property
    def usage(self) -> Usage:
        """What it, its forks and everything inside its actions have used. It is never rolled back."""
        return self._meter.total

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r}, model={self.model.name!r}, {len(self.messages)} messages)"

    # Actions

    @overload
    async def do_action(
        self,
        fn: FunctionCompletion,
        args: Function | Tool[..., Any],
        trigger: Triggers = None,
        **options: Unpack[ActionOptions],
    ) -> dict[str, Any]: ...
    @overload
    async def do_action(
        self,
        fn: FunctionCompletion,
        args: TypeForm[T],
        trigger: Triggers = None,
        **options: Unpack[ActionOptions],
    ) -> T: ...
    @overload
    async def do_action(
        self,
        fn: PartialCompletion,
        args: TypeForm[T],
        trigger: Triggers = None,
        **options: Unpack[ActionOptions],
    ) -> PartialStream[T]: ...
    @overload
    async def do_action(
        self,
        fn: Callable[[Self], Awaitable[T]],
        args: tuple[()] | None = (),
        trigger: Triggers = None,
        **options: Unpack[ActionOptions],
    ) -> T: ...
    @overload
    async def do_action(
        self,
        fn: Callable[[Self, A], Awaitable[T]],
        args: A,
        trigger: Triggers = None,
        **options: Unpack[ActionOptions],
    ) -> T: ...
    async def do_action(
        self,
        fn: Callable[..., Any],
        args: Any = (),
        trigger: Triggers = None,
        *,
        prompt: Prompt | None = None,
        timeout: float | None = None,
        cancel: Signal | None = None,
        listeners: Iterable[ListenerSpec] = (),
    ) -> Any:
        """Wait for the turn, push `prompt`, fire the trigger's listeners, and return `await fn(agent, args)`.

        If it fails, the buffer returns to where it began, or to the latest step that ran a tool.

        Args:
            fn: The action.
            args: One value, never unpacked. `()` and `None` are passed only if `fn` requires it.
            trigger: A `str`, an `int` or a list of them.
            prompt: Text, text and images, or a `Message`.
            timeout: Seconds for all of it: the wait for the turn, listeners, retries and tools.
            cancel: A `Signal` that stops it.
            listeners: Listeners for this call only, which hear every action nested in it, on any agent.
        """
        return await ActionRun(self, fn, args, trigger, timeout, cancel, listeners).perform(prompt)

    @overload
    async def ask(
        self, prompt: Prompt, trigger: Triggers = None, *, output: None = None, **options: Unpack[AskOptions]
    ) -> str: ...
    @overload
    async def ask(
        self, prompt: Prompt, trigger: Triggers = None, *, output: TypeForm[T], **options: Unpack[AskOptions]
    ) -> T: ...
    async def ask(
        self, prompt: Prompt, trigger: Triggers = None, *, output: Any = None, **options: Unpack[AskOptions]
    ) -> Any:
        """Answer `prompt` with `react` if there are tools, else `io_completion`; as an `output` if given."""
        if output is None:
            return await self.do_action(
                react if self.tools else io_completion, (), trigger, prompt=prompt, **options
            )
        action: Any = react_to_value if self.tools else function_completion
        return await self.do_action(action, output, trigger, prompt=prompt, **options)

    @overload
    def ask_sync(
        self, prompt: Prompt, trigger: Triggers = None, *, output: None = None, **options: Unpack[AskOptions]
    ) -> str: ...
    @overload
    def ask_sync(
        self, prompt: Prompt, trigger: Triggers = None, *, output: TypeForm[T], **options: Unpack[AskOptions]
    ) -> T: ...
    def ask_sync(
        self, prompt: Prompt, trigger: Triggers = None, *, output: Any = None, **options: Unpack[AskOptions]
    ) -> Any:
        """`ask` for sync code: a script, any thread, or a notebook whose loop is running."""
        return run_blocking(functools.partial(self.ask, prompt, trigger, output=output, **options))

    def events(
        self,
        fn: Callable[..., Awaitable[T]],
        args: Any = (),
        trigger: Triggers = None,
        **options: Unpack[ActionOptions],
    ) -> AbstractAsyncContextManager[EventStream[T]]:
        """`do_action`, with its events to loop over: `async with agent.events(react) as run`.

        Model calls stream, and `run.result` is the action's. Leaving the block early cancels it.
        """

        def start(extra: list[ListenerSpec]) -> Awaitable[Any]:
            merged: ActionOptions = {**options, "listeners": [*options.get("listeners", ()), *extra]}
            return self.do_action(fn, args, trigger, **merged)

        return watch(start)

    # What actions are made of

    async def complete(
        self,
        *,
        tools: Iterable[ToolLike | Function | Schema] | Tools = (),
        tool_choice: str | None = None,
        output: Any = None,
        rewrite: Callable[[Request], Request] | None = None,
        **params: Any,
    ) -> Message:
        """Make one model call on the buffer and return the reply. It pushes nothing.

        Args:
            tools: What the model may call. Nothing is run.
            tool_choice: `"auto"`, `"none"`, `"required"` or a tool's name.
            output: A type, or a `Schema`, that the reply's text is to be JSON of.
            rewrite: A last change to the request, after the `ModelStart` listeners'.
            **params: Model parameters for this call, such as `temperature`.
        """
        call = ModelCall(self)
        async with aclosing(
            call.items(request_for(call, tools, tool_choice, output, params), rewrite)
        ) as items:
            async for item in items:
                reply = item
        assert isinstance(reply, Message)
        return reply

    def stream(
        self,
        *,
        tools: Iterable[ToolLike | Function | Schema] | Tools = (),
        tool_choice: str | None = None,
        output: Any = None,
        rewrite: Callable[[Request], Request] | None = None,
        **params: Any,
    ) -> Stream:
        """The same call as `complete`, streamed. It pushes nothing; the reply is the stream's `.message`."""
        call = ModelCall(self)
        return Stream(
            functools.partial(call.items, request_for(call, tools, tool_choice, output, params), rewrite)
        )

    async def run_tools(
        self, calls: Iterable[ToolCall] | None = None, *, tools: Tools | None = None
    ) -> list[Message]:
        """Fire the tool events, run the calls at once, and push and return their results, in order.

        Args:
            calls: A reply's `tool_calls`. Without them, it goes on with the paused calls, if any.
            tools: Where to look them up; by default `agent.tools`.

        Raises:
            Paused: A call awaits approval. The others have finished.
        """
        if calls is None and not self._waiting:
            return []
        box = self.tools if tools is None else Toolbox(tools)
        return await dispatch.run_tools(self, None if calls is None else list(calls), box)

    async def note(self, name: str, /, **data: Any) -> None:
        """Attach JSON values to the running action or tool call, as a `Note` event, which traces keep."""
        run = Run(self, parent := current())
        if parent is not None:
            run.id, run.parent = parent.id, next((r for r in parent.lineage() if r.id != parent.id), None)
        if heard := listeners.hearing(run, Note):
            await listeners.emit(run, heard, Note(**run.ids(), name=name, data=data))

    # Forks

    def fork(self, *, speculative: bool = False) -> Self:
        """An independent copy of the buffer, tools and listeners, which shares the model, budget and data.

        It copies no message, and its usage adds to this agent's. A `speculative` fork may be thrown
        away, so it, its own forks and its sub-agents refuse tools that are not `repeatable`.
        """
        fork = object.__new__(type(self))
        vars(fork).update(vars(self))
        fork._messages, fork._tools = self._messages.copy(), Toolbox(self._tools)
        fork._turn, fork._meter, fork._committed, fork._aside = Turn(), Meter(), None, {}
        fork._ancestors = (weakref.ref(self._meter), *(ref for ref in self._ancestors if ref() is not None))
        fork._speculative |= speculative
        if journal := JOURNAL.get():
            fork._place = journal.place_fork(self)
        return fork

    def _is_fork_of(self, other: Agent) -> bool:
        return any(ref() is other._meter for ref in self._ancestors)

    def adopt(self, fork: Agent) -> None:
        """Take a fork's buffer, with its pending calls and side effects, as this agent's own."""
        self._restore(fork._state())
        if fork._committed is not None:
            self._commit(fork._committed)

    def as_tool(
        self, name: str | None = None, description: str | None = None, **options: Any
    ) -> Tool[[str], Any]:
        """This agent as a tool that takes a `prompt`, and answers each on a fresh fork; see `Tool`."""
        given: Any = {key: value for key, value in (("name", name), ("description", description)) if value}
        return subagent.as_tool(self, **given, **options)

    # Listeners

    @overload
    def on(self, key: Key, fn: Callable[[Any], object], *, transient: bool = False) -> Handle: ...
    @overload
    def on(self, key: Key, *, transient: bool = False) -> Callable[[Callable[[Any], object]], Handle]: ...
    def on(self, key: Key, fn: Callable[[Any], object] | None = None, *, transient: bool = False) -> Any:
        """Call `fn(agent)` before each action with this trigger, or `fn(event)` at each such event.

        Also a decorator. A `transient` listener is removed when the action that added it ends.
        """
        if fn is None:
            return functools.partial(self.on, key, transient=transient)
        owner = current_action() if transient else None
        if transient and owner is None:
            raise ValueError("A transient listener can only be added inside an action or its listeners.")
        return self._register(Registration(key, fn, owner=owner))

    @overload
    def around(self, trigger: Trigger, fn: Any) -> Handle: ...
    @overload
    def around(self, trigger: Trigger) -> Callable[[Callable[[Any, Any], object]], Handle]: ...
    def around(self, trigger: Trigger, fn: Any = None) -> Any:
        """Call `fn(agent, action)`, or `fn.around(agent, action)`, in place of actions with this trigger.

        `await action(agent_or_fork)` runs the action, any number of times. Also a decorator.
        """
        if fn is None:
            return functools.partial(self.around, trigger)
        return self._register(Registration(trigger, getattr(fn, "around", fn), around=True))

    def insert_listener(self, listener: ListenerSpec) -> Handle:
        """Add an `AgentListener`, under its own `trigger`."""
        return self._register(listeners.registration_of(listener))

    def _register(self, registration: Registration) -> Handle:
        self._listeners = (*(r for r in self._listeners if not (r.owner and r.owner.ended)), registration)
        return Handle(self, registration)

    # Approval

    @property
    def pending(self) -> list[ToolCall]:
        """The paused calls that are not yet approved or denied, those of paused sub-agents included."""
        return approval.undecided(self._all_waiting())

    def approve(self, call_id: str, args: Mapping[str, Any] | None = None) -> None:
        """Let a pending call run, with other `args` if given, at the next `do_action(react)`."""
        self._decide(call_id, Approval(None if args is None else dict(args)))

    def deny(self, call_id: str, reason: str = "") -> None:
        """Refuse a pending call. The model is told `reason` at the next `do_action(react)`."""
        self._decide(call_id, str(reason or ""))

    def _decide(self, call_id: str, decision: Approval | str) -> None:
        approval.check_id(self._all_waiting(), call_id)
        decide = functools.partial(approval.decide, call_id=call_id, decision=decision)
        self._waiting = decide(self._waiting)
        self._aside = {step: decide(waiting) for step, waiting in self._aside.items()}
        self._amend_marks(decide)

    def _amend_marks(self, change: Callable[[tuple[Waiting, ...]], tuple[Waiting, ...]]) -> None:
        """A rollback must not bring back an approval that was withdrawn."""
        for run in self._running():
            run.mark = run.mark and State(run.mark.messages, change(run.mark.waiting))

    def _all_waiting(self) -> tuple[Waiting, ...]:
        return sum(self._aside.values(), self._waiting)

    # Saving

    def to_dict(self) -> dict[str, Any]:
        """The system prompt, model name, buffer, usage and pending calls, as versioned JSON values."""
        return saving.to_dict(self)

    @classmethod
    def from_dict(
        cls, saved: Mapping[str, Any], /, *, model: Model | str | None = None, **options: Any
    ) -> Self:
        """The inverse of `to_dict`. Tools, listeners and the rest are given again, as for `Agent`."""
        return saving.from_dict(cls, saved, model, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` to a JSON file, atomically: a failure leaves the old file."""
        saving.save(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, model: Model | str | None = None, **options: Any) -> Self:
        """Read a saved agent; see `from_dict`. It runs no code from the file."""
        return saving.from_dict(cls, saving.read(path), model, options, source=os.fspath(path))

    # Rollback

    def _state(self) -> State:
        return State(self._messages.copy(), self._waiting)

    def _restore(self, state: State) -> None:
        self._messages._become(state.messages)
        self._waiting = state.waiting

    def _commit(self, state: State) -> None:
        """Make `state` the furthest that any running action can roll back to."""
        self._committed = state
        for run in self._running():
            run.mark = state

    def _running(self) -> Iterator[ActionRun]:
        turn = self._turn
        while (run := turn.holder) is not None:
            yield run
            turn = run.inner


def _observers(verbose: bool) -> list[ListenerSpec]:
    verbose = verbose or os.environ.get("ESPY_VERBOSE", "").lower() not in ("", "0", "false", "no")
    trace = os.environ.get("ESPY_TRACE")
    if not (verbose or trace):
        return []
    from espy.observe import default_observers

    return list(default_observers(verbose=verbose, trace=trace or None))
