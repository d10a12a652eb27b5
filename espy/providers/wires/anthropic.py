"""The wire of Anthropic's Messages API."""

from __future__ import annotations

import base64
import re
import zlib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import attrs
from pydantic_core import from_json

from espy._values.deltas import SHOW_REASONING
from espy._values.memo import memo_of
from espy._values.messages import Citation, Message, ToolCall
from espy._values.parts import File, Image, Part
from espy._values.prices import ListPrice, Price, with_extras
from espy._values.request import PAUSED, PAUSED_REPLY, Request, Schema
from espy._values.usage import Usage
from espy.errors import ContextOverflowError, IncompleteReplyError
from espy.providers.wires.marking import Marker, marker_for
from espy.providers.wires.mending import GO_ON, NO_OUTPUT, in_words, legal_name, pair_calls, parts
from espy.providers.wires.sdks import ANTHROPIC
from espy.providers.wires.strict import as_object, for_anthropic
from espy.providers.wires.wire import Decoder, Wire, arguments, count, dump, string, tool_call

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MARKABLE = ("text", "image", "document", "tool_use", "tool_result")
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_CANNOT_BE_FORCED = re.compile(r"(sonnet|opus)-5[-.]5|fable")
_THINKS_UNASKED = re.compile(r"claude-[a-z]+-[5-9]")
_PROVIDER_TOOLS: dict[str, dict[str, Any]] = {
    # Only the results of a direct search get cited. By default the model would search from its code.
    "web_search": {"type": "web_search_20260318", "allowed_callers": ["direct"]},
    "code_execution": {"type": "code_execution_20260120"},
}
_CITING = b',"citations":{"enabled":true}'
# Above this limit the SDK requires streaming, because the connection could time out before the reply.
_MOST_UNSTREAMED_TOKENS = 21_333


@attrs.frozen
class _StrictSize:
    """What the API counts in the strict schemas of one request."""

    tools: int = 0
    optionals: int = 0
    unions: int = 0

    def __add__(self, other: _StrictSize) -> _StrictSize:
        return _StrictSize(
            self.tools + other.tools, self.optionals + other.optionals, self.unions + other.unions
        )

    def is_allowed(self) -> bool:
        return self.tools <= 20 and self.optionals <= 24 and self.unions <= 16


@attrs.frozen
class _Tool:
    """A tool's JSON in both forms. `strict` is empty if its schema has no strict form."""

    loose: bytes
    strict: bytes = b""
    size: _StrictSize = _StrictSize()


@attrs.frozen
class _Output:
    """How to ask for a typed output: with a strict `format`, or else with an `instruction` in words."""

    format: dict[str, Any] | None = None
    instruction: Message | None = None
    size: _StrictSize = _StrictSize()


_NO_OUTPUT_SCHEMA = _Output()


