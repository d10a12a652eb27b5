"""The base classes of every wire: a `Wire` encodes a request, and its `Decoder` decodes the reply.

A wire is the JSON format of one API. It does no I/O, so it can be tested with plain data.
"""

from __future__ import annotations

import copy
import json
import math
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from typing import Any, ClassVar, Literal, Self

from pydantic_core import PydanticSerializationError, from_json, to_json

from espy._values.deltas import Delta
from espy._values.memo import memo_of
from espy._values.messages import Citation, Message, ToolCall
from espy._values.prices import ListPrice, Price
from espy._values.request import OUTPUT_LIMIT_FIELDS, Request, Schema
from espy._values.usage import REFUSED, Usage
from espy.errors import ProviderError, RefusalError
from espy.providers.failures import reported
from espy.providers.wires.quirks import Quirks
from espy.providers.wires.sdks import Sdk
from espy.providers.wires.think_tags import split_thinking

_MAX_ARGUMENT_DEPTH = 100
_NO_THOUGHT = object()
ECHO_VERSION = 1
ANY_ID = re.compile(r"[!-~]{1,256}")
"""The ids of tool calls that an API accepts if it sets no rule for them."""
_RESPONSE_FIELDS = {"response_id": ("id", "responseId"), "response_model": ("model", "modelVersion")}


def dump(value: object) -> bytes:
    """`value` as compact JSON."""
    try:
        return to_json(value, inf_nan_mode="null")
    except PydanticSerializationError:  # A lone surrogate, as in a file name that is not UTF-8.
        return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")


def arguments(call: ToolCall) -> dict[str, Any]:
    """A past call's arguments, to send back. Servers reject arguments that are not a JSON object."""
    return call.args if call.malformed is None else {"invalid_json": call.malformed}


def tool_call(id: object, name: object, written: object) -> ToolCall:
    """A `ToolCall` from what a server sent. The id may be missing, and the arguments may be anything."""
    id = str(id) if id else f"call_{os.urandom(12).hex()}"
    name = string(name)
    args = _parse_arguments(written)
    if isinstance(args, dict) and _is_shallow(args, _MAX_ARGUMENT_DEPTH):
        return ToolCall(id, name, args)
    text = written if isinstance(written, str) else dump(written).decode()
    return ToolCall(id, name, malformed=text)


def _parse_arguments(written: object) -> object:
    """The value that the model wrote, or `None` if it is not valid JSON. Nothing at all means `{}`."""
    if not isinstance(written, str):
        return {} if written is None else written
    if written.strip() in ("", "null"):
        return {}
    try:
        value = from_json(written, allow_inf_nan=False)
        # Some models encode the arguments twice.
        return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value
    except ValueError:
        return None


def _is_shallow(value: object, levels: int) -> bool:
    """Whether `value` is nested at most `levels` deep."""
    if not isinstance(value, dict | list):
        return True
    children = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(child, levels - 1) for child in children)


def string(value: object) -> str:
    """A text field of a reply, where null counts as empty. Any other type raises `TypeError`."""
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError(f"expected text, found {type(value).__name__}")


def count(counts: object, *path: str) -> int:
    """The token count under the keys in `path`, or 0 if it is missing or is not a plausible number."""
    for key in path:
        counts = counts.get(key) if isinstance(counts, dict) else None
    return int(counts) if isinstance(counts, int | float) and 0 < counts < 2**53 else 0


def openai_citation(fields: Mapping[str, Any], text: str) -> Citation | None:
    """The citation in an annotation of `text` on one of OpenAI's wires, if it holds one."""
    source = string(fields.get("url") or fields.get("filename"))
    words = string(fields.get("content")) or text[count(fields, "start_index") : count(fields, "end_index")]
    return Citation(source, string(fields.get("title")) or None, words or None) if source else None


def _fingerprint(text: str, calls: Sequence[ToolCall]) -> int:
    """A checksum that shows whether a reply was edited. It leaves out call ids, which mending may change."""
    said = [text, [(call.name, call.args, call.malformed) for call in calls]]
    try:
        return zlib.crc32(json.dumps(said, sort_keys=True).encode())
    except (TypeError, ValueError):  # The arguments were edited into something that is not JSON.
        return -1


