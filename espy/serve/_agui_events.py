"""Writes one run's AG-UI events, and keeps the messages that they add up to."""

from __future__ import annotations

import json
from collections.abc import Sequence

from ag_ui import core as protocol

from espy import Usage
from espy.serve._agui_request import RunRequest
from espy.serve._json import Json
from espy.serve._refusals import Refusal
from espy.serve._sse import Outbox

LONGEST_IN_PROGRESS = 100_000  # Characters of one message. The progress is written again as it grows.


class RunEvents:
    """The events of one run, in an order that the protocol allows.

    Attributes:
        messages: What the run has added to its thread so far, by id.
    """

    def __init__(self, request: RunRequest, outbox: Outbox) -> None:
        self.messages: dict[str, Json] = {}
        self._request = request
        self._outbox = outbox
        self._known = dict.fromkeys(request.known)  # The ids of the client's messages, in its order.
        self._open: Json | None = None  # The message whose text is being streamed.

    def progress(self) -> list[Json]:
        """A copy of `messages`. Any thread may ask for it."""
        copies = [dict(message) for message in list(self.messages.values())]
        for copy in copies:
            if "content" in copy:
                copy["content"] = copy["content"][:LONGEST_IN_PROGRESS]
        return copies

    # The run

    def start(self) -> None:
        if not self._outbox.has_begun:
            self._send(
                protocol.RunStartedEvent(thread_id=self._request.thread_id, run_id=self._request.run_id)
            )

    def finish(self, usage: Usage, outcome: Json) -> None:
        self.start()
        self.end_message()
        fields = {"threadId": self._request.thread_id, "runId": self._request.run_id}
        self._send(
            protocol.RunFinishedEvent.model_validate({**fields, "outcome": outcome, "usage": _tokens(usage)})
        )

    def fail(self, usage: Usage, refusal: Refusal) -> None:
        self.start()
        self.end_message()
        self._send(protocol.RunErrorEvent(message=refusal.message, code=refusal.code, usage=_tokens(usage)))

    # Its messages

    def stream(self, id: str, role: str, text: str) -> None:
        """Add text to a message whose role is `assistant` or `reasoning`."""
        if self._open is None or self._open["id"] != id:
            self.end_message()
            self._open = self._message(id, role)
            if role == "reasoning":
                self._send(protocol.ReasoningStartEvent(message_id=id))
                self._send(protocol.ReasoningMessageStartEvent(message_id=id, role="reasoning"))
            else:
                self._send(protocol.TextMessageStartEvent(message_id=id, role="assistant"))
        self._open["content"] = self._open.get("content", "") + text
        if role == "reasoning":
            self._send(protocol.ReasoningMessageContentEvent(message_id=id, delta=text))
        else:
            self._send(protocol.TextMessageContentEvent(message_id=id, delta=text))

    def end_message(self) -> None:
        message = self._open
        self._open = None
        if message is not None and message["role"] == "reasoning":
            self._send(protocol.ReasoningMessageEndEvent(message_id=message["id"]))
            self._send(protocol.ReasoningEndEvent(message_id=message["id"]))
        elif message is not None:
            self._send(protocol.TextMessageEndEvent(message_id=message["id"]))

    def add(self, message: Json) -> None:
        """Send what has not been sent of a reply, its reasoning or a tool's result."""
        id = message["id"]
        sent = self.messages.get(id, {})
        self.end_message()
        if message["role"] == "tool" and not sent:
            self._message(id, "tool").update(message)
            call_id = message["toolCallId"]
            self._send(
                protocol.ToolCallResultEvent(message_id=id, tool_call_id=call_id, content=message["content"])
            )
        if message["role"] in ("assistant", "reasoning") and message.get("content") and "content" not in sent:
            self.stream(id, message["role"], message["content"])
            self.end_message()
        if "toolCalls" in message and "toolCalls" not in sent:
            self._message(id, "assistant")["toolCalls"] = message["toolCalls"]
            for call in message["toolCalls"]:
                self._send_call(call["id"], id, **call["function"])

    def catch_up(self, shown: Sequence[Json]) -> None:
        """Give the client these messages, unless it has just those."""
        if [message["id"] for message in shown] != list(self._known):
            self.snapshot(shown)

    def snapshot(self, shown: Sequence[Json]) -> None:
        """Have the client's messages be these."""
        self.end_message()
        ids = dict.fromkeys(message["id"] for message in shown)
        kept = [id for id in self._known if id in ids]
        # `@ag-ui/client` leaves the messages that it has in their order, and puts the others after them.
        # It drops its reasoning messages only for a snapshot that has one.
        if kept != list(ids)[: len(kept)]:
            has_reasoning = any(message["role"] == "reasoning" for message in shown)
            self._send_snapshot([{"id": "", "role": "reasoning", "content": ""}] if has_reasoning else [])
        self._send_snapshot(shown)
        self._known = ids

    def _message(self, id: str, role: str) -> Json:
        self._known[id] = None
        return self.messages.setdefault(id, {"id": id, "role": role})

    def _send_call(self, id: str, reply_id: str, name: str, arguments: str) -> None:
        self._send(
            protocol.ToolCallStartEvent(tool_call_id=id, tool_call_name=name, parent_message_id=reply_id)
        )
        self._send(protocol.ToolCallArgsEvent(tool_call_id=id, delta=arguments))
        self._send(protocol.ToolCallEndEvent(tool_call_id=id))

    def _send_snapshot(self, shown: Sequence[Json]) -> None:
        self._send(protocol.MessagesSnapshotEvent.model_validate({"messages": shown}))

    def _send(self, event: protocol.BaseEvent) -> None:
        # The package's own encoder fails on a lone surrogate, which a model or a client may have sent.
        self._outbox.add(
            json.dumps(event.model_dump(by_alias=True), ensure_ascii=False, separators=(",", ":"))
        )


def _tokens(usage: Usage) -> list[protocol.TokenUsage] | None:
    counts = protocol.TokenUsage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        cached_input_tokens=usage.cached_tokens,
        cache_write_input_tokens=usage.cache_write_tokens,
    )
    return [counts] if usage.requests else None
