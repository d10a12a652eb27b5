"""The strict form of a JSON Schema, which makes a provider constrain what the model writes."""

from __future__ import annotations

import json
from typing import Any

import attrs

Json = dict[str, Any]

_NOTES = {"title", "examples", "example", "deprecated", "readOnly", "writeOnly", "$schema", "$comment"}
_NOTES |= {"discriminator", "externalDocs", "xml"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"}
_CHECKS = _BOUNDS | {"minLength", "maxLength", "uniqueItems", "pattern", "format"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_TYPES = {"string", "number", "integer", "boolean", "null", "array", "object"}
_MAX_DEPTH = 10
_MAX_PROPERTIES = 5000
_MAX_ENUM_VALUES = 1000


class _NotStrict(Exception):
    """The schema says something that the strict dialect cannot."""


@attrs.define
class Strict:
    """A strict schema, with the counts that Anthropic limits across a request."""

    schema: Json = attrs.field(factory=dict)
    optionals: int = 0
    unions: int = 0


def as_object(schema: Json) -> Json:
    """`schema` with the root that every wire demands: an object with properties, not a reference."""
    prefix, _, name = str(schema.get("$ref")).rpartition("/")
    if prefix in ("#/$defs", "#/definitions") and isinstance(
        root := schema.get(prefix[2:], {}).get(name), dict
    ):
        schema = {**root, **{key: value for key, value in schema.items() if key != "$ref"}}
    schema = {**schema, "type": "object", "properties": schema.get("properties") or {}}
    # No wire takes these at the root. The model still reads them, and the tool still checks.
    rules: Json = {
        key: schema.pop(key) for key in ("anyOf", "oneOf", "allOf", "not", "enum") if key in schema
    }
    if rules:
        for branch in (each for key in ("anyOf", "oneOf", "allOf") for each in rules.get(key, ())):
            if isinstance(branch, dict):
                schema["properties"] = {**branch.get("properties", {}), **schema["properties"]}
        schema.setdefault("additionalProperties", True)
        schema["description"] = _describe(schema.get("description"), rules)
    return schema


def for_openai(schema: Json) -> Strict | None:
    """The form in which every property is required and an optional one is nullable, if there is one."""
    return _Rewriter(as_object(schema), openai=True, lenient=False).run()


def for_anthropic(schema: Json, *, lenient: bool = False) -> Strict | None:
    """Anthropic's form, if there is one. With `lenient`, bounds that it lacks move into descriptions."""
    return _Rewriter(as_object(schema), openai=False, lenient=lenient).run()


def _describe(description: object, facts: Json) -> str:
    said = ", ".join(
        f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in facts.items()
    )
    return f"{description} ({said})" if description else said


@attrs.define
class _Rewriter:
    root: Json
    openai: bool
    lenient: bool
    result: Strict = attrs.field(factory=Strict)
    definitions: Json = attrs.field(factory=dict)
    entered: set[str] = attrs.field(factory=set)
    properties: int = 0
    enum_values: int = 0

    def run(self) -> Strict | None:
        root = {key: value for key, value in self.root.items() if key not in ("$defs", "definitions")}
        try:
            schema = self.node(root, 0)
        except (
            _NotStrict,
            AttributeError,
            TypeError,
            RecursionError,
        ):  # Third parties write invalid schemas.
            return None
        if self.properties > _MAX_PROPERTIES or self.enum_values > _MAX_ENUM_VALUES:
            return None
        self.result.schema = {**schema, "$defs": self.definitions} if self.definitions else schema
        return self.result

    def node(self, node: Json, depth: int) -> Json:
        rest = {key: value for key, value in node.items() if key not in _NOTES and not key.startswith("x-")}
        if len(rest.get("allOf", ())) == 1:
            return self.node({**rest.pop("allOf")[0], **rest}, depth)
        if "discriminator" in node and "oneOf" in rest:  # The tag already keeps the branches apart.
            rest["anyOf"] = rest.pop("oneOf")
        description = rest.pop("description", None)
        facts = {} if (default := rest.pop("default", None)) is None else {"default": default}
        out: Json = {}
        if "$ref" in rest:
            out["$ref"] = self.reference(rest.pop("$ref"), depth)
        elif "anyOf" in rest:
            out["anyOf"] = [self.node(branch, depth) for branch in rest.pop("anyOf")]
            self.result.unions += 1
        else:
            self.typed(rest, out, depth)
            for key in [key for key in rest if key in _CHECKS]:
                if self.supports(key, rest[key]):
                    out[key] = rest.pop(key)
                elif self.lenient or key == "format":
                    facts[key] = rest.pop(key)
        if rest:
            raise _NotStrict
        if description or facts:
            out = {"anyOf": [out]} if "$ref" in out and self.openai else out  # OpenAI's $ref stands alone.
            out["description"] = _describe(description, facts) if facts else description
        return out

    def supports(self, key: str, value: Any) -> bool:
        if key == "format":
            return value in _FORMATS
        if key == "pattern":
            return self.openai and "(?" not in value.replace("(?:", "")
        return (self.openai and key in _BOUNDS and not isinstance(value, bool)) or (key, value) == (
            "minItems",
            1,
        )

    def typed(self, rest: Json, out: Json, depth: int) -> None:
        out["type"] = kind = rest.pop("type", None)
        kinds = {kind} if isinstance(kind, str) else set(kind or ())
        if not kinds or not kinds <= _TYPES or depth > _MAX_DEPTH:
            raise _NotStrict
        self.result.unions += len(kinds) > 1
        if "const" in rest:
            rest["enum"] = [rest.pop("const")]
        if "enum" in rest:
            out["enum"] = rest.pop("enum")
            self.enum_values += len(out["enum"])
            if any(isinstance(value, dict | list) for value in out["enum"]):
                raise _NotStrict
        if "array" in kinds:
            out["items"] = self.node(rest.pop("items", {}), depth + 1)
        if "object" in kinds:
            properties, required = rest.pop("properties", {}), list(rest.pop("required", ()))
            # An object that lists no properties is a free-form dict, which closing would empty.
            is_open = rest.pop("additionalProperties", not properties and depth > 0) is not False
            if is_open or not set(required) <= set(properties):
                raise _NotStrict
            self.properties += len(properties)
            self.result.optionals += len(properties) - len(required)
            out["properties"] = {
                name: self.optional(each, depth + 1)
                if self.openai and name not in required
                else self.node(each, depth + 1)
                for name, each in properties.items()
            }
            out["required"] = list(properties) if self.openai else required
            out["additionalProperties"] = False

    def optional(self, node: Json, depth: int) -> Json:
        out = self.node(node, depth)
        notes = {"description": out.pop("description")} if "description" in out else {}
        branches = out.get("anyOf", [out])
        if not any(map(self.takes_null, branches)):
            return {"anyOf": [*branches, {"type": "null"}], **notes}
        if node.get("default", ...) is not None:  # Null would have to mean both itself and "leave it be".
            raise _NotStrict
        return {**out, **notes}

    def takes_null(self, node: Json) -> bool:
        if "$ref" in node:
            node = self.definitions.get(node["$ref"].rpartition("/")[2], {})
        return "null" in node.get("type", ()) or any(map(self.takes_null, node.get("anyOf", ())))

    def reference(self, reference: str, depth: int) -> str:
        if reference == "#" and self.openai:
            return reference
        prefix, _, name = reference.rpartition("/")
        if prefix not in ("#/$defs", "#/definitions") or (name in self.entered and not self.openai):
            raise _NotStrict
        if name not in self.definitions and name not in self.entered:
            self.entered.add(name)
            self.definitions[name] = self.node(self.root.get(prefix[2:], {}).get(name, {}), depth)
            self.entered.remove(name)
        return f"#/$defs/{name}"


def openai_fields(name: str, description: str, schema: Json, key: str) -> Json:
    """How both of OpenAI's wires describe a tool or an output format, with the schema under `key`."""
    strict = for_openai(schema)
    fields = {"name": name, key: strict.schema if strict else as_object(schema), "strict": strict is not None}
    return {**fields, "description": description} if description else fields
