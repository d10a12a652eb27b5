"""Arguments written into a request in the styles that the spec asks for. Text always stays text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

import httpx

from espy import ToolError
from espy.toolkits.openapi.operations import FORM, MULTIPART, PLACEHOLDER, Body, Parameter
from espy.toolkits.openapi.schemas import Schemas

Values = Iterable[tuple[Parameter, Any]]

_DELIMITERS = {"spaceDelimited": "%20", "tabDelimited": "%09", "pipeDelimited": "%7C"}


def fill_path(template: str, values: Values) -> str:
    """The path with its placeholders filled. Some specs add a query or fragment to tell paths apart."""
    filled = {}
    for parameter, value in values:
        if parameter.place == "path":
            filled[parameter.name] = text = "" if value is None else _in_path(parameter, value)
            if text in ("", ".", ".."):
                raise ToolError(
                    f"{parameter.name} cannot be {text or 'empty'}: that would name another path."
                )
    return PLACEHOLDER.sub(lambda match: filled[match[1]], template.partition("#")[0])


def build_request(
    method: str, url: httpx.URL, values: Values, body: Body | None, data: Any, schemas: Schemas
) -> httpx.Request:
    """The request with `values` in its query, headers and cookies, and `data` as its `body`, if any."""
    query = [url.query.decode()]
    cookies = []
    headers = {"accept": "application/json, */*;q=0.8"}
    for parameter, value in values:
        if value is None:
            continue
        if parameter.place == "query":
            query += _pairs(parameter, value, _escape)
        elif parameter.place == "cookie":
            cookies += _pairs(parameter, value, _escape)
        elif parameter.place == "header":
            text = ",".join(_pieces(parameter, value, str))
            if not re.fullmatch(r"[ -~]*", text):
                raise ToolError(f"{parameter.name} goes in a header, so it must be one line of ASCII text.")
            headers[parameter.name] = text.strip()
    if cookies:
        headers["cookie"] = "; ".join(cookies)
    url = url.copy_with(query="&".join(filter(None, query)).encode() or None)
    if body is None:
        return httpx.Request(method, url, headers=headers)
    if MULTIPART in body.media_type:
        parts = _parts(body, _fields(data), schemas)
        if parts:
            return httpx.Request(method, url, headers=headers, files=parts)
    return httpx.Request(
        method, url, headers=headers | {"content-type": body.media_type}, content=_content(body, data)
    )


def _content(body: Body, data: Any) -> str:
    if "json" in body.media_type:
        return json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    if FORM in body.media_type and not isinstance(data, str):
        return "&".join(
            pair
            for name, value in _fields(data).items()
            for pair in _pairs(_field(body, name, value), value, quote_plus)
        )
    if not isinstance(data, str):
        raise ToolError(f"The body is sent as {body.media_type}, so give it as text in that format.")
    return data


def _fields(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise ToolError("The body is a form, so give it as an object of fields.")
    return {name: value for name, value in data.items() if value is not None}


def _field(body: Body, name: str, value: Any) -> Parameter:
    declared = body.fields.get(name)
    if declared and declared.schema.get("type") == "string" and isinstance(value, dict | list):
        return Parameter(name, "formData", style="json")
    return declared or Parameter(name, "formData", style="json" if isinstance(value, dict) else "form")


def _parts(body: Body, fields: dict[str, Any], schemas: Schemas) -> list[tuple[str, Any]]:
    """A file's content is the argument's text. No argument ever names a file to read from the disk."""
    properties = schemas.resolved(body.schema).get("properties", {})
    parts: list[tuple[str, Any]] = []
    for name, value in fields.items():
        schema = schemas.resolved(properties.get(name, {}))
        is_file = "binary" in (schema.get("format"), schemas.resolved(schema.get("items", {})).get("format"))
        field = _field(body, name, value)
        if isinstance(value, list) and field.style != "json":
            joint = unquote(_DELIMITERS.get(field.style, ","))
            items = value if field.explode else [joint.join(map(_text, value))]
        else:
            items = [value]
        for item in items:
            media_type = "application/json" if isinstance(item, dict | list) else None
            parts.append((name, (name if is_file else None, _text(item).encode(), media_type)))
    return parts


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _escape(text: str) -> str:
    return quote(text, safe="")


def _pieces(parameter: Parameter, value: Any, escape: Callable[[str], str]) -> list[str]:
    """The escaped pieces that a style puts delimiters between."""
    if parameter.style == "json":
        return [escape(json.dumps(value, separators=(",", ":")))]
    if isinstance(value, dict):
        pairs = [(escape(key), escape(_text(item))) for key, item in value.items()]
        return (
            [f"{k}={v}" for k, v in pairs] if parameter.explode else [each for pair in pairs for each in pair]
        )
    return [escape(_text(item)) for item in (value if isinstance(value, list) else [value])]


def _pairs(parameter: Parameter, value: Any, escape: Callable[[str], str]) -> list[str]:
    """The `name=value` pairs of a query, cookie or form."""
    if parameter.style == "deepObject":
        return [f"{escape(key)}={escape(text)}" for key, text in _bracketed(parameter.name, value)]
    name = escape(parameter.name)
    pieces = _pieces(parameter, value, escape)
    if not parameter.explode or parameter.style == "json":
        return [f"{name}={_DELIMITERS.get(parameter.style, ',').join(pieces)}"]
    return pieces if isinstance(value, dict) else [f"{name}={piece}" for piece in pieces]


def _bracketed(name: str, value: Any) -> list[tuple[str, str]]:
    if not isinstance(value, dict | list):
        return [] if value is None else [(name, _text(value))]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [pair for key, item in items for pair in _bracketed(f"{name}[{key}]", item)]


def _in_path(parameter: Parameter, value: Any) -> str:
    if parameter.style == "matrix":
        return "".join(f";{pair}" for pair in _pairs(parameter, value, _escape))
    pieces = _pieces(parameter, value, _escape)
    if parameter.style == "label":
        return "." + ("." if parameter.explode else ",").join(pieces)
    return _DELIMITERS.get(parameter.style, ",").join(pieces)
