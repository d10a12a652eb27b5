"""Anthropic's Messages API."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.parts import Image
from espy._values.request import Request, Schema
from espy._values.usage import Usage
from espy.errors import ContextOverflowError, IncompleteReplyError
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, legal_name, pair_calls, parts
from espy.providers.wires.sdks import ANTHROPIC
from espy.providers.wires.strict import as_object, for_anthropic
from espy.providers.wires.wire import Decoder, Wire, arguments, count, dump, string, tool_call

DEFAULT_MAX_TOKENS = 8192
_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CANNOT_BE_FORCED = re.compile(r"(sonnet|opus)-5[-.]5|fable")
# Across one request, the API compiles no more strict tools, optional properties or unions than these.
_STRICT_ROOM = (20, 24, 16)
# Above this the SDK insists on streaming, as the reply could outlast the connection.
_MOST_UNSTREAMED_TOKENS = 21_333


class Messages(Wire):
    sdk = ANTHROPIC
    path = "/v1/messages"
    params = frozenset({"max_tokens", "stop", "reasoning_effort", "extra_body"})

    def can_force(self, params: Mapping[str, Any]) -> bool:
        return super().can_force(params) and not _CANNOT_BE_FORCED.search(self.model)

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        limit = params.get("max_tokens", DEFAULT_MAX_TOKENS)
        fields: dict[str, Any] = {"model": self.model, "max_tokens": limit}
        if "cache_control" not in self.refused:
            fields["cache_control"] = {"type": "ephemeral"}
        if stream or limit > _MOST_UNSTREAMED_TOKENS:
            fields["stream"] = True
        if stops := [stop for stop in params.get("stop", ()) if stop.strip()]:
            fields["stop_sequences"] = stops
        if request.system and not request.system.isspace():
            fields["system"] = request.system
        config = {"effort": params["reasoning_effort"]} if "reasoning_effort" in params else {}

        messages = pair_calls(request.messages, _ID)
        room = _STRICT_ROOM
        if request.output:
            form, needs = self.schema_once(request.output, "output", _format)
            if isinstance(form, Message):
                messages = [*messages, form]
            else:
                config["format"], room = form, _less(room, needs)
        if config:
            fields["output_config"] = config

        tools = []
        for tool in request.tools:
            loose, strict, needs = self.schema_once(tool, "tool", _tool)
            if strict and min(left := _less(room, needs)) >= 0:
                room, loose = left, strict
            tools.append(loose)
        if tools and (choice := request.tool_choice):
            kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
            fields["tool_choice"] = {"type": kind} if kind else {"type": "tool", "name": choice}
        elif not tools and (used := {call.name for each in messages for call in each.tool_calls}):
            # Calls in the history need their tools declared, even when none is on offer.
            names = sorted(set(map(legal_name, used)))
            tools = [dump({"name": name, "input_schema": as_object({})}) for name in names]
            fields["tool_choice"] = {"type": "none"}

        prefix = _Prefix(dump(fields.get("system")), *tools, dump(params.get("extra_body", {}).get("tools")))
        self._add_turns(messages, prefix)
        return self.body(fields, params, tools, prefix.turns.copy()), MessagesDecoder(self, prefix)

    def _add_turns(self, messages: Sequence[Message], prefix: _Prefix) -> None:
        """Add turns that alternate, and that begin and end with the user's."""
        turns, heard, key = prefix.turns, [], self.provider
        for message in messages:
            turn = memo_of(message).get(key)
            if turn is None:
                turn = memo_of(message)[key] = _turn(message)
            if message.role != "assistant":
                if turn:
                    heard.append(turn)
            elif turn:
                turns.append(heard[0] if len(heard) == 1 else _merge(heard))
                heard = []
                if message.echo:
                    signed_after, signed = self._signed(message)
                    turn = signed if signed and signed_after == prefix.digest() else turn
                turns.append(turn)
        turns.append(_merge(heard))

    def _signed(self, message: Message) -> tuple[object, bytes]:
        """The digest of all that came before a reply, and its turn with the thinking blocks in."""
        found: tuple[object, bytes] | None = memo_of(message).get(self.author)
        if found is None:
            echo, calls = self.echo(message), map(_tool_use, message.tool_calls)
            blocks = [
                next(calls) if block["type"] == "tool_use" else block for block in echo.get("blocks", ())
            ]
            turn = dump({"role": "assistant", "content": blocks}) if blocks else b""
            found = memo_of(message)[self.author] = (echo.get("after"), turn)
        return found


