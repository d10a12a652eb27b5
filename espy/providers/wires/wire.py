"""What the three wires share. A wire only encodes and decodes: it has no client, clock or environment."""

from __future__ import annotations

import json
import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from pydantic_core import PydanticSerializationError, from_json, to_json

from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.prices import ListPrice, Price
from espy._values.request import Request, Schema
from espy._values.usage import REFUSED, Usage
from espy.errors import ProviderError, RefusalError
from espy.providers.failures import reported

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
ECHO_VERSION = 1


def dump(value: object) -> bytes:
    try:
        return to_json(value, inf_nan_mode="null")
    except PydanticSerializationError:  # A lone surrogate, as in a file name that is not UTF-8.
        return json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")


def arguments(call: ToolCall) -> dict[str, Any]:
    """A call's arguments as they are replayed. Servers reject a history in which they are no object."""
    return call.args if call.malformed is None else {"invalid_json": call.malformed}


def tool_call(id: object, name: object, written: object) -> ToolCall:
    """A call from what a server sent, which may lack an id and may have anything for arguments."""
    id, name = str(id) if id else f"call_{os.urandom(12).hex()}", string(name)
    args = {} if written is None else written
    if isinstance(args, str):
        try:
            args = from_json(args, allow_inf_nan=False) if args.strip() not in ("", "null") else {}
        except ValueError:
            args = None
    if isinstance(args, dict) and _is_shallow(args):
        return ToolCall(id, name, args)
    return ToolCall(id, name, malformed=written if isinstance(written, str) else dump(written).decode())


def _is_shallow(value: object, room: int = 100) -> bool:
    if not isinstance(value, dict | list):
        return True
    return room > 0 and all(
        _is_shallow(v, room - 1) for v in (value.values() if isinstance(value, dict) else value)
    )


def string(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    raise TypeError(f"expected text, found {type(value).__name__}")


def count(counts: object, *path: str) -> int:
    """The token count at `path`; 0 where it is missing, null or nonsense."""
    for key in path:
        counts = counts.get(key) if isinstance(counts, dict) else None
    return int(counts) if isinstance(counts, int | float) and 0 < counts < 2**53 else 0


def _fingerprint(text: str, calls: Sequence[ToolCall]) -> int:
    # Without the ids, which mending may change.
    said = [text, [(call.name, call.args, call.malformed) for call in calls]]
    try:
        return zlib.crc32(json.dumps(said, sort_keys=True).encode())
    except (TypeError, ValueError):  # Edited into something that no model wrote.
        return -1


class Wire(ABC):
    """A wire, as one model speaks it."""

    path: ClassVar[str]
    history_field: ClassVar[bytes] = b"messages"
    params: ClassVar[frozenset[str]]
    """The params that the wire has."""

    def __init__(self, provider: str, model: str, origin: str, price: Price | ListPrice) -> None:
        self.provider, self.model, self.price = provider, model, price
        # Two servers of one wire are two providers, and one model cannot read another's sealed reasoning.
        self.author = f"{provider}:{model}@{zlib.crc32(origin.encode()):08x}"
        self.refused: set[str] = set()
        """The fields that this server has been found to reject."""

    @abstractmethod
    def encode(self, request: Request, params: Mapping[str, Any], stream: bool) -> tuple[bytes, Decoder]:
        """The request's body, and a decoder for its reply."""

    def can_force(self, params: Mapping[str, Any]) -> bool:
        """Whether the model accepts a `tool_choice` that makes it call a tool."""
        return "tool_choice" not in self.refused

    def echo(self, message: Message) -> Mapping[str, Any]:
        """The message's echo, if this model wrote it and the message has not been edited since."""
        echo = message.echo
        if not echo or echo.get("by") != self.author or echo.get("version") != ECHO_VERSION:
            return {}
        return echo if echo.get("of") == _fingerprint(message.text, message.tool_calls) else {}

    def encode_once(self, messages: Sequence[Message], encode: Callable[[Message], bytes]) -> list[bytes]:
        """Each message's bytes, which are kept on the message for every later request and fork."""
        shared, own = self.provider, self.author

        def first_time(message: Message) -> bytes:
            key = own if message.echo else shared
            found: bytes | None = memo_of(message).get(key)
            if found is None:
                found = memo_of(message)[key] = encode(message)
            return found

        return [memo_of(message).get(shared) or first_time(message) for message in messages]

    def schema_once(self, schema: Schema, use: str, encode: Callable[[Schema], Any]) -> Any:
        key = f"{self.path} {use}"
        if key not in memo_of(schema):
            memo_of(schema)[key] = encode(schema)
        return memo_of(schema)[key]

    def body(
        self, fields: dict[str, Any], params: Mapping[str, Any], tools: list[bytes], history: list[bytes]
    ) -> bytes:
        """A request's JSON, with `extra_body` laid over `fields`. It uses up `history`, never empty."""
        for name, value in params.get("extra_body", {}).items():
            if name == "tools":
                tools = [*tools, *map(dump, value or ())]
            elif value is None:
                fields.pop(name, None)
            elif isinstance(value, Mapping) and isinstance(fields.get(name), dict):
                fields[name] = {**fields[name], **value}
            elif name in _OUTPUT_LIMITS and isinstance(value, int):  # A budget may have lowered max_tokens.
                fields[name] = min(value, params.get("max_tokens") or value)
            else:
                fields[name] = value
        offered = b',"tools":[%b]' % b",".join(tools) if tools else b""
        # One join, so that a long history is copied once.
        history[0] = b'%b%b,"%b":[%b' % (dump(fields)[:-1], offered, self.history_field, history[0])
        history[-1] += b"]}"
        return b",".join(history)


class Decoder(ABC):
    """Builds one reply from its events, or from its whole body."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.usage: Usage | None = None
        self.finished = False
        """Whether the model has said all that it will."""
        self.closed = False
        """Whether the wire's last event has come."""

    @property
    @abstractmethod
    def started(self) -> bool:
        """Whether any output has come."""

    @abstractmethod
    def feed(self, event: Any) -> str:
        """Take in one event, and give its text."""

    @abstractmethod
    def whole(self, body: Any) -> None:
        """Take in a reply that was not streamed."""

    @abstractmethod
    def message(self) -> Message:
        """The finished reply."""

    def failure(self, body: Any) -> ProviderError:
        """The error for a failure that the server reported under a 200 status."""
        error = reported(body)
        error.usage = self.usage if self.finished and self.usage else None if self.started else REFUSED
        return error

    def refusal(self, reason: str, code: str = "refusal") -> RefusalError:
        return RefusalError(f"The model declined to answer: {reason}", code=code, usage=self.usage)

    def reply(
        self, text: str, calls: Sequence[ToolCall], reasoning: str, cut_off: bool, echo: Mapping[str, Any]
    ) -> Message:
        if len({call.id for call in calls}) < len(calls):  # Results and approvals find their call by its id.
            ids = [call.id for call in calls]
            first = {id: index for index, id in reversed(list(enumerate(ids)))}
            calls = [
                call if first[call.id] == index else tool_call(None, call.name, call.malformed or call.args)
                for index, call in enumerate(calls)
            ]
        if echo:
            echo = {"version": ECHO_VERSION, "by": self.wire.author, "of": _fingerprint(text, calls), **echo}
        return Message(
            "assistant",
            text,
            tool_calls=calls,
            usage=self.usage,
            finish_reason="length" if cut_off else "tool_calls" if calls else "stop",
            reasoning=reasoning or None,
            echo=echo or None,
        )
