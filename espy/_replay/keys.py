"""The keys under which a journal finds a call again.

Users keep journals for years, so any change to what these functions return needs a new format version.
They read only what a user wrote, and nothing that a release of espy or of pydantic may spell another way.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from espy._tools.json_schema import resolve
from espy._values.memo import memo_of
from espy._values.messages import Message, ToolCall
from espy._values.parts import File, Part
from espy._values.request import Model, Request, Schema


def digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=lambda v: dict(v) if isinstance(v, Mapping) else repr(v))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def of_request(place: str, model: Model, request: Request) -> str:
    params = params_of({**(getattr(model, "params", None) or {}), **request.params})
    tools = sorted(map(of_schema, request.tools))
    output = request.output and of_schema(request.output)
    history = of_history(request.messages)
    return digest(
        place, model.name, request.system or "", history, tools, request.tool_choice, output, params
    )


def params_of(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: float(value) if isinstance(value, int) else value  # temperature=0 is temperature=0.0.
        for name, value in params.items()
        if value is not None
    }


def of_call(place: str, call: ToolCall) -> str:
    return digest(place, call.id, call.name, call.args, call.malformed)


def of_history(messages: Sequence[Message]) -> str:
    return "".join(map(_of_message, messages))


def _of_message(message: Message) -> str:
    """What it says, whatever it cost."""
    key: str | None = memo_of(message).get("journal")
    if key is None:
        parts = [message.content] if isinstance(message.content, str) else message.content
        content = list(map(_of_part, parts))
        calls = [of_call("", call) for call in message.tool_calls]
        key = memo_of(message)["journal"] = digest(
            message.role, content, message.name, calls, message.tool_call_id, message.is_error
        )
    return key


def _of_part(part: Part) -> str | list[str]:
    if isinstance(part, str):
        return part
    source = part.url or hashlib.sha256(part.data or b"").hexdigest()
    return [source, part.media_type, part.name] if isinstance(part, File) else [source]


def of_schema(schema: Schema) -> str:
    if schema.runs_at_provider:
        return digest("provider tool", schema.name, schema.parameters)
    key: str | None = memo_of(schema).get("journal")
    if key is None:
        facts = sorted({digest(fact) for fact in _facts(schema.parameters)})
        key = memo_of(schema)["journal"] = digest(schema.name, schema.description.split(), facts)
    return key


def _facts(root: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Each field's name, types and choices, however the schema orders, nests or shares them."""
    facts: list[tuple[str, str, Any]] = []
    seen: set[tuple[str, int]] = set()
    todo: list[tuple[str, Any]] = [("", root)]
    while todo:
        field, node = todo.pop()
        if isinstance(node, list):
            todo += [(field, each) for each in node]
        if not (isinstance(node, dict) and node) or (field, id(node)) in seen:
            continue
        seen.add((field, id(node)))
        choices = _listed([node["const"]] if "const" in node else node.get("enum"))
        facts += [(field, "choice", choice) for choice in choices]
        facts += [(field, "type", kind) for kind in _listed(node.get("type")) if not choices]
        facts += [(field, "required", name) for name in _listed(node.get("required"))]
        if isinstance(properties := node.get("properties"), dict):
            facts += [(field, "field", name) for name in properties]
            todo += properties.items()
        inner = ("anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties")
        todo += [(field, node.get(keyword)) for keyword in inner]
        todo.append((field, resolve(node, root)))
    return facts


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