class Messages(Wire):
    sdk = ANTHROPIC
    path = "/v1/messages"
    params = frozenset({"max_tokens", "stop", "reasoning_effort", SHOW_REASONING, "extra_body"})

    def can_force(self, params: Mapping[str, Any]) -> bool:
        return super().can_force(params) and not _CANNOT_BE_FORCED.search(self.model)

    @property
    def takes_a_format(self) -> bool:
        return super().takes_a_format and "strict" not in self.refused  # Its format is always strict.

    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        output = _NO_OUTPUT_SCHEMA
        if request.output:
            output = self.schema_once(request.output, "output forms", _output)
        fields = self._fields(request, params, output, stream)
        messages = pair_calls(request.messages, _ID)
        marker = marker_for(self, request, params)
        ends = marker.ends(request, messages, lambda start: pair_calls(start, _ID)) if marker else []
        if output.instruction is not None:
            messages = [*messages, output.instruction]

        if request.tools:
            tools = self._tools(request.tools, output.size)
            if request.tool_choice:
                fields["tool_choice"] = _tool_choice(request.tool_choice)
        else:
            # The API requires the tools of earlier calls to be declared, even when none may be called now.
            tools = _tools_called_in(messages)
            if tools:
                fields["tool_choice"] = {"type": "none"}

        extra_tools = params.get("extra_body", {}).get("tools")
        prefix = _Prefix(dump(fields.get("system")), *tools, dump(extra_tools))
        self._add_turns(messages, prefix, cites=output.format is None)
        turns = prefix.turns.copy()  # The marks go on a copy, so that they never change the checksum.
        if marker is not None:
            if marker.marks_system and "system" in fields:
                fields["system"] = marker.on_content(fields["system"])
            elif marker.marks_system and tools:
                tools[-1] = dump(marker.on(from_json(tools[-1])))
            for end in ends:
                _mark_before(messages[end:], turns, marker)
            params = marker.with_ending(params)
        decoder = MessagesDecoder(self, prefix)
        paused = request.hints.get(PAUSED_REPLY)
        if paused is not None and self._signed(paused):
            turns.append(self._signed(paused))
            decoder.go_on_from(paused)
        if any(tool.name == "code_execution" for tool in request.provider_tools):
            container = self._container([*request.messages, paused] if paused else request.messages)
            if container is not None:
                fields["container"] = container
        return self.body(fields, params, tools, turns), decoder

    def _container(self, messages: Sequence[Message]) -> str | None:
        """The id of the container that the conversation's code last ran in, unless it has expired."""
        for message in reversed(messages):
            container = self.echo(message).get("container")
            if container:
                return None if _has_expired(container) else string(container["id"])
        return None

    def _fields(
        self, request: Request, params: Mapping[str, Any], output: _Output, stream: bool
    ) -> dict[str, Any]:
        """The request's fields, apart from its tools and messages."""
        limit = params.get("max_tokens", self.quirks.longest_reply)
        fields: dict[str, Any] = {"model": self.model, "max_tokens": limit}
        if "cache_control" not in self.refused:
            fields["cache_control"] = {"type": "ephemeral"}
        if stream or limit > _MOST_UNSTREAMED_TOKENS:
            fields["stream"] = True
        stops = [stop for stop in params.get("stop", ()) if stop.strip()]
        if stops:
            fields["stop_sequences"] = stops
        if request.system and not request.system.isspace():
            fields["system"] = request.system
        if params.get(SHOW_REASONING) and self._will_think(request, params):
            fields["thinking"] = {"type": "adaptive", "display": "summarized"}
        config = {"effort": params["reasoning_effort"]} if "reasoning_effort" in params else {}
        if output.format is not None:
            config["format"] = output.format
        if config:
            fields["output_config"] = config
        return fields

    def _will_think(self, request: Request, params: Mapping[str, Any]) -> bool:
        """Whether the model thinks in any case. Listening to its reasoning must not make it start to."""
        asked = params.get("extra_body", {}).get("thinking")
        if isinstance(asked, Mapping):
            return asked.get("type") in ("adaptive", "enabled")
        return request.tool_choice in (None, "auto", "none") and bool(_THINKS_UNASKED.search(self.model))

    def _tools(self, schemas: Sequence[Schema], used: _StrictSize) -> list[bytes]:
        """Each tool's JSON. A tool is strict if the request then stays within the API's limits."""
        tools = []
        for schema in schemas:
            tool: _Tool = self.schema_once(schema, "tool forms", _tool)
            total = used + tool.size
            if tool.strict and total.is_allowed() and "strict" not in self.refused:
                used = total
                tools.append(tool.strict)
            else:
                tools.append(tool.loose)
        return tools

    def _add_turns(self, messages: Sequence[Message], prefix: _Prefix, *, cites: bool) -> None:
        """Add the messages to `prefix` as alternating turns that begin and end with the user's.

        `cites` asks for citations of their files. The API refuses that beside a strict output format.
        """
        turns = prefix.turns
        key = self.provider
        user_turns: list[bytes] = []  # Those since the assistant's last turn.
        for index, message in enumerate(messages):
            turn = memo_of(message).get(key)
            if turn is None:
                turn = memo_of(message)[key] = _turn(message)
            if not turn:
                continue
            if message.role != "assistant":
                # Text in a user's turn has its quotes escaped, so only the field itself can match.
                user_turns.append(turn if cites or not message.files else turn.replace(_CITING, b""))
                continue
            turns.append(user_turns[0] if len(user_turns) == 1 else _merge(user_turns))
            user_turns = []
            if message.echo:
                signed = self._signed(message, self._abandoned_calls(messages, index))
                if signed and message.echo.get("after") == prefix.digest():
                    turn = signed
            turns.append(turn)
        turns.append(_merge(user_turns))

    def _abandoned_calls(self, messages: Sequence[Message], index: int) -> tuple[str, ...]:
        """The ids of the calls in one reply that the server was to run itself, and now never will.

        It runs such a call once the results of the reply's other calls come, and starts its next reply with
        the result. If anything else comes between, the API rejects the call.
        """
        memo = memo_of(messages[index])
        key = f"open calls of {self.author}"
        if key not in memo:
            blocks = self.echo(messages[index]).get("blocks", ())
            answered = {block.get("tool_use_id") for block in blocks}
            calls = [block.get("id") for block in blocks if block["type"] in _SERVER_CALLS]
            memo[key] = [id for id in calls if id not in answered]
        if not memo[key]:
            return ()
        following = next((each for each in messages[index + 1 :] if each.role != "tool"), None)
        if following is None and messages[index].tool_calls:
            return ()
        blocks = self.echo(following).get("blocks", ()) if following else ()
        answered = {block.get("tool_use_id") for block in blocks}
        return tuple(id for id in memo[key] if id not in answered)

    def _signed(self, message: Message, left_out: tuple[str, ...] = ()) -> bytes:
        """A reply's turn with its thinking blocks put back, or no bytes if this model wrote none in it."""
        key = f"signed by {self.author} without {left_out}"
        signed: bytes | None = memo_of(message).get(key)
        if signed is None:
            echo = self.echo(message)
            calls = map(_tool_use, message.tool_calls)
            kept = [block for block in echo.get("blocks", ()) if block.get("id") not in left_out]
            blocks = [next(calls) if block["type"] == "tool_use" else block for block in kept]
            signed = dump({"role": "assistant", "content": blocks}) if blocks else b""
            memo_of(message)[key] = signed
        return signed


