"""The listener that makes OpenTelemetry spans, by the GenAI conventions."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from espy import (
    ActionEnd,
    ActionStart,
    Embedded,
    Event,
    Message,
    ModelEnd,
    ModelStart,
    Note,
    ToolEnd,
    ToolStart,
    Usage,
)
from espy.errors import needs_extra
from espy.observe.describing import as_json, as_text, error_text, given
from espy.observe.observer import Observer, OpenSteps, reply_of, status_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

Attributes = dict[str, Any]

PARAMS = ("temperature", "max_tokens", "top_p", "frequency_penalty", "presence_penalty", "seed")


class OpenTelemetry(Observer):
    """Makes an `invoke_agent`, `chat`, `embeddings` or `execute_tool` span of each step.

    It needs the `otel` extra. An outermost step is a child of the caller's current span.

    Args:
        tracer_provider: By default, the global one.
        content: Whether spans also hold messages, arguments, results, notes' data and errors' text.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None, *, content: bool = False) -> None:
        with needs_extra("otel", "OpenTelemetry"):
            from opentelemetry import trace
        super().__init__()
        self._api = trace
        self._content = content
        self._tracer = trace.get_tracer("espy", tracer_provider=tracer_provider)
        self._open: OpenSteps[tuple[Span, Any]] = OpenSteps()

    def _hear(self, event: Event) -> None:
        if isinstance(event, ActionStart | ModelStart | ToolStart):
            self._start(event)
        elif isinstance(event, Embedded):
            self._embedded(event)
        elif isinstance(event, Note):
            span = self._open[event.run_id][0] if event.run_id in self._open else self._api.get_current_span()
            data = {"espy.note.data": as_json(event.data)} if self._content else {}
            span.add_event(str(event.name), data)
        elif isinstance(event, ActionEnd | ModelEnd | ToolEnd) and event.run_id in self._open:
            span, start = self._open.pop(event.run_id)
            try:
                if span.is_recording():
                    self._finish(span, start, event)
            finally:
                span.end()

    def _start(self, event: ActionStart | ModelStart | ToolStart) -> None:
        kind = self._api.SpanKind.INTERNAL
        attributes = Attributes()
        if isinstance(event, ActionStart):
            operation = "invoke_agent"
            subject = event.agent.name or event.name
            attributes["espy.action"] = event.name
            attributes["espy.trigger"] = None if event.trigger is None else as_text(event.trigger)
            attributes["gen_ai.provider.name"] = _provider_of(event.agent.model)
        elif isinstance(event, ModelStart):
            provider, subject = _split(event.model)
            if event.model == event.agent.model.name:
                provider = _provider_of(event.agent.model)
            operation = "chat"
            kind = self._api.SpanKind.CLIENT
            attributes |= {"gen_ai.provider.name": provider, "gen_ai.request.model": subject}
        else:
            operation = "execute_tool"
            subject = event.call.name
            attributes |= {"gen_ai.tool.name": subject, "gen_ai.tool.call.id": event.call.id}
            attributes["gen_ai.tool.type"] = "function"
        attributes |= {"gen_ai.operation.name": operation, "gen_ai.agent.name": event.agent.name}
        attributes["espy.run_id"] = event.run_id
        context = self._context_of(event)
        span = self._tracer.start_span(f"{operation} {subject}", context, kind, _present(attributes))
        self._open.add(event.run_id, (span, event))

    def _context_of(self, event: Event) -> Any:
        # The parent comes from the event and not from the task: a stream may end in another task, and the
        # calls of one reply all start in the same one.
        parent = self._open.get(event.parent_id)
        return self._api.set_span_in_context(parent[0]) if parent else None

    def _embedded(self, event: Embedded) -> None:
        model = _split(event.model)[1]
        attributes = {
            **_server(event),
            "gen_ai.operation.name": "embeddings",
            "gen_ai.request.model": model,
            "gen_ai.agent.name": event.agent.name,
            "gen_ai.usage.input_tokens": event.usage.input_tokens,
            "espy.cost_usd": event.usage.cost,
            "espy.run_id": event.run_id,
        }
        span = self._tracer.start_span(
            f"embeddings {model}",
            self._context_of(event),
            self._api.SpanKind.CLIENT,
            _present(attributes),
            start_time=time.time_ns() - int(event.duration * 1e9),
        )
        try:
            self._finish(span, None, event)
        finally:
            span.end()

    def _finish(self, span: Span, start: Any, end: ActionEnd | ModelEnd | ToolEnd | Embedded) -> None:
        status = status_of(end.error)
        attributes: Attributes = {"espy.status": status, "espy.replayed": getattr(end, "replayed", None)}
        if isinstance(end, ModelEnd):
            attributes |= _call(start, end) | _usage(end.usage)
        if self._content and not isinstance(end, Embedded):
            attributes |= _content(start, end)
        if end.error is not None and status == "error":
            attributes["error.type"] = type(end.error).__name__
            # An error's text often quotes the arguments or the reply.
            span.set_status(self._api.StatusCode.ERROR, error_text(end.error) if self._content else None)
        span.set_attributes(_present(attributes))


