"""Fires the `Reasoning` and `ToolArguments` events of a model call."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import aclosing

import attrs

from espy._engine.chain import Response, ResponseStream, RoutedRequest, Send
from espy._engine.events import Reasoning, ToolArguments
from espy._engine.listeners import emit, listeners_for
from espy._engine.model_call import ModelCall
from espy._engine.registry import Registration
from espy._values.deltas import SHOW_REASONING, WANTS_DELTAS, Delta
from espy._values.messages import Message
from espy.providers.model import CompletionModel

_HINTS = "delta_hints"  # The extension that holds the hints for a model that can stream deltas.


def fire_events(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """A listener that is keyed on one of the two events makes the call stream."""
    on_reasoning = listeners_for(call, Reasoning)
    on_arguments = listeners_for(call, ToolArguments)
    heard = on_reasoning + on_arguments
    if not heard or call.context.preparing or not (request.streamed or _keyed(heard)):
        return send(request)
    hints = {WANTS_DELTAS: True, SHOW_REASONING: True} if _keyed(on_reasoning) else {WANTS_DELTAS: True}
    reply = send(attrs.evolve(request.extended(_HINTS, hints), streamed=True))
    return _with_events(call, reply, on_reasoning, on_arguments)


def ask_for_deltas(call: ModelCall, request: RoutedRequest, send: Send) -> ResponseStream:
    """Ask the model that is now being tried for its deltas. A user's own model has none."""
    if _HINTS in request.extensions and isinstance(request.model, CompletionModel):
        request = attrs.evolve(request, hints={**request.hints, **request.extensions[_HINTS]})
    return send(request)


async def _with_events(
    call: ModelCall, reply: ResponseStream, on_reasoning: list[Registration], on_arguments: list[Registration]
) -> ResponseStream:
    async def fire(delta: Delta) -> None:
        if delta.call_id:
            arguments = ToolArguments(**call.ids(), call_id=delta.call_id, name=delta.name, text=delta.text)
            await emit(call, on_arguments, arguments)
        else:
            await emit(call, on_reasoning, Reasoning(**call.ids(), text=delta.text))

    streamed_ids = set()  # The `call_id` of each delta so far, which is empty for reasoning.
    async with aclosing(reply):
        async for item in reply:
            if isinstance(item, Response):
                response = item
            elif isinstance(item, Delta):
                streamed_ids.add(item.call_id)
                await fire(item)
            else:
                yield item
    if not isinstance(response.request.model, CompletionModel):
        # Nothing streams from a user's own model, so only listeners that ask for these events hear them.
        on_reasoning = _keyed(on_reasoning)
        on_arguments = _keyed(on_arguments)
    for delta in _whole_deltas(response.message):  # A replayed reply, for one, has streamed none.
        if delta.call_id not in streamed_ids:
            await fire(delta)
    yield response


def _keyed(listeners: list[Registration]) -> list[Registration]:
    """Those that are keyed on one of the two events, and not on all events."""
    return [each for each in listeners if each.key in (Reasoning, ToolArguments)]


def _whole_deltas(reply: Message) -> Iterator[Delta]:
    if reply.reasoning:
        yield Delta(reply.reasoning)
    for call in reply.tool_calls:
        written = call.malformed or json.dumps(call.args, ensure_ascii=False, default=str)
        yield Delta(written, call.id, call.name)
