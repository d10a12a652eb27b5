"""Fires the `Reasoning` and `ToolArguments` events of one model call."""

from __future__ import annotations

import json

import attrs

from espy._engine.events import Reasoning, ToolArguments
from espy._engine.listeners import emit, hearing
from espy._engine.registry import Registration
from espy._engine.steps import ModelStep
from espy._values.deltas import SHOW_REASONING, WANTS_DELTAS, Delta
from espy._values.messages import Message
from espy._values.request import Request
from espy.providers.model import CompletionModel


class DeltaEvents:
    """The listeners of a call for those two events, and what they have been told.

    Attributes:
        wanted: Whether a listener is keyed on one of the two. That makes the call stream.
    """

    @classmethod
    def of(cls, call: ModelStep) -> DeltaEvents | None:
        """The call's events, or `None` if nobody would hear them."""
        on_reasoning = hearing(call, Reasoning)
        on_arguments = hearing(call, ToolArguments)
        return cls(call, on_reasoning, on_arguments) if on_reasoning or on_arguments else None

    def __init__(
        self, call: ModelStep, on_reasoning: list[Registration], on_arguments: list[Registration]
    ) -> None:
        self._call = call
        self._on_reasoning = on_reasoning
        self._on_arguments = on_arguments
        self._wants_reasoning = any(each.key is Reasoning for each in self._on_reasoning)
        self.wanted = self._wants_reasoning or any(each.key is ToolArguments for each in self._on_arguments)
        self._told: set[str] = set()  # The `call_id` of each delta so far, which is empty for reasoning.

    def ask(self, request: Request) -> Request:
        """The request, asking the model that is now being tried for its deltas, if it has any."""
        if not isinstance(self._call.model, CompletionModel):
            return request
        hints = {**request.hints, WANTS_DELTAS: True}
        if self._wants_reasoning:
            hints[SHOW_REASONING] = True
        return attrs.evolve(request, hints=hints)

    async def tell(self, delta: Delta) -> None:
        call = self._call
        self._told.add(delta.call_id)
        if delta.call_id:
            arguments = ToolArguments(**call.ids(), call_id=delta.call_id, name=delta.name, text=delta.text)
            await emit(call, self._on_arguments, arguments)
        else:
            await emit(call, self._on_reasoning, Reasoning(**call.ids(), text=delta.text))

    async def tell_the_rest(self, reply: Message) -> None:
        """Tell, in one piece each, whatever did not stream. A replayed reply has no deltas, for one."""
        if not isinstance(self._call.model, CompletionModel):
            # Nothing streams from a user's own model, so only listeners that ask for these hear them.
            self._on_reasoning = [each for each in self._on_reasoning if each.key is Reasoning]
            self._on_arguments = [each for each in self._on_arguments if each.key is ToolArguments]
        if self._on_reasoning and reply.reasoning and "" not in self._told:
            await self.tell(Delta(reply.reasoning))
        for call in reply.tool_calls if self._on_arguments else ():
            if call.id not in self._told:
                written = call.malformed or json.dumps(call.args, ensure_ascii=False, default=str)
                await self.tell(Delta(written, call.id, call.name))