class Wire(ABC):
    """Encodes the requests of one model. A subclass sets `sdk`, `path` and `params`, and writes `encode`.

    Attributes:
        sdk: The SDK whose client sends the requests.
        path: Where requests go, after the base URL.
        params: The names in `catalog.PARAMS` that this wire can send.
        history_field: The field of the request that holds the conversation.
        provider: The provider's name, for messages and cache keys. What differs by provider is in `quirks`.
        author: Identifies this model on this server. An echo goes back only to the author that wrote it,
            because no other model can read its encrypted reasoning.
        refused: The fields that the server has rejected, which its requests leave out.
        usage_is_optional: Whether a server that speaks it may leave the usage out of a stream.
    """

    sdk: ClassVar[Sdk]
    path: ClassVar[str]
    params: ClassVar[frozenset[str]]
    history_field: ClassVar[bytes] = b"messages"
    usage_is_optional: ClassVar[bool] = False

    def __init__(
        self, provider: str, model: str, origin: str, price: Price | ListPrice, quirks: Quirks
    ) -> None:
        self.provider = provider
        self.model = model
        self.price = price
        self.quirks = quirks
        self.author = f"{provider}:{model}@{zlib.crc32(origin.encode()):08x}"
        self.refused = frozenset(quirks.lacks)

    def without(self, refused: AbstractSet[str]) -> Self:
        """This wire, for requests that must do without these too."""
        if not refused:
            return self
        wire = copy.copy(self)
        wire.refused = self.refused | refused
        return wire

    @abstractmethod
    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        """The request's body, and a decoder for its reply."""

    def request_path(self, stream: bool) -> str:
        """Where this request goes. Override it for an API whose path names the model or asks for a stream."""
        return self.path

    def can_force(self, params: Mapping[str, Any]) -> bool:
        """Whether the model accepts a `tool_choice` that makes it call a tool."""
        return "tool_choice" not in self.refused

    @property
    def takes_a_format(self) -> bool:
        """Whether the server can be told that the reply must be JSON."""
        return self.refused.isdisjoint(("json_schema", "response_format"))

    @property
    def must_alternate(self) -> bool:
        """Whether the model takes only turns of the user and the assistant, one after the other."""
        return not self.refused.isdisjoint(("repeated_roles", "system_role"))

    def openai_schema(self, schema: Schema, use: str, encode: Callable[[Schema, bool], Any]) -> Any:
        """`encode(schema, strict)`, cached on the schema."""
        strict = "strict" not in self.refused
        return self.schema_once(schema, use if strict else f"loose {use}", lambda _: encode(schema, strict))

    def echo(self, message: Message) -> Mapping[str, Any]:
        """What the provider wants back with one of its earlier replies, such as encrypted reasoning.

        It is empty if another model wrote the message, or if the message has been edited since.
        """
        echo = message.echo
        if not echo or echo.get("by") != self.author or echo.get("version") != ECHO_VERSION:
            return {}
        return echo if echo.get("of") == _fingerprint(message.text, message.tool_calls) else {}

    def encode_once(self, messages: Sequence[Message], encode: Callable[[Message], bytes]) -> list[bytes]:
        """Each message's bytes. They are cached on the message, for every later request and fork."""
        provider = self.provider

        def look_up_or_encode(message: Message) -> bytes:
            # All of a provider's models share the bytes, unless they hold an echo for one model.
            key = self.author if message.echo else provider
            memo = memo_of(message)
            if key not in memo:
                memo[key] = encode(message)
            encoded: bytes = memo[key]
            return encoded

        # The first look-up nearly always succeeds, and saves a function call for each message.
        return [memo_of(message).get(provider) or look_up_or_encode(message) for message in messages]

    def schema_once(self, schema: Schema, use: str, encode: Callable[[Schema], Any]) -> Any:
        """`encode(schema)`, cached on the schema. `use` tells a tool's form from an output's."""
        key = f"{self.path} {use}"
        if key not in memo_of(schema):
            memo_of(schema)[key] = encode(schema)
        return memo_of(schema)[key]

    def body(
        self, fields: dict[str, Any], params: Mapping[str, Any], tools: list[bytes], history: list[bytes]
    ) -> bytes:
        """A request's JSON, from its fields and its encoded tools and messages, with `extra_body` applied.

        `history` must not be empty. This changes both `fields` and `history`.
        """
        for name, value in params.get("extra_body", {}).items():
            if name == "tools":
                tools = [*tools, *map(dump, value or ())]
            elif value is None:
                fields.pop(name, None)
            elif isinstance(value, Mapping) and isinstance(fields.get(name), dict):
                fields[name] = {**fields[name], **value}
            elif name in OUTPUT_LIMIT_FIELDS and isinstance(value, int):
                # A budget may have lowered max_tokens.
                fields[name] = min(value, params.get("max_tokens") or value)
            else:
                fields[name] = value
        opening = dump(fields).removesuffix(b"}")
        if fields:
            opening += b","
        if tools:
            opening += b'"tools":[%b],' % b",".join(tools)
        # The rest of the JSON is attached to the first and last message, so a long history is copied once.
        history[0] = b'%b"%b":[%b' % (opening, self.history_field, history[0])
        history[-1] += b"]}"
        return b",".join(history)


