"""A spec's operations, in one form for OpenAPI 3 and Swagger 2."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import attrs

from espy.toolkits.names import legal_names
from espy.toolkits.openapi.schemas import Schema, Schemas
from espy.toolkits.openapi.spec import Spec, mapping, sequence

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "TRACE")
JSON = "application/json"
FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
# The specification says to ignore the first three as parameters, and the rest frame the request.
_RESERVED_HEADERS = {"accept", "content-type", "authorization", "host", "content-length", "transfer-encoding"}
_COLLECTION_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}


@attrs.frozen
class Parameter:
    """A value in the path, query, headers or cookies. `style` is the specification's, or `json`."""

    name: str
    place: str
    schema: Schema = attrs.field(factory=dict)
    required: bool = False
    style: str = "form"
    explode: bool = True


@attrs.frozen
class Body:
    """A request's body. `fields` says how the fields of a form are written, where the spec does."""

    media_type: str
    schema: Schema = attrs.field(factory=dict)
    required: bool = False
    fields: dict[str, Parameter] = attrs.field(factory=dict)
    name: str = "body"


@attrs.frozen
class Operation:
    """One method on one path. `server` is its own server's URL, if it has one."""

    name: str
    method: str
    path: str
    server: str | None
    summary: str
    description: str
    tags: list[str]
    deprecated: bool
    parameters: list[Parameter]
    body: Body | None
    response: Schema

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"


def read_operations(
    spec: Spec, schemas: Schemas, methods: Collection[str], preset: Collection[str]
) -> list[Operation]:
    """The operations with one of `methods`, without the `preset` parameters, which the user fills."""
    found = []
    for path, entry in spec.root["paths"].items():
        if not path.startswith("x-"):
            item, base = spec.follow(entry, spec.uri)
            route = "/" + path.removeprefix("/")
            found += [
                (key.upper(), route, item, mapping(item[key]), base) for key in item if key.upper() in METHODS
            ]
    # Names are given before filtering, so that they do not depend on `methods`.
    names = legal_names(
        [_text(node.get("operationId")) or _name(method, path) for method, path, _, node, _ in found]
    )
    reader = _Reader(spec, schemas, preset)
    return [
        reader.operation(name, *each) for name, each in zip(names, found, strict=True) if each[0] in methods
    ]


def server_url(spec: Spec) -> str | None:
    """The API's URL as the spec gives it, which may be relative."""
    if not spec.is_swagger:
        return _first_server(spec.root)
    host = _text(spec.root.get("host"))
    path = "/" + _text(spec.root.get("basePath")).lstrip("/")
    schemes = sequence(spec.root.get("schemes")) or [spec.uri.partition(":")[0]]
    return (
        f"{'http' if 'http' in schemes and 'https' not in schemes else 'https'}://{host}{path}"
        if host
        else path
    )


def _first_server(node: dict[str, Any]) -> str | None:
    server = mapping(next(iter(sequence(node.get("servers"))), None))
    variables = mapping(server.get("variables"))

    def default(match: re.Match[str]) -> str:
        return _text(mapping(variables.get(match[1])).get("default", match[0]))

    return PLACEHOLDER.sub(default, _text(server.get("url"))) or None


def _name(method: str, path: str) -> str:
    return method.lower() + PLACEHOLDER.sub(r"by_\1", path)


def _text(value: Any) -> str:
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _preferred(media_types: Collection[Any]) -> str:
    """The media type that arguments fit best."""

    def rank(media_type: str) -> int:
        kinds = (
            media_type.startswith(JSON),
            "json" in media_type,
            FORM in media_type,
            MULTIPART in media_type,
        )
        return [*kinds, True].index(True)

    return min((each for each in media_types if isinstance(each, str)), key=rank, default=JSON)


