"""The wire of OpenAI's Responses API. espy sends the whole conversation, and has the server store nothing."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from espy._values.deltas import SHOW_REASONING
from espy._values.messages import Message, ToolCall
from espy._values.parts import File, Part
from espy._values.prices import with_extras
from espy._values.request import Request, Schema
from espy._values.usage import Usage
from espy.errors import IncompleteReplyError
from espy.providers.wires.alternating import alternate
from espy.providers.wires.marking import marker_for
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts, text_of
from espy.providers.wires.sdks import OPENAI
from espy.providers.wires.strict import openai_fields
from espy.providers.wires.wire import (
    Decoder,
    Wire,
    arguments,
    count,
    dump,
    openai_citation,
    string,
    tool_call,
)

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LEAST_OUTPUT_TOKENS = 16
_BETWEEN_MESSAGES = "\n\n"
_PROVIDER_TOOLS: dict[str, dict[str, Any]] = {
    "web_search": {"type": "web_search"},
    "code_execution": {"type": "code_interpreter", "container": {"type": "auto"}},
}


class Responses(Wire):
    sdk = OPENAI
    path = "/responses"
    history_field = b"input"
    params = frozenset(
        {"temperature", "top_p", "max_tokens", "reasoning_effort", "logprobs", SHOW_REASONING, "extra_body"}
    )

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        fields: dict[str, Any] = {"model": self.model, "store": False}
        fields.update((name, params[name]) for name in ("temperature", "top_p") if name in params)
        if "max_tokens" in params:
            fields["max_output_tokens"] = max(params["max_tokens"], _LEAST_OUTPUT_TOKENS)
        if "reasoning_effort" in params:
            fields["reasoning"] = {"effort": params["reasoning_effort"]}
        if params.get(SHOW_REASONING):
            fields["reasoning"] = {**fields.get("reasoning", {}), "summary": "auto"}
        if "logprobs" in params:
            fields["include"] = ["message.output_text.logprobs"]
        if request.system:
            fields["instructions"] = request.system
        if stream:
            fields["stream"] = True
        if request.tools and request.tool_choice:
            fields["tool_choice"] = _tool_choice(request.tool_choice)
        if request.output:
            fields["text"] = {"format": self.openai_schema(request.output, "output", _format)}
        tools = [self.openai_schema(tool, "tool", _tool) for tool in request.tools]
        messages = pair_calls(request.messages, _ID)
        if self.must_alternate:
            messages = alternate(messages)
        history = self.encode_once(messages, self._items)
        marker = None if self.must_alternate else marker_for(self, request, params)
        if marker is not None:
            for end in marker.ends(request, messages, lambda start: pair_calls(start, _ID)):
                marker.mark_input(history, end, "input_text")
            params = marker.with_ending(params)
        if not all(history):
            history = list(filter(None, history))
        history = history or [self._items(GO_ON)]
        if marker is not None and request.system and "instructions" not in params["extra_body"]:
            # `instructions` can take no mark, and some models never cache it.
            system = fields.pop("instructions")
            content = marker.on_content(system, "input_text") if marker.marks_system else system
            history.insert(0, dump({"role": "developer", "content": content}))
        body = self.body(fields, params, tools, history)
        return body, ResponsesDecoder(self, fields.get("max_output_tokens"), request.output is not None)

    def _items(self, message: Message) -> bytes:
        """One message as JSON items with commas between them, or no bytes if it is empty."""
        content = _content(parts(message, speaker=True))
        if message.role == "tool":
            output = content or NO_OUTPUT
            return dump({"type": "function_call_output", "call_id": message.tool_call_id, "output": output})
        calls = map(_call, message.tool_calls)
        echoed = self.echo(message).get("items")
        if echoed:
            items = [{**item, **next(calls)} if item["type"] == "function_call" else item for item in echoed]
        else:
            items = [{"role": message.role, "content": content}] if content else []
            items += calls
        return dump(items)[1:-1]


def _content(content: Sequence[Part]) -> str | list[dict[str, Any]]:
    if all(isinstance(part, str) for part in content):
        return text_of(content)
    return list(map(_part, content))


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if not isinstance(part, File):
        return {"type": "input_image", "image_url": part.to_url(), "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": part.name, "file_data": part.to_url()}


def _call(call: ToolCall) -> dict[str, Any]:
    written = dump(arguments(call)).decode()
    return {"type": "function_call", "call_id": call.id, "name": legal_name(call.name), "arguments": written}


def _tool_choice(choice: str) -> str | dict[str, str]:
    if choice in ("auto", "none", "required"):
        return choice
    return {"type": "function", "name": choice}


def _tool(tool: Schema, strict: bool) -> bytes:
    if tool.runs_at_provider:
        return dump({**_PROVIDER_TOOLS[tool.name], **tool.parameters})
    return dump(
        {
            "type": "function",
            **openai_fields(tool.name, tool.description, tool.parameters, "parameters", strict),
        }
    )


def _format(output: Schema, strict: bool) -> dict[str, Any]:
    fields = openai_fields(legal_name(output.name), output.description, output.parameters, "schema", strict)
    return {"type": "json_schema", **fields}


def _text(item: Any) -> str:
    return "".join(string(part.get("text")) for part in item.get("content") or ())


def _items_to_echo(items: list[Any]) -> list[dict[str, Any]]:
    """A reply's items, in the form in which later requests send them back."""
    # The server stores nothing, so reasoning can go back only with its encrypted content. An id ties an
    # item to the reasoning before it, so ids can go back only if all of the reasoning does.
    keep_ids = all(
        string(item.get("id")) and string(item.get("encrypted_content"))
        for item in items
        if item["type"] == "reasoning"
    )
    kept = []
    for item in items:
        echoed = _item_to_echo(item, keep_ids)
        if echoed is not None:
            kept.append(echoed)
    # The API also rejects reasoning that is not followed by the item that it led to.
    for index in reversed(range(len(kept))):
        is_followed = index + 1 < len(kept) and "id" in kept[index + 1]
        if kept[index]["type"] == "reasoning" and not is_followed:
            del kept[index]
    return kept