def _present(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if value is not None}


def _split(spec: str) -> tuple[str | None, str]:
    provider, colon, name = spec.partition(":")
    return (provider, name) if colon else (None, spec)


def _provider_of(model: Any) -> str | None:
    return getattr(model, "provider_name", None) or _split(model.name)[0]


def _server(end: ModelEnd | Embedded) -> Attributes:
    attributes: Attributes = {"gen_ai.provider.name": end.provider or _split(end.model)[0]}
    if end.server:
        address = urlsplit(end.server)
        attributes["server.address"] = address.hostname
        attributes["server.port"] = address.port or (443 if address.scheme == "https" else 80)
    return attributes


def _call(start: ModelStart, end: ModelEnd) -> Attributes:
    params = {**(getattr(start.agent.model, "params", None) or {}), **start.params}
    finish = end.message.finish_reason if end.message else None
    return {
        **{f"gen_ai.request.{name}": params.get(name) for name in PARAMS},
        "gen_ai.output.type": "json" if start.output else None,
        **_server(end),
        "gen_ai.request.model": _split(end.model)[1],  # After a fallback, this is not the span's name.
        "gen_ai.response.id": end.response_id,
        "gen_ai.response.model": end.response_model,
        "gen_ai.response.finish_reasons": [finish] if finish else None,
    }


def _usage(usage: Usage) -> Attributes:
    """Only the spans of requests have usage, so that a sum over spans counts each token once."""
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "espy.requests": usage.requests,
        "espy.cost_usd": usage.cost,
    }


def _content(start: Any, end: ActionEnd | ModelEnd | ToolEnd) -> Attributes:
    if isinstance(end, ToolEnd):
        return {
            "gen_ai.tool.call.arguments": as_json(end.args),
            "gen_ai.tool.call.result": as_text(end.result),
        }
    if isinstance(end, ActionEnd):
        return {
            "gen_ai.input.messages": as_json([_message(start.prompt)]) if start.prompt else None,
            "espy.args": as_text(start.args) if given(start.args) else None,
            "espy.result": as_text(end.result) if end.error is None else None,
        }
    system = start.system
    reply = reply_of(end)
    return {
        "gen_ai.system_instructions": as_json([{"type": "text", "content": system}]) if system else None,
        "gen_ai.input.messages": as_json([_message(each) for each in start.messages]),
        "gen_ai.output.messages": reply
        and as_json([{**_message(reply), "finish_reason": reply.finish_reason}]),
    }


def _message(message: Message) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    if message.reasoning:
        parts.append({"type": "reasoning", "content": message.reasoning})
    if message.role == "tool":
        parts.append({"type": "tool_call_response", "id": message.tool_call_id, "response": message.text})
    elif message.text:
        parts.append({"type": "text", "content": message.text})
    # The bytes of an image or a file would take a span past what collectors accept.
    parts += [{"type": "text", "content": repr(part)} for part in message.images + message.files]
    parts += [
        {"type": "tool_call", "id": c.id, "name": c.name, "arguments": c.args} for c in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}