@attrs.frozen
class _Reader:
    spec: Spec
    schemas: Schemas
    preset: Collection[str]

    def operation(
        self, name: str, method: str, path: str, item: dict[str, Any], node: dict[str, Any], base: str
    ) -> Operation:
        declared = {}
        for entry in sequence(item.get("parameters")) + sequence(node.get("parameters")):
            parameter, document = self.spec.follow(entry, base)
            if _text(parameter.get("name")):
                declared[_text(parameter["name"]), _text(parameter.get("in"))] = (parameter, document)
        for placeholder in PLACEHOLDER.findall(path):
            declared.setdefault((placeholder, "path"), ({"name": placeholder, "in": "path"}, base))
        parameters = [self._parameter(*each) for each in declared.values()]
        if self.spec.is_swagger:
            body = _swagger_body(parameters, sequence(node.get("consumes") or self.spec.root.get("consumes")))
        else:
            body = self._body(*self.spec.follow(node.get("requestBody"), base))
        return Operation(
            name=name,
            method=method,
            path=path,
            server=_first_server(node) or _first_server(item),
            summary=_text(node.get("summary") or item.get("summary")),
            description=_text(node.get("description") or item.get("description")),
            tags=[_text(tag) for tag in sequence(node.get("tags"))],
            deprecated=node.get("deprecated") is True,
            parameters=list(self._for_the_model(parameters, path)),
            body=body,
            response=self._response(mapping(node.get("responses")), base),
        )

    def _for_the_model(self, parameters: list[Parameter], path: str) -> Iterator[Parameter]:
        for each in parameters:
            name = each.name.lower()
            if each.place == "path" and f"{{{each.name}}}" in path:
                yield each
            elif each.place in ("query", "header", "cookie") and f"{each.place}:{name}" not in self.preset:
                if name == "token" and "header:authorization" in self.preset:
                    # Specs such as Slack's require a token that the Authorization header stands in for.
                    yield attrs.evolve(each, required=False)
                elif each.place != "header" or name not in _RESERVED_HEADERS:
                    yield each

    def _parameter(self, node: dict[str, Any], base: str) -> Parameter:
        place = _text(node.get("in"))
        style = _text(node.get("style")) or ("simple" if place in ("path", "header") else "form")
        explode = node.get("explode", style == "form") is True
        if "schema" in node:
            source = node["schema"]
        elif mapping(node.get("content")):
            content = mapping(node["content"])
            media_type = _preferred(content)
            source = mapping(content[media_type]).get("schema")
            style = "json" if "json" in media_type else style
        else:  # Swagger 2 writes the schema on the parameter itself.
            source = node
            collection = _text(node.get("collectionFormat"))
            style = _COLLECTION_STYLES.get(collection, style)
            explode = collection == "multi" if self.spec.is_swagger else explode
        schema = self.schemas.add(source, base) or ({} if place == "body" else {"type": "string"})
        description = _text(node.get("description"))
        if description:
            schema = schema | {"description": description}
        required = place == "path" or node.get("required") in (True, "true")
        return Parameter(_text(node["name"]), place, schema, required, style, explode)

    def _body(self, node: dict[str, Any], base: str) -> Body | None:
        content = mapping(node.get("content"))
        if not content:
            return None
        media_type = _preferred(content)
        media = mapping(content[media_type])
        fields = {}
        for name, entry in mapping(media.get("encoding")).items():
            encoding = mapping(entry)
            style = _text(encoding.get("style")) or (
                "json" if "json" in _text(encoding.get("contentType")) else "form"
            )
            fields[name] = Parameter(
                name, "formData", style=style, explode=encoding.get("explode", style == "form") is True
            )
        schema = self.schemas.add(media.get("schema"), base)
        return Body(
            JSON if "*" in media_type else media_type, schema, node.get("required") in (True, "true"), fields
        )

    def _response(self, responses: dict[str, Any], base: str) -> Schema:
        status = min((code for code in responses if code.startswith("2")), default="default")
        response, base = self.spec.follow(responses.get(status), base)
        content = mapping(response.get("content"))
        if content:
            response = mapping(content[_preferred(content)])
        return self.schemas.add(response.get("schema"), base)


def _swagger_body(parameters: list[Parameter], consumes: list[Any]) -> Body | None:
    for each in parameters:
        if each.place == "body":
            media_type = _preferred(consumes)
            return Body(JSON if "*" in media_type else media_type, each.schema, each.required, name=each.name)
    fields = {each.name: each for each in parameters if each.place == "formData"}
    if not fields:
        return None
    required = [name for name, each in fields.items() if each.required]
    schema = {"type": "object", "properties": {name: each.schema for name, each in fields.items()}}
    has_file = any(each.schema.get("format") == "binary" for each in fields.values())
    multipart = has_file or (MULTIPART in consumes and FORM not in consumes)
    return Body(MULTIPART if multipart else FORM, schema | {"required": required}, bool(required), fields)