class _Prefix:
    """The turns so far. A thinking block is valid only after the very bytes that it first came after."""

    def __init__(self, *preamble: bytes) -> None:
        self.turns: list[bytes] = []
        self._digest, self._counted = zlib.crc32(b"".join(preamble)), 0

    def digest(self) -> int:
        for turn in self.turns[self._counted :]:
            self._digest = zlib.crc32(turn, self._digest)
        self._counted = len(self.turns)
        return self._digest


_USER = b'{"role":"user","content":[%b]}'


def _merge(heard: list[bytes]) -> bytes:
    if len(heard) < 2:
        return heard[0] if heard else _turn(GO_ON)
    return _USER % b",".join(turn[_USER.index(b"%") : -2] for turn in heard)


def _turn(message: Message) -> bytes:
    content = parts(message, speaker=True)
    blocks = [_block(part) for part in content if not (isinstance(part, str) and part.isspace())]
    if message.role == "assistant":
        blocks += map(_tool_use, message.tool_calls)
        return dump({"role": "assistant", "content": blocks}) if blocks else b""
    if message.role == "tool":
        result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": blocks or NO_OUTPUT}
        if blocks and not message.images:
            result["content"] = message.text
        elif message.is_error:  # An error result takes text only.
            result["content"] = message.text.strip() or NO_OUTPUT
        blocks = [{**result, "is_error": True} if message.is_error else result]
    elif message.role == "system":
        blocks = [_block(f"<system>\n{block['text']}\n</system>") for block in blocks]
    return _USER % dump(blocks)[1:-1] if blocks else b""


