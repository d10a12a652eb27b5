"""What a listener is, which listeners hear an event, and how they are called."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio
import attrs

from espy._concurrency.interrupts import interruptible
from espy._engine.events import Event, ModelStart, Note, ToolEnd, ToolStart, Trigger
from espy._engine.registry import Registration, Registry
from espy._engine.run import CURRENT, Run, current
from espy._engine.state import describe_changes, with_changes
from espy._warnings import warn
from espy.errors import UnknownTriggerWarning

A = TypeVar("A", contravariant=True)

Key: TypeAlias = Trigger | type[Event] | None
WrappedAction: TypeAlias = Callable[[Any], Coroutine[Any, Any, Any]]
Around: TypeAlias = Callable[[A, WrappedAction], object]
"""An `around` listener. It gets the agent, and a function that runs the action on an agent."""
END_GRACE = 10.0  # Seconds for listeners to hear of a failure. The action's timeout no longer covers them.


class HasAround(Protocol[A]):
    """An object that can stand for an `around` listener, as most flows can."""

    def around(self, agent: A, action: WrappedAction, /) -> object: ...


class AgentListener:
    """A listener as an object: subclass it, and define `sync_method` or `async_method`.

    The method gets the agent, or the event if `trigger` is an event class.

    Attributes:
        trigger: A `str`, an `int`, an event class, or `None` for once in each outermost action.
        follow: Whether it also hears the events of other agents that its agent's actions use.
        passive: A promise that `sync_method` changes no event and starts no action. It is cheaper to call.
    """

    trigger: Key = None
    follow: bool = False
    passive: bool = False

    def __init__(self, trigger: Key = None) -> None:
        if trigger is not None:
            self.trigger = trigger

    def sync_method(self, subject: Any, /) -> object:
        """Define this, or `async_method`."""
        raise NotImplementedError

    async def async_method(self, subject: Any, /) -> object:
        """Define this, or `sync_method`."""
        raise NotImplementedError


ListenerSpec: TypeAlias = AgentListener | tuple[Key, Callable[..., Any]]


@attrs.frozen(repr=False, slots=False)
class Handle:
    """What registering a listener returns. Calling it calls the listener, so a decorator keeps working."""

    _registry: Registry
    _registration: Registration

    def remove(self) -> None:
        """Take the listener off its agent. Forks already made keep it. Removing twice is harmless."""
        self._registry.remove(self._registration)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._registration.fn(*args, **kwargs)


def checked(registration: Registration) -> Registration:
    """The registration, or a `TypeError` that says what is wrong with its key or its function."""
    key = registration.key
    is_event = isinstance(key, type) and issubclass(key, Event)
    if registration.around and not is_trigger(key):
        raise TypeError(f"A listener's key is a str or an int, not {key!r}.")
    if not (key is None or is_event or is_trigger(key)):
        raise TypeError(f"A listener's key is a str, an int or an event class, not {key!r}.")
    if not callable(registration.fn):
        raise TypeError(f"A listener must be callable, and {registration.fn!r} is not.")
    return registration


def is_trigger(key: object) -> bool:
    return isinstance(key, str | int) and not isinstance(key, bool)


def registration_of(spec: ListenerSpec) -> Registration:
    if isinstance(spec, tuple) and len(spec) == 2:
        key, fn = spec
        return checked(Registration(key, getattr(fn, "around", fn), around=hasattr(fn, "around")))
    for name in ("sync_method", "async_method"):
        method = getattr(spec, name, None)
        if method is not None and getattr(method, "__func__", None) is not getattr(AgentListener, name):
            if isinstance(spec, type):
                raise TypeError(f"Pass an instance, {spec.__name__}(), and not the class.")
            key = getattr(spec, "trigger", None)
            follow = getattr(spec, "follow", False)
            passive = name == "sync_method" and getattr(spec, "passive", False)
            return checked(Registration(key, method, follow=follow, passive=passive))
    raise TypeError(
        f"{spec!r} is not a listener: give a (key, function) pair, or an AgentListener that defines "
        "sync_method or async_method."
    )


def triggers_of(trigger: Trigger | Iterable[Trigger] | None) -> list[Trigger]:
    if trigger is None:
        return []
    triggers: list[Any] = list(trigger) if isinstance(trigger, list | tuple | set | frozenset) else [trigger]
    if not all(map(is_trigger, triggers)):
        raise TypeError(f"A trigger is a str, an int or a list of them, not {trigger!r}.")
    return triggers


def in_reach(run: Run) -> list[Registration]:
    """The listeners of the run's agent, then those that came down from the actions around it."""
    own = run.core.registry.entries
    found = list(own)
    if run.context.listeners != own:
        for inherited in run.context.listeners:
            # An observer that two agents both have must still hear each event only once.
            if not any(each.fn == inherited.fn and each.key == inherited.key for each in found):
                found.append(inherited)
    return [each for each in found if not each.expired]


