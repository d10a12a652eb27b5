"""How an operation's parameters and body appear as the arguments of its typed tool."""

from __future__ import annotations

from collections import Counter
from typing import Any

from espy import ToolError
from espy.toolkits.limits import shorten
from espy.toolkits.names import legal_names
from espy.toolkits.openapi.operations import FORM, MULTIPART, Body, Operation, Parameter
from espy.toolkits.openapi.schemas import Schema, Schemas


class Arguments:
    """Each parameter is an argument, and so is each field of a plain object body.

    Any other body, or one with a field named like a parameter, is one argument.
    """

    def __init__(self, operation: Operation, schemas: Schemas) -> None:
        self._schemas = schemas
        self._body = operation.body
        parameters = operation.parameters + (
            self._body_arguments(operation.body, operation) if operation.body else []
        )
        uses = Counter(each.name for each in parameters)
        wanted = [
            each.name if uses[each.name] == 1 or each.place == "path" else f"{each.name}_{each.place}"
            for each in parameters
        ]
        # Providers refuse argument names such as `include[]`.
        self._named = dict(zip(legal_names(wanted), parameters, strict=True))

    def schema(self) -> Schema:
        """The tool's JSON Schema."""
        return self._schemas.standalone(
            {
                "type": "object",
                "properties": {name: each.schema for name, each in self._named.items()},
                "required": [name for name, each in self._named.items() if each.required],
                "additionalProperties": False,
            }
        )

    def split(self, arguments: dict[str, Any]) -> tuple[list[tuple[Parameter, Any]], Body | None, Any]:
        """The parameters' values, the body if there is one to send, and its data."""
        unknown = [name for name in arguments if name not in self._named]
        if unknown:
            known = shorten(", ".join(self._named), 2000) or "none"
            raise ToolError(
                f"Unknown argument {shorten(', '.join(unknown), 200)}. The arguments are: {known}."
            )
        values = [(self._named[name], value) for name, value in arguments.items()]
        for parameter, value in values:
            if parameter.place == "body":
                return values, self._body, value
        fields = {parameter.name: value for parameter, value in values if parameter.place == "field"}
        return values, self._body if self._body and (fields or self._body.required) else None, fields

    def _body_arguments(self, body: Body, operation: Operation) -> list[Parameter]:
        if not any(kind in body.media_type for kind in ("json", FORM, MULTIPART)):
            text = {"type": "string", "description": f"The body, as {body.media_type} text."}
            return [Parameter(body.name, "body", text, body.required)]
        schema = self._schemas.resolved(body.schema)
        properties = schema.get("properties", {})
        required = schema.get("required", ())
        is_open = schema.get("additionalProperties", False) is not False or set(required) - properties.keys()
        clashes = any(each.name in properties for each in operation.parameters)
        if not properties or is_open or clashes or {"anyOf", "oneOf"} & schema.keys():
            return [Parameter(body.name, "body", body.schema, body.required)]
        return [
            Parameter(name, "field", each, name in required)
            for name, each in properties.items()
            if not self._schemas.is_read_only(each)
        ]
