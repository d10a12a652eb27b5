"""What `ask` and its kin take, and which action they run."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict

from espy._actions.completions import form_of, function_completion, io_completion
from espy._actions.react import react, react_to_value
from espy._concurrency import Signal
from espy._engine.choices import choose
from espy._engine.core import Core
from espy._engine.events import Trigger
from espy._engine.listeners import ListenerSpec, registration_of, triggers_of
from espy._engine.run import current_context
from espy._streams.action import StreamedAction
from espy._streams.partial import PartialStream
from espy._streams.stream import Stream
from espy._tools.json_schema import as_content
from espy._tools.output import Output
from espy._values.messages import Content, Message
from espy._values.request import Model
from espy.errors import EspyError

Triggers = Trigger | Sequence[Trigger] | None
Prompt = Content | Message


class CallOptions(TypedDict, total=False):
    timeout: float | None
    cancel: Signal | None
    listeners: Iterable[ListenerSpec]
    model: Model | str | None
    params: Mapping[str, Any] | None
    keep_pending: bool | None


class AskOptions(CallOptions, total=False):
    max_steps: int | None


class ActionOptions(CallOptions, total=False):
    prompt: Prompt | None


def answering(output: Any, max_steps: int | None, *, with_tools: bool) -> tuple[Callable[..., Any], Any]:
    """The action that answers a prompt, and its `args`."""
    if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
        raise ValueError(f"max_steps must be a whole number, at least 1, not {max_steps!r:.40}.")
    args = () if output is None else output
    if not with_tools:
        return io_completion if output is None else function_completion, args
    loop: Any = react if output is None else react_to_value
    return loop if max_steps is None else functools.partial(loop, max_steps=max_steps), args


def triggers_to_resume(core: Core, given: Triggers, per_call: Iterable[ListenerSpec]) -> Triggers:
    """`given`, with the triggers of the `around` listeners that a pause or a failure ended.

    Raises:
        EspyError: The answer would pass for that of a flow which cannot go on.
    """
    paused = [each.unfinished for each in core.conversation.waiting if each.ready or not each.deferred]
    unfinished = sum(paused, core.conversation.unfinished())
    ended = unfinished.triggers
    at_hand = [*core.registry.entries, *map(registration_of, per_call), *current_context().listeners]
    known = {each.key for each in at_hand if each.around}
    lost = [unfinished.flow] if unfinished.flow else []
    lost += [f"the `around` listener {trigger!r}" for trigger in ended if trigger not in known]
    if lost:
        raise EspyError(
            f"A pause or a failure ended {lost[0]}, which resume() cannot go on with. Nothing has run, and "
            "your decisions stand. To finish only the step that stopped, use agent.do_action(react). To keep "
            "a flow going, catch the error inside its step."
        )
    return list(dict.fromkeys([*ended, *triggers_of(given)])) if ended else given


async def ask_stream(
    agent: Any,
    prompt: Prompt,
    trigger: Triggers,
    output: Any,
    *,
    max_steps: int | None = None,
    timeout: float | None = None,
    cancel: Signal | None = None,
    listeners: Iterable[ListenerSpec] = (),
    model: Model | str | None = None,
    params: Mapping[str, Any] | None = None,
    keep_pending: bool | None = None,
) -> Stream | PartialStream[Any]:
    """Start the action that `ask` would run, and return its stream."""
    form = None if output is None else form_of(output)
    if not isinstance(form, Output | None):
        raise TypeError("ask_stream takes a type as its output. For a tool or a Function, use ask.")
    action, args = answering(output, max_steps, with_tools=bool(agent.tools))
    run = StreamedAction(agent, action, args, trigger, timeout, cancel, listeners)
    choose(run, model, params, keep_pending, prompted=True)
    run.results = []
    if form is not None:
        run.typed = True
        run.as_text = functools.partial(_as_json, form)
    stream: Stream = await run.perform(prompt)
    return stream if form is None else PartialStream(stream, form, run.results)


def _as_json(form: Output, value: Any) -> str:
    """A value as a model would have written it."""
    text = as_content({"value": value})
    assert isinstance(text, str)
    return text if form.schema.name == "value" else json.dumps(json.loads(text)["value"], ensure_ascii=False)