def listeners_for(run: Run, kind: type[Event]) -> list[Registration]:
    """The listeners for this kind of event. When there are none, the caller need not build the event."""
    if not (run.context.listeners or run.core.registry.entries):
        return []
    muted = run.context.muted
    if muted and kind in (ToolStart, ToolEnd):
        # A guard is muted only while it runs. It must hear the tools of a task that it left behind.
        muted = tuple(each.listener for each in run.lineage() if each.listener)
    return [each for each in in_reach(run) if (each.key is kind or each.key is Event) and each not in muted]


def warn_if_unknown(triggers: list[Trigger], registrations: list[Registration]) -> None:
    known = [each.key for each in registrations if is_trigger(each.key)]
    for trigger in triggers:
        if trigger not in known:
            by_text = {str(key): key for key in known}
            nearest = difflib.get_close_matches(str(trigger), by_text, n=1, cutoff=0)
            hint = f"The nearest is {by_text[nearest[0]]!r}." if nearest else "This agent has no triggers."
            text = f"No listener has the trigger {trigger!r}. {hint}"
            warn(UnknownTriggerWarning(text, trigger=trigger))


@interruptible
async def call(run: Run, registration: Registration, *args: Any) -> Any:
    """Call a sync or async listener. It does not hear the events of what it starts itself."""
    inside = Run(run.agent, run)
    inside.id = run.id  # What a listener starts is shown as part of the run that fired it.
    inside.listener = registration
    inside.caller = current()
    inside.update(muted=(*run.context.muted, registration))
    if isinstance(args[0], ToolStart):
        inside.update(no_tools=True)
    elif isinstance(args[0], ModelStart):
        # Forks may share this work, as they share a summary. So its place must not say which came first.
        inside.update(preparing=True, places={})
    token = CURRENT.set(inside)
    try:
        result = registration.fn(*args)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        for each in run.lineage():
            if registration in each.context.listeners:
                each.listener_error = error
        raise
    finally:
        inside.ended = True
        CURRENT.reset(token)


async def emit(run: Run, listeners: list[Registration], event: Event) -> None:
    """Tell every listener, even after one has raised, so that each hears both ends of a run."""
    failure: BaseException | None = None
    for registration in listeners:
        try:
            if registration.passive:
                registration.fn(event)
            else:
                await call(run, registration, event)
        except GeneratorExit:
            raise
        except BaseException as error:
            if failure is None:
                failure = error
            elif isinstance(error, Exception):
                failure.add_note(f"Another listener raised {error!r}")
            else:
                failure = error
    if failure is not None:
        raise failure


async def note_state(run: Run) -> None:
    """Attach to `run` a note of what has changed in its agent's state since the last such note."""
    state = run.core.conversation.state
    heard = listeners_for(run, Note) if state.may_have_news() else []
    changes = state.own_changes(state.announced) if heard else None
    if changes:
        state.announced = with_changes(state.announced, changes)
        await emit(run, heard, Note(**run.ids(), name="state", data=describe_changes(changes)))


@contextmanager
def reporting(error: BaseException | None) -> Iterator[None]:
    """Let listeners hear of `error`, even in a cancelled task. Their errors never hide a cancellation."""
    if error is None:
        yield
        return
    with anyio.move_on_after(END_GRACE, shield=True):
        try:
            yield
        except Exception as later:
            if isinstance(error, Exception):
                raise
            error.add_note(f"A listener then raised {later!r}")
