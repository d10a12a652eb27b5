"""What listeners hear. Every start is followed by its end, whatever happens."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from espy._engine.buffer import MessageStack
from espy._engine.registry import Registration
from espy._engine.run import current
from espy._values.messages import Message, ToolCall
from espy._values.request import Model, Schema
from espy._values.usage import Usage
from espy.providers.model import as_model

if TYPE_CHECKING:
    from espy._agent.agent import Agent

Trigger: TypeAlias = str | int


@attrs.define(kw_only=True, eq=False)
class Event:
    """The base of all events. A listener keyed on it hears them all.

    Attributes:
        agent: The agent, or fork, that it happened on.
        run_id: The id of this action, model call or tool call, the same at its start and end.
        parent_id: The id of the action or call that this one is part of.
    """

    agent: Agent = attrs.field(repr=False)
    run_id: str
    parent_id: str | None


@attrs.define(kw_only=True, eq=False)
class _End(Event):
    duration: float
    error: BaseException | None = None
    usage: Usage = attrs.field(factory=Usage)


@attrs.define(kw_only=True, eq=False)
class ActionStart(Event):
    """An action has its turn, and its `prompt` has been pushed. `trigger` and `args` are as given."""

    name: str
    trigger: Trigger | list[Trigger] | None
    args: Any = None
    prompt: Message | None = None


@attrs.define(kw_only=True, eq=False)
class ActionEnd(_End):
    """An action ended with `result` or `error`, after `duration` seconds. `usage` covers all inside it.

    A listener may set `result`, which the caller then gets. The buffer stays as it is, and so does text that
    has been streamed. The result of `stream_completion` is its whole text.
    """

    name: str
    trigger: Trigger | list[Trigger] | None
    result: Any = None


class ModelName(str):
    """The name of a model that a listener has picked. Later listeners read a name, as they always do."""

    model: Model


def _named(current: str, picked: Model | str) -> str:
    if isinstance(picked, ModelName):
        return picked
    if picked == current:
        return current
    model = as_model(picked)
    name = ModelName(model.name)
    name.model = model
    return name


@attrs.define(kw_only=True, eq=False)
class ModelStart(Event):
    """A model is about to be called.

    Changing `system`, `messages`, `tools` or `params` edits this request and leaves the agent alone.
    `model` is the model's name. Setting it to a `Model` or a spec sends this request there.

    If the model finds the request too long, each function that a listener has added to `on_overflow` gets
    this event. If they change its `messages`, the request is sent once more.
    """

    model: str | Any = attrs.field(on_setattr=lambda event, field, model: _named(event.model, model))
    system: str | None
    messages: MessageStack = attrs.field(converter=MessageStack, on_setattr=attrs.setters.convert)
    tools: list[Schema]
    params: dict[str, Any]
    output: Schema | None = attrs.field(default=None, on_setattr=attrs.setters.frozen)
    on_overflow: list[Callable[[ModelStart], object]] = attrs.field(factory=list, init=False, repr=False)
    _listeners: list[Registration] = attrs.field(factory=list, init=False, repr=False)

    @property
    def is_final(self) -> bool:
        """Whether no listener of yours that could change the request comes after the one that is running."""
        run = current()
        running = [each.listener for each in run.lineage()] if run else []
        later = itertools.takewhile(lambda each: each not in running, reversed(self._listeners))
        has_run = all(each not in running for each in self._listeners)
        return has_run or all(each.passive or is_espys(each.fn) for each in later)


def is_espys(fn: object) -> bool:
    return (getattr(fn, "__module__", None) or "").startswith("espy.")


@attrs.define(kw_only=True, eq=False)
class ModelEnd(_End):
    """A model call ended with `message` or `error`, after `duration` seconds.

    A listener may set `message` to another reply, or to text, which replaces the reply's text and leaves
    its tool calls. What has been streamed stays as it was.
    `usage` covers its retries too. `model` is the last one tried, so a fallback if that answered.
    `replayed` says that the reply came from a journal.
    `provider` and `server` are that model's `provider_name` and `server_origin`. `response_id` and
    `response_model` are what the server said of its reply, if it did.
    """

    model: str
    message: Message | None = None
    replayed: bool = False
    provider: str | None = None
    server: str | None = None
    response_id: str | None = None
    response_model: str | None = None


@attrs.define(kw_only=True, eq=False)
class Embedded(_End):
    """A request for the embeddings of `texts` texts ended, inside an action. It has no event for its start.

    `provider` and `server` are as for `ModelEnd`.
    """

    model: str
    texts: int
    provider: str | None = None
    server: str | None = None


@attrs.define(kw_only=True, eq=False)
class Token(Event):
    """A piece of a reply's text. `run_id` is its model call's."""

    text: str


@attrs.define(kw_only=True, eq=False)
class Reasoning(Event):
    """A piece of the thinking that a model shows. `run_id` is its model call's."""

    text: str


@attrs.define(kw_only=True, eq=False)
class ToolArguments(Event):
    """A piece of the JSON that a model is writing for its call `call_id` of the tool `name`."""

    call_id: str
    name: str
    text: str


@attrs.define(kw_only=True, eq=False)
class ToolStart(Event):
    """A tool is about to run, with `args`, which a listener may change.

    Attributes:
        approved: Whether this is a paused call coming back after `agent.approve`.
        replayed: Whether a journal holds this call's outcome, so that the tool will not run again.
        denied: The reason, once a listener has denied it.
        paused: Whether a listener has paused it.
    """

    call: ToolCall
    args: dict[str, Any]
    approved: bool = False
    replayed: bool = False
    denied: str | None = attrs.field(default=None, init=False)
    paused: bool = attrs.field(default=False, init=False)

    def deny(self, reason: str = "") -> None:
        """Don't run the call; the model is told `reason`. This outranks a pause and an approval."""
        self.denied = reason or ""

    def pause(self) -> None:
        """Leave the call in `agent.pending`, unless it is already approved.

        The action raises `Paused` once the reply's other calls have finished.
        """
        self.paused = not self.approved


@attrs.define(kw_only=True, eq=False)
class ToolEnd(_End):
    """A tool call ended, after `duration` seconds. A listener may change `result`.

    `result` is what the tool returned. If it failed or was denied, that is the text that the model
    will see, and `error` is set. If a listener fails, the model is told only that the tool ran.
    `usage` covers the model calls made inside the tool.
    """

    call: ToolCall
    args: dict[str, Any]
    result: Any = None
    replayed: bool = False


@attrs.define(kw_only=True, eq=False)
class Note(Event):
    """What `agent.note` attached to the action or tool call `run_id`."""

    name: str
    data: Mapping[str, Any]
