"""Cleans a model's JSON by its schema, and turns a tool's result into content that a model can read."""

from __future__ import annotations

from typing import Any

import attrs

from espy._values.messages import Message
from espy._values.parts import File, Image, Part

MAX_DEPTH = 100


class Mismatch(ValueError):
    """A value doesn't fit its schema. The text is written for the model that sent it."""


def resolve(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """Follow a local `$ref` to its schema. A broken one gives the empty schema, which allows anything."""
    for _ in range(MAX_DEPTH):
        if not isinstance(schema, dict):
            break
        ref = schema.get("$ref")
        if not isinstance(ref, str):
            return schema
        schema = root
        for key in ref.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return {}


def _branches(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schemas, with each union replaced by its members."""
    found = []
    seen = set()
    todo = list(schemas)
    while todo:
        schema = resolve(todo.pop(), root)
        if not schema or id(schema) not in seen:
            seen.add(id(schema))
            members = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or ()]
            todo += members
            if not members or "properties" in schema:
                found.append(schema)
    return found


def _allows_null(schema: dict[str, Any]) -> bool:
    if "enum" in schema or "const" in schema:
        return None in schema.get("enum", [schema.get("const")])
    types = schema.get("type")
    return not types or "null" in types or bool(schema.get("nullable"))


def _unpacked(text: str, options: list[dict[str, Any]]) -> Any:
    """The JSON inside `text`, if the schema wants a list or an object there and does not allow text."""
    from pydantic_core import from_json

    types = [option.get("type") or "string" for option in options]  # A schema with no type allows text.
    wanted = "array" if text.lstrip().startswith("[") else "object"
    if any("string" in each for each in types) or not any(wanted in each for each in types):
        return text
    try:
        return from_json(text.encode(errors="replace"), allow_inf_nan=False)
    except ValueError:
        return text


def drop_nulls(value: Any, root: dict[str, Any], schemas: list[Any] | None = None, depth: int = 0) -> Any:
    """Remove each null that stands for "not given", and unpack each list or object that came as text.

    A strict schema makes a model send every key, so it sends null for an optional key that it would omit.

    Args:
        root: The schema of the whole value.
        schemas: In a recursive call, the schemas that this part of the value may follow.
    """
    if isinstance(value, str) and schemas and value.lstrip().startswith(("[", "{")):
        value = _unpacked(value, _branches(schemas, root))
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_DEPTH:
        raise Mismatch(f"the value is nested more than {MAX_DEPTH} levels deep")
    options = _branches([root] if schemas is None else schemas, root)
    if isinstance(value, list):
        item_schemas = []
        for option in options:
            if option.get("items"):
                item_schemas.append(option["items"])
            item_schemas += filter(None, option.get("prefixItems") or ())
        return [drop_nulls(item, root, item_schemas, depth + 1) for item in value]
    kept = {}
    for key, item in value.items():
        owners = [schema for schema in options if key in (schema.get("properties") or ())]
        inner = [owner["properties"][key] for owner in owners]
        optional = any(key not in (owner.get("required") or ()) for owner in owners)
        if item is None and optional and not any(map(_allows_null, _branches(inner, root))):
            continue
        if not inner:
            inner = [each["additionalProperties"] for each in options if each.get("additionalProperties")]
        kept[key] = drop_nulls(item, root, inner, depth + 1)
    return kept


def _plain(value: Any) -> Any:
    """A stand-in for a value that pydantic cannot write as JSON."""
    if isinstance(value, Image | File):
        return repr(value)
    if attrs.has(type(value)):  # A field that its class hides from repr may be an API key.
        return attrs.asdict(value, recurse=False, filter=lambda field, _: bool(field.repr))
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_content(value: Any) -> str | tuple[Part, ...]:
    """Turn any value into a message's content. Text, images and files stay, and the rest is JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, Image | File):
        return (value,)
    if isinstance(value, list | tuple) and any(isinstance(part, Image | File) for part in value):
        return tuple(part if isinstance(part, Image | File) else _as_text(part) for part in value)
    return _as_text(value)


def as_text(value: Any) -> str:
    """An action's result as an answer. A value that is neither text nor a message is written as JSON."""
    return (value if isinstance(value, Message) else Message("assistant", as_content(value))).text


def _as_text(value: Any) -> str:
    import pydantic_core

    if isinstance(value, str):
        return value
    try:
        text = pydantic_core.to_json(value, fallback=_plain).decode()
    except (ValueError, TypeError):  # A cycle, or bytes that are not text.
        return repr(value)
    if text.startswith('"'):  # A date or a path, say, is shown without JSON's quotes.
        return str(pydantic_core.from_json(text))
    return text