class _Prefix:
    """The turns of a request so far, with a running checksum.

    The API accepts a thinking block only if everything before it is as it was when the block was written.
    The checksum shows whether that is so.
    """

    def __init__(self, *preamble: bytes) -> None:
        self.turns: list[bytes] = []
        self._digest = zlib.crc32(b"".join(preamble))
        self._counted = 0

    def digest(self) -> int:
        for turn in self.turns[self._counted :]:
            self._digest = zlib.crc32(turn, self._digest)
        self._counted = len(self.turns)
        return self._digest


_USER_START = b'{"role":"user","content":['
_USER_END = b"]}"


def _merge(user_turns: list[bytes]) -> bytes:
    """One user turn with the blocks of all of them. If there are none, it asks the model to continue."""
    if not user_turns:
        return _turn(GO_ON)
    if len(user_turns) == 1:
        return user_turns[0]
    blocks = [turn[len(_USER_START) : -len(_USER_END)] for turn in user_turns]
    return _USER_START + b",".join(blocks) + _USER_END


def _mark_before(later: Sequence[Message], turns: list[bytes], marker: Marker) -> None:
    """Mark the last block of `turns` that comes before the messages `later`, with which they end."""
    later = [message for message in later if _turn(message)]
    replies = sum(message.role == "assistant" for message in later)
    # The mark is in this turn of the user's, or at the end of the reply before it.
    users_turn = len(turns) - 1 - 2 * replies
    same_turn = takewhile(lambda message: message.role != "assistant", later)
    later_blocks = sum(len(from_json(_turn(message))["content"]) for message in same_turn)
    for index in range(users_turn, -1, -1):
        turn = from_json(turns[index])
        blocks = turn["content"]
        for position in reversed(range(len(blocks) - later_blocks)):
            if blocks[position]["type"] in _MARKABLE:
                blocks[position] = marker.on(blocks[position])
                turns[index] = dump(turn)
                return
        later_blocks = 0


