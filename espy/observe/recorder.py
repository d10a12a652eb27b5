"""Events as the records of a trace. docs/observing.md gives the format."""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, ClassVar

import attrs

from espy import (
    ActionEnd,
    ActionStart,
    Event,
    Message,
    ModelEnd,
    ModelStart,
    Note,
    Reasoning,
    Schema,
    Token,
    ToolArguments,
    ToolCall,
    ToolEnd,
    ToolStart,
    Usage,
)
from espy.observe.describing import as_json, error_text, given
from espy.observe.observer import OpenSteps, reply_of, status_of
from espy.observe.sharing import Shared


@attrs.define
class Step:
    """A step that has started. Later listeners may edit its events, so they are looked at again.

    Attributes:
        seen: What was recorded of its start.
        tools: The ends of its latest tool calls, each with the result that was heard, and its JSON.
    """

    start: Any
    seen: Any = None
    first_token: int | None = None
    tools: list[tuple[ToolEnd, object, str]] = attrs.field(factory=list)


class Recorder:
    """Turns events into `lines` of JSON.

    Three choices keep it fast. The events of a call are queued and recorded together, because the CPU's
    caches are cold just after a reply. Lines are built as text, not encoded from dicts. Times are whole
    microseconds, because floats are slow to write.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.forget()
        self._waiting: deque[tuple[Event, int, Any]] = deque()
        self._time = 0  # The time of the event that is being recorded.
        self._seen: Any = None  # Its request, as it was when heard.
        self._open: OpenSteps[Step] = OpenSteps()
        self._notes: weakref.WeakSet[Note] = weakref.WeakSet()

    def hear(self, event: Any) -> bool:
        """Queue an event, from any thread.

        Returns true if the caller must call `catch_up` now, because the event's values may change later.
        """
        kind = type(event)
        if kind is ModelStart:
            self._waiting.append((event, time.time_ns(), _request(event)))
            parent = self._open.get(event.parent_id)
            # Record the tools' results now, as the model is about to see them.
            return parent is not None and bool(parent.tools)
        self._waiting.append((event, time.time_ns(), None))
        return not (kind in _CAN_WAIT or (kind is ToolEnd and type(event.result) is str))

    def ends_a_run(self, event: Event) -> bool:
        """Whether nothing that is open surrounds this event, which has been recorded."""
        if type(event) is Note:
            return event.run_id not in self._open
        return type(event) in self._ENDS and event.parent_id not in self._open

    def catch_up(self) -> None:
        """Record the events that are waiting."""
        while self._waiting:
            event, nanoseconds, self._seen = self._waiting.popleft()
            self._time = nanoseconds // 1000
            try:
                self._record(event)
            except BaseException:
                self.forget()
                raise

    def _record(self, event: Event) -> None:
        """Record one event, unless it has been recorded before."""
        step = self._open.get(event.run_id)
        kind = type(event)
        if step is None and kind in self._STARTS:
            self._start(event, *self._STARTS[kind])
        elif step is not None and kind in self._ENDS:
            del self._open[event.run_id]
            self._end(event, step, self._ENDS[kind])
        elif step is not None and kind is Token:
            step.first_token = step.first_token or self._time
        elif isinstance(event, Note):
            self._note(event)

    def forget(self) -> None:
        """Stop referring to earlier records. This is needed after a failure, which may have lost some."""
        self._shared = Shared(self.lines)
        self._tools: tuple[list[Schema] | None, str] = None, ""  # The latest list of them, and its id.

    def _write(self, kind: str, run_id: str, fields: str) -> None:
        self.lines.append(f'{{"type":"{kind}","id":"{run_id}"{fields}}}')

    def _start(self, event: Event, kind: str, describe: Callable[[Recorder, Any, Step], str]) -> None:
        step = Step(event)
        fields = f',"time":{self._time}'
        if event.parent_id is not None:
            fields += f',"parent":"{event.parent_id}"'
            parent = self._open.get(event.parent_id)
            if parent and parent.tools:
                self._review_tools(parent)
        if event.agent.name:
            fields += f',"agent":{quoted(str(event.agent.name))}'
        self._write(kind, event.run_id, fields + describe(self, event, step))
        self._open.add(event.run_id, step)

    def _end(self, event: Any, step: Step, describe: Callable[[Recorder, Any, Step], str]) -> None:
        if step.tools:
            self._review_tools(step)
        fields = f',"time":{self._time},"duration":{int(event.duration * 1e6)}'
        error = event.error
        if error is not None:
            said = {"type": type(error).__name__, "message": error_text(error)}
            fields += f',"status":"{status_of(error)}","error":{self._shared.inline(said)}'
        if getattr(event, "replayed", False):
            fields += ',"replayed":true'
        self._write("end", event.run_id, fields + _usage(event.usage) + describe(self, event, step))

    def _note(self, event: Note) -> None:
        if event not in self._notes:
            self._notes.add(event)
            name = quoted(str(event.name))
            data = self._shared.inline(event.data)
            self._write("note", event.run_id, f',"time":{self._time},"name":{name},"data":{data}')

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
        step.seen = self._seen
        fields = f',"name":{quoted(str(event.model))}{self._request(event, step.seen, edited=False)}'
        if event.output is not None:
            fields += f',"output":{{"$ref":"{self._shared.id(event.output, _schema_json)}"}}'
        return fields

    def _model_end(self, event: ModelEnd, step: Step) -> str:
        sent = _request(step.start)
        if sent != step.seen:
            self._write("edit", event.run_id, self._request(step.start, sent, edited=True))
        fields = "" if event.model == step.start.model else f',"answered_by":{quoted(str(event.model))}'
        if step.first_token is not None:
            fields += f',"first_token":{step.first_token}'
        reply = reply_of(event)
        return fields if reply is None else fields + self._message("reply", reply)

    def _request(self, event: ModelStart, request: tuple[Any, ...], *, edited: bool) -> str:
        system, messages, tools, params = request
        shared = self._shared
        name = event.run_id + "+" * edited
        fields = f',"messages":{shared.listing(name, shared.ids(messages, _message_json), edited=edited)}'
        if system is not None or edited:
            fields += f',"system":{shared.inline(system)}'
        if tools or edited:
            if tools != self._tools[0]:
                self._tools = tools, shared.store(as_json(shared.ids(tools, _schema_json)))
            fields += f',"tools":{{"$ref":"{self._tools[1]}"}}'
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
        if event.call.malformed is None:
            args = self._shared.inline(event.args)
            if args != step.seen:
                self._write("edit", event.run_id, f',"args":{args}')
        result = self._shared.inline(event.result)
        parent = self._open.get(event.parent_id)
        if parent:
            parent.tools.append((event, event.result, result))
        return f',"result":{result}' + (',"denied":true' if step.start.denied is not None else "")

    def _review_tools(self, step: Step) -> None:
        """Record the results that listeners changed after we had heard them."""
        while step.tools:
            event, heard, recorded = step.tools.pop()
            if event.result is heard and type(heard) is str:
                continue
            result = self._shared.inline(event.result)
            if result != recorded:
                self._write("edit", event.run_id, f',"result":{result}')

    # For each kind of event, the method that gives the fields of its record.
    _STARTS: ClassVar[dict[type, tuple[str, Callable[[Recorder, Any, Step], str]]]] = {
        ActionStart: ("action", _action_start),
        ModelStart: ("model", _model_start),
        ToolStart: ("tool", _tool_start),
    }
    _ENDS: ClassVar[dict[type, Callable[[Recorder, Any, Step], str]]] = {
        ActionEnd: _action_end,
        ModelEnd: _model_end,
        ToolEnd: _tool_end,
    }

    def _message(self, field: str, message: Message) -> str:
        return f',"{field}":{{"$ref":"{self._shared.id(message, _message_json)}"}}'


def _request(event: ModelStart) -> tuple[Any, ...]:
    return event.system, list(event.messages), list(event.tools), dict(event.params)


def _message_json(message: Message) -> str:
    """As `to_dict` has it, less its usage, which is its call's, and a provider's opaque echo."""
    content = message.content
    text = quoted(content) if isinstance(content, str) else as_json(message.to_dict()["content"])
    fields = f'"role":"{message.role}","content":{text}'
    if message.name:
        fields += f',"name":{quoted(message.name)}'
    if message.tool_call_id:
        fields += f',"tool_call_id":{quoted(message.tool_call_id)}'
    if message.is_error:
        fields += ',"is_error":true'
    if message.finish_reason:
        fields += f',"finish_reason":{quoted(message.finish_reason)}'
    if message.reasoning:
        fields += f',"reasoning":{quoted(message.reasoning)}'
    if message.tool_calls:
        fields += f',"tool_calls":[{",".join(map(_call_json, message.tool_calls))}]'
    if message.citations:
        fields += f',"citations":{as_json(list(map(attrs.asdict, message.citations)))}'
    if message.logprobs:
        fields += f',"logprobs":{as_json(message.logprobs)}'
    return f"{{{fields}}}"


def _call_json(call: ToolCall) -> str:
    malformed = "" if call.malformed is None else f',"malformed":{quoted(call.malformed)}'
    return f'{{"id":{quoted(call.id)},"name":{quoted(call.name)},"args":{as_json(call.args)}{malformed}}}'


def _schema_json(tool: Any) -> str:
    schema: Schema = getattr(tool, "schema", tool)  # A listener may have added a Tool.
    fields = {"name": schema.name, "description": schema.description, "parameters": schema.parameters}
    return as_json({**fields, "runs_at_provider": True} if schema.runs_at_provider else fields)


def _usage(usage: Usage) -> str:
    if not (usage.requests or usage.input_tokens):
        return ""
    cost = usage.cost
    fields = (
        f'"requests":{usage.requests},"input_tokens":{usage.input_tokens},'
        f'"output_tokens":{usage.output_tokens},'
        f'"cost":{float(cost) if cost is not None and math.isfinite(cost) else "null"}'
    )
    if usage.cached_tokens or usage.reasoning_tokens or usage.cache_write_tokens:
        fields += (
            f',"cached_tokens":{usage.cached_tokens},"reasoning_tokens":{usage.reasoning_tokens},'
            f'"cache_write_tokens":{usage.cache_write_tokens}'
        )
        savings = usage.cache_savings
        if savings and math.isfinite(savings):
            fields += f',"cache_savings":{float(savings)}'
    return f',"usage":{{{fields}}}'


_CAN_WAIT = frozenset({Token, Reasoning, ToolArguments, ModelEnd, ToolStart})
