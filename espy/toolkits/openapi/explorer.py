"""`json_explorer`: the operations that fit a question, outlined with their references resolved."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from espy import ToolError
from espy.toolkits.limits import Limits, shorten
from espy.toolkits.openapi.operations import Operation
from espy.toolkits.openapi.ranking import OperationRanking
from espy.toolkits.openapi.schemas import Schema, Schemas

# From most detail to least: characters for a required field's type, an optional one's, and a description.
_DETAIL = ((2500, 600, 300), (1200, 200, 140), (900, 80, 80), (700, 50, 0), (200, 20, 0), (40, 0, 0))
_MAX_UNION_DEPTH = 6


class Explorer:
    """Searches and outlines operations, with no model call."""

    def __init__(self, operations: Sequence[Operation], schemas: Schemas, limits: Limits) -> None:
        self._operations = operations
        self._schemas = schemas
        self._limits = limits

    @functools.cached_property
    def _ranking(self) -> OperationRanking:
        return OperationRanking(self._operations)

    def explore(self, query: str, field: str = "") -> str:
        """Search the API's spec for the operations that fit, with their parameters and bodies.

        Args:
            query: What you want to do, in a few words; or one operation, such as "GET /items".
            field: A parameter or body field of that operation to show in depth, such as "owner.address".
        """
        room = min(self._limits.max_chars, 8000)
        asked = query.strip(" \n\"'`").lower()
        named = [op for op in self._operations if asked in (op.route.lower(), op.path.lower())]
        # A name that is one plain word, such as `search`, may just as well be a question.
        named = named or [
            op for op in self._operations if op.name == query.strip() and not re.fullmatch("[a-z]+", op.name)
        ]
        found = named or self._ranking.best(query, 8)
        if not found:
            return self._limits.cut(self._overview(query))
        if field:
            return self._limits.cut(self._field(found[0], field, room))
        shares = [1 / len(named[:3]) for _ in named[:3]] or [0.45, 0.2, 0.2]
        sections = [self._outline(op, int(room * share)) for op, share in zip(found, shares, strict=False)]
        others = found[len(sections) :]
        if others:
            lines = [f"- {op.route}: {shorten(op.summary or op.description, 70)}" for op in others]
            sections.append("\n".join(["Other matches:", *lines]))
        sections.append('(* means required. For more detail, ask for one "METHOD /path", and a field of it.)')
        return self._limits.cut("\n\n".join(sections))

    def _overview(self, query: str) -> str:
        if len(self._operations) <= 40:
            listing = "\n".join(f"- {op.route}: {shorten(op.summary, 70)}" for op in self._operations)
        else:
            topics = Counter(tag for op in self._operations for tag in op.tags or [op.path.split("/")[1]])
            listing = ", ".join(f"{topic} ({count})" for topic, count in topics.most_common(100))
        return f"No operation fits {shorten(query, 100)!r}. Try other words. The API has:\n{listing}"

    def _outline(self, operation: Operation, room: int) -> str:
        for detail in _DETAIL:
            text = ""
            for line in self._lines(operation, *detail):
                text = f"{text}{line}\n"
                if len(text) > room:
                    break
            else:
                return text.rstrip()
        return f"{text[:room].rpartition(chr(10))[0] or operation.route}\n[Cut: it has more fields.]"

    def _lines(self, operation: Operation, needed: int, optional: int, prose: int) -> Iterator[str]:
        def line(name: str, schema: Schema, required: bool) -> str:
            return "  " + self._line(
                name, schema, required, *((needed, prose or 60) if required else (optional, prose))
            )

        yield f"## {operation.route}{' (deprecated)' * operation.deprecated}"
        about = " ".join(dict.fromkeys([operation.summary, operation.description]))
        yield f"{operation.name}: {shorten(_unlinked(about), max(3 * prose, 160))}"
        for place in dict.fromkeys(each.place for each in operation.parameters):
            yield f"{place} parameters:"
            for each in operation.parameters:
                if each.place == place:
                    yield line(each.name, each.schema, each.required)
        body = operation.body
        if body:
            schema = self._schemas.resolved(body.schema)
            fields = [each for each in _properties(schema) if not self._schemas.is_read_only(each[1])]
            yield f"body ({body.media_type}):"
            yield from (line(*each) for each in fields)
            if not fields or "anyOf" in schema:
                yield "  " + self._type(body.schema, needed)
        if operation.response and optional:
            yield f"returns: {self._type(operation.response, min(optional + 350, 600))}"

    def _field(self, operation: Operation, field: str, room: int) -> str:
        top = {"properties": {each.name: each.schema for each in operation.parameters}}
        schemas = [top, operation.body.schema if operation.body else {}]
        for step in field.replace("[]", "").removeprefix("body.").split(".")[:16]:
            known = [each for schema in self._alternatives(schemas) for each in _properties(schema)]
            schemas = [schema for name, schema, _ in known if name.replace("[]", "") == step]
            if not schemas:
                names = shorten(", ".join(dict.fromkeys(name for name, *_ in known)), 1000)
                raise ToolError(
                    f"{operation.route} has no field {shorten(step, 60)!r} there. It has: {names}"
                )
        lines = [f"## {operation.route}", self._line(field, {"anyOf": schemas}, False, room // 2, 0)]
        lines.append(shorten(_unlinked(self._description(schemas[0])), 800))
        inner = [each for schema in self._alternatives(schemas) for each in _properties(schema)]
        lines += dict.fromkeys("  " + self._line(*each, 100, 120) for each in inner[:200])
        return Limits(max_chars=room).cut("\n".join(lines), "Ask for a field inside it.")

    def _alternatives(self, schemas: list[Schema]) -> list[Schema]:
        """`schemas` and what they offer through unions and arrays."""
        found = [self._schemas.resolved(schema) for schema in schemas[:500]]
        for schema in found:
            inner = [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
            found += map(self._schemas.resolved, inner[: max(0, 500 - len(found))])
        return found

    def _line(self, name: str, schema: Schema, required: bool, room: int, prose: int) -> str:
        text = f"{name}{'*' * required}{f': {self._type(schema, room)}' if room else ''}"
        default = self._schemas.resolved(schema).get("default") if prose else None
        if default is not None:
            text += f" = {shorten(json.dumps(default, ensure_ascii=False), 40)}"
        description = shorten(_unlinked(self._description(schema)), prose) if prose else ""
        return f"{text}  # {description}" if description else text

    def _description(self, schema: Schema) -> str:
        schema = self._schemas.resolved(schema)
        holders = [schema, *map(self._schemas.resolved, schema.get("anyOf", ())[:1])]
        return next((each["description"] for each in holders if "description" in each), "")

    def _type(self, schema: Schema, room: int) -> str:
        """The deepest outline of `schema` that fits. Giving up early bounds the work on any schema."""
        best = ""
        for depth in range(6):
            text = ""
            for piece in self._pieces(schema, depth, 0, choices=500 if room > _DETAIL[0][0] else 12):
                text = text + piece
                if len(text) > room:
                    return best or shorten(text, room)
            if text == best:
                break
            best = text
        return best

    def _pieces(self, schema: Schema, depth: int, unions: int, choices: int) -> Iterator[str]:
        schema = self._schemas.resolved(schema)
        declared = schema.get("type", "any")
        kind = " | ".join(declared) if isinstance(declared, list) else declared
        options = schema.get("anyOf") or schema.get("oneOf")
        if "const" in schema or "enum" in schema:
            values = schema.get("enum") or [schema["const"]]
            for at, value in enumerate(values[:choices]):
                yield " | " * bool(at) + json.dumps(value, ensure_ascii=False)
            yield " | …" * (len(values) > choices)
        elif schema.get("properties") and depth:
            for at, (name, each, required) in enumerate(_properties(schema)):
                yield f"{', ' if at else '{'}{name}{'*' * required}: "
                yield from self._pieces(each, depth - 1, unions, choices)
            yield "}"
        elif options and unions < _MAX_UNION_DEPTH:
            if not depth:  # At this depth, many options read alike.
                options = list({self._gist(each): each for each in options}.values())
            for at, each in enumerate(options):
                yield " | " * bool(at)
                yield from self._pieces(each, depth, unions + 1, choices)
        elif "items" in schema and unions < _MAX_UNION_DEPTH:
            yield "["
            yield from self._pieces(schema["items"], depth, unions + 1, choices)
            yield "]"
        elif "properties" in schema:
            yield "object"
        else:
            yield f"{kind} ({schema['format']})" if "format" in schema and kind == "string" else kind

    def _gist(self, schema: Schema) -> object:
        return "object" if "properties" in self._schemas.resolved(schema) else id(schema)


def _properties(schema: Schema) -> list[tuple[str, Schema, bool]]:
    """Each property's name, schema and whether it is required; the required first."""
    required = set(schema.get("required", ()))
    found = [(name, each, name in required) for name, each in schema.get("properties", {}).items()]
    return sorted(found, key=lambda each: not each[2])


def _unlinked(markdown: str) -> str:
    return re.sub(r"\[([^\[\]]*)\]\([^()]*\)", r"\1", markdown[:4000])