def _turn(message: Message) -> bytes:
    """One message as a turn, or no bytes if it is empty. Every role but the assistant becomes the user."""
    content = parts(message, speaker=True, text_files=True)
    blocks = [_block(part) for part in content if not (isinstance(part, str) and part.isspace())]
    if message.role == "assistant":
        blocks += map(_tool_use, message.tool_calls)
        return dump({"role": "assistant", "content": blocks}) if blocks else b""
    if message.role == "tool":
        blocks = [_tool_result(message, blocks)]
    elif message.role == "system":
        blocks = [_block(f"<system>\n{block['text']}\n</system>") for block in blocks]
    return _USER_START + dump(blocks)[1:-1] + _USER_END if blocks else b""


def _tool_result(message: Message, blocks: list[dict[str, Any]]) -> dict[str, Any]:
    content: object = blocks or NO_OUTPUT
    if blocks and not (message.images or message.files):
        content = message.text
    elif message.is_error:  # The API takes only text in an error result.
        content = "\n".join([message.text, *map(in_words, message.files)]).strip() or NO_OUTPUT
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    if message.is_error:
        result["is_error"] = True
    return result


def _block(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, File):
        return {
            "type": "document",
            "title": part.name,
            "source": _source(part),
            "citations": {"enabled": True},
        }
    return {"type": "image", "source": _source(part)}


def _source(part: Image | File) -> dict[str, Any]:
    if part.data is None:
        return {"type": "url", "url": part.url}
    if isinstance(part, File) and part.is_text:
        return {"type": "text", "media_type": "text/plain", "data": part.text}
    return {"type": "base64", "media_type": part.media_type, "data": base64.b64encode(part.data).decode()}


def _has_expired(container: Mapping[str, Any]) -> bool:
    try:
        return datetime.fromisoformat(container["expires_at"]) <= datetime.now(UTC)
    except (KeyError, TypeError, ValueError):  # The server will say.
        return False


def _citation(cited: Mapping[str, Any]) -> Citation:
    title = string(cited.get("title") or cited.get("document_title"))
    source = string(cited.get("url") or cited.get("source")) or title
    page = count(cited, "start_page_number")
    return Citation(source, title or None, string(cited.get("cited_text")) or None, page or None)


def _tool_use(call: ToolCall) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": legal_name(call.name), "input": arguments(call)}


def _tool_choice(choice: str) -> dict[str, str]:
    kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
    return {"type": kind} if kind else {"type": "tool", "name": choice}


def _tools_called_in(messages: Sequence[Message]) -> list[bytes]:
    """A bare declaration of each tool that these messages call."""
    names = {call.name for message in messages for call in message.tool_calls}
    legal_names = sorted(set(map(legal_name, names)))
    return [dump({"name": name, "input_schema": as_object({})}) for name in legal_names]


def _tool(tool: Schema) -> _Tool:
    if tool.runs_at_provider:
        return _Tool(dump({**_PROVIDER_TOOLS[tool.name], "name": tool.name, **tool.parameters}))
    fields = {"name": tool.name}
    if tool.description:
        fields["description"] = tool.description
    loose = dump({**fields, "input_schema": as_object(tool.parameters)})
    strict = for_anthropic(tool.parameters)
    if strict is None:
        return _Tool(loose)
    size = _StrictSize(1, strict.optionals, strict.unions)
    return _Tool(loose, dump({**fields, "input_schema": strict.schema, "strict": True}), size)


def _output(output: Schema) -> _Output:
    """The API's output format is always strict, so any other schema is asked for in words."""
    schema = output.parameters
    if output.description:
        schema = {"description": output.description, **schema}
    strict = for_anthropic(schema, lenient=True)
    if strict:
        size = _StrictSize(0, strict.optionals, strict.unions)
        if size.is_allowed():
            return _Output(format={"type": "json_schema", "schema": strict.schema}, size=size)
    ask = "Give your final answer as one JSON object that fits this JSON Schema, with no other text or fence:"
    return _Output(instruction=Message("user", f"{ask}\n{dump(schema).decode()}"))


