"""Rewrites a JSON Schema in a provider's strict form, with which the model can write only what fits.

Each provider's strict form allows only part of JSON Schema. A schema that would change its meaning has none.
"""

from __future__ import annotations

import json
from typing import Any

import attrs

Json = dict[str, Any]

# Keywords that constrain nothing, and are left out.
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
    """The schema has a rule that the strict form cannot express."""


@attrs.define
class Strict:
    """A strict schema, with the counts that Anthropic limits across a request."""

    schema: Json = attrs.field(factory=dict)
    optionals: int = 0
    unions: int = 0


def as_object(schema: Json) -> Json:
    """`schema` with the root that every API requires: an object with properties, and not a reference."""
    prefix, _, name = str(schema.get("$ref")).rpartition("/")
    if prefix in ("#/$defs", "#/definitions"):
        root = schema.get(prefix[2:], {}).get(name)
        if isinstance(root, dict):
            schema = {**root, **{key: value for key, value in schema.items() if key != "$ref"}}
    schema = {**schema, "type": "object", "properties": schema.get("properties") or {}}
    # No API accepts these keywords at the root, so they move to the description. The tool checks them.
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
    """OpenAI's strict form, or `None`. There every property is required, and an optional one may be null."""
    return _Rewriter(as_object(schema), openai=True, lenient=False).run()


def for_anthropic(schema: Json, *, lenient: bool = False) -> Strict | None:
    """Anthropic's strict form, or `None`. With `lenient`, unsupported bounds move into descriptions."""
    return _Rewriter(as_object(schema), openai=False, lenient=lenient).run()


def _describe(description: object, facts: Json) -> str:
    """`description`, followed by keywords that the model should know but the schema cannot hold."""
    said = ", ".join(
        f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in facts.items()
    )
    return f"{description} ({said})" if description else said


@attrs.define
class _Rewriter:
    """Rewrites one schema. Its methods raise `_NotStrict` at the first rule that they cannot express.

    Attributes:
        openai: Whether to write OpenAI's form, and not Anthropic's.
        definitions: The rewritten `$defs`.
        entered: The definitions that are being rewritten now. A reference to one of them is recursion.
    """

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
        except _NotStrict:
            return None
        except (AttributeError, TypeError, RecursionError):  # A third party's schema may be invalid.
            return None
        if self.properties > _MAX_PROPERTIES or self.enum_values > _MAX_ENUM_VALUES:
            return None
        self.result.schema = {**schema, "$defs": self.definitions} if self.definitions else schema
        return self.result

    def node(self, node: Json, depth: int) -> Json:
        """Rewrite one node. Each keyword leaves `rest` as it is handled, and none may remain."""
        rest = {key: value for key, value in node.items() if key not in _NOTES and not key.startswith("x-")}
        if len(rest.get("allOf", ())) == 1:
            return self.node({**rest.pop("allOf")[0], **rest}, depth)
        if "discriminator" in node and "oneOf" in rest:  # With a tag, at most one branch can match anyway.
            rest["anyOf"] = rest.pop("oneOf")
        description = rest.pop("description", None)
        default = rest.pop("default", None)
        facts = {} if default is None else {"default": default}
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
            if "$ref" in out and self.openai:  # OpenAI allows no other keyword beside $ref.
                out = {"anyOf": [out]}
            out["description"] = _describe(description, facts) if facts else description
        return out

    def supports(self, key: str, value: Any) -> bool:
        """Whether the strict form has this keyword of `_CHECKS`, with this value."""
        if key == "format":
            return value in _FORMATS
        if key == "pattern":  # Lookarounds and flags are not supported.
            return self.openai and "(?" not in value.replace("(?:", "")
        if key == "minItems" and value == 1:
            return True
        return self.openai and key in _BOUNDS and not isinstance(value, bool)

    def typed(self, rest: Json, out: Json, depth: int) -> None:
        """Move a node's type, and the keywords that belong to that type, from `rest` to `out`."""
        kind = rest.pop("type", None)
        out["type"] = kind
        kinds = {kind} if isinstance(kind, str) else set(kind or ())
        if not kinds or not kinds <= _TYPES or depth > _MAX_DEPTH:
            raise _NotStrict
        if len(kinds) > 1:
            self.result.unions += 1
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
            self.closed_object(rest, out, depth)

    def closed_object(self, rest: Json, out: Json, depth: int) -> None:
        """Move an object's properties from `rest` to `out`, and forbid any others."""
        properties = rest.pop("properties", {})
        required = list(rest.pop("required", ()))
        # A nested object that lists no properties is a free-form dict. Its strict form could only be empty.
        is_free_form = not properties and depth > 0
        allows_others = rest.pop("additionalProperties", is_free_form) is not False
        if allows_others or not set(required) <= set(properties):
            raise _NotStrict
        self.properties += len(properties)
        self.result.optionals += len(properties) - len(required)
        out["properties"] = {}
        for name, node in properties.items():
            rewrite = self.optional if self.openai and name not in required else self.node
            out["properties"][name] = rewrite(node, depth + 1)
        out["required"] = list(properties) if self.openai else required
        out["additionalProperties"] = False

    def optional(self, node: Json, depth: int) -> Json:
        """Rewrite an optional property for OpenAI, where the model writes null to leave it out."""
        out = self.node(node, depth)
        notes = {"description": out.pop("description")} if "description" in out else {}
        branches = out.get("anyOf", [out])
        if not any(map(self.takes_null, branches)):
            return {"anyOf": [*branches, {"type": "null"}], **notes}
        # The property already accepts null. Unless null is also its default, null would have two meanings.
        if "default" not in node or node["default"] is not None:
            raise _NotStrict
        return {**out, **notes}

    def takes_null(self, node: Json) -> bool:
        if "$ref" in node:
            node = self.definitions.get(node["$ref"].rpartition("/")[2], {})
        return "null" in node.get("type", ()) or any(map(self.takes_null, node.get("anyOf", ())))

    def reference(self, reference: str, depth: int) -> str:
        """Rewrite a `$ref` and the definition that it names. Only OpenAI allows a recursive one."""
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


def openai_fields(name: str, description: str, schema: Json, key: str, may_be_strict: bool) -> Json:
    """How both of OpenAI's wires describe a tool or an output format, with the schema under `key`."""
    strict = for_openai(schema) if may_be_strict else None
    fields = {"name": name, key: strict.schema if strict else as_object(schema), "strict": strict is not None}
    return {**fields, "description": description} if description else fields
