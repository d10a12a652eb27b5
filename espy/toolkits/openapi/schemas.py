"""A spec's schemas as valid JSON Schema 2020-12, the dialect that models are given.

Each referenced schema is converted once, so cycles and shared parts cost no more than their text.
"""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from espy.toolkits.openapi.parsing import scalar
from espy.toolkits.openapi.spec import Spec, mapping, sequence

Schema = dict[str, Any]

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_ONE = ("items", "additionalProperties", "not")
_MANY = ("allOf", "anyOf", "oneOf", "prefixItems")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_FLAGS = ("readOnly", "deprecated", "uniqueItems")
_DEFS = "#/$defs/"
_MAX_INLINED_DEPTH = 24


class Schemas:
    """Converts the schemas of one spec. A `$ref` in a converted schema names an entry of this table."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._names: dict[str, str] = {}
        self._table: dict[str, Schema] = {}
        self._waiting: list[tuple[str, Any, str]] = []

    def add(self, node: Any, base: str) -> Schema:
        """Convert `node`, from the document `base`, and all that it refers to."""
        schema = self._convert(node, base)
        while self._waiting:
            name, node, base = self._waiting.pop()
            self._table[name] = self._convert(node, base)
        return schema

    def resolved(self, schema: Schema) -> Schema:
        """The top level of `schema`, with `$ref` and `allOf` merged in: a view, not a validator."""
        layers = [schema]
        seen = set()
        for layer in layers:
            if "$ref" in layer and layer["$ref"] not in seen:
                seen.add(layer["$ref"])
                layers.append(self._table[layer["$ref"]])
            layers += layer.get("allOf", ())
        merged: Schema = {}
        for layer in layers:
            for key, value in layer.items():
                if key == "properties":
                    known = merged.setdefault(key, {})
                    for name, each in value.items():
                        known[name] = {"allOf": [known[name], each]} if name in known else each
                elif key == "required":
                    merged[key] = list(dict.fromkeys([*merged.get(key, ()), *value]))
                elif key not in ("$ref", "allOf"):
                    merged.setdefault(key, value)
        return merged

    def standalone(self, schema: Schema) -> Schema:
        """`schema` for a request: with no read-only properties, and `$defs` for what it uses twice."""
        uses: Counter[str] = Counter()
        unvisited = [schema]
        while unvisited:
            for name in _references(unvisited.pop()):
                uses[name] += 1
                if uses[name] == 1:
                    unvisited.append(self._table[name])
        needed: dict[str, None] = {}

        def write(node: Schema, depth: int) -> Schema:
            hidden = [key for key, each in node.get("properties", {}).items() if self.is_read_only(each)]
            if hidden:
                node = node | {
                    "properties": {
                        key: each for key, each in node["properties"].items() if key not in hidden
                    },
                    "required": [key for key in node.get("required", ()) if key not in hidden],
                }
            result = _with_children(node, lambda child: write(child, depth + 1))
            name = result.pop("$ref", None)
            if name is None:
                return result
            if uses[name] > 1 or depth > _MAX_INLINED_DEPTH:
                needed[name] = None
                return result | {"$ref": _DEFS + name}
            target = write(self._table[name], depth + 1)
            if (target.keys() & result.keys()) - {"description", "default"}:
                return {"allOf": [target, result]}
            return target | result

        result = write(schema, 0)
        definitions = dict[str, Schema]()
        while needed:
            name, _ = needed.popitem()
            if name not in definitions:
                definitions[name] = write(self._table[name], 0)
        return result | {"$defs": definitions} if definitions else result

    def is_read_only(self, schema: Schema) -> bool:
        """Whether the server sets this property, so that a request leaves it out."""
        return bool(schema.get("readOnly") or self._table.get(schema.get("$ref", ""), {}).get("readOnly"))

    def _convert(self, node: Any, base: str) -> Schema:
        """Keep the keywords that help a model, if their values are legal: a bad one fails a whole request."""
        node = mapping(node)
        schema: Schema = {}
        for key, value in node.items():
            if isinstance(value, str) and key in (*_COUNTS, *_BOUNDS, *_FLAGS):
                value = scalar(value)  # Quoted by mistake.
            if key == "$ref" and isinstance(value, str):
                schema[key] = self._name(value, base)
            elif key == "properties":
                schema[key] = {name: self._convert(each, base) for name, each in mapping(value).items()}
            elif key in _ONE and isinstance(value, dict):
                schema[key] = self._convert(value, base)
            elif key in _MANY and sequence(value):
                schema[key] = [self._convert(each, base) for each in value]
            elif key == "required" and sequence(value):
                schema[key] = list(dict.fromkeys(str(name) for name in value if isinstance(name, str | int)))
            elif _is_legal(key, value):
                schema[key] = value
        if "oneOf" in schema and "anyOf" not in schema:  # Real alternatives overlap, which oneOf forbids.
            schema["anyOf"] = schema.pop("oneOf")
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if node.get(flag) is True and bound in schema:
                schema[flag] = schema.pop(bound)
        if "example" in node:
            schema.setdefault("examples", [node["example"]])
        if node.get("type") == "file":
            schema |= {"type": "string", "format": "binary"}
        elif "type" in node:
            _set_type(schema, sequence(node["type"]) or [node["type"]], node)
        return schema

    def _name(self, reference: str, base: str) -> str:
        identity, node, base = self._spec.lookup(reference, base)
        if identity not in self._names:
            name = re.sub(r"(?a)[^\w-]+", "_", identity.rstrip("#").rpartition("/")[2])[-64:] or "schema"
            while name in self._table:
                name = f"{name}_{len(self._table)}"
            self._names[identity] = name
            self._table[name] = {}
            self._waiting.append((name, node, base))
        return self._names[identity]


def _is_legal(key: str, value: Any) -> bool:
    if key in ("description", "format"):
        return isinstance(value, str)
    if key in ("default", "const"):
        return True
    if key in ("enum", "examples"):
        return bool(sequence(value))
    if key in _FLAGS or key == "additionalProperties":
        return isinstance(value, bool)
    if key in _COUNTS:
        return type(value) is int and value >= 0
    if key in _BOUNDS or key == "multipleOf":
        return type(value) in (int, float) and (key in _BOUNDS or value > 0)
    return key == "pattern" and isinstance(value, str) and _compiles(value)


def _compiles(pattern: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _set_type(schema: Schema, declared: list[Any], node: dict[str, Any]) -> None:
    types = [each for each in _TYPES if each in declared or (each == "null" and None in declared[1:])]
    if types == ["string"] and "enum" in schema:  # `enum: [1, 2]` under `type: string` lacks its quotes.
        schema["enum"] = [
            str(each).lower() if isinstance(each, int | float) else each for each in schema["enum"]
        ]
    if types and "null" not in types and True in (node.get("nullable"), node.get("x-nullable")):
        types.append("null")
        if None not in schema.get("enum", [None]):
            schema["enum"] = [*schema["enum"], None]
    if types:
        schema["type"] = types[0] if len(types) == 1 else types
    if "array" in types:  # OpenAI refuses an array with no `items`.
        schema.setdefault("items", {})


def _with_children(schema: Schema, change: Callable[[Schema], Schema]) -> Schema:
    result = dict(schema)
    for key, value in schema.items():
        if key == "properties":
            result[key] = {name: change(each) for name, each in value.items()}
        elif key in _MANY:
            result[key] = [change(each) for each in value]
        elif key in _ONE and isinstance(value, dict):
            result[key] = change(value)
    return result


def _references(schema: Schema) -> Iterator[str]:
    nodes = [schema]

    def visit(child: Schema) -> Schema:
        nodes.append(child)
        return child

    for node in nodes:
        _with_children(node, visit)
        if "$ref" in node:
            yield node["$ref"]