# For each kind of delta other than text, the field that holds its piece.
_DELTA_FIELDS = {
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def _as_one_request(usage: Usage) -> Usage:
    return attrs.evolve(usage, requests=1, cost=usage.cost, cache_savings=usage.cache_savings)


class MessagesDecoder(Decoder):
    def __init__(self, wire: Wire, prefix: _Prefix) -> None:
        super().__init__(wire)
        self._prefix = prefix
        self._blocks: list[dict[str, Any]] = []
        self._pieces: list[dict[str, list[Any]]] = []  # For each block, the streamed pieces of each field.
        self._by_index: dict[object, dict[str, list[Any]]] = {}
        self._calls: dict[object, dict[str, Any]] = {}  # The `tool_use` blocks, by their index.
        self._counts: dict[str, Any] = {}
        self._stop: Any = {}
        self._container: Any = None
        self._earlier_blocks = 0

    def go_on_from(self, paused: Message) -> None:
        """Begin with the blocks of a reply that the server paused, so that the message is the whole turn."""
        self._blocks = list(self.wire.echo(paused)["blocks"])
        self._pieces = [{} for _ in self._blocks]
        self._earlier_blocks = len(self._blocks)
        self._container = self.wire.echo(paused).get("container")
        self.citations += paused.citations

    @property
    def started(self) -> bool:
        return len(self._blocks) > self._earlier_blocks

    def feed(self, event: Any) -> str:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            pieces = self._by_index[event.get("index")]
            if delta["type"] == "text_delta":
                text = string(delta["text"])
                pieces["text"].append(text)
                return text
            self._take_delta(delta, event.get("index"))
        elif kind == "content_block_start":
            block = dict(event["content_block"])
            self._blocks.append(block)
            self._pieces.append({"text": []} if block["type"] == "text" else {})
            self._by_index[event.get("index")] = self._pieces[-1]
            if block["type"] == "text":
                return self._gap_before(len(self._blocks) - 1) + string(block.get("text"))
            if block["type"] == "thinking":
                self.add_reasoning(string(block.get("thinking")), event.get("index"))
            elif block["type"] == "tool_use" and all(
                block.get("id") != c.get("id") for c in self._calls.values()
            ):
                self._calls[event.get("index")] = block
        elif kind == "message_start":
            self._container = event["message"].get("container") or self._container
            self._count(event["message"].get("usage"))
        elif kind == "message_delta":
            if event["delta"].get("stop_reason"):
                self._stop = event["delta"]
            self._container = event["delta"].get("container") or self._container
            self._count(event.get("usage"))
        elif kind == "message_stop":
            self.finished = True
            self.closed = True
        elif kind == "error" or event.get("error"):
            raise self.failure(event)
        return ""

    def _take_delta(self, delta: Any, index: object) -> None:
        """Take in a piece of a block that is not its text."""
        pieces = self._by_index[index]
        field = _DELTA_FIELDS.get(delta["type"])
        if field:
            pieces.setdefault(field, []).append(string(delta[field]))
        elif delta["type"] == "citations_delta":
            pieces.setdefault("citations", []).append(delta["citation"])
        if field == "thinking":
            self.add_reasoning(string(delta[field]), index)
        elif field == "partial_json" and index in self._calls:
            call = self._calls[index]
            self.add_arguments(call.get("id"), call.get("name"), string(delta[field]))

    def _gap_before(self, position: int) -> str:
        """A blank line, if a tool of the provider's ran between this block of text and an earlier one."""
        for block in reversed(self._blocks[:position]):
            if block["type"] == "text":
                return ""
            if block["type"].endswith("_tool_result"):
                return "\n\n" if any(each["type"] == "text" for each in self._blocks[:position]) else ""
        return ""

    def whole(self, body: Any) -> None:
        if body.get("error"):
            raise self.failure(body)
        self._blocks += map(dict, body["content"])
        self._stop = body
        self._container = body.get("container") or self._container
        self.finished = True
        self._count(body.get("usage"))

    def _count(self, usage: Any) -> None:
        counts = self._counts
        counts.update((name, value) for name, value in (usage or {}).items() if value is not None)
        searches = count(counts, "server_tool_use", "web_search_requests")
        total = self._usage_of(counts, self.wire.price, searches)
        # The counts at the top cover only the model's own messages. A compaction or an advisor is extra.
        for step in counts.get("iterations") or ():
            if step.get("type") != "message":
                price = self.wire.price
                if isinstance(price, ListPrice) and step.get("model"):
                    price = attrs.evolve(price, model=string(step["model"]))
                total += self._usage_of(step, price, 0)
        if total.total_tokens:
            self.usage = total if total.requests == 1 else _as_one_request(total)

    def _usage_of(self, counts: Any, price: Price | ListPrice, searches: int) -> Usage:
        read = count(counts, "cache_read_input_tokens")
        written = count(counts, "cache_creation_input_tokens")
        counted = Usage(
            requests=1,
            # This API leaves cached tokens out of input_tokens, while espy includes them.
            input_tokens=count(counts, "input_tokens") + read + written,
            output_tokens=count(counts, "output_tokens"),
            cached_tokens=read,
            cache_write_tokens=written,
            reasoning_tokens=count(counts, "output_tokens_details", "thinking_tokens"),
            cost=price,
        )
        hour_writes = count(counts, "cache_creation", "ephemeral_1h_input_tokens")
        return with_extras(counted, price, hour_writes=hour_writes, searches=searches)

    def _raise_if_unusable(self, reason: str | None) -> None:
        if reason == "refusal":
            details = self._stop.get("stop_details") or {}
            raise self.refusal(
                str(details.get("explanation") or details.get("category") or "no reason given")
            )
        if reason == "schema_enforcement_failed":
            raise IncompleteReplyError(f"The reply cannot be used ({reason}).", code=reason, retryable=True)
        if reason == "model_context_window_exceeded" and not self._blocks:
            raise ContextOverflowError(
                "The conversation leaves no room for a reply. Shorten it.", code=reason
            )

    def _join_pieces(self) -> None:
        """Put the streamed pieces into their blocks, which then look like those of a whole reply."""
        for block, pieces in zip(self._blocks, self._pieces, strict=False):
            written = "".join(pieces.pop("partial_json", ()))
            if written and block["type"] == "tool_use":
                block["input"] = written
            elif written:  # A tool that the provider ran itself. Its block goes back with parsed input.
                block["input"] = tool_call(None, "", written).args
            if "citations" in pieces:
                block["citations"] = [*(block.get("citations") or ()), *pieces.pop("citations")]
            for field, texts in pieces.items():
                block[field] = string(block.get(field)) + "".join(texts)

    def message(self) -> Message:
        reason = self._stop.get("stop_reason")
        self._raise_if_unusable(reason)
        self._join_pieces()
        texts = []
        thoughts = []
        calls = []
        echoed = []
        needs_echo = reason == "pause_turn"
        for position, block in enumerate(self._blocks):
            if block["type"] == "text":
                text = string(block.get("text"))
                texts.append(self._gap_before(position) + text)
                citations = block.get("citations") or []
                self.citations += map(_citation, citations)
                # A search's citations must go back with its results. Those of a file need not.
                from_search = [each for each in citations if each.get("encrypted_index")]
                if text.strip():
                    echoed.append({**_block(text), "citations": from_search} if from_search else _block(text))
            elif block["type"] == "tool_use":
                calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
                echoed.append({"type": "tool_use"})  # Only its place is kept. The message has the call.
            else:
                thoughts.append(string(block.get("thinking")))
                # The API rejects a thinking block that has no signature.
                if block["type"] != "thinking" or block.get("signature"):
                    echoed.append(block)
                    needs_echo = True
        echo: dict[str, Any] = {"after": self._prefix.digest(), "blocks": echoed} if needs_echo else {}
        if self._container:
            echo["container"] = {name: self._container.get(name) for name in ("id", "expires_at")}
        cut_off = reason in ("max_tokens", "model_context_window_exceeded")
        reply = self.reply("".join(texts), calls, "\n\n".join(filter(None, thoughts)), cut_off, echo)
        if reason == "model_context_window_exceeded":
            text = "The model's context ran out in the middle of the reply. Shorten the conversation."
            error = IncompleteReplyError(text, code=reason)
            error.reply = reply
            raise error
        return attrs.evolve(reply, finish_reason=PAUSED) if reason == "pause_turn" and not calls else reply
