"""Reads the body of a Chat Completions request. Nothing in it is trusted."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from typing import Any, TypeVar

import attrs

from espy import File, Image, Message, Schema, ToolCall
from espy._tools.tool import NAME
from espy.serve._json import load_json, parse_body
from espy.serve._refusals import Refusal
from espy.serve._turn import Question

T = TypeVar("T")
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}
_RANGES = {"temperature": (0, 2), "top_p": (0, 1), "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2)}
# Ignoring one of these would give the client something other than what it asked for.
_UNSUPPORTED = ("audio", "functions", "function_call", "logit_bias", "logprobs", "top_logprobs")
_ANY_OBJECT = Schema("reply", "", {"type": "object", "additionalProperties": True})
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,")


@attrs.frozen
class ChatRequest:
    """A request that has passed every check."""

    model: str
    question: Question
    stream: bool
    include_usage: bool


@attrs.frozen
class _Object:
    """A JSON object, with its place in the request for error messages. A null field counts as absent."""

    fields: dict[str, Any]
    place: str = ""

    def optional(self, name: str, kind: type[T]) -> T | None:
        value = self.fields.get(name)
        if value is not None and type(value) is not kind:
            raise self.invalid(name, f"must be {_KINDS[kind]}")
        return value

    def required(self, name: str, kind: type[T]) -> T:
        value = self.optional(name, kind)
        if value is None:
            raise self.invalid(name, "is missing")
        return value

    def child(self, name: str) -> _Object:
        return _Object(self.required(name, dict), f"{self.place}{name}.")

    def children(self, name: str) -> list[_Object]:
        items = self.optional(name, list) or []
        if not all(type(item) is dict for item in items):
            raise self.invalid(name, "must be a list of objects")
        return [_Object(item, f"{self.place}{name}[{index}].") for index, item in enumerate(items)]

    def invalid(self, name: str, problem: str) -> Refusal:
        return Refusal(400, f"{self.place}{name} {problem}.", param=f"{self.place}{name}")


def read_request(raw: bytes) -> ChatRequest:
    """The request, or a `Refusal` that names the field which is wrong. Unknown fields are ignored."""
    body = _Object(parse_body(raw))
    model = body.required("model", str)
    for name in _UNSUPPORTED:
        if body.fields.get(name):
            raise body.invalid(name, "is not supported")
    if body.optional("n", int) not in (None, 1):
        raise body.invalid("n", "must be 1")
    messages = list(map(_message, body.children("messages")))
    if not messages:
        raise body.invalid("messages", "must hold at least one message")
    start = next((index for index, each in enumerate(messages) if each.role != "system"), len(messages))
    tools = _tools(body)
    choice, tools = _tool_choice(body, tools)
    question = Question(
        system="\n\n".join(message.text for message in messages[:start]),
        messages=messages[start:],
        tools={} if choice == "none" else tools,
        tool_choice=None if choice in ("auto", "none") else choice,
        one_call=body.optional("parallel_tool_calls", bool) is False,
        output=_output(body),
        params=_params(body),
    )
    options = _Object(body.optional("stream_options", dict) or {}, "stream_options.")
    include_usage = bool(options.optional("include_usage", bool))
    return ChatRequest(model, question, bool(body.optional("stream", bool)), include_usage)


# Messages


def _message(item: _Object) -> Message:
    role = item.required("role", str)
    match role:
        case "system" | "developer":
            return Message("system", _content(item))
        case "user":
            return Message("user", _content(item), name=item.optional("name", str))
        case "assistant":
            content = "" if item.fields.get("content") is None else _content(item)
            calls = list(map(_call, item.children("tool_calls")))
            return Message("assistant", content, name=item.optional("name", str), tool_calls=calls)
        case "tool":
            return Message("tool", _content(item), tool_call_id=item.required("tool_call_id", str))
    raise item.invalid("role", "must be system, developer, user, assistant or tool")


def _content(message: _Object) -> str | list[str | Image | File]:
    content = message.fields.get("content")
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise message.invalid("content", "must be a string or a list of parts")
    return [_part(part, message.fields["role"]) for part in message.children("content")]


def _part(part: _Object, role: str) -> str | Image | File:
    kind = part.required("type", str)
    if kind in ("text", "refusal"):
        return part.required(kind, str)
    if kind not in ("image_url", "file") or role not in ("user", "tool"):
        raise part.invalid("type", "must be text, or in a user's message image_url or file")
    inner = part.child(kind)
    if kind == "image_url":
        data = _inline_bytes(inner, "url")
        try:
            return Image.from_bytes(data)
        except ValueError:
            raise inner.invalid("url", "must hold a PNG, JPEG, GIF or WebP image") from None
    try:
        return File(_inline_bytes(inner, "file_data"), name=inner.optional("filename", str))
    except ValueError:
        raise inner.invalid("file_data", "must hold a PDF or UTF-8 text") from None


def _inline_bytes(holder: _Object, name: str) -> bytes:
    """The bytes of a data URL. Any other URL is refused: a model server on this network would fetch it."""
    url = holder.required(name, str)
    header = _DATA_URL.match(url)
    if header is None and name == "file_data":  # OpenAI's spec gives this one as bare base64.
        with suppress(ValueError):
            return base64.b64decode(url.replace("\r", "").replace("\n", ""), validate=True)
    if header is None:
        raise holder.invalid(name, "must be a base64 data URL. This server opens no address or path")
    try:
        return base64.b64decode(url[header.end() :])
    except ValueError:
        raise holder.invalid(name, "is not valid base64") from None


def _call(item: _Object) -> ToolCall:
    function = item.child("function")
    call_id = item.required("id", str)
    name = function.required("name", str)
    written = function.optional("arguments", str) or "{}"
    try:
        args = load_json(written)
    except ValueError:  # A model wrote these arguments, and the client only repeats them.
        args = None
    return (
        ToolCall(call_id, name, args)
        if isinstance(args, dict)
        else ToolCall(call_id, name, malformed=written)
    )


# Tools and formats


def _tools(body: _Object) -> dict[str, Schema]:
    tools = {}
    for item in body.children("tools"):
        if item.required("type", str) != "function":
            raise item.invalid("type", "must be function")
        schema = _schema(item.child("function"), "parameters")
        if schema.name in tools:
            raise body.invalid("tools", f"has two tools named {schema.name}")
        tools[schema.name] = schema
    return tools


def _tool_choice(body: _Object, tools: dict[str, Schema]) -> tuple[str, dict[str, Schema]]:
    """The choice, and the tools that it leaves on offer."""
    choice = body.fields.get("tool_choice") or "auto"
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = body.child("tool_choice").child("allowed_tools")
        names = [each.child("function").required("name", str) for each in allowed.children("tools")]
        if not tools.keys() >= set(names):
            raise allowed.invalid("tools", "must name only tools that the request lists")
        tools = {name: tool for name, tool in tools.items() if name in names}
        choice = allowed.required("mode", str)
    if choice in ("auto", "none") or (choice == "required" and tools):
        return str(choice), tools
    if isinstance(choice, dict):
        name = body.child("tool_choice").child("function").required("name", str)
        if name in tools:
            return name, tools
    raise body.invalid("tool_choice", "must be auto or none, or ask for a tool that the request lists")


def _output(body: _Object) -> Schema | None:
    if body.fields.get("response_format") is None:
        return None
    wanted = body.child("response_format")
    match wanted.required("type", str):
        case "text":
            return None
        case "json_object":
            return _ANY_OBJECT
        case "json_schema":
            return _schema(wanted.child("json_schema"), "schema")
    raise wanted.invalid("type", "must be text, json_object or json_schema")


def _schema(holder: _Object, key: str) -> Schema:
    name = holder.required("name", str)
    if not NAME.fullmatch(name):
        raise holder.invalid("name", "must be 1 to 64 letters, digits, '_' or '-'")
    given = holder.optional(key, dict) or {}
    if given.get("type", "object") != "object":
        raise holder.invalid(key, "must be the schema of an object")
    if _refers_outside(given):
        raise holder.invalid(key, "has a $ref that does not start with '#'. This server opens no address")
    _check_shape(given, f"{holder.place}{key}.")
    return Schema(name, holder.optional("description", str) or "", {"type": "object", **given})


def _refers_outside(value: Any) -> bool:
    if isinstance(value, dict):
        reference = value.get("$ref")
        if isinstance(reference, str) and not reference.startswith("#"):
            return True
        value = list(value.values())
    return isinstance(value, list) and any(map(_refers_outside, value))


def _check_shape(schema: Any, place: str) -> None:
    """Check the types of the keywords that espy reads. The provider judges the rest."""
    if isinstance(schema, bool):
        return
    if not isinstance(schema, dict):
        raise Refusal(400, f"{place[:-1]:.200} must be a JSON Schema.", param=place[:-1][:200])
    node = _Object(schema, place[:200])
    node.optional("enum", list)
    kinds = schema.get("type", [])
    if not _is_strings([kinds] if isinstance(kinds, str) else kinds):
        raise node.invalid("type", "must be a string or a list of strings")
    if not _is_strings(schema.get("required", [])):
        raise node.invalid("required", "must be a list of strings")
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions"):
            for name, member in node.required(key, dict).items():
                _check_shape(member, f"{node.place}{key}.{name}.")
        elif key in ("anyOf", "oneOf", "allOf", "prefixItems") or (key == "items" and type(value) is list):
            for member in node.required(key, list):
                _check_shape(member, f"{node.place}{key}.")
        elif key in ("items", "additionalProperties"):
            _check_shape(value, f"{node.place}{key}.")


def _is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


# Parameters


def _params(body: _Object) -> dict[str, Any]:
    """Only these reach the model, so a client cannot set `extra_body` and name another model there."""
    params: dict[str, Any] = {}
    for name, (low, high) in _RANGES.items():
        value = body.fields.get(name)
        if value is not None and not (type(value) in (int, float) and low <= value <= high):
            raise body.invalid(name, f"must be a number from {low} to {high}")
        params[name] = value
    for name in ("max_tokens", "max_completion_tokens"):
        limit = body.optional(name, int)
        if limit is not None:
            if not 0 < limit < 2**31:
                raise body.invalid(name, "must be at least 1, and below 2^31")
            params["max_tokens"] = limit
    stop = body.fields.get("stop")
    if not (stop is None or isinstance(stop, str) or _is_strings(stop)):
        raise body.invalid("stop", "must be a string or a list of strings")
    params["stop"] = stop or None
    params["seed"] = body.optional("seed", int)
    params["reasoning_effort"] = body.optional("reasoning_effort", str)
    return {name: value for name, value in params.items() if value is not None}
