"""The agent: a message buffer, a model and a registry of listeners."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, Unpack, cast, overload

from typing_extensions import TypeVar

from espy._actions.completions import FunctionCompletion, PartialCompletion
from espy._agent import saving, subagent
from espy._agent.asking import (
    ActionOptions,
    AskOptions,
    CallOptions,
    Prompt,
    Triggers,
    answering,
    ask_stream,
    triggers_to_resume,
)
from espy._agent.handoff import as_handoff, reachable_tools
from espy._agent.sync import run_blocking
from espy._concurrency import Signal
from espy._engine import choices, handoff, listeners, steering, tool_step, wrappers
from espy._engine.action import ActionRun
from espy._engine.approval import Approval, Snapshot
from espy._engine.buffer import MessageStack
from espy._engine.conversation import Conversation
from espy._engine.core import Core
from espy._engine.events import Event, Note, Trigger
from espy._engine.listeners import Around, Handle, HasAround, Key, ListenerSpec
from espy._engine.model_call import ModelCall
from espy._engine.registry import Registration
from espy._engine.run import Run, current, current_action, current_context
from espy._engine.state import NO_STATE, freeze
from espy._engine.toolbox import Toolbox, ToolLike, Tools
from espy._layers.budget.limits import Budget
from espy._layers.order import LAYERS
from espy._private_data import Copier
from espy._streams.action import StreamedAction
from espy._streams.events import EventStream, watch
from espy._streams.partial import PartialStream
from espy._streams.stream import Stream
from espy._tools.notation import Function
from espy._tools.tool import Tool, ToolOptions, handoff_target, legal_name
from espy._values.messages import Message, ToolCall
from espy._values.request import Model, Request, Schema
from espy._values.usage import Tally, Usage
from espy.providers.model import as_model, default_model

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
A = TypeVar("A")
E = TypeVar("E", bound=Event)
D = TypeVar("D", default=Any)
System: TypeAlias = "str | Callable[[Agent[D]], str | Awaitable[str | None] | None] | None"


class Agent(Generic[D]):
    """A message buffer, a model and a registry of listeners.

    Args:
        system: The system prompt, which stays outside the buffer. A sync or async function of the agent
            writes it anew before each model call.
        model: A `Model` or a spec such as `"openai:gpt-6-luna"`; by default `default_model()`.
        tools: Tools, plain functions and toolkits.
        listeners: `AgentListener`s and `(key, fn)` pairs.
        messages: What the buffer starts with.
        state: What `state` starts with. It is copied.
        budget: Limits on its model calls, and on those of its forks and sub-agents.
        name: Its name in traces, and as a tool.
        data: The application's own. Forks share it, and it is never sent or saved.
            `Agent[User]` gives it a type.
        verbose: Show each step on stderr, as `ESPY_VERBOSE=1` does.
    """

    # The settings that hold through a handoff, and those that were changed for an agent that it handed to.
    _pinned: frozenset[handoff.Setting] = frozenset()
    _changed: Mapping[tuple[str | None, handoff.Setting], Any] = {}

    def __init__(
        self,
        system: str | Callable[[Agent[D]], str | Awaitable[str | None] | None] | None = None,
        model: Model | str | None = None,
        *,
        tools: Tools = (),
        listeners: Iterable[ListenerSpec] = (),
        messages: Iterable[Message] = (),
        state: Mapping[str, Any] | None = None,
        budget: Budget | None = None,
        name: str | None = None,
        data: D | None = None,
        verbose: bool = False,
    ) -> None:
        if not (system is None or isinstance(system, str) or callable(system)):
            raise TypeError(f"An Agent's first argument is its system prompt, not {type(system).__name__}.")
        if not (budget is None or isinstance(budget, Budget)):
            raise TypeError(f"budget takes a Budget, such as Budget(usd=1), not {budget!r}.")
        self._system = system
        self.budget = budget
        self.name = name
        self.data = cast(D, data)
        self._model = default_model() if model is None else as_model(model)
        starting_state = NO_STATE if state is None else freeze(state)
        self._core = Core(Conversation(messages, (), starting_state))
        self._core.starting_state = starting_state
        self._tools = Toolbox(tools)
        for listener in (*listeners, *_observers(verbose)):
            self.insert_listener(listener)

    @property
    def messages(self) -> MessageStack:
        """The buffer."""
        return self._core.conversation.messages

    @messages.setter
    def messages(self, messages: Iterable[Message]) -> None:
        self._core.conversation.replace_messages(messages)

    @property
    def state(self) -> dict[str, Any]:
        """JSON values that belong to the conversation. Whatever happens to the messages happens to them.

        They are never sent to the model. A change that is not JSON, or that takes the whole past 1,000,000
        characters, is undone when its tool or action ends, and fails it with a `ValueError`.
        """
        return self._core.conversation.state.values

    @state.setter
    def state(self, values: Mapping[str, Any]) -> None:
        self._core.conversation.state.replace(freeze(values))

    @property
    def system(self) -> System[D]:
        """The system prompt. After a handoff, it and `model` and `tools` are those of the other agent."""
        return cast("System[D]", handoff.setting_of(self, "_system", handoff.holder_of(self)))

    @system.setter
    def system(self, system: System[D]) -> None:
        handoff.change(self, "_system", system)

    @property
    def model(self) -> Model:
        """The model, which may be swapped at any turn."""
        return cast(Model, handoff.setting_of(self, "_model", handoff.holder_of(self)))

    @model.setter
    def model(self, model: Model | str) -> None:
        handoff.change(self, "_model", as_model(model))
        choices.overrule(self._core)

    @property
    def tools(self) -> Toolbox:
        """The tools that `ask` and `react` offer."""
        return cast(Toolbox, handoff.setting_of(self, "_tools", handoff.holder_of(self)))

    @tools.setter
    def tools(self, tools: Tools) -> None:
        handoff.change(self, "_tools", Toolbox(tools))

    @property
    def usage(self) -> Usage:
        """What it, its forks and everything inside its actions have used. It is never rolled back."""
        return self._core.meter.total

    def __repr__(self) -> str:
        return f"Agent(name={self.name!r}, model={self._model.name!r}, {len(self.messages)} messages)"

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
        model: Model | str | None = None,
        params: Mapping[str, Any] | None = None,
        keep_pending: bool | None = None,
    ) -> Any:
        """Wait for the turn, push `prompt`, fire the trigger's listeners, and return `await fn(agent, args)`.

        If it fails, the buffer and the state return to where it began, or to the latest step that ran a tool.

        Args:
            fn: The action.
            args: One value, never unpacked. `()` and `None` are passed only if `fn` requires it.
            trigger: A `str`, an `int` or a list of them.
            prompt: Text, text and images, or a `Message`.
            timeout: Seconds for all of it: the wait for the turn, listeners, retries and tools.
            cancel: A `Signal` that stops it.
            listeners: Listeners for this call only, which hear every action nested in it, on any agent.
            model: The model for this call and its forks. Sub-agents keep their own.
            params: Model parameters, such as `{"temperature": 0}`, which hold as `model` does.
            keep_pending: Go on while calls await approval, and leave them pending. Otherwise a prompt
                refuses them.
        """
        run = ActionRun(self, fn, args, trigger, timeout, cancel, listeners)
        choices.choose(run, model, params, keep_pending, prompted=prompt is not None)
        return await run.perform(prompt)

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
        """Answer `prompt` with `react` if there are tools, else `io_completion`; as an `output` if given.

        `max_steps` is the tool loop's limit on model calls. The other options are those of `do_action`.
        """
        action, args = answering(output, options.pop("max_steps", None), with_tools=bool(self.tools))
        call_options: CallOptions = options
        return await self.do_action(action, args, trigger, prompt=prompt, **call_options)

    @overload
    async def ask_stream(
        self, prompt: Prompt, trigger: Triggers = None, *, output: None = None, **options: Unpack[AskOptions]
    ) -> Stream: ...
    @overload
    async def ask_stream(
        self, prompt: Prompt, trigger: Triggers = None, *, output: TypeForm[T], **options: Unpack[AskOptions]
    ) -> PartialStream[T]: ...
    async def ask_stream(
        self, prompt: Prompt, trigger: Triggers = None, *, output: Any = None, **options: Unpack[AskOptions]
    ) -> Any:
        """`ask`, as a `Stream` of its text, or with `output` as a `PartialStream` of its value.

        Tools run as it is read. Under an `around` listener, such as a vote, it gives only the final answer.
        """
        return await ask_stream(self, prompt, trigger, output, **options)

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

    def steer(self, text: str) -> None:
        """Say something to the agent while it works, from any task or thread.

        A running `ask` hears it as a user message before its next model call. If the reply in flight was to
        be the last, there is one more. With nothing running, it goes before the next prompt.
        """
        if not isinstance(text, str):
            raise TypeError(f"steer takes text, not {type(text).__name__}.")
        if not text.strip():
            raise ValueError("steer takes text that is not blank.")
        steering.send(self._core, text)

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
        call = ModelCall(self, LAYERS, tools, tool_choice, output, rewrite, params)
        if isinstance(call.parent, StreamedAction):
            return await call.parent.relay(call)
        async with aclosing(call.items()) as items:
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
        return Stream(ModelCall(self, LAYERS, tools, tool_choice, output, rewrite, params).items)

    async def run_tools(
        self, calls: Iterable[ToolCall] | None = None, *, tools: Tools | None = None
    ) -> list[Message]:
        """Fire the tool events, run the calls, and push and return their results, in order.

        They run at once, but for those of `sequential` tools, which run one after another.

        Args:
            calls: A reply's `tool_calls`. Without them, it goes on with the paused calls, if any.
            tools: Where to look them up; by default `agent.tools`.

        Raises:
            Paused: A call awaits approval. The others have finished.
        """
        toolbox = None if tools is None else Toolbox(tools)
        return await tool_step.run_tools(self, None if calls is None else list(calls), toolbox)

    async def note(self, name: str, /, **data: Any) -> None:
        """Attach JSON values to the running action or tool call, as a `Note` event, which traces keep."""
        target = current()
        run = Run(self, target)
        if target is not None:  # The event carries the ids of the run that the note is about.
            run.id = target.id
            run.parent = next((outer for outer in target.lineage() if outer.id != target.id), None)
        heard = listeners.listeners_for(run, Note)
        if heard:
            await listeners.emit(run, heard, Note(**run.ids(), name=name, data=data))

    # Forks

    @property
    def speculative(self) -> bool:
        """Whether its work may be thrown away, since it is a speculative fork or runs inside one."""
        return self._core.speculative or current_context().speculative

    def fork(self, *, speculative: bool = False) -> Self:
        """An independent copy of the buffer, state, tools and listeners.

        It shares the model, budget and data, and copies no message. Its usage adds to this agent's.
        A `speculative` fork may be thrown away, so it, its own forks and its sub-agents refuse tools that
        are not `repeatable`.
        """
        core = self._core.fork(speculative=speculative)
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), _core=core, _tools=Toolbox(self._tools))
        for (holder, setting), value in self._changed.items():
            if setting == "_tools":
                handoff.change_for(fork, setting, holder, copy.copy(value))
        for wrapper in reversed(wrappers.active(core.blocks)):
            wrapper.fork_made(self, fork)
        copier = current_context().copier
        if core.copier is None and copier is not None:
            core.copier = copier  # It is a sub-agent that serves one caller among many.
            fork.data = copier.copy(self.data)
        return fork

    def adopt(self, fork: Agent) -> None:
        """Take a fork's buffer and state, with its pending calls and side effects, as this agent's own."""
        self._core.adopt(fork._core)

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        output: Any = None,
        max_steps: int | None = None,
        **options: Any,
    ) -> Tool[[str], Any]:
        """This agent as a tool that takes a `prompt`, and answers each on a fresh fork; see `Tool`.

        The fork works on its caller's state, and its answer's citations go to its caller's answer.
        `output` and `max_steps` are those of `ask`.
        """
        tools = reachable_tools(self)
        defaults: ToolOptions = {
            "name": name or legal_name(self.name or "agent"),
            "description": description or f"Ask {self.name or 'another agent'} to do a task.",
            "repeatable": all(each.repeatable for each in tools),
            "sequential": any(each.sequential and not handoff_target(each) for each in tools),
        }
        return subagent.as_tool(self, output, max_steps, **{**defaults, **options})

    def as_handoff(self, **options: Unpack[ToolOptions]) -> Tool[..., Any]:
        """A tool, `transfer_to_NAME`, after which this agent's system prompt, model and tools answer.

        The handoff is kept in the conversation's state, under this agent's `name`. Its budget and its
        `ToolStart` and `ToolEnd` listeners hold meanwhile, beside those of the conversation's own agent.
        """
        return as_handoff(self, **options)

    # Listeners

    @overload
    def on(self, key: type[E], fn: Callable[[E], object], *, transient: bool = False) -> Handle: ...
    @overload
    def on(self, key: Trigger | None, fn: Callable[[Self], object], *, transient: bool = False) -> Handle: ...
    @overload
    def on(self, key: type[E], *, transient: bool = False) -> Callable[[Callable[[E], object]], Handle]: ...
    @overload
    def on(
        self, key: Trigger | None, *, transient: bool = False
    ) -> Callable[[Callable[[Self], object]], Handle]: ...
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
    def around(self, trigger: Trigger, fn: Around[Self] | HasAround[Self]) -> Handle: ...
    @overload
    def around(self, trigger: Trigger) -> Callable[[Around[Self]], Handle]: ...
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
        self._core.registry.add(listeners.checked(registration))
        return Handle(self._core.registry, registration)

    # Approval

    @property
    def pending(self) -> list[ToolCall]:
        """The paused calls that are not yet approved or denied, those of paused sub-agents included."""
        return self._core.conversation.pending()

    def approve(self, call_id: str, args: Mapping[str, Any] | None = None) -> None:
        """Let a pending call run, with other `args` if given, at the next `resume`."""
        self._core.conversation.decide(call_id, Approval(None if args is None else dict(args)))

    def deny(self, call_id: str, reason: str = "") -> None:
        """Refuse a pending call. The model is told `reason` at the next `resume`."""
        self._core.conversation.decide(call_id, str(reason or ""))

    @overload
    async def resume(
        self, trigger: Triggers = None, *, output: None = None, **options: Unpack[AskOptions]
    ) -> str: ...
    @overload
    async def resume(
        self, trigger: Triggers = None, *, output: TypeForm[T], **options: Unpack[AskOptions]
    ) -> T: ...
    async def resume(
        self, trigger: Triggers = None, *, output: Any = None, **options: Unpack[AskOptions]
    ) -> Any:
        """Go on after `approve` or `deny`, or after a failure. It answers as `ask` does.

        The `around` listeners that were cut short, such as a vote, wrap the answer again.

        Raises:
            EspyError: What was cut short is a flow, such as a `Chain`, or your own action. Nothing has run.
            Paused: A call is still undecided, unless `keep_pending` is set. The decided ones have run.
        """
        action, args = answering(output, options.pop("max_steps", None), with_tools=True)
        options.setdefault("keep_pending", False)
        options["listeners"] = list(options.get("listeners", ()))
        trigger = triggers_to_resume(self._core, trigger, options["listeners"])
        call_options: CallOptions = options
        return await self.do_action(action, args, trigger, **call_options)

    # Saving

    def to_dict(self) -> dict[str, Any]:
        """The system prompt, model name, buffer, state, usage and pending calls, as versioned JSON values."""
        return saving.encode(self)

    @classmethod
    def from_dict(
        cls, saved: Mapping[str, Any], /, *, model: Model | str | None = None, **options: Any
    ) -> Self:
        """The inverse of `to_dict`. Tools, listeners and the rest are given again, as for `Agent`.

        A `state` that is given supplies only the keys that the conversation has never been given.
        """
        return cls._from_saved(saving.decode(saved), model, options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_dict()` to a JSON file, atomically: a failure leaves the old file."""
        saving.write(Agent.to_dict(self), path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, model: Model | str | None = None, **options: Any) -> Self:
        """Read a saved agent; see `from_dict`. It runs no code from the file."""
        return cls._from_saved(saving.read(path), model, options)

    @classmethod
    def _from_saved(cls, saved: saving.Saved, model: Model | str | None, options: dict[str, Any]) -> Self:
        system = options.pop("system", saved.system)
        agent = cls(system, saved.model() if model is None else model, **{"name": saved.name, **options})
        core = agent._core
        if "messages" in options:
            core.go_on_from(
                Snapshot(agent.messages.copy(), (), saved.conversation.state), saved.supplied_keys
            )
        else:
            core.go_on_from(saved.conversation, saved.supplied_keys)
            for text in saved.steers:
                agent.steer(text)
        core.conversation.system_text = saved.system
        core.conversation.note_failure(saved.unfinished)
        core.meter.total = saved.usage
        return agent


