"""The registry of listeners, and how they are called."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio
import attrs

from espy._engine.context import CURRENT, Run, current
from espy._engine.events import Event, ModelStart, ToolEnd, ToolStart, Trigger
from espy.errors import UnknownTriggerWarning

if TYPE_CHECKING:
    from espy._agent.agent import Agent

Key: TypeAlias = Trigger | type[Event] | None
END_GRACE = 10.0  # Seconds that listeners get to hear of a failure, which no timeout covers any more.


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


@attrs.define(eq=False)
class Registration:
    """One listener under one key. Forks share it, and each has its own list of them."""

    key: Key
    fn: Callable[..., Any]
    around: bool = False
    follow: bool = False
    passive: bool = False
    owner: Run | None = None  # It lasts only as long as this does.

    def __attrs_post_init__(self) -> None:
        key = self.key
        is_event = isinstance(key, type) and issubclass(key, Event)
        if not (is_trigger(key) or (not self.around and (key is None or is_event))):
            kinds = "a str or an int" if self.around else "a str, an int or an event class"
            raise TypeError(f"A listener's key is {kinds}, not {key!r}.")
        if not callable(self.fn):
            raise TypeError(f"A listener must be callable, and {self.fn!r} is not.")


@attrs.frozen(repr=False)
class Handle:
    """What registering a listener returns. Calling it calls the listener, so a decorator keeps working."""

    _agent: Agent
    _registration: Registration

    def remove(self) -> None:
        """Take the listener off its agent. Forks already made keep it. Removing twice is harmless."""
        self._agent._listeners = tuple(r for r in self._agent._listeners if r is not self._registration)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._registration.fn(*args, **kwargs)


def is_trigger(key: object) -> bool:
    return isinstance(key, str | int) and not isinstance(key, bool)


def registration_of(spec: ListenerSpec) -> Registration:
    if isinstance(spec, tuple) and len(spec) == 2:
        key, fn = spec
        return Registration(key, getattr(fn, "around", fn), around=hasattr(fn, "around"))
    for name in ("sync_method", "async_method"):
        method = getattr(spec, name, None)
        if method is not None and getattr(method, "__func__", None) is not getattr(AgentListener, name):
            if isinstance(spec, type):
                raise TypeError(f"Pass an instance, {spec.__name__}(), and not the class.")
            key, follow = getattr(spec, "trigger", None), getattr(spec, "follow", False)
            passive = name == "sync_method" and getattr(spec, "passive", False)
            return Registration(key, method, follow=follow, passive=passive)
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
    own = run.agent._listeners
    if not run.listeners or run.listeners == own:
        return [r for r in own if r.owner is None or not r.owner.ended]
    found = list(own)
    for inherited in run.listeners:
        # An observer that two agents both have must still hear each event once.
        if not any(r.fn == inherited.fn and r.key == inherited.key for r in found):
            found.append(inherited)
    return [r for r in found if r.owner is None or not r.owner.ended]


def hearing(run: Run, kind: type[Event]) -> list[Registration]:
    """The listeners for this kind of event. Callers build no event when there are none."""
    if not (run.listeners or run.agent._listeners):
        return []
    muted = run.muted
    if muted and kind in (ToolStart, ToolEnd):  # A guard must hear the tools of a task that has outlived it.
        muted = tuple(each.listener for each in run.lineage() if each.listener)
    return [r for r in in_reach(run) if (r.key is kind or r.key is Event) and r not in muted]


def warn_if_unknown(triggers: list[Trigger], registrations: list[Registration]) -> None:
    known = [r.key for r in registrations if is_trigger(r.key)]
    for trigger in triggers:
        if trigger not in known:
            by_text = {str(key): key for key in known}
            nearest = difflib.get_close_matches(str(trigger), by_text, n=1, cutoff=0)
            hint = f"The nearest is {by_text[nearest[0]]!r}." if nearest else "This agent has no triggers."
            warnings.warn(f"No listener has the trigger {trigger!r}. {hint}", UnknownTriggerWarning, 6)


async def call(run: Run, registration: Registration, *args: Any) -> Any:
    """Call a sync or async listener, deaf to what it starts itself."""
    inside = Run(run.agent, run)
    inside.id = run.id  # What a listener starts is shown as part of the run that fired it.
    inside.listener, inside.caller = registration, current()
    inside.muted += (registration,)
    inside.toolless |= isinstance(args[0], ToolStart)
    if isinstance(args[0], ModelStart):
        # Forks may share such work, a summary for one; the journal must not ask which of them came first.
        inside.preparing, inside.place = True, ""
    token = CURRENT.set(inside)
    try:
        result = registration.fn(*args)
        return await result if inspect.isawaitable(result) else result
    except Exception as error:
        for each in run.lineage():
            if registration in each.listeners:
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


@contextmanager
def grace(error: BaseException | None) -> Iterator[None]:
    """Let listeners hear of `error` even in a cancelled task, without displacing a cancellation."""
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
