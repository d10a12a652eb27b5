"""Fires the `Reasoning` and `ToolArguments` events of a model call."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import aclosing

import attrs

from espy._engine.chain import Reply, Response, RoutedRequest, Send
from espy._engine.events import Reasoning, ToolArguments
from espy._engine.listeners import emit, listeners_for
from espy._engine.model_call import ModelCall
from espy._engine.registry import Registration
from espy._values.deltas import SHOW_REASONING, WANTS_DELTAS, Delta
from espy._values.messages import Message
from espy.providers.model import CompletionModel


def fire_events(call: ModelCall, request: RoutedRequest, send: Send) -> Reply:
    """A listener that is keyed on one of the two events makes the call stream."""
    on_reasoning = listeners_for(call, Reasoning)
    on_arguments = listeners_for(call, ToolArguments)
    heard = on_reasoning + on_arguments
    if not heard or call.context.preparing or not (request.streamed or _keyed(heard)):
        return send(request)
    hints = dict(request.hints)
    if any(isinstance(model, CompletionModel) for model in request.models):
        hints[WANTS_DELTAS] = True
        if _keyed(on_reasoning):
            hints[SHOW_REASONING] = True
    reply = send(attrs.evolve(request, streamed=True, hints=hints))
    return _with_events(call, reply, on_reasoning, on_arguments)


async def _with_events(
    call: ModelCall, reply: Reply, on_reasoning: list[Registration], on_arguments: list[Registration]
) -> Reply:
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