_A = TypeVar("_A", bound=Agent[Any])


def fork_for_caller(agent: _A) -> _A:
    """A fork for one request or stored conversation. It and its sub-agents get copies of their `data`."""
    fork = agent.fork()
    fork._core.copier = Copier()
    fork.data = fork._core.copier.copy(agent.data)
    return fork


def change_systems(agent: Agent, change: Callable[[Any], Any]) -> None:
    """Put `change(system)` in place of the agent's system prompt, and of each that a handoff leads to."""
    for each in handoff.reachable(agent):
        holder = None if each is agent else each.name
        handoff.change_for(agent, "_system", holder, change(handoff.setting_of(agent, "_system", holder)))


def listeners_of(agent: Agent) -> tuple[Registration, ...]:
    """The listeners that the agent has now."""
    return agent._core.registry.entries


def conversation_of(agent: Agent) -> Conversation:
    return agent._core.conversation


def send_steer(agent: Agent, text: str) -> Message:
    """`agent.steer`, which also returns the message that the agent will hear."""
    return steering.send(agent._core, text)


def unheard_steers(agent: Agent) -> list[Message]:
    return agent._core.unheard(agent._core.conversation.heard)


def tally_of(agent: Agent) -> Tally:
    """The agent's usage, and what budgets were charged for it."""
    return agent._core.meter.tally()


def _observers(verbose: bool) -> list[ListenerSpec]:
    verbose = verbose or os.environ.get("ESPY_VERBOSE", "").lower() not in ("", "0", "false", "no")
    trace = os.environ.get("ESPY_TRACE")
    if not (verbose or trace):
        return []
    from espy.observe import default_observers

    return list(default_observers(verbose=verbose, trace=trace or None))