class Decoder(ABC):
    """Builds one reply, from the events of a stream (`feed`) or from a whole body (`whole`).

    A subclass need not check the shape of the JSON. If it raises one of `failures.MALFORMED`, such as
    `KeyError`, the caller reports a reply that was not understood.
    """

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.usage: Usage | None = None
        self.finished = False
        """Whether the reply's content is complete. Its usage may still be to come."""
        self.closed = False
        """Whether the stream's last event has come, so that reading can stop."""
        self.deltas: list[Delta] | None = None
        """The deltas that the caller has yet to take. It sets this to a list if it wants them."""
        self.response: dict[str, str] = {}
        """What the server has said of its reply: its `response_id` and its `response_model`."""
        self.citations: list[Citation] = []
        self._logprobs: list[tuple[str, float]] = []
        self._last_thought: object = _NO_THOUGHT

    @property
    @abstractmethod
    def started(self) -> bool:
        """Whether any output has come."""

    @abstractmethod
    def feed(self, event: Any) -> str:
        """Take in one event, and return the text that it adds to the reply."""

    @abstractmethod
    def whole(self, body: Any) -> None:
        """Take in a reply that was not streamed."""

    @abstractmethod
    def message(self) -> Message:
        """The finished reply."""

    def add_reasoning(self, text: str, thought: object = None) -> None:
        """Pass on a piece of reasoning. A blank line comes before it if `thought` is not the last piece's."""
        if text and self.deltas is not None:
            is_new_thought = self._last_thought not in (_NO_THOUGHT, thought)
            self._last_thought = thought
            self.deltas.append(Delta(f"\n\n{text}" if is_new_thought else text))

    def add_arguments(self, call_id: object, name: object, text: str) -> None:
        """Pass on a piece of a call's arguments. The engine sees to a call that has no id from the server."""
        if text and call_id and self.deltas is not None:
            self.deltas.append(Delta(text, str(call_id), string(name)))

    def add_logprob(self, token: object, logprob: object) -> None:
        if isinstance(logprob, int | float) and math.isfinite(logprob):
            self._logprobs.append((string(token), logprob))

    def identify(self, data: Any) -> None:
        """Note the reply's id and model, if this event or body has them. The wires differ little here."""
        said = data.get("response") or data.get("message") or data
        if not isinstance(said, dict):
            return
        for field, names in _RESPONSE_FIELDS.items():
            for name in names:
                if said.get(name) and isinstance(said[name], str):
                    self.response[field] = said[name]

    def failure(self, body: Any) -> ProviderError:
        """The error for a failure that the server reported under a 200 status."""
        error = reported(body)
        if self.finished and self.usage:
            error.usage = self.usage
        elif not self.started:
            error.usage = REFUSED
        # Otherwise the model has run, and the usage stays unknown.
        return error

    def refusal(self, reason: str, code: str = "refusal") -> RefusalError:
        return RefusalError(f"The model declined to answer: {reason}", code=code, usage=self.usage)

    def reply(
        self, text: str, calls: Sequence[ToolCall], reasoning: str, cut_off: bool, echo: Mapping[str, Any]
    ) -> Message:
        """The assistant's message. `cut_off` says that it reached the limit on output tokens."""
        calls = _with_unique_ids(calls)
        split = split_thinking(text, may_be_unclosed=cut_off or bool(calls))
        if split is not None:
            text = split.answer
            reasoning = "\n\n".join(filter(None, (reasoning, split.thinking)))
        finish_reason: Literal["tool_calls", "stop"] = "tool_calls" if calls else "stop"
        if echo:
            echo = {"version": ECHO_VERSION, "by": self.wire.author, "of": _fingerprint(text, calls), **echo}
        return Message(
            "assistant",
            text,
            tool_calls=calls,
            usage=self.usage,
            finish_reason="length" if cut_off else finish_reason,
            reasoning=reasoning or None,
            echo=echo or None,
            citations=dict.fromkeys(self.citations),
            logprobs=self._logprobs,
        )


def _with_unique_ids(calls: Sequence[ToolCall]) -> list[ToolCall]:
    """`calls`, with a new id for each that repeats one. Results and approvals find their call by its id."""
    unique: dict[str, ToolCall] = {}
    for call in calls:
        if call.id in unique:
            call = tool_call(None, call.name, call.malformed or call.args)
        unique[call.id] = call
    return list(unique.values())