def _item_to_echo(item: Any, keep_ids: bool) -> dict[str, Any] | None:
    """One item as it is sent back, or `None` if it cannot be."""
    kind = string(item["type"])
    id_field = {"id": item["id"]} if keep_ids and string(item.get("id")) else {}
    if kind == "function_call":
        return {"type": kind, **id_field}  # The rest is filled in from the message's own call.
    if kind == "message":
        return _message_to_echo(item, id_field)
    if kind == "reasoning" and id_field:
        texts = [string(part.get("text")) for part in item.get("summary") or ()]
        summary = [{"type": "summary_text", "text": text} for text in texts]
        return {"type": kind, **id_field, "summary": summary, "encrypted_content": item["encrypted_content"]}
    if kind.endswith("_call") and id_field and item.get("status"):  # A tool that the provider ran itself.
        return {key: value for key, value in item.items() if value is not None}
    return None


def _message_to_echo(item: Any, id_field: dict[str, Any]) -> dict[str, Any] | None:
    text = _text(item)
    if not text:
        return None
    echoed = {"type": "message", "role": "assistant", **id_field}
    if id_field:
        echoed["status"] = "completed"
        echoed["content"] = [{"type": "output_text", "text": text, "annotations": [], "logprobs": []}]
    else:
        echoed["content"] = text
    if string(item.get("phase")):
        echoed["phase"] = item["phase"]
    return echoed


def _is_search(item: Any) -> bool:
    """Whether this item is billed as a search. Opening a page, or looking within one, is not."""
    action = item.get("action") or {}
    return bool(item.get("type") == "web_search_call" and action.get("type", "search") == "search")