def _block(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.data is None:
        return {"type": "image", "source": {"type": "url", "url": part.url}}
    data = base64.b64encode(part.data).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": data}}


def _tool_use(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": legal_name(call.name), "input": arguments(call)}


def _less(room: tuple[int, int, int], needs: tuple[int, int, int]) -> tuple[int, int, int]:
    return room[0] - needs[0], room[1] - needs[1], room[2] - needs[2]


def _tool(tool: Schema) -> tuple[bytes, bytes, tuple[int, int, int]]:
    fields = {"name": tool.name, **({"description": tool.description} if tool.description else {})}
    loose = dump({**fields, "input_schema": as_object(tool.parameters)})
    if (strict := for_anthropic(tool.parameters)) is None:
        return loose, b"", (0, 0, 0)
    needs = (1, strict.optionals, strict.unions)
    return loose, dump({**fields, "input_schema": strict.schema, "strict": True}), needs


def _format(output: Schema) -> tuple[dict[str, Any] | Message, tuple[int, int, int]]:
    """The output format; or, as it has no loose form, an instruction where the schema cannot be strict."""
    schema = (
        {"description": output.description, **output.parameters} if output.description else output.parameters
    )
    strict = for_anthropic(schema, lenient=True)
    if strict and min(_less(_STRICT_ROOM, needs := (0, strict.optionals, strict.unions))) >= 0:
        return {"type": "json_schema", "schema": strict.schema}, needs
    ask = "Give your final answer as one JSON object that fits this JSON Schema, with no other text or fence:"
    return Message("user", f"{ask}\n{dump(schema).decode()}"), (0, 0, 0)


_DELTA_FIELDS = {
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class MessagesDecoder(Decoder):
    def __init__(self, wire: Wire, prefix: _Prefix) -> None:
        super().__init__(wire)
        self._prefix = prefix
        self._blocks: list[dict[str, Any]] = []
        self._pieces: list[dict[str, list[str]]] = []
        self._by_index: dict[object, dict[str, list[str]]] = {}
        self._counts: dict[str, Any] = {}
        self._stop: Any = {}

    @property
    def started(self) -> bool:
        return bool(self._blocks)

    def feed(self, event: Any) -> str:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta, pieces = event["delta"], self._by_index[event.get("index")]
            if delta["type"] == "text_delta":
                pieces["text"].append(text := string(delta["text"]))
                return text
            if field := _DELTA_FIELDS.get(delta["type"]):
                pieces.setdefault(field, []).append(string(delta[field]))
        elif kind == "content_block_start":
            block = dict(event["content_block"])
            self._blocks.append(block)
            self._pieces.append({"text": []} if block["type"] == "text" else {})
            self._by_index[event.get("index")] = self._pieces[-1]
            if block["type"] == "text":
                return string(block.get("text"))
        elif kind == "message_start":
            self._count(event["message"].get("usage"))
        elif kind == "message_delta":
            self._stop = event["delta"] if event["delta"].get("stop_reason") else self._stop
            self._count(event.get("usage"))
        elif kind == "message_stop":
            self.finished = self.closed = True
        elif kind == "error" or event.get("error"):
            raise self.failure(event)
        return ""

    def whole(self, body: Any) -> None:
        if body.get("error"):
            raise self.failure(body)
        self._blocks, self._stop, self.finished = list(map(dict, body["content"])), body, True
        self._count(body.get("usage"))

    def _count(self, usage: Any) -> None:
        counts = self._counts
        counts.update((name, value) for name, value in (usage or {}).items() if value is not None)
        read, written = count(counts, "cache_read_input_tokens"), count(counts, "cache_creation_input_tokens")
        whole_input, output = count(counts, "input_tokens") + read + written, count(counts, "output_tokens")
        if whole_input or output:
            self.usage = Usage(
                requests=1,
                input_tokens=whole_input,
                output_tokens=output,
                cached_tokens=read,
                cache_write_tokens=written,
                reasoning_tokens=count(counts, "output_tokens_details", "thinking_tokens"),
                cost=self.wire.price,
            )

    def message(self) -> Message:
        reason = self._stop.get("stop_reason")
        if reason == "refusal":
            details = self._stop.get("stop_details") or {}
            raise self.refusal(
                str(details.get("explanation") or details.get("category") or "no reason given")
            )
        if reason in ("schema_enforcement_failed", "pause_turn"):
            raise IncompleteReplyError(f"The reply cannot be used ({reason}).", code=reason, retryable=True)
        if reason == "model_context_window_exceeded" and not self._blocks:
            raise ContextOverflowError(
                "The conversation leaves no room for a reply. Shorten it.", code=reason
            )
        for block, pieces in zip(self._blocks, self._pieces, strict=False):
            if written := "".join(pieces.pop("partial_json", ())):
                block["input"] = written if block["type"] == "tool_use" else tool_call(1, "", written).args
            block.update((field, string(block.get(field)) + "".join(each)) for field, each in pieces.items())

        texts, thoughts, calls, kept, sealed = [], [], [], [], False
        for block in self._blocks:
            if block["type"] == "text":
                texts.append(text := string(block.get("text")))
                kept += [_block(text)] if text.strip() else []
            elif block["type"] == "tool_use":
                calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
                kept.append({"type": "tool_use"})
            else:
                thoughts.append(string(block.get("thinking")))
                if block["type"] != "thinking" or block.get("signature"):
                    kept.append(block)
                    sealed = True
        echo = {"after": self._prefix.digest(), "blocks": kept} if sealed else {}
        cut_off = reason in ("max_tokens", "model_context_window_exceeded")
        return self.reply("".join(texts), calls, "\n\n".join(filter(None, thoughts)), cut_off, echo)
