"""Events as the records of a trace. docs/observing.md gives the format."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

import attrs

from espy import (
    ActionEnd,
    ActionStart,
    Event,
    Message,
    ModelEnd,
    ModelStart,
    Note,
    Schema,
    Token,
    ToolEnd,
    ToolStart,
    Usage,
)
from espy.observe.describing import as_json, error_text, given, message_fields
from espy.observe.observer import OpenSteps, status_of
from espy.observe.sharing import Shared


@attrs.define
class Step:
    """A step that has started. Later listeners may edit its events, so they are looked at again.

    Attributes:
        seen: What was recorded of its start.
        tools: The ends of its latest tool calls, each with the result that was recorded.
    """

    start: Any
    seen: Any = None
    first_token: float | None = None
    tools: list[tuple[ToolEnd, str]] = attrs.field(factory=list)


class Recorder:
    """Turns each event into lines of JSON.

    The lines are put together as text, which takes a third of the time that encoding a dict does.
    """

    def __init__(self) -> None:
        self._shared = Shared()
        self._open: OpenSteps[Step] = OpenSteps()
        self._notes: weakref.WeakSet[Note] = weakref.WeakSet()

    def lines(self, event: Event) -> list[str]:
        """What to append for this event: nothing if it has been heard before."""
        step, kind = self._open.get(event.run_id), type(event)
        if kind in _STARTS:
            if step is None:
                self._start(event, *_STARTS[kind])
        elif isinstance(event, Note):
            self._note(event)
        elif step is not None and kind is Token:
            step.first_token = step.first_token or time.time()
        elif step is not None and kind in _ENDS:
            del self._open[event.run_id]
            self._end(event, step, _ENDS[kind])
        lines, self._shared.lines = self._shared.lines, []
        return lines

    def forget(self) -> None:
        """Refer to nothing written so far, since some of it was lost."""
        self._shared = Shared()

    def _write(self, kind: str, run_id: str, fields: str) -> None:
        self._shared.lines.append(f'{{"type":"{kind}","id":"{run_id}"{fields}}}')

    def _start(self, event: Event, kind: str, describe: Callable[[Recorder, Any, Step], str]) -> None:
        step, fields = Step(event), f',"time":{time.time():.6f}'
        if event.parent_id is not None:
            fields += f',"parent":"{event.parent_id}"'
            if (parent := self._open.get(event.parent_id)) and parent.tools:
                self._review_tools(parent)
        if event.agent.name:
            fields += f',"agent":{quoted(str(event.agent.name))}'
        self._write(kind, event.run_id, fields + describe(self, event, step))
        self._open.add(event.run_id, step)

    def _end(self, event: Any, step: Step, describe: Callable[[Recorder, Any, Step], str]) -> None:
        if step.tools:
            self._review_tools(step)
        fields = f',"time":{time.time():.6f},"duration":{event.duration:.6f}'
        if (error := event.error) is not None:
            said = {"type": type(error).__name__, "message": error_text(error)}
            fields += f',"status":"{status_of(error)}","error":{self._shared.inline(said)}'
        if getattr(event, "replayed", False):
            fields += ',"replayed":true'
        self._write("end", event.run_id, fields + _usage(event.usage) + describe(self, event, step))

    def _note(self, event: Note) -> None:
        if event not in self._notes:
            self._notes.add(event)
            name, data = quoted(str(event.name)), self._shared.inline(event.data)
            self._write("note", event.run_id, f',"time":{time.time():.6f},"name":{name},"data":{data}')

    def _action_start(self, event: ActionStart, _: Step) -> str:
        fields = f',"name":{quoted(event.name)}'
        if event.trigger is not None:
            fields += f',"trigger":{as_json(event.trigger)}'
        if given(event.args):
            fields += f',"args":{self._shared.inline(event.args)}'
        return fields if event.prompt is None else fields + self._message("prompt", event.prompt)

    def _action_end(self, event: ActionEnd, _: Step) -> str:
        return "" if event.result is None else f',"result":{self._shared.inline(event.result)}'

    def _model_start(self, event: ModelStart, step: Step) -> str:
        step.seen = _request(event)
        fields = f',"name":{quoted(str(event.model))}{self._request(event, step.seen, edited=False)}'
        if event.output is not None:
            fields += f',"output":{{"$ref":"{self._shared.ids([event.output], _schema_fields)[0]}"}}'
        return fields

    def _model_end(self, event: ModelEnd, step: Step) -> str:
        if (sent := _request(step.start)) != step.seen:
            self._write("edit", event.run_id, self._request(step.start, sent, edited=True))
        fields = "" if event.model == step.start.model else f',"answered_by":{quoted(str(event.model))}'
        if step.first_token is not None:
            fields += f',"first_token":{step.first_token:.6f}'
        return fields if event.message is None else fields + self._message("reply", event.message)

    def _request(self, event: ModelStart, request: tuple[Any, ...], *, edited: bool) -> str:
        system, messages, tools, params = request
        shared, name = self._shared, event.run_id + "+" * edited
        fields = f',"messages":{shared.listing(name, shared.ids(messages, message_fields), edited=edited)}'
        if system is not None or edited:
            fields += f',"system":{shared.inline(system)}'
        if tools or edited:
            listed = '","'.join(shared.ids(tools, _schema_fields))
            stored = shared.store(f'["{listed}"]' if tools else "[]")
            fields += f',"tools":{{"$ref":"{stored}"}}'
        if params or edited:
            # Some gateways take their key in the body.
            shown = {key: "..." if key == "extra_body" else value for key, value in params.items()}
            fields += f',"params":{shared.inline(shown)}'
        return fields

    def _tool_start(self, event: ToolStart, step: Step) -> str:
        call = event.call
        step.seen = self._shared.inline(event.args if call.malformed is None else call.malformed)
        fields = f',"name":{quoted(call.name)},"call_id":{quoted(call.id)},"args":{step.seen}'
        return fields + ',"approved":true' if event.approved else fields

    def _tool_end(self, event: ToolEnd, step: Step) -> str:
        if event.call.malformed is None and (args := self._shared.inline(event.args)) != step.seen:
            self._write("edit", event.run_id, f',"args":{args}')
        result = self._shared.inline(event.result)
        if parent := self._open.get(event.parent_id):
            parent.tools.append((event, result))
        return f',"result":{result}' + (',"denied":true' if step.start.denied is not None else "")

    def _review_tools(self, step: Step) -> None:
        """Record the results that listeners changed after we had heard them."""
        while step.tools:
            event, recorded = step.tools.pop()
            if (result := self._shared.inline(event.result)) != recorded:
                self._write("edit", event.run_id, f',"result":{result}')

    def _message(self, field: str, message: Message) -> str:
        return f',"{field}":{{"$ref":"{self._shared.ids([message], message_fields)[0]}"}}'


def _request(event: ModelStart) -> tuple[Any, ...]:
    return event.system, list(event.messages), list(event.tools), dict(event.params)


def _schema_fields(tool: Any) -> dict[str, Any]:
    schema: Schema = getattr(tool, "schema", tool)  # A listener may have added a Tool.
    return {"name": schema.name, "description": schema.description, "parameters": schema.parameters}


def _usage(usage: Usage) -> str:
    return f',"usage":{as_json(usage.to_dict())}' if usage.requests or usage.total_tokens else ""


_STARTS: dict[type, tuple[str, Callable[[Recorder, Any, Step], str]]] = {
    ActionStart: ("action", Recorder._action_start),
    ModelStart: ("model", Recorder._model_start),
    ToolStart: ("tool", Recorder._tool_start),
}
_ENDS: dict[type, Callable[[Recorder, Any, Step], str]] = {
    ActionEnd: Recorder._action_end,
    ModelEnd: Recorder._model_end,
    ToolEnd: Recorder._tool_end,
}