class ResponsesDecoder(Decoder):
    def __init__(self, wire: Wire, limit: int | None, typed: bool) -> None:
        super().__init__(wire)
        self._limit = limit
        self._typed = typed
        self._started = False
        self._in_aside = False
        self._needs_separator = False
        self._pieces: list[str] = []
        self._items: list[Any] = []
        self._response: Any = {}
        self._calls: dict[object, Any] = {}  # The calls that have begun, by the id of their item.

    @property
    def started(self) -> bool:
        return self._started or bool(self._pieces or self._items)

    def feed(self, event: Any) -> str:
        kind = event.get("type")
        if kind == "response.output_text.delta":
            text = "" if self._in_aside else string(event.get("delta"))
            if not text:
                return ""
            if self._needs_separator:
                text = _BETWEEN_MESSAGES + text
                self._needs_separator = False
            self._pieces.append(text)
            return text
        if kind == "response.output_item.added":
            self._started = True
            if event["item"].get("type") == "function_call":
                self._begin_call(event["item"])
            if event["item"].get("type") == "message":
                self._needs_separator = bool(self._pieces)
                self._in_aside = self._is_aside(event["item"])
        elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
            thought = (event.get("item_id"), event.get("summary_index"), event.get("content_index"))
            self.add_reasoning(string(event.get("delta")), thought)
        elif kind == "response.function_call_arguments.delta":
            call = self._calls.get(event.get("item_id"), {})
            self.add_arguments(call.get("call_id"), call.get("name"), string(event.get("delta")))
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self.closed = True
            status = event["response"].get("status") or kind.removeprefix("response.")
            self._end({**event["response"], "status": status})
        elif kind == "error" or event.get("error"):
            raise self.failure(event)
        return ""

    def whole(self, body: Any) -> None:
        if not (body.get("error") or body.get("status") == "failed" or isinstance(body["output"], list)):
            raise TypeError("output is not a list")
        self._end(body)

    def _begin_call(self, item: Any) -> None:
        # A call that repeats an id gets another in the end, so its arguments are not passed on as they come.
        is_repeat = any(call.get("call_id") == item.get("call_id") for call in self._calls.values())
        self._calls[item.get("id")] = {} if is_repeat else item

    def _take_notes(self, item: Any) -> None:
        """Take in the citations and logprobs of a message."""
        for part in item.get("content") or ():
            text = string(part.get("text"))
            self.citations += filter(
                None, [openai_citation(each, text) for each in part.get("annotations") or ()]
            )
            for each in part.get("logprobs") or ():
                self.add_logprob(each.get("token"), each.get("logprob"))

    def _is_aside(self, item: Any) -> bool:
        """Whether this is a remark that the model makes before a typed value. It is left out of the text."""
        return self._typed and item.get("phase") == "commentary"

    def _end(self, response: Any) -> None:
        self.finished = True
        self._response = response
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
        # Items from the stream's events are preferred, because they have the encrypted reasoning.
        # An item that was cut off has no event, so it is taken from the final response.
        output = response.get("output") or []
        if len(output) > len(self._items):
            done = {item.get("id"): item for item in self._items if item.get("id")}
            self._items = [done.get(item.get("id"), item) for item in output]
        if self.usage is not None:
            self.usage = with_extras(self.usage, self.wire.price, searches=sum(map(_is_search, self._items)))
        if response.get("error") or response.get("status") == "failed":
            raise self.failure(response.get("error"))

    def _raise_if_unusable(self, messages: list[Any]) -> None:
        content = [part for item in messages for part in item.get("content") or ()]
        refusal = "".join(string(part.get("refusal")) for part in content)
        if refusal:
            raise self.refusal(refusal)
        status = self._response.get("status")
        reason = (self._response.get("incomplete_details") or {}).get("reason")
        if reason == "content_filter":
            raise self.refusal("a content filter stopped the reply", "content_filter")
        reached_limit = status == "incomplete" and reason in (None, "max_output_tokens")
        if status not in (None, "completed") and not reached_limit:
            raise IncompleteReplyError(f"The reply ended early ({reason or status}).", retryable=True)

    def _was_cut_off(self) -> bool:
        if self._response.get("status") == "incomplete":
            return True
        # llama.cpp calls a reply completed even when it ran into the limit.
        return bool(self._limit and self.usage and self.usage.output_tokens >= self._limit)

    def message(self) -> Message:
        items = self._items
        messages = [item for item in items if item["type"] == "message"]
        self._raise_if_unusable(messages)
        answers = [item for item in messages if not self._is_aside(item)]
        for item in answers:
            self._take_notes(item)
        texts = list(map(_text, answers))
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
        text_has_no_item = self._pieces and not messages  # An echo of the items would lose that text.
        echo = {} if plain or text_has_no_item else {"items": _items_to_echo(items)}
        text = _BETWEEN_MESSAGES.join(filter(None, texts)) or "".join(self._pieces)
        return self.reply(text, calls, reasoning, self._was_cut_off(), echo)
