"""OpenAI's Responses API, used without server-side state."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from espy._values.messages import Message, ToolCall
from espy._values.parts import Image
from espy._values.request import Request, Schema
from espy._values.usage import Usage
from espy.errors import IncompleteReplyError
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts, text_of
from espy.providers.wires.sdks import OPENAI
from espy.providers.wires.strict import openai_fields
from espy.providers.wires.wire import Decoder, Wire, arguments, count, dump, string, tool_call

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LEAST_OUTPUT_TOKENS = 16
_BETWEEN_MESSAGES = "\n\n"


class Responses(Wire):
    sdk = OPENAI
    path = "/responses"
    history_field = b"input"
    params = frozenset({"temperature", "top_p", "max_tokens", "reasoning_effort", "extra_body"})

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        fields: dict[str, Any] = {"model": self.model, "store": False}
        fields.update((name, params[name]) for name in ("temperature", "top_p") if name in params)
        if "max_tokens" in params:
            fields["max_output_tokens"] = max(params["max_tokens"], _LEAST_OUTPUT_TOKENS)
        if "reasoning_effort" in params:
            fields["reasoning"] = {"effort": params["reasoning_effort"]}
        if request.system:
            fields["instructions"] = request.system
        if stream:
            fields["stream"] = True
        if request.tools and (choice := request.tool_choice):
            named = {"type": "function", "name": choice}
            fields["tool_choice"] = choice if choice in ("auto", "none", "required") else named
        if request.output:
            fields["text"] = {"format": self.schema_once(request.output, "output", _format)}
        tools = [self.schema_once(tool, "tool", _tool) for tool in request.tools]
        history = self.encode_once(pair_calls(request.messages, _ID), self._items)
        if not all(history):
            history = list(filter(None, history))
        body = self.body(fields, params, tools, history or [self._items(GO_ON)])
        return body, ResponsesDecoder(self, fields.get("max_output_tokens"), request.output is not None)

    def _items(self, message: Message) -> bytes:
        content = _content(parts(message, speaker=True))
        if message.role == "tool":
            output = content or NO_OUTPUT
            return dump({"type": "function_call_output", "call_id": message.tool_call_id, "output": output})
        calls = map(_call, message.tool_calls)
        if echoed := self.echo(message).get("items"):
            items = [{**item, **next(calls)} if item["type"] == "function_call" else item for item in echoed]
        else:
            items = [{"role": message.role, "content": content}] if content else []
            items += calls
        return dump(items)[1:-1]


def _content(content: Sequence[str | Image]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, str) for part in content):
        return text_of(content)
    return [
        {"type": "input_text", "text": part}
        if isinstance(part, str)
        else {"type": "input_image", "image_url": part.to_url(), "detail": "auto"}
        for part in content
    ]


def _call(call: ToolCall) -> dict[str, Any]:
    written = dump(arguments(call)).decode()
    return {"type": "function_call", "call_id": call.id, "name": legal_name(call.name), "arguments": written}


def _tool(tool: Schema) -> bytes:
    return dump(
        {"type": "function", **openai_fields(tool.name, tool.description, tool.parameters, "parameters")}
    )


def _format(output: Schema) -> dict[str, Any]:
    fields = openai_fields(legal_name(output.name), output.description, output.parameters, "schema")
    return {"type": "json_schema", **fields}


def _text(item: Any) -> str:
    return "".join(string(part.get("text")) for part in item.get("content") or ())


def _replayable(items: list[Any]) -> list[dict[str, Any]]:
    """The items as they go back. Nothing is stored, so reasoning can go back only with its sealed content."""
    # An id ties an item to the reasoning before it, and is rejected without that reasoning.
    keep_ids = all(
        string(item.get("id")) and string(item.get("encrypted_content"))
        for item in items
        if item["type"] == "reasoning"
    )
    kept: list[dict[str, Any]] = []
    for item in items:
        kind, id = string(item["type"]), {"id": item["id"]} if keep_ids and string(item.get("id")) else {}
        if kind == "function_call":
            kept.append({"type": kind, **id})
        elif kind == "message" and (text := _text(item)):
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            said = {**id, "status": "completed", "content": [part]} if id else {"content": text}
            phase = {"phase": item["phase"]} if string(item.get("phase")) else {}
            kept.append({"type": kind, "role": "assistant", **said, **phase})
        elif kind == "reasoning" and id:
            summary = [
                {"type": "summary_text", "text": string(p.get("text"))} for p in item.get("summary") or ()
            ]
            kept.append(
                {"type": kind, **id, "summary": summary, "encrypted_content": item["encrypted_content"]}
            )
        elif kind.endswith("_call") and id and item.get("status"):  # A tool that the provider ran itself.
            kept.append({key: value for key, value in item.items() if value is not None})
    # Reasoning is in turn rejected without the item that it led to.
    for index in reversed(range(len(kept))):
        if kept[index]["type"] == "reasoning" and (index + 1 == len(kept) or "id" not in kept[index + 1]):
            del kept[index]
    return kept


class ResponsesDecoder(Decoder):
    def __init__(self, wire: Wire, limit: int | None, typed: bool) -> None:
        super().__init__(wire)
        self._limit, self._typed = limit, typed
        self._started = self._muted = self._new_message = False
        self._pieces: list[str] = []
        self._items: list[Any] = []
        self._response: Any = {}

    @property
    def started(self) -> bool:
        return self._started or bool(self._pieces or self._items)

    def feed(self, event: Any) -> str:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            if self._muted or not (text := string(event.get("delta"))):
                return ""
            if self._new_message:
                text, self._new_message = _BETWEEN_MESSAGES + text, False
            self._pieces.append(text)
            return text
        if kind == "response.output_item.added":
            self._started = True
            if event["item"].get("type") == "message":
                self._new_message, self._muted = bool(self._pieces), self._is_aside(event["item"])
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.closed = True
            self._end({**event["response"], "status": event["response"].get("status") or kind[9:]})
        elif kind == "error" or event.get("error"):
            raise self.failure(event)
        return ""

    def whole(self, body: Any) -> None:
        if not (body.get("error") or body.get("status") == "failed" or isinstance(body["output"], list)):
            raise TypeError("output is not a list")
        self._end(body)

    def _is_aside(self, item: Any) -> bool:
        """Remarks on the way to a typed value are no part of it."""
        return self._typed and item.get("phase") == "commentary"

    def _end(self, response: Any) -> None:
        self.finished, self._response = True, response
        usage = response.get("usage")
        if count(usage, "input_tokens") or count(usage, "output_tokens"):
            self.usage = Usage(
                requests=1,
                input_tokens=count(usage, "input_tokens"),
                output_tokens=count(usage, "output_tokens"),
                cached_tokens=count(usage, "input_tokens_details", "cached_tokens"),
                cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
                reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
                cost=self.wire.price,
            )
        # The events' items are the ones with sealed reasoning, but a cut-off item has no such event.
        output = response.get("output") or []
        if len(output) > len(self._items):
            done = {item.get("id"): item for item in self._items if item.get("id")}
            self._items = [done.get(item.get("id"), item) for item in output]
        if response.get("error") or response.get("status") == "failed":
            raise self.failure(response.get("error"))

    def message(self) -> Message:
        items, status = self._items, self._response.get("status")
        said = [item for item in items if item["type"] == "message"]
        if refusal := "".join(
            string(part.get("refusal")) for item in said for part in item.get("content") or ()
        ):
            raise self.refusal(refusal)
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        if reason == "content_filter":
            raise self.refusal("a content filter stopped the reply", "content_filter")
        if status not in (None, "completed") and (
            status != "incomplete" or reason not in (None, "max_output_tokens")
        ):
            raise IncompleteReplyError(f"The reply ended early ({reason or status}).", retryable=True)
        # llama.cpp calls a reply completed even when it ran into the limit.
        spent = bool(self._limit and self.usage and self.usage.output_tokens >= self._limit)
        texts = [text for item in said if not self._is_aside(item) and (text := _text(item))]
        calls = [
            tool_call(item.get("call_id"), item.get("name"), item.get("arguments"))
            for item in items
            if item["type"] == "function_call"
        ]
        reasoning = "\n\n".join(
            string(part.get("text"))
            for item in items
            if item["type"] == "reasoning"
            for part in item.get("summary") or item.get("content") or ()
        )
        plain = all(item["type"] in ("message", "function_call") and not item.get("phase") for item in items)
        echo = {} if plain or (self._pieces and not said) else {"items": _replayable(items)}
        text = _BETWEEN_MESSAGES.join(texts) or "".join(self._pieces)
        return self.reply(text, calls, reasoning, status == "incomplete" or spent, echo)
